"""The noise levels that Wan is trained and sampled at. Times run from 0, which is data, to 1000."""

import math
from functools import cached_property

import numpy as np

from mindone_opensora.diffusion import solvers
from mindone_opensora.diffusion.solvers import END_TIME
from mindone_opensora.families.wan.options import NoiseConfig


class TrainingTimes:
    """An expert gets the part of the distribution that lies on its side of the boundary after the shift."""

    def __init__(self, config: NoiseConfig, expert: str | None = None, boundary_ratio: float = 0.0) -> None:
        self.config = config
        cut = float(solvers.shift_times(np.array(END_TIME * boundary_ratio), 1 / config.flow_shift))
        self.span = {None: (0.0, END_TIME), "high": (cut, END_TIME), "low": (0.0, cut)}[expert]

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        config = self.config
        logit = (config.logit_loc, config.logit_scale) if config.sample_method == "logit-normal" else None
        return solvers.shift_times(solvers.draw_times_between(rng, count, self.span, logit), config.flow_shift)

    def at(self, share: float) -> float:
        low, high = self.span
        return float(solvers.shift_times(np.array(low + share * (high - low)), self.config.flow_shift))

    @staticmethod
    def _bell(times: np.ndarray) -> np.ndarray:
        return np.exp(-2 * (times / END_TIME - 0.5) ** 2) - math.exp(-0.5)

    @cached_property
    def _mean_bell(self) -> float:
        return float(
            self._bell(solvers.shift_times(np.linspace(END_TIME, 0, 1000, False), self.config.flow_shift)).mean()
        )

    def weights(self, times: np.ndarray) -> np.ndarray:
        """The bell has the mean 1 over evenly spaced times after the shift."""
        return self._bell(times) / self._mean_bell if self.config.loss_weighting == "bell" else np.ones(len(times))


def _shifted(sigmas: np.ndarray, shift: float) -> np.ndarray:
    """In float64, since UniPC's times are rounded down."""
    return shift * sigmas / (1 + (shift - 1) * sigmas)


def sampling_times(sampler: str, steps: int, shift: float) -> np.ndarray:
    """Return [steps + 1], spaced as by diffusers' scheduler of that name. Its Euler shifts the last level twice."""
    if sampler == "unipc":
        levels = (1 - np.linspace(1, 1 / END_TIME, steps + 1))[:0:-1]
    else:
        levels = np.linspace(1, _shifted(np.array(1 / END_TIME), shift), steps)
    return np.append(END_TIME * _shifted(levels, shift), 0)
