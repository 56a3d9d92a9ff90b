"""How a family mixes data with noise, and what its network predicts. Latents are [B, C, T, H, W], on the host."""

from abc import ABC, abstractmethod
from typing import Literal

import numpy as np

END_TIME = 1000.0

Times = np.ndarray | float  # one for all, [B], or [B, T] with one for each frame


def shift_times(times: np.ndarray, ratio: float | np.ndarray) -> np.ndarray:
    share = np.asarray(times, np.float64) / END_TIME
    return np.minimum(END_TIME * ratio * share / (1 + (ratio - 1) * share), END_TIME).astype(np.float32)


def on_latents(factor: Times) -> np.ndarray:
    values = np.asarray(factor, np.float32)
    return values.reshape(len(values), 1, -1, 1, 1) if values.ndim else values


def _blend(first_factor: Times, first: np.ndarray, second_factor: Times, second: np.ndarray) -> np.ndarray:
    return on_latents(first_factor) * first + on_latents(second_factor) * second


class Process(ABC):
    """At any time the latents are `signal * data + level * noise`. Time 0 is nearest to the data."""

    shift: float | None = None  # of a flow's times towards noise

    @abstractmethod
    def mixture(self, times: Times) -> tuple[Times, Times]:
        """Return the signal and the level."""

    @abstractmethod
    def aim(self, times: Times) -> tuple[Times, Times]:
        """Return the factors on the data and on the noise in what the network predicts."""

    @abstractmethod
    def times_at(self, shares: np.ndarray) -> np.ndarray:
        """Return the times at shares from 0 (data) to 1 (noise), as the family spaces even steps."""

    def add_noise(self, clean: np.ndarray, noise: np.ndarray, times: Times) -> np.ndarray:
        signal, level = self.mixture(times)
        return _blend(signal, clean, level, noise)

    def target(self, clean: np.ndarray, noise: np.ndarray, times: Times) -> np.ndarray:
        of_data, of_noise = self.aim(times)
        return _blend(of_data, clean, of_noise, noise)

    def to_clean(self, noisy: np.ndarray, prediction: np.ndarray, times: Times) -> np.ndarray:
        (signal, level), (of_data, of_noise) = self.mixture(times), self.aim(times)
        determinant = of_noise * signal - of_data * level
        return _blend(of_noise / determinant, noisy, -level / determinant, prediction[:, : noisy.shape[1]])

    def to_flow(self, noisy: np.ndarray, prediction: np.ndarray, times: Times) -> np.ndarray:
        """Return data minus noise, as the network sees them."""
        (signal, level), (of_data, of_noise) = self.mixture(times), self.aim(times)
        determinant = of_noise * signal - of_data * level
        on_noisy, on_prediction = (of_noise + of_data) / determinant, -(signal + level) / determinant
        return _blend(on_noisy, noisy, on_prediction, prediction[:, : noisy.shape[1]])


class RectifiedFlow(Process):
    """A straight path to noise at time 1000. The network predicts data minus noise."""

    shift: float

    def __init__(self, shift: float = 1.0) -> None:
        self.shift = shift

    def mixture(self, times: Times) -> tuple[Times, Times]:
        level = times / END_TIME
        return 1 - level, level

    def aim(self, times: Times) -> tuple[Times, Times]:
        return 1.0, -1.0

    def times_at(self, shares: np.ndarray) -> np.ndarray:
        return shift_times(END_TIME * shares, self.shift)


class VariancePreserving(Process):
    """`kept` is the data's share of the variance at each whole timestep, and `final` its share at a negative one."""

    def __init__(self, kept: np.ndarray, predicts: Literal["noise", "velocity"], final: float = 1.0) -> None:
        self.signals, self.predicts, self.final = np.sqrt(np.asarray(kept, np.float64)), predicts, final

    def mixture(self, times: Times) -> tuple[Times, Times]:
        signal = np.interp(times, np.arange(len(self.signals)), self.signals, left=self.final**0.5)
        return signal, np.sqrt(1 - signal**2)

    def aim(self, times: Times) -> tuple[Times, Times]:
        if self.predicts == "noise":
            return 0.0, 1.0
        signal, level = self.mixture(times)
        return -level, signal

    def times_at(self, shares: np.ndarray) -> np.ndarray:
        return shares * (len(self.signals) - 1)
