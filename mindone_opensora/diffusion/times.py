"""The distributions of the times at which a denoiser is trained."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np

from mindone_opensora.diffusion.process import END_TIME, shift_times


class TrainingTimes(ABC):
    @abstractmethod
    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray: ...

    @abstractmethod
    def at(self, share: float) -> float:
        """Return the time that lies this share of the way from data to noise."""

    def weights(self, times: np.ndarray) -> np.ndarray:
        """Return how much the loss counts at each."""
        return np.ones(len(times))


@dataclass(frozen=True)
class WholeTimes(TrainingTimes):
    steps: int

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.integers(self.steps, size=count)

    def at(self, share: float) -> float:
        return int(self.steps * share)


@dataclass(frozen=True)
class FlowTimes(TrainingTimes):
    """They are drawn first, and then shifted."""

    method: str = "uniform"  # or logit-normal, or discrete-uniform
    loc: float = 0.0
    scale: float = 1.0
    shift: float = 1.0

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        if self.method == "logit-normal":
            times = END_TIME / (1 + np.exp(-rng.normal(self.loc, self.scale, count)))
        elif self.method == "discrete-uniform":
            times = rng.integers(int(END_TIME), size=count)
        else:
            times = END_TIME * rng.random(count)
        return shift_times(times, self.shift)

    def at(self, share: float) -> float:
        return float(shift_times(np.array(END_TIME * share), self.shift))


def _bell(times: np.ndarray) -> np.ndarray:
    return np.exp(-2 * (times / END_TIME - 0.5) ** 2) - math.exp(-0.5)


@dataclass(frozen=True)
class ExpertTimes(FlowTimes):
    """An expert gets the part of the distribution that lies on its side of the boundary after the shift."""

    expert: str | None = None  # high or low
    boundary_ratio: float = 0.0
    has_bell: bool = False

    @cached_property
    def span(self) -> tuple[float, float]:
        cut = float(shift_times(np.array(END_TIME * self.boundary_ratio), 1 / self.shift))
        return {None: (0.0, END_TIME), "high": (cut, END_TIME), "low": (0.0, cut)}[self.expert]

    def _share_below(self, time: float) -> float:
        if not 0 < time < END_TIME:
            return time / END_TIME
        return NormalDist(self.loc, self.scale).cdf(math.log(time / (END_TIME - time)))

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        low, high = self.span
        if self.method != "logit-normal":
            return shift_times(rng.uniform(low, high, count), self.shift)
        shares = np.clip(rng.uniform(self._share_below(low), self._share_below(high), count), 1e-12, 1 - 1e-12)
        logits = np.array([NormalDist(self.loc, self.scale).inv_cdf(share) for share in shares])
        return shift_times(np.clip(END_TIME / (1 + np.exp(-logits)), low, high), self.shift)

    def at(self, share: float) -> float:
        low, high = self.span
        return float(shift_times(np.array(low + share * (high - low)), self.shift))

    def weights(self, times: np.ndarray) -> np.ndarray:
        """The bell has the mean 1 over evenly spaced times after the shift."""
        if not self.has_bell:
            return super().weights(times)
        return _bell(times) / float(_bell(shift_times(np.linspace(END_TIME, 0, 1000, False), self.shift)).mean())
