"""Turns a batch of embedded prompts into latents."""

import zlib
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from mindspore import nn

from mindone_opensora.backend.graph import Field
from mindone_opensora.base.rng import generator
from mindone_opensora.modeling.diffusion import DiffusionModel, NoiseSource, Predict, Prompts, SampleSettings
from mindone_opensora.modeling.multistep import multistep, spaced_times
from mindone_opensora.parallel.exchange import ONE_RANK, Exchange
from mindone_opensora.sampling.guidance import Guided, SamplingGraphs


def noise_source(seed: int, prompt: str, repeat: int = 0, loop: int = 0) -> NoiseSource:
    """Return a video's noise, which depends on nothing else. So the video is the same in any batch."""
    return partial(generator, seed, "sampling", zlib.crc32(prompt.encode(errors="replace")), repeat, loop)


class LatentSampler:
    def __init__(
        self, model: DiffusionModel, denoiser: nn.Cell, dynamic: bool, load: Callable[[], object] | None = None
    ) -> None:
        """`load` fills the denoiser once a batch's images are encoded, so that the encoders have the card alone."""
        self.model, self.denoiser, self.dynamic, self._load = model, denoiser, dynamic, load
        self._graphs: dict[tuple[Field, ...], SamplingGraphs] = {}  # a model's inputs may depend on the size

    def noise(self, settings: SampleSettings, sources: Sequence[NoiseSource], *position: int) -> np.ndarray:
        shape = self.model.latent_shape(settings)
        return np.stack([source(*position).standard_normal(shape, np.float32) for source in sources])

    def first_latents(self, settings: SampleSettings, sources: Sequence[NoiseSource]) -> np.ndarray:
        return self.noise(settings, sources, *self.model.start_noise)

    def guided(self, settings: SampleSettings, prompts: Prompts, pair: Exchange = ONE_RANK) -> Guided:
        model = self.model
        stages = model.stages(self.denoiser, settings)
        if stages.inputs not in self._graphs:
            self._graphs[stages.inputs] = SamplingGraphs(stages, model.architecture, self.dynamic)
        text_length = None if self.dynamic else model.architecture.model_max_length
        conditions, negative = model.conditions(settings, prompts._replace(text_length=text_length))
        if self._load:
            self._load()
        return Guided(
            self._graphs[stages.inputs],
            conditions,
            negative if settings.is_guided else None,
            partial(model.guidance_weight, settings),
            settings.guided_channels,
            pair,
        )

    def denoise(
        self,
        settings: SampleSettings,
        predict: Predict,
        sources: Sequence[NoiseSource],
        start: tuple[np.ndarray, np.ndarray] | None = None,
        after_step: Callable[[int, int, np.ndarray], object] | None = None,
    ) -> np.ndarray:
        """`start` holds the first latents and each frame's edit ratio; by default all is noise."""
        latents = start[0] if start else self.first_latents(settings, sources)
        ratios = start[1] if start else np.ones((len(latents), latents.shape[2]))
        frames = self.model.vae.space.latent_frames(settings.frames)
        noise = partial(self.noise, settings, sources)
        if settings.fast_steps:
            process = self.model.process(settings)
            times = spaced_times(process, settings.fast_steps, settings.boundary)
            steps = multistep(predict, latents, process, times, ratios, partial(noise, 0, 0), settings.boundary)
        else:
            steps = self.model.steps(settings, predict, latents, ratios, noise)
        for number, step in enumerate(steps, 1):
            latents = step.latents[:, :, -frames:]
            if after_step:
                after_step(number, settings.steps_taken, latents)
        return latents
