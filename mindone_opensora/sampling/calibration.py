"""Fits step reuse to a model, from full sampling runs."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from mindspore import Tensor

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.sampling import CalibrateConfig
from mindone_opensora.modeling.diffusion import Predict
from mindone_opensora.sampling.generation import Generation
from mindone_opensora.sampling.generator import Generator
from mindone_opensora.sampling.reuse import TeaCache
from mindone_opensora.sampling.sampler import Guided

_DEGREE = 4
_SAMPLE = (1, 2, 3, 4)  # the axes of one


class Record(NamedTuple):
    changes: list[np.ndarray]  # from step 1 on, for each sample: by what share the probe changed
    errors: list[np.ndarray]  # and by what share the prediction is off with the residual of the step before
    stretch_costs: np.ndarray  # [i, j]: the squared error of computing step i and skipping all after it up to j


class Recording:
    """A `Predict` that computes every step, and notes what reuse would have cost in it."""

    def __init__(self, guided: Guided, weights: np.ndarray, longest_skip: int) -> None:
        """`weights` says how far an error in each step's prediction moves the result."""
        self.guided, self.weights = guided, weights
        self.record = Record([], [], np.where(np.eye(len(weights)), 0, np.inf))
        self._recent: deque[tuple[Tensor, np.ndarray]] = deque(maxlen=longest_skip)  # residuals, and their drift
        self._earlier: tuple[np.ndarray, ...] = ()

    def __call__(self, latents: np.ndarray, timestep: np.ndarray, x_mask: np.ndarray) -> np.ndarray:
        state, channels, record = (latents, timestep, x_mask), latents.shape[1], self.record
        prediction, residual = self.guided.with_residual(*state)
        index = len(record.changes) + 1
        for distance, (older, drift) in enumerate(self._recent, 1):
            error = (self.guided.from_residual(older, *state) - prediction)[:, :channels]
            drift += self.weights[index] * error
            record.stretch_costs[index - distance, index] = np.square(drift).mean(_SAMPLE).sum()
            if distance == 1:
                record.changes.append(self.guided.change(latents, timestep, *self._earlier))
                record.errors.append(np.abs(error).mean(_SAMPLE) / np.abs(prediction[:, :channels]).mean(_SAMPLE))
        self._recent.appendleft((residual, np.zeros(latents.shape)))
        self._earlier = latents, timestep
        return prediction


class Calibration(Generation):
    """A generation that decodes nothing, and keeps `records` of its steps, of which `count` are to be computed."""

    def __init__(self, generator: Generator, config: CalibrateConfig) -> None:
        undecoded = config.sampling.model_copy(update={"use_vae_decode": False})
        super().__init__(generator, config.model_copy(update={"sampling": undecoded}))
        self.records: list[Record] = []
        self.count = int(self.settings.steps / config.calibration.speedup)
        if self.count < 2:
            raise UserError(
                f"A speedup of {config.calibration.speedup:g} leaves {self.count} of {self.settings.steps} steps.",
                "Lower it, or raise sampling_steps.",
            )

    def predictor(self, guided: Guided) -> Predict:
        longest_skip = 2 * math.ceil(self.settings.steps / self.count)
        recording = Recording(guided, self.model.step_weights(self.settings), longest_skip)
        self.records.append(recording.record)
        return recording


def best_steps(records: Sequence[Record], count: int) -> list[int]:
    """Return the `count` steps, the first among them, whose skipped stretches cost least in all."""
    costs = np.sum([record.stretch_costs for record in records], 0)
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}  # by the first step that is not covered yet
    for _ in range(count):
        best = {
            end + 1: min((cost + costs[at, end], [*path, at]) for at, (cost, path) in best.items() if at <= end)
            for end in range(min(best), len(costs))
        }
    return best[len(costs)][1]


def _computed_steps(teacache: TeaCache, changes: np.ndarray) -> float:
    """Count them on average, for recorded changes [steps - 1, samples]. The first and last are always computed."""
    debt, computed = np.zeros(changes.shape[1]), 0
    for change in changes[:-1]:
        due, debt = teacache.advance(debt, change)
        computed += due.sum()
    return 2 + computed / changes.shape[1]


def fit_teacache(records: Sequence[Record], count: int) -> TeaCache:
    """Fit the polynomial by least squares, and a threshold at which just `count` steps are computed on average."""
    changes = np.concatenate([record.changes for record in records], 1, dtype=np.float64)
    errors = np.concatenate([record.errors for record in records], 1, dtype=np.float64)
    if not np.isfinite(errors).all():
        raise UserError("The model predicts nothing but zeros, so there is nothing to fit.", "Train it first.")
    polynomial = np.polyfit(changes.ravel(), errors.ravel(), min(_DEGREE, len(changes) - 1)).tolist()
    low, high = 0.0, float(np.maximum(np.polyval(polynomial, changes), 0).sum(0).max()) + 1e-6
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (low, middle) if _computed_steps(TeaCache(middle, polynomial), changes) <= count else (middle, high)
    return TeaCache(high, polynomial)
