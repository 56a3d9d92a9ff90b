"""Open-Sora 1.1's process: the network predicts the noise, and where the variance lies between its two bounds."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindone_opensora.families.opensora.denoiser import DenoisingLoss
from mindone_opensora.modeling.diffusion import Predict, Step, where_frames

TRAINING_STEPS = 1000


def kept_variance() -> np.ndarray:
    """The data's share of the variance at each training step."""
    return np.cumprod(1 - np.linspace(1e-4, 0.02, TRAINING_STEPS))


def kept_timesteps(steps: int) -> np.ndarray:
    """Summed step by step, since a product rounds some halves the other way than upstream does."""
    return np.round(np.cumsum([0.0] + [(TRAINING_STEPS - 1) / (steps - 1)] * (steps - 1))).astype(np.int64)


class Schedule(NamedTuple):
    """A value for each kept step. They are fp32, as the released weights were trained with its rounding."""

    signal: np.ndarray  # the square root of the running product of 1 - beta
    noise: np.ndarray
    noise_to_signal: np.ndarray
    clean_weight: np.ndarray  # of the clean latents in the posterior's mean
    noisy_weight: np.ndarray
    least_log_variance: np.ndarray
    most_log_variance: np.ndarray

    @classmethod
    def of(cls, steps: int) -> "Schedule":
        exact = kept_variance()[kept_timesteps(steps)]
        beta = (1 - exact / np.append(1, exact[:-1])).astype(np.float32)
        left = np.cumprod(1 - beta, dtype=np.float64).astype(np.float32)
        before = np.append(np.float32(1), left[:-1])
        variance = (beta * (1 - before) / (1 - left))[1:]
        weights = beta * np.sqrt(before) / (1 - left), (1 - before) * np.sqrt(1 - beta) / (1 - left)
        levels = np.sqrt(left), np.sqrt(1 - left), np.sqrt(1 / left - 1)
        return cls(*levels, *weights, np.log(np.append(variance[0], variance)), np.log(beta))


def _normal_cdf(x: Tensor) -> Tensor:
    """The CPU's own tanh is too coarse in the tails, where the logarithm magnifies it."""
    tanh = 2 * ops.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)) - 1
    return 0.5 * (1 + tanh)


def log_likelihood(x: Tensor, mean: Tensor, log_variance: Tensor) -> Tensor:
    """Of 8-bit pixels in -1..1. Upstream applies it to latents, at the last of the 1000 steps."""
    sharpness = ops.exp(-0.5 * log_variance)
    above, below = _normal_cdf((x - mean + 1 / 255) * sharpness), _normal_cdf((x - mean - 1 / 255) * sharpness)
    mass = ops.select(x < -0.999, above, ops.select(x > 0.999, 1 - below, above - below))
    return ops.log(ops.clamp(mass, min=1e-12))


class VarianceLoss(DenoisingLoss):
    """The batch's loss; then the means of its two terms, followed by each sample's terms.

    Conditioning frames enter with the noise of step 0. The variational bound trains the variance alone.
    """

    details = ("mse", "vb")

    def __init__(self, denoiser: nn.Cell) -> None:
        super().__init__(denoiser)
        schedule = Schedule.of(TRAINING_STEPS)
        self.table = Tensor(np.stack(schedule, 1).reshape(TRAINING_STEPS, -1, 1, 1, 1))
        self.first_signal, self.first_noise = float(schedule.signal[0]), float(schedule.noise[0])
        self.columns, self.halves = ops.Split(1, len(schedule)), ops.Split(1, 2)

    def construct(
        self,
        latents: Tensor,
        noise: Tensor,
        timestep: Tensor,
        y: Tensor,
        mask: Tensor,
        x_mask: Tensor,
        dropped: Tensor,
        *sizes: Tensor,
    ) -> tuple[Tensor, Tensor]:
        row = self.columns(ops.gather(self.table, timestep.astype(ms.int32), 0))
        signal, level, ratio, clean_weight, noisy_weight, least, most = row
        scored = x_mask.reshape(x_mask.shape[0], 1, -1, 1, 1)
        noisy = signal * latents + level * noise
        given = noisy * scored + (self.first_signal * latents + self.first_noise * noise) * (1 - scored)
        predicted, share = self.halves(self.output(given, timestep, (y, mask, dropped), x_mask, sizes))
        mse = self.by_sample((noise - predicted) * (noise - predicted), x_mask)

        estimate = noisy / signal - ratio * ops.stop_gradient(predicted)
        log_variance = 0.5 * ((1 + share) * most + (1 - share) * least)
        gap = clean_weight * (latents - estimate)
        divergence = log_variance - least - 1 + ops.exp(least - log_variance) + gap * gap * ops.exp(-log_variance)
        last = -log_likelihood(latents, clean_weight * estimate + noisy_weight * noisy, log_variance)
        bound = ops.select(timestep == 0, self.by_sample(last, x_mask), self.by_sample(0.5 * divergence, x_mask))
        bound = bound / math.log(2)
        return (mse + bound).mean(), ops.cat((mse.mean().reshape(1), bound.mean().reshape(1), mse, bound))


def steps(
    predict: Predict,
    latents: np.ndarray,
    count: int,
    edit_ratios: np.ndarray,
    edit_noise: Callable[[int], np.ndarray],
    step_noise: Callable[[int], np.ndarray] | None,
) -> Iterator[Step]:
    """Respaced ancestral sampling; without `step_noise`, DDIM.

    A frame whose edit ratio [B, T] is below 1 holds a clean reference, and joins in for that share of the steps.
    As upstream, it counts as clean in the step that noises it, and even at 0 it goes through the last step.
    """
    schedule, times = Schedule.of(count), kept_timesteps(count)
    joins_at = (edit_ratios.astype(np.float32) * np.float32(count)).astype(np.int64)
    for index, k in enumerate(reversed(range(count))):
        signal, level, ratio, clean_weight, noisy_weight, least, most = (column[k] for column in schedule)
        if (joins_at == k).any():
            latents = where_frames(joins_at == k, signal * latents + level * edit_noise(index), latents)
        output = predict(latents, np.full(len(latents), times[k], np.float32), joins_at > k)
        noise, share = np.split(output, 2, axis=1)
        moved = estimate = latents / signal - ratio * noise
        if k and step_noise:
            deviation = np.exp(((1 + share) * most + (1 - share) * least) / 4)
            moved = clean_weight * estimate + noisy_weight * latents + deviation * step_noise(index)
        elif k:
            moved = schedule.signal[k - 1] * estimate + schedule.noise[k - 1] * noise
        step = Step(latents, joins_at > k, where_frames(joins_at >= k, moved, latents))
        latents = step.latents
        yield step


def step_weights(count: int) -> np.ndarray:
    """How far an error in each step's prediction moves the clean latents that DDIM is heading for."""
    return np.diff(Schedule.of(count).noise_to_signal, prepend=0)[::-1]
