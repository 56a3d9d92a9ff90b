"""Turns a batch of embedded prompts into latents."""

import zlib
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from mindspore import nn

from mindone_opensora.backend.graph import Field
from mindone_opensora.base.rng import generator
from mindone_opensora.modeling.diffusion import DiffusionModel, NoiseSource, Predict, Prompts, SampleSettings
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

    def guided(self, settings: SampleSettings, prompts: Prompts) -> Guided:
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
            None if settings.guidance == 1 and settings.guidance_2 in (None, 1) else negative,
            partial(model.guidance_weight, settings),
            settings.guided_channels,
        )

    def denoise(
        self,
        settings: SampleSettings,
        predict: Predict,
        sources: Sequence[NoiseSource],
        start: tuple[np.ndarray, np.ndarray] | None = None,
        after_step: Callable[[], object] | None = None,
    ) -> np.ndarray:
        """`start` holds the first latents and each frame's edit ratio; by default all is noise."""
        latents = start[0] if start else self.first_latents(settings, sources)
        ratios = start[1] if start else np.ones((len(latents), latents.shape[2]))
        for step in self.model.steps(settings, predict, latents, ratios, partial(self.noise, settings, sources)):
            latents = step.latents
            if after_step:
                after_step()
        return latents[:, :, -self.model.vae.space.latent_frames(settings.frames) :]
