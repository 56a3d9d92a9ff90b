"""Skips the denoiser's blocks in some steps, and adds what they last added instead.

Steps go by their index, never by their time, which changes with the size. An object serves one batch of clips.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mindone_opensora.sampling.sampler import Guided


class TeaCache(NamedTuple):
    threshold: float
    polynomial: Sequence[float]

    def advance(self, debt: np.ndarray, change: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which samples are due, and their new sums of the output's estimated change."""
        debt = debt + np.maximum(np.polyval(self.polynomial, change.astype(np.float64)), 0)
        due = ~(debt < self.threshold)
        return due, np.where(due, 0, debt)


ReuseRule = TeaCache | frozenset[int]  # or the steps to compute


class Reusing:
    """A `Predict`. Each sample decides for itself, so its result does not depend on its batch.

    The blocks run whenever any sample is due. `agree` gives all ranks of a sequence group one decision.
    """

    def __init__(self, guided: Guided, rule: ReuseRule, steps: int, agree: Callable[[np.ndarray], np.ndarray]) -> None:
        self.guided, self.rule, self.steps, self.agree = guided, rule, steps, agree
        self.computed: list[np.ndarray] = []  # for each step so far, the samples that were due
        self._debt = np.zeros(1)  # broadcast to the batch
        self._earlier: tuple[np.ndarray, ...] = ()
        self._residual = None

    def forget(self) -> None:
        """Make the next step run the blocks, because other weights have taken over."""
        self._residual, self._debt = None, np.zeros(1)

    def _due(self, latents: np.ndarray, timestep: np.ndarray) -> np.ndarray:
        index = len(self.computed)
        earlier, self._earlier = self._earlier, (latents, timestep)
        if not isinstance(self.rule, TeaCache):
            return np.full(len(latents), self._residual is None or index in self.rule)
        if self._residual is None or index == self.steps - 1:
            return np.ones(len(latents), bool)
        due, self._debt = self.rule.advance(self._debt, self.agree(self.guided.change(latents, timestep, *earlier)))
        return due

    def __call__(self, latents: np.ndarray, timestep: np.ndarray, x_mask: np.ndarray) -> np.ndarray:
        due, state = self._due(latents, timestep), (latents, timestep, x_mask)
        self.computed.append(due)
        if due.all():
            prediction, self._residual = self.guided.with_residual(*state)
            return prediction
        prediction = self.guided.from_residual(self._residual, *state)
        if due.any():
            fresh, residual = self.guided.with_residual(*state)
            prediction[due], self._residual = fresh[due], self.guided.choose(due, residual, self._residual)
        return prediction
