"""UniPC of order 2 for rectified flow (Zhao et al., arXiv 2302.04867), in the variant that the paper calls B2.

It works on estimates of the clean latents. Each step first corrects the step before it, with the newest estimate, and
so costs no further evaluation.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mindone_opensora.diffusion.solvers import END_TIME
from mindone_opensora.modeling.diffusion import Predict, Step, where_frames


class _Point(NamedTuple):
    sigma: float
    latents: np.ndarray
    clean: np.ndarray  # the network's estimate


def _log_ratio(sigma: float) -> float:
    return math.log((1 - sigma) / sigma)


def _move(start: _Point, sigma: float, clean: np.ndarray) -> np.ndarray:
    """Solve the flow exactly, as if the estimate stayed at `clean` all the way."""
    kept = sigma / start.sigma
    return kept * start.latents + (1 - kept) * clean


def _trend(earlier: _Point, start: _Point, sigma: float) -> tuple[np.ndarray, float]:
    """Return how the estimate would change over the step if it went on as before, and where the earlier point lies."""
    place = (_log_ratio(earlier.sigma) - _log_ratio(start.sigma)) / (_log_ratio(sigma) - _log_ratio(start.sigma))
    return (earlier.clean - start.clean) / place, place


def _predicted(history: list[_Point], sigma: float) -> np.ndarray:
    start = history[-1]
    if len(history) == 1 or sigma == 0:
        return _move(start, sigma, start.clean)
    return _move(start, sigma, start.clean + 0.5 * _trend(history[0], start, sigma)[0])


def _corrected(history: list[_Point], sigma: float, clean: np.ndarray) -> np.ndarray:
    start = history[-1]
    change = clean - start.clean
    if len(history) == 1:
        return _move(start, sigma, start.clean + 0.5 * change)
    trend, place = _trend(history[0], start, sigma)
    step = _log_ratio(start.sigma) - _log_ratio(sigma)
    growth = math.expm1(step)
    remainder = growth / step - 1
    first_moment, second_moment = remainder / growth, (2 * remainder / step - 1) / growth
    on_trend = (first_moment - second_moment) / (1 - place)
    return _move(start, sigma, start.clean + on_trend * trend + (first_moment - on_trend) * change)


def unipc_steps(predict: Predict, latents: np.ndarray, times: np.ndarray, active: np.ndarray) -> Iterator[Step]:
    """`times` [steps + 1] fall from below 1000 to 0. Only the frames that `active` [B, T] marks are denoised."""
    sigmas: list[float] = (times / END_TIME).tolist()
    history: list[_Point] = []
    for time, sigma, later in zip(times, sigmas, sigmas[1:], strict=False):
        clean = latents + sigma * predict(latents, np.full(len(latents), time), active)
        here = _corrected(history, sigma, clean) if history else latents
        history = [*history[-1:], _Point(sigma, here, clean)]
        step = Step(latents, active, where_frames(active, _predicted(history, later), latents))
        latents = step.latents
        yield step
