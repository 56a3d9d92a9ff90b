"""Turns a batch of embedded prompts into latents: the denoiser's graphs, guidance, and the solver's steps."""

import zlib
from collections.abc import Callable, Sequence
from functools import partial

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindone_opensora.backend.graph import Batch, Field, Graph, to_array
from mindone_opensora.base.rng import generator
from mindone_opensora.diffusion.multistep import multistep, spaced_times
from mindone_opensora.modeling.diffusion import (
    DenoiserArchitecture,
    DiffusionModel,
    NoiseSource,
    Predict,
    Prompts,
    SampleSettings,
    Stages,
    latent_field,
    sample_fields,
)
from mindone_opensora.parallel.exchange import ONE_RANK, Exchange


class _Part(nn.Cell):
    def __init__(self, stages: Stages) -> None:
        super().__init__(auto_prefix=False)
        self.stages = stages


class _Text(_Part):
    def construct(self, *inputs: Tensor) -> Tensor:
        return self.stages.project_text(*inputs)


class _Whole(_Part):
    def construct(self, latents: Tensor, timestep: Tensor, *conditions: Tensor) -> Tensor:
        return self.stages(latents, timestep, *conditions)


class _WithResidual(_Part):
    def construct(self, latents: Tensor, timestep: Tensor, *conditions: Tensor) -> tuple[Tensor, Tensor]:
        tokens, context = self.stages.embed(latents, timestep, conditions)
        result = self.stages.blocks(tokens, context)
        return self.stages.head(result, context), result - tokens


class _FromResidual(_Part):
    def construct(self, residual: Tensor, latents: Tensor, timestep: Tensor, *conditions: Tensor) -> Tensor:
        tokens, context = self.stages.embed(latents, timestep, conditions)
        return self.stages.head(tokens + residual, context)


class _Change(_Part):
    """For each sample, by what share the probe differs from the step before."""

    def construct(self, earlier: Tensor, then: Tensor, latents: Tensor, timestep: Tensor, *others: Tensor) -> Tensor:
        before = self.stages.probe(earlier, then, others).astype(ms.float32).reshape(then.shape[0], -1)
        now = self.stages.probe(latents, timestep, others).astype(ms.float32).reshape(then.shape[0], -1)
        return ops.abs(now - before).mean(1) / ops.abs(before).mean(1)


class _Choose(nn.Cell):
    def construct(self, residual: Tensor, older: Tensor, chosen: Tensor) -> Tensor:
        chosen = chosen.astype(residual.dtype).reshape((-1,) + (1,) * (residual.ndim - 1))
        return residual * chosen + older * (1 - chosen)


class SamplingGraphs:
    """Each is compiled when it is first called. They hold no state of a video."""

    def __init__(self, stages: Stages, architecture: DenoiserArchitecture, dynamic: bool) -> None:
        self.channels = architecture.latent_channels
        self.per_sample = {f.name for f in (*stages.inputs, *stages.text_inputs) if f.shape[:1] == ("B",)}
        step = (latent_field("latents", architecture), *sample_fields("timestep"))
        earlier = (latent_field("earlier", architecture), *sample_fields("then"))
        residual, older = (Field(name, *stages.tokens[1:]) for name in ("residual", "older"))
        self.text = Graph(_Text(stages), stages.text_inputs, dynamic) if stages.text_inputs else None
        self.whole = Graph(_Whole(stages), (*step, *stages.inputs), dynamic, "the denoiser")
        self.with_residual = Graph(_WithResidual(stages), (*step, *stages.inputs), dynamic, "the denoiser")
        self.from_residual = Graph(_FromResidual(stages), (residual, *step, *stages.inputs), dynamic)
        self.change = Graph(_Change(stages), (*earlier, *step, *stages.probe_inputs), dynamic)
        self.choose = Graph(_Choose(), (residual, older, *sample_fields("chosen")), dynamic)


class Guided:
    """A `Predict`: the denoiser, bound to the conditions of one batch.

    `negative` holds the conditions that differ in the half that guidance steers away from. Without it that half is
    not computed. Only the first `channels` are guided; the others come from the prompt's half.
    If `pair` has two ranks, the first computes the prompt's half and the second the other.
    """

    def __init__(
        self,
        graphs: SamplingGraphs,
        conditions: Batch,
        negative: Batch | None,
        weight_at: Callable[[float], float],
        channels: int | None = None,
        pair: Exchange = ONE_RANK,
    ) -> None:
        self.graphs, self.conditions, self.weight_at, self.pair = graphs, conditions, weight_at, pair
        self.channels, self.is_guided = channels or graphs.channels, negative is not None
        self._is_split = self.is_guided and pair.group.size == 2
        halves = [conditions] if negative is None else [conditions, conditions | negative]
        if self._is_split:
            halves = [halves[pair.group.rank]]
        self._copies, self._fixed = len(halves), dict(conditions)
        for name in graphs.per_sample & conditions.keys():
            self._fixed[name] = np.concatenate([half[name] for half in halves])
        if graphs.text:
            self._fixed["text"] = graphs.text(self._fixed)

    def _inputs(self, latents: np.ndarray, timestep: np.ndarray, x_mask: np.ndarray) -> Batch:
        state = {"latents": latents, "timestep": timestep, "x_mask": x_mask}
        return self._fixed | {name: np.concatenate([values] * self._copies) for name, values in state.items()}

    def _guide(self, own: Tensor, timestep: np.ndarray) -> np.ndarray:
        if not self.is_guided:
            return to_array(own)
        prompted, negative = self.pair.arrays(to_array(own)) if self._is_split else np.split(to_array(own), 2)
        weight, away = np.float32(self.weight_at(float(timestep[0]))), negative[:, : self.channels]
        prompted[:, : self.channels] = away + weight * (prompted[:, : self.channels] - away)
        return prompted

    def __call__(self, latents: np.ndarray, timestep: np.ndarray, x_mask: np.ndarray) -> np.ndarray:
        return self._guide(self.graphs.whole(self._inputs(latents, timestep, x_mask)), timestep)

    def with_residual(self, latents: np.ndarray, timestep: np.ndarray, x_mask: np.ndarray) -> tuple[np.ndarray, Tensor]:
        """Return the prediction, and what the blocks added to the tokens."""
        own, residual = self.graphs.with_residual(self._inputs(latents, timestep, x_mask))
        return self._guide(own, timestep), residual

    def from_residual(
        self, residual: Tensor, latents: np.ndarray, timestep: np.ndarray, x_mask: np.ndarray
    ) -> np.ndarray:
        inputs = self._inputs(latents, timestep, x_mask) | {"residual": residual}
        return self._guide(self.graphs.from_residual(inputs), timestep)

    def change(self, latents: np.ndarray, timestep: np.ndarray, earlier: np.ndarray, then: np.ndarray) -> np.ndarray:
        state = {"latents": latents, "timestep": timestep, "earlier": earlier, "then": then}
        return to_array(self.graphs.change(self.conditions | state))

    def choose(self, chosen: np.ndarray, residual: Tensor, older: Tensor) -> Tensor:
        return self.graphs.choose({"residual": residual, "older": older, "chosen": np.tile(chosen, self._copies)})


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
