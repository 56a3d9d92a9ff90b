"""How a family mixes data with noise, stated so that one solver can serve them all."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np


class Process(NamedTuple):
    """At any time the latents are `signal * data + noise * epsilon`."""

    times: Callable[[np.ndarray], np.ndarray]  # at shares from 0 (data) to 1, as the family spaces its even steps
    mixture: Callable[[float], tuple[float, float]]  # signal and noise at a time
    predicts: Literal["flow", "noise", "velocity"]  # data - epsilon; epsilon; signal * epsilon - noise * data
    shift: float | None = None  # of a flow's times towards noise

    def flow(self, prediction: np.ndarray, latents: np.ndarray, time: float) -> np.ndarray:
        """Return data minus epsilon, as the network sees them."""
        signal, noise = self.mixture(time)
        prediction = prediction[:, : latents.shape[1]]
        if self.predicts == "noise":
            return (latents - (signal + noise) * prediction) / signal
        if self.predicts == "velocity":
            return (signal - noise) * latents - (signal + noise) * prediction
        return prediction


def variance_preserving(kept: np.ndarray, predicts: Literal["noise", "velocity"]) -> Process:
    """`kept` is the data's share of the variance at each whole timestep."""
    signals = np.sqrt(kept)

    def mixture(time: float) -> tuple[float, float]:
        signal = float(np.interp(time, np.arange(len(kept)), signals))
        return signal, (1 - signal**2) ** 0.5

    return Process(lambda shares: shares * (len(kept) - 1), mixture, predicts)
