"""The solvers that lead from noise to data. Each serves any family whose process suits it."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mindone_opensora.diffusion.process import END_TIME, Process

Predict = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]  # of latents, times [B] and noisy frames [B, T]


class Problem(NamedTuple):
    """A frame whose edit ratio is below 1 holds a clean reference. It is noised, and joins in for that share."""

    predict: Predict
    process: Process
    latents: np.ndarray
    edit_ratios: np.ndarray  # [B, T]
    noise: Callable[..., np.ndarray]  # new latents, drawn at a position. The positions decide a seed's video.


class Schedule(NamedTuple):
    times: np.ndarray  # at which the network is asked, from noise to data
    ends: np.ndarray  # at which each step arrives
    rounds_down: bool = False  # the times that UniPC tells the network, as diffusers does

    @classmethod
    def through(cls, times: np.ndarray) -> "Schedule":
        return cls(times[:-1], times[1:])

    @classmethod
    def of_levels(cls, sigmas: Sequence[float], end: float = 0.0) -> "Schedule":
        return cls.through(END_TIME * np.array([*sigmas, end]))


class Step(NamedTuple):
    model_input: np.ndarray
    active: np.ndarray  # [B, T]: the frames that were denoised
    latents: np.ndarray


def where_frames(chosen: np.ndarray, these: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.where(chosen[:, None, :, None, None], these, others)


def _single_steps(problem: Problem, schedule: Schedule, renoises: bool) -> Iterator[Step]:
    """For a flow. The schedule may have a column for each sample. A frame at the ratio 0 comes out unchanged."""
    predict, process, latents, edit_ratios, noise = problem
    active, ones = edit_ratios == 1, np.ones(len(latents), np.float32)
    for index, (time, end) in enumerate(zip(schedule.times, schedule.ends, strict=True)):
        now, later = np.float32(time) * ones, np.float32(end) * ones
        due = edit_ratios * END_TIME >= now[:, None]
        if (joining := due & ~active).any():
            latents = where_frames(joining, process.add_noise(latents, noise(0, index), now), latents)
        active = active | due
        velocity = predict(latents, now, active)[:, : latents.shape[1]]
        if renoises:
            moved = process.add_noise(process.to_clean(latents, velocity, now), noise(1, index), later)
        else:
            moved = latents + velocity * ((now - later) / END_TIME).reshape(-1, 1, 1, 1, 1)
        step = Step(latents, active, where_frames(active, moved, latents))
        latents = step.latents
        yield step


def euler(problem: Problem, schedule: Schedule) -> Iterator[Step]:
    return _single_steps(problem, schedule, renoises=False)


def renoise(problem: Problem, schedule: Schedule) -> Iterator[Step]:
    """Each step puts new noise on the estimate of the clean latents."""
    return _single_steps(problem, schedule, renoises=True)


def _kept(process: Process, time: float) -> float:
    """Return the data's share of the variance."""
    return float(process.mixture(time)[0]) ** 2


class Posterior(NamedTuple):
    """The distribution of the latents one step nearer to the data, with a value for each step from data to noise."""

    kept: np.ndarray  # the data's share of the variance before the step
    clean_weight: np.ndarray  # in the mean
    noisy_weight: np.ndarray
    least_log_variance: np.ndarray
    most_log_variance: np.ndarray

    @classmethod
    def of(cls, exact_kept: np.ndarray) -> "Posterior":
        """In fp32, with the rounding of the reference code, which shows in the steps nearest to the data."""
        beta = (1 - exact_kept / np.append(1, exact_kept[:-1])).astype(np.float32)
        kept = np.cumprod(1 - beta, dtype=np.float64).astype(np.float32)
        later = np.append(np.float32(1), kept[:-1])
        variance = (beta * (1 - later) / (1 - kept))[1:]
        return cls(
            kept=kept,
            clean_weight=beta * np.sqrt(later) / (1 - kept),
            noisy_weight=(1 - later) * np.sqrt(1 - beta) / (1 - kept),
            least_log_variance=np.log(np.append(variance[:1], variance)),
            most_log_variance=np.log(beta),
        )


