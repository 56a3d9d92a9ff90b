"""CogVideoX's diffusion: a discrete schedule of velocities, and its two solvers. Latents are [B, C, T, H, W]."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.modeling.diffusion import Predict, Step

# The logarithm of the deviation of the noise on a training image is normal, with this mean and deviation.
IMAGE_NOISE = (-3.0, 0.5)


@dataclass(frozen=True)
class Schedule:
    """The fields of diffusers' scheduler_config.json. The defaults are those of the 5b and 1.5 models."""

    num_train_timesteps: int = 1000
    beta_start: float = 0.00085
    beta_end: float = 0.012
    snr_shift_scale: float = 1.0
    rescale_betas_zero_snr: bool = True
    set_alpha_to_one: bool = True
    timestep_spacing: Literal["trailing", "leading", "linspace"] = "trailing"
    steps_offset: int = 0
    beta_schedule: Literal["scaled_linear"] = "scaled_linear"
    prediction_type: Literal["v_prediction"] = "v_prediction"
    trained_betas: None = None

    def __post_init__(self) -> None:
        if not 0 < self.beta_start <= self.beta_end < 1:
            raise ValueError("beta_start and beta_end must rise, and lie between 0 and 1")
        if self.num_train_timesteps < 2 or not self.snr_shift_scale > 0 or self.steps_offset < 0:
            raise ValueError("num_train_timesteps must be above 1, snr_shift_scale above 0 and steps_offset at least 0")

    @cached_property
    def alphas(self) -> np.ndarray:
        """The data's share of the variance at each timestep, in float64."""
        kept = np.cumprod(1 - np.linspace(self.beta_start**0.5, self.beta_end**0.5, self.num_train_timesteps) ** 2)
        shifted = kept / (self.snr_shift_scale + (1 - self.snr_shift_scale) * kept)
        if not self.rescale_betas_zero_snr:
            return shifted
        signal = np.sqrt(shifted)
        return ((signal - signal[-1]) * signal[0] / (signal[0] - signal[-1])) ** 2

    def timesteps(self, steps: int) -> list[int]:
        """Return them from noise to data."""
        total = self.num_train_timesteps
        if not 1 <= steps <= total:
            raise UserError(f"This schedule cannot take {steps} sampling steps.", f"Use 1 to {total}.")
        if self.timestep_spacing == "trailing":
            stride = total - (total - total / steps)  # rounded as in upstream's `arange`, which decides exact ties
            return [round(total - index * stride) - 1 for index in range(steps)]
        if self.timestep_spacing == "linspace":
            return [round(time) for time in np.linspace(0, total - 1, steps)[::-1]]
        times = [index * (total // steps) + self.steps_offset for index in reversed(range(steps))]
        if times[0] >= total:
            raise UserError(f"steps_offset puts the first of {steps} steps beyond the schedule.", "Use fewer steps.")
        return times


def padded_frames(frames: int, patch_frames: int) -> int:
    """Count the latent frames that the transformer sees. A sampler drops the added ones, which are the first."""
    return frames + -frames % patch_frames


def pad_frames(latents: np.ndarray, patch_frames: int) -> np.ndarray:
    """Repeat the first frame until the frames fill whole patches."""
    added = padded_frames(latents.shape[2], patch_frames) - latents.shape[2]
    return np.pad(latents, ((0, 0), (0, 0), (added, 0), (0, 0), (0, 0)), "edge")


def noisy_images(images: np.ndarray, log_deviation: float, noise: np.ndarray) -> np.ndarray:
    """Return what training encodes in place of images in [-1, 1]. One draw from `IMAGE_NOISE` serves a whole batch."""
    return images + np.float32(math.exp(log_deviation)) * noise


def guidance_weight(scale: float, dynamic: bool, timestep: int, steps: int) -> float:
    """Return the prompt's weight. A scale of 1 or less means no guidance.

    Upstream's dynamic form puts the timestep where the step's index was meant, so it jumps about in [1, 1 + scale].
    """
    if scale <= 1:
        return 1.0
    return 1 + scale * (1 - math.cos(math.pi * ((steps - timestep) / steps) ** 5.0)) / 2 if dynamic else scale


def _levels(schedule: Schedule, steps: int) -> Iterator[tuple[int, float, float, bool]]:
    """Yield each step's timestep, its alpha before and after, and whether it leaves the schedule.

    As upstream, a step goes down by a whole stride, which need not reach the next timestep.
    """
    alphas = schedule.alphas
    for time in schedule.timesteps(steps):
        target = time - schedule.num_train_timesteps // steps
        last = 1.0 if schedule.set_alpha_to_one else alphas[0]
        yield time, float(alphas[time]), float(last if target < 0 else alphas[target]), target < 0


def _all_frames(latents: np.ndarray) -> np.ndarray:
    return np.ones((len(latents), latents.shape[2]), bool)


def _clean(predict: Predict, latents: np.ndarray, time: int, alpha: float) -> np.ndarray:
    velocity = predict(latents, np.full(len(latents), time, np.float32), _all_frames(latents))
    return math.sqrt(alpha) * latents - math.sqrt(1 - alpha) * velocity


def ddim_steps(predict: Predict, latents: np.ndarray, schedule: Schedule, steps: int) -> Iterator[Step]:
    for time, now, later, _ in _levels(schedule, steps):
        kept = math.sqrt((1 - later) / (1 - now))
        clean = _clean(predict, latents, time, now)
        moved = kept * latents + (math.sqrt(later) - kept * math.sqrt(now)) * clean
        yield Step(latents, _all_frames(latents), moved)
        latents = moved


def step_weights(schedule: Schedule, steps: int) -> np.ndarray:
    """Return the factor on the velocity in each step of DDIM."""
    levels = _levels(schedule, steps)
    return np.array([math.sqrt(later * (1 - now)) - math.sqrt(now * (1 - later)) for _, now, later, _ in levels])


def _log_snr(alpha: float) -> float:
    return math.log(alpha / (1 - alpha)) if alpha else -math.inf


def dpm_steps(
    predict: Predict, latents: np.ndarray, schedule: Schedule, steps: int, step_noise: Callable[[int], np.ndarray]
) -> Iterator[Step]:
    """Run the stochastic second-order solver. `step_noise` is given the step's index."""
    previous: tuple[float, np.ndarray] | None = None
    for index, (time, now, later, leaves) in enumerate(_levels(schedule, steps)):
        aim = clean = _clean(predict, latents, time, now)
        if previous is not None and not leaves:
            ratio = (_log_snr(later) - _log_snr(now)) / (_log_snr(now) - _log_snr(previous[0]))
            aim = clean + ratio / 2 * (clean - previous[1])
        previous = now, clean
        decay = now * (1 - later) / (later * (1 - now))
        moved = math.sqrt(decay * (1 - later) / (1 - now)) * latents + math.sqrt(later) * (1 - decay) * aim
        moved = moved + math.sqrt((1 - later) * (1 - decay)) * step_noise(index)
        yield Step(latents, _all_frames(latents), moved)
        latents = moved
