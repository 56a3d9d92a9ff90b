"""Turns a batch of embedded prompts into latents: the conditions, guidance, and the solver's steps."""

import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from mindspore import nn

from mindone_opensora.backend.graph import Batch, Field, Graph, Method, to_array
from mindone_opensora.base.rng import generator
from mindone_opensora.conditioning.source_video import SourceVideo
from mindone_opensora.diffusion.loss import NOISY_FRAMES, Denoiser
from mindone_opensora.diffusion.multistep import multistep, spaced_times
from mindone_opensora.diffusion.passes import Prediction
from mindone_opensora.diffusion.process import Process
from mindone_opensora.diffusion.solvers import SOLVERS, Predict, Problem, Schedule, Step, where_frames
from mindone_opensora.diffusion.staged import SparseDenoiser, StagedDenoiser
from mindone_opensora.modeling.condition import Condition
from mindone_opensora.modeling.diffusion import DiffusionModel, Prompts
from mindone_opensora.modeling.request import NoiseSource, SampleBatch, SampleRequest, SampleSettings
from mindone_opensora.parallel.exchange import ONE_RANK, Exchange


def noise_source(seed: int, prompt: str, repeat: int = 0, loop: int = 0) -> NoiseSource:
    """Return a video's noise, which depends on nothing else. So the video is the same in any batch."""
    return partial(generator, seed, "sampling", zlib.crc32(prompt.encode(errors="replace")), repeat, loop)


def guided(prompted: np.ndarray, negative: np.ndarray, weight: float, channels: int | None) -> np.ndarray:
    """Guide the first channels of the prompt's prediction, in place."""
    away = negative[:, :channels]
    prompted[:, :channels] = away + np.float32(weight) * (prompted[:, :channels] - away)
    return prompted


def conditions_of(model: DiffusionModel) -> list[Condition]:
    """Every model can start from a video."""
    return [SourceVideo(model.vae), *model.conditions]


def latent_shape(model: DiffusionModel, settings: SampleSettings, request: SampleRequest) -> tuple[int, ...]:
    channels, frames, *size = model.latent_shape(settings.shape)
    return channels, frames + sum(condition.leading_frames(request) for condition in model.conditions), *size


def _with_given_frames_noised(predict: Predict, process: Process, noise: np.ndarray) -> Predict:
    """For a network that has one time for all frames, and so must see the given ones at that level too."""

    def on_noised(latents: np.ndarray, times: np.ndarray, is_noisy: np.ndarray) -> np.ndarray:
        return predict(where_frames(is_noisy, latents, process.add_noise(latents, noise, times)), times, is_noisy)

    return on_noised


def starting_point(model: DiffusionModel, batch: SampleBatch, noise: np.ndarray) -> Batch:
    """Return the first `latents`, their `edit_ratios`, any `source`, and the denoiser's inputs from conditions."""
    given = {"latents": noise, "edit_ratios": np.ones((len(noise), noise.shape[2]))}
    for condition in conditions_of(model):
        given |= condition.for_sampling(batch, given)
    return given


class SamplingGraphs:
    """Each is compiled when it is first called. They hold no state of a video."""

    def __init__(self, denoiser: Denoiser, dynamic: bool) -> None:
        self.channels = denoiser.channels
        self.per_sample = {f.name for f in (*denoiser.inputs, *denoiser.text_inputs) if f.shape[:1] == ("B",)}
        self.text = (
            Graph(Method(denoiser, "project_text"), denoiser.text_inputs, dynamic) if denoiser.text_inputs else None
        )
        self.denoiser = Prediction(denoiser, dynamic, "the denoiser")
        self._cell, self._sparse = denoiser, dict[tuple[Any, ...], Graph]()

    def sparse(self, latent_size: tuple[int, ...], sparsity: float) -> Graph | Prediction:
        """A band's width is fixed when it compiles, so each size has a graph of its own."""
        assert isinstance(self._cell, StagedDenoiser)
        layout = self._cell.token_layout(*latent_size)
        if layout.frames == 1:  # which all tokens see
            return self.denoiser
        if (key := (layout, sparsity)) not in self._sparse:
            cell = SparseDenoiser(self._cell, layout, sparsity)
            self._sparse[key] = Graph(cell, self._cell.fields, False, "the denoiser with sparse attention")
        return self._sparse[key]