def _ancestral(problem: Problem, schedule: Schedule, posterior: Posterior | None) -> Iterator[Step]:
    """As upstream, a reference counts as clean in the step that noises it, and goes through the last one."""
    predict, process, latents, edit_ratios, noise = problem
    count = len(schedule.times)
    joins_at = (edit_ratios.astype(np.float32) * np.float32(count)).astype(np.int64)
    for index, (time, end) in enumerate(zip(schedule.times, schedule.ends, strict=True)):
        left, now, later = count - 1 - index, _kept(process, time), _kept(process, end)
        if (joining := joins_at == left).any():
            latents = where_frames(joining, process.add_noise(latents, noise(0, index), time), latents)
        prediction = predict(latents, np.full(len(latents), time, np.float32), joins_at > left)
        clean = process.to_clean(latents, prediction, time)
        if posterior and left:
            share = prediction[:, latents.shape[1] :]
            least, most = posterior.least_log_variance[left], posterior.most_log_variance[left]
            mean = posterior.clean_weight[left] * clean + posterior.noisy_weight[left] * latents
            moved = mean + np.exp(((1 + share) * most + (1 - share) * least) / 4) * noise(1, index)
        else:
            stays = math.sqrt((1 - later) / (1 - now))
            moved = stays * latents + (math.sqrt(later) - stays * math.sqrt(now)) * clean
        step = Step(latents, joins_at > left, where_frames(joins_at >= left, moved, latents))
        latents = step.latents
        yield step


def ddim(problem: Problem, schedule: Schedule) -> Iterator[Step]:
    return _ancestral(problem, schedule, None)


def ddpm(problem: Problem, schedule: Schedule) -> Iterator[Step]:
    """For a network whose further channels say where the variance lies between its two bounds."""
    signals = np.asarray(problem.process.mixture(schedule.times[::-1])[0])
    return _ancestral(problem, schedule, Posterior.of(signals**2))


def _log_snr(kept: float) -> float:
    return math.log(kept / (1 - kept)) if kept else -math.inf


def dpm(problem: Problem, schedule: Schedule) -> Iterator[Step]:
    """The stochastic DPM-Solver++ of order 2. It takes no references."""
    predict, process, latents, edit_ratios, noise = problem
    active = edit_ratios == 1
    previous: tuple[float, np.ndarray] | None = None
    for index, (time, end) in enumerate(zip(schedule.times, schedule.ends, strict=True)):
        now, later = _kept(process, time), _kept(process, end)
        prediction = predict(latents, np.full(len(latents), time, np.float32), active)
        aim = clean = process.to_clean(latents, prediction, time)
        if previous is not None and end >= 0:
            ratio = (_log_snr(later) - _log_snr(now)) / (_log_snr(now) - _log_snr(previous[0]))
            aim = clean + ratio / 2 * (clean - previous[1])
        previous = now, clean
        decay = now * (1 - later) / (later * (1 - now))
        moved = math.sqrt(decay * (1 - later) / (1 - now)) * latents + math.sqrt(later) * (1 - decay) * aim
        moved = moved + math.sqrt((1 - later) * (1 - decay)) * noise(index + 1)
        yield Step(latents, active, moved)
        latents = moved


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


def unipc(problem: Problem, schedule: Schedule) -> Iterator[Step]:
    """UniPC of order 2 for a flow (Zhao et al., arXiv 2302.04867), in the variant that the paper calls B2.

    It works on estimates of the clean latents. Each step first corrects the step before it, with the newest estimate,
    and so costs no further evaluation. Its times begin below 1000.
    """
    latents, active = problem.latents, problem.edit_ratios == 1
    history: list[_Point] = []
    for time, end in zip(schedule.times.tolist(), schedule.ends.tolist(), strict=True):
        sigma, told = time / END_TIME, math.floor(time) if schedule.rounds_down else time
        prediction = problem.predict(latents, np.full(len(latents), told, np.float32), active)
        clean = problem.process.to_clean(latents, prediction, time)
        here = _corrected(history, sigma, clean) if history else latents
        history = [*history[-1:], _Point(sigma, here, clean)]
        step = Step(latents, active, where_frames(active, _predicted(history, end / END_TIME), latents))
        latents = step.latents
        yield step


SOLVERS = {"rflow": euler, "euler": euler, "renoise": renoise, "unipc": unipc, "ddim": ddim, "ddpm": ddpm, "dpm": dpm}
