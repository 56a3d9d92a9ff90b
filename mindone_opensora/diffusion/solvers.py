"""Rectified flow. Time 0 is data and time 1000 is noise; the network predicts data minus noise."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from statistics import NormalDist

import numpy as np
from mindspore import Tensor

from mindone_opensora.diffusion.process import Process
from mindone_opensora.modeling.diffusion import Predict, Step, where_frames

END_TIME = 1000.0


def shift_times(times: np.ndarray, ratio: float | np.ndarray) -> np.ndarray:
    share = np.asarray(times, np.float64) / END_TIME
    return np.minimum(END_TIME * ratio * share / (1 + (ratio - 1) * share), END_TIME).astype(np.float32)


def flow_process(ratio: float = 1.0) -> Process:
    return Process(lambda shares: shift_times(END_TIME * shares, ratio), _mixture, "flow", ratio)


def _mixture(time: float) -> tuple[float, float]:
    return 1 - time / END_TIME, time / END_TIME


def draw_times(rng: np.random.Generator, count: int, method: str, loc: float = 0.0, scale: float = 1.0) -> np.ndarray:
    """Draw one time for each sample, before the shift."""
    if method == "logit-normal":
        return END_TIME / (1 + np.exp(-rng.normal(loc, scale, count)))
    if method == "discrete-uniform":
        return rng.integers(0, int(END_TIME), count).astype(np.float64)
    return END_TIME * rng.random(count)


def draw_times_between(
    rng: np.random.Generator, count: int, span: tuple[float, float], logit: tuple[float, float] | None
) -> np.ndarray:
    """Draw from the part in `span` of a logit-normal distribution of this mean and deviation, or of a uniform one."""
    if logit is None:
        return rng.uniform(*span, count)
    normal = NormalDist(*logit)
    ends = [normal.cdf(math.log(time / (END_TIME - time))) if 0 < time < END_TIME else time / END_TIME for time in span]
    logits = [normal.inv_cdf(share) for share in np.clip(rng.uniform(ends[0], ends[1], count), 1e-12, 1 - 1e-12)]
    return np.clip(END_TIME / (1 + np.exp(-np.array(logits))), *span)


def add_noise(
    clean: Tensor | np.ndarray, noise: Tensor | np.ndarray, times: Tensor | np.ndarray
) -> Tensor | np.ndarray:
    """`times` is [B] or, for each frame, [B, T]."""
    share = times.reshape(times.shape[0], 1, -1, 1, 1) / END_TIME
    return (1 - share) * clean + share * noise


def sampling_times(steps: int, ratios: np.ndarray, discrete: bool = False) -> np.ndarray:
    """Return [steps + 1, B], from noise down to 0. `ratios` holds each sample's shift; 1 is none."""
    times = END_TIME * (1 - np.arange(steps + 1) / steps)
    return shift_times((np.round(times) if discrete else times)[:, None], np.asarray(ratios)[None])


def euler_steps(
    predict: Predict,
    latents: np.ndarray,
    times: np.ndarray,
    edit_ratios: np.ndarray,
    step_noise: Callable[[int], np.ndarray],
) -> Iterator[Step]:
    """Follow the velocity, which is the first channels of the prediction, from noise to data.

    A frame whose edit ratio [B, T] is below 1 holds a clean reference. It is noised and joins in once the time
    has fallen to that share of 1000, so at 0 it comes out unchanged.
    """
    active = edit_ratios == 1
    for index, (now, later) in enumerate(pairwise(times)):
        due = edit_ratios * END_TIME >= now[:, None]
        if (joining := due & ~active).any():
            latents = where_frames(joining, add_noise(latents, step_noise(index), now), latents)
        active = active | due
        velocity = predict(latents, now, active)[:, : latents.shape[1]]
        moved = latents + velocity * ((now - later) / END_TIME).reshape(-1, 1, 1, 1, 1)
        step = Step(latents, active, where_frames(active, moved, latents))
        latents = step.latents
        yield step