class Guided:
    """A `Predict`: the denoiser, bound to the conditions of one batch.

    `negative` holds the conditions that differ in the half that guidance steers away from. Without it that half is
    not computed. Only the first `channels` are guided; the others come from the prompt's half.
    If `pair` has two ranks, the first computes the prompt's half and the second the other.
    After `dense_calls`, attention has the `sparsity`.
    """

    def __init__(
        self,
        graphs: SamplingGraphs,
        conditions: Batch,
        negative: Batch | None,
        weight_at: Callable[[float], float],
        channels: int | None = None,
        pair: Exchange = ONE_RANK,
        sparsity: float = 0.0,
        dense_calls: int = 0,
    ) -> None:
        self._sparsity, self._dense_calls = sparsity, dense_calls
        self.graphs, self.weight_at, self.pair = graphs, weight_at, pair
        self.channels, self.is_guided = channels or graphs.channels, negative is not None
        self._is_split = self.is_guided and pair.group.size == 2
        halves = [conditions] if negative is None else [conditions, conditions | negative]
        if self._is_split:
            halves = [halves[pair.group.rank]]
        self._copies, self._fixed = len(halves), dict(conditions)
        for name in graphs.per_sample & conditions.keys():
            self._fixed[name] = np.concatenate([half[name] for half in halves])

    def __call__(self, noisy: np.ndarray, timestep: np.ndarray, x_mask: np.ndarray) -> np.ndarray:
        if self.graphs.text and "text" not in self._fixed:  # only now are the weights sure to be loaded
            self._fixed["text"] = self.graphs.text(self._fixed)
        state = {"noisy": noisy, "timestep": timestep, "x_mask": x_mask}
        inputs = self._fixed | {name: np.concatenate([values] * self._copies) for name, values in state.items()}
        is_sparse, self._dense_calls = self._sparsity and self._dense_calls <= 0, self._dense_calls - 1
        graph = self.graphs.sparse(noisy.shape[2:], self._sparsity) if is_sparse else self.graphs.denoiser
        own = to_array(graph(inputs))
        if not self.is_guided:
            return own
        prompted, negative = self.pair.arrays(own) if self._is_split else np.split(own, 2)
        return guided(prompted, negative, self.weight_at(float(timestep[0])), self.channels)


class LatentSampler:
    def __init__(self, model: DiffusionModel, network: nn.Cell, dynamic: bool) -> None:
        self.model, self.network, self.dynamic = model, network, dynamic
        self._graphs: dict[tuple[Field, ...], SamplingGraphs] = {}  # a model's inputs may depend on the size

    def _noise(self, batch: SampleBatch, *position: int) -> np.ndarray:
        shape = latent_shape(self.model, batch.settings, batch.requests[0])
        return np.stack([source(*position).standard_normal(shape, np.float32) for source in batch.sources])

    def problem(
        self, batch: SampleBatch, prompts: Prompts, noise: np.ndarray | None = None, pair: Exchange = ONE_RANK
    ) -> Problem:
        """Encode the conditions, which both halves of guidance see. The network need not hold its weights yet."""
        model, settings = self.model, batch.settings
        noise = self._noise(batch, *model.start_noise) if noise is None else noise
        given, process = starting_point(model, batch, noise), model.sampling_process(settings)
        latents, edit_ratios = given.pop("latents"), given.pop("edit_ratios")
        if "source" in given:
            time = (self._fast_times(process, settings) if settings.fast_steps else self._schedule(settings).times)[0]
            latents = where_frames(edit_ratios == 1, process.add_noise(given.pop("source"), latents, time), latents)
        text_length = None if self.dynamic else model.architecture.model_max_length
        inputs, negative = model.sampling_inputs(settings, prompts._replace(text_length=text_length))

        denoiser = model.denoiser(self.network, settings.shape, sampling=True)
        if denoiser.inputs not in self._graphs:
            self._graphs[denoiser.inputs] = SamplingGraphs(denoiser, self.dynamic)
        predict: Predict = Guided(
            self._graphs[denoiser.inputs],
            inputs | given,
            negative if settings.is_guided else None,
            partial(model.guidance_weight, settings),
            settings.guided_channels,
            pair,
            settings.sparsity,
            settings.dense_steps,
        )
        if denoiser.place(NOISY_FRAMES.name) is None and (edit_ratios < 1).any():
            predict = _with_given_frames_noised(predict, process, noise)
        return Problem(predict, process, latents, edit_ratios, partial(self._noise, batch))

    def _fast_times(self, process: Process, settings: SampleSettings) -> np.ndarray:
        return spaced_times(process, settings.steps_taken, settings.boundary, settings.steps_left / settings.steps)

    def _schedule(self, settings: SampleSettings) -> Schedule:
        whole = Schedule.of_levels(settings.sigmas) if settings.sigmas else self.model.schedule(settings)
        skipped = settings.steps - settings.steps_left
        return whole._replace(times=whole.times[skipped:], ends=whole.ends[skipped:])

    def steps(self, problem: Problem, settings: SampleSettings) -> Iterator[Step]:
        if settings.fast_steps:
            return multistep(problem, self._fast_times(problem.process, settings), settings.boundary)
        return SOLVERS[settings.sampler](problem, self._schedule(settings))
