"""CogVideoX's diffusion: a discrete schedule, the loss on predicted velocities, and its two solvers.

Latents are [B, C, T, H, W] and scaled, as everywhere outside the transformer.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from mindspore import Tensor, nn, ops

from mindone_opensora.backend.graph import Batch, Field, Graph, to_array
from mindone_opensora.base.errors import UserError

# The logarithm of the deviation of the noise on a training image is normal, with this mean and deviation.
IMAGE_NOISE = (-3.0, 0.5)
Velocity = Callable[[np.ndarray, int], np.ndarray]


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
        """From noise to data."""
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
    """The latent frames that the transformer sees. A sampler drops the added ones, which are the first."""
    return frames + -frames % patch_frames


def pad_frames(latents: np.ndarray, patch_frames: int) -> np.ndarray:
    """Repeat the first frame until the frames fill whole patches."""
    added = padded_frames(latents.shape[2], patch_frames) - latents.shape[2]
    return np.pad(latents, ((0, 0), (0, 0), (added, 0), (0, 0), (0, 0)), "edge")


def noisy_images(images: np.ndarray, log_deviation: float, noise: np.ndarray) -> np.ndarray:
    """What training encodes in place of images in [-1, 1]. One draw from `IMAGE_NOISE` serves a whole batch."""
    return images + np.float32(math.exp(log_deviation)) * noise


class _Denoising(nn.Cell):
    """The inputs that only some models have come last: the image's latent frame, and the position tables.

    `frames` counts latent frames. It only decides whether a model's learned positions apply.
    """

    def __init__(self, denoiser: nn.Cell, frames: int) -> None:
        super().__init__(auto_prefix=False)
        self.denoiser = denoiser
        config = denoiser.config
        image = Field("image", "float32", ("B", config.out_channels, 1, "H", "W"))
        self._optional = (image,) * config.takes_image + config.table_fields(frames)
        names = [field.name for field in self._optional]
        self.has_image, self.has_positions = "image" in names, "positions" in names
        self.rotation_at = names.index("rotation") if "rotation" in names else None

    def fields_with(self, *own: Field) -> tuple[Field, ...]:
        config = self.denoiser.config
        return (
            Field("latents", "float32", ("B", config.out_channels, "T", "H", "W")),
            Field("timestep", "int32", ("B",)),
            Field("text", "float32", ("B", config.max_text_seq_length, config.text_embed_dim)),
            *own,
            *self._optional,
        )

    def model_input(self, x: Tensor, optional: tuple[Tensor, ...]) -> Tensor:
        if self.has_image:
            x = ops.cat((x, ops.cat((optional[0], ops.zeros_like(x)), 2)[:, :, :-1]), 1)
        return x.transpose(0, 2, 1, 3, 4)

    def velocity(self, model_input: Tensor, timestep: Tensor, text: Tensor, optional: tuple[Tensor, ...]) -> Tensor:
        rotation = None if self.rotation_at is None else optional[self.rotation_at]
        positions = optional[-1] if self.has_positions else None
        return self.denoiser(model_input, text, timestep, rotation, positions).transpose(0, 2, 1, 3, 4)


class VelocityLoss(_Denoising):
    """The batch's loss and each sample's. `latents` are clean, and have been through `pad_frames`.

    Upstream weights the error of the implied clean latents by 1 / (1 - alpha). That equals the plain error of the
    velocity, which loses no digits at small timesteps.
    """

    def __init__(self, denoiser: nn.Cell, frames: int, schedule: Schedule) -> None:
        super().__init__(denoiser, frames)
        self.signal = Tensor(np.sqrt(schedule.alphas).astype(np.float32))
        self.deviation = Tensor(np.sqrt(1 - schedule.alphas).astype(np.float32))

    def fields(self) -> tuple[Field, ...]:
        return self.fields_with(self.fields_with()[0]._replace(name="noise"))

    def construct(
        self, latents: Tensor, timestep: Tensor, text: Tensor, noise: Tensor, *optional: Tensor
    ) -> tuple[Tensor, Tensor]:
        signal = ops.gather(self.signal, timestep, 0).reshape(-1, 1, 1, 1, 1)
        deviation = ops.gather(self.deviation, timestep, 0).reshape(-1, 1, 1, 1, 1)
        noisy = self.model_input(signal * latents + deviation * noise, optional)
        error = self.velocity(noisy, timestep, text, optional) - (signal * noise - deviation * latents)
        by_sample = (error * error).reshape(latents.shape[0], -1).mean(1)
        return by_sample.mean(), by_sample


class Prediction(_Denoising):
    """The velocity without guidance, at half the cost of `GuidedPrediction` with a weight of 1."""

    def fields(self) -> tuple[Field, ...]:
        return self.fields_with()

    def construct(self, latents: Tensor, timestep: Tensor, text: Tensor, *optional: Tensor) -> Tensor:
        return self.velocity(self.model_input(latents, optional), timestep, text, optional)


class GuidedPrediction(_Denoising):
    """Classifier-free guidance against a negative prompt. Both halves see the image."""

    def fields(self) -> tuple[Field, ...]:
        return self.fields_with(self.fields_with()[2]._replace(name="negative"), Field("guidance", "float32", ()))

    def construct(
        self, latents: Tensor, timestep: Tensor, text: Tensor, negative: Tensor, guidance: Tensor, *optional: Tensor
    ) -> Tensor:
        x = self.model_input(latents, optional)
        both = self.velocity(ops.cat((x, x)), ops.cat((timestep, timestep)), ops.cat((text, negative)), optional)
        wanted, unwanted = ops.Split(0, 2)(both)
        return unwanted + guidance * (wanted - unwanted)


def guidance_weight(scale: float, dynamic: bool, timestep: int, steps: int) -> float:
    """A scale of 1 or less means no guidance.

    Upstream's dynamic form puts the timestep where the step's index was meant, so it jumps about in [1, 1 + scale].
    """
    if scale <= 1:
        return 1.0
    return 1 + scale * (1 - math.cos(math.pi * ((steps - timestep) / steps) ** 5.0)) / 2 if dynamic else scale


def guided(graph: Graph, conditions: Batch, scale: float, dynamic: bool, steps: int) -> Velocity:
    """Bind a graph of `GuidedPrediction`, or of `Prediction`, to the texts, image and tables of one batch."""
    if scale > 1 and not isinstance(graph.cell, GuidedPrediction):
        raise ValueError(f"Guidance of {scale} needs a graph of GuidedPrediction.")

    def velocity(latents: np.ndarray, timestep: int) -> np.ndarray:
        weight = np.array(guidance_weight(scale, dynamic, timestep, steps))
        now = np.full(len(latents), timestep)
        return to_array(graph({**conditions, "latents": latents, "timestep": now, "guidance": weight}))

    return velocity


def _levels(schedule: Schedule, steps: int) -> Iterator[tuple[int, float, float, bool]]:
    """Each step's timestep, its alpha before and after, and whether it leaves the schedule.

    As upstream, a step goes down by a whole stride, which need not reach the next timestep.
    """
    alphas = schedule.alphas
    for time in schedule.timesteps(steps):
        target = time - schedule.num_train_timesteps // steps
        last = 1.0 if schedule.set_alpha_to_one else alphas[0]
        yield time, float(alphas[time]), float(last if target < 0 else alphas[target]), target < 0


def _clean(latents: np.ndarray, velocity: np.ndarray, alpha: float) -> np.ndarray:
    return math.sqrt(alpha) * latents - math.sqrt(1 - alpha) * velocity


def ddim_steps(velocity: Velocity, latents: np.ndarray, schedule: Schedule, steps: int) -> Iterator[np.ndarray]:
    """The latents after each step."""
    for time, now, later, _ in _levels(schedule, steps):
        kept = math.sqrt((1 - later) / (1 - now))
        clean = _clean(latents, velocity(latents, time), now)
        latents = kept * latents + (math.sqrt(later) - kept * math.sqrt(now)) * clean
        yield latents


def _log_snr(alpha: float) -> float:
    return math.log(alpha / (1 - alpha)) if alpha else -math.inf


def dpm_steps(
    velocity: Velocity, latents: np.ndarray, schedule: Schedule, steps: int, step_noise: Callable[[int], np.ndarray]
) -> Iterator[np.ndarray]:
    """The latents after each step of the stochastic second-order solver. `step_noise` is given the step's index."""
    previous: tuple[float, np.ndarray] | None = None
    for index, (time, now, later, leaves) in enumerate(_levels(schedule, steps)):
        aim = clean = _clean(latents, velocity(latents, time), now)
        if previous is not None and not leaves:
            ratio = (_log_snr(later) - _log_snr(now)) / (_log_snr(now) - _log_snr(previous[0]))
            aim = clean + ratio / 2 * (clean - previous[1])
        previous = now, clean
        decay = now * (1 - later) / (later * (1 - now))
        latents = math.sqrt(decay * (1 - later) / (1 - now)) * latents + math.sqrt(later) * (1 - decay) * aim
        latents = latents + math.sqrt((1 - later) * (1 - decay)) * step_noise(index)
        yield latents
