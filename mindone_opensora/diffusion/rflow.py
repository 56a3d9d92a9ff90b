"""Rectified flow. Time 0 is data and time 1000 is noise; the network predicts data minus noise."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from mindspore import Tensor, nn, ops

from mindone_opensora.backend.graph import Batch, Field, Graph, to_array

END_TIME = 1000.0
_CHUNK, _CHUNK_LATENTS = 17, 5
Velocity = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def shift_ratio(frames: int, height: float, width: float, scale: float = 1.0) -> float:
    """How much more noise a clip of this many pixels needs than a 512 x 512 image.

    Upstream counts 5 latent frames for each whole chunk of 17, which is 0 for a shorter clip and makes every time
    0 or NaN. Such a clip counts its true latent frames here; from 17 frames up nothing changes.
    """
    latent_frames = frames // _CHUNK * _CHUNK_LATENTS or -(-frames // 4)
    return float(scale * np.sqrt(height * width * latent_frames) / 512)


def shift_times(times: np.ndarray, ratio: float | np.ndarray) -> np.ndarray:
    share = np.asarray(times, np.float64) / END_TIME
    return np.minimum(END_TIME * ratio * share / (1 + (ratio - 1) * share), END_TIME).astype(np.float32)


def draw_times(rng: np.random.Generator, count: int, method: str, loc: float = 0.0, scale: float = 1.0) -> np.ndarray:
    """One time for each sample, before the shift."""
    if method == "logit-normal":
        return END_TIME / (1 + np.exp(-rng.normal(loc, scale, count)))
    if method == "discrete-uniform":
        return rng.integers(0, int(END_TIME), count).astype(np.float64)
    return END_TIME * rng.random(count)


def add_noise(
    clean: Tensor | np.ndarray, noise: Tensor | np.ndarray, times: Tensor | np.ndarray
) -> Tensor | np.ndarray:
    """`times` is [B] or, for each frame, [B, T]."""
    share = times.reshape(times.shape[0], 1, -1, 1, 1) / END_TIME
    return (1 - share) * clean + share * noise


def condition_fields(caption_channels: int) -> tuple[Field, ...]:
    return (
        Field("timestep", "float32", ("B",)),
        Field("y", "float32", ("B", 1, "L", caption_channels)),
        Field("mask", "float32", ("B", "L")),
        Field("x_mask", "float32", ("B", "T")),
        *(Field(name, "float32", ("B",)) for name in ("fps", "height", "width")),
    )


class _Velocity(nn.Cell):
    def __init__(self, denoiser: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.denoiser = denoiser
        self.channels, self.frames_per_token = denoiser.in_channels, denoiser.patch[0]

    def velocity(
        self, x: Tensor, timestep: Tensor, y: Tensor, mask: Tensor, x_mask: Tensor, sizes: tuple[Tensor, ...]
    ) -> Tensor:
        if self.frames_per_token > 1:
            x_mask = x_mask[:, :: self.frames_per_token]
        return self.denoiser(x, timestep, y, mask, x_mask, sizes[0], sizes[1], sizes[2])[:, : self.channels]


class FlowLoss(_Velocity):
    """The batch's loss and each sample's. Frames that `x_mask` marks with 0 enter clean and are not scored."""

    def fields(self) -> tuple[Field, ...]:
        config = self.denoiser.config
        latent = ("B", config.in_channels, "T", "H", "W")
        drawn = (Field("latents", "float32", latent), Field("noise", "float32", latent))
        return (*drawn, *condition_fields(config.caption_channels), Field("dropped", "float32", ("B",)))

    def construct(
        self,
        latents: Tensor,
        noise: Tensor,
        timestep: Tensor,
        y: Tensor,
        mask: Tensor,
        x_mask: Tensor,
        fps: Tensor,
        height: Tensor,
        width: Tensor,
        dropped: Tensor,
    ) -> tuple[Tensor, Tensor]:
        noisy = add_noise(latents, noise, timestep.expand_dims(1) * x_mask)
        y = self.denoiser.y_embedder.blank(y, dropped)
        error = self.velocity(noisy, timestep, y, mask, x_mask, (fps, height, width)) - (latents - noise)
        by_frame = (error * error).mean((1, 3, 4))
        by_sample = (by_frame * x_mask).sum(1) / x_mask.sum(1)
        return by_sample.mean(), by_sample


class GuidedVelocity(_Velocity):
    """Classifier-free guidance. The null caption keeps its prompt's mask, as in training."""

    def fields(self) -> tuple[Field, ...]:
        config = self.denoiser.config
        latents = Field("latents", "float32", ("B", config.in_channels, "T", "H", "W"))
        return (latents, *condition_fields(config.caption_channels), Field("guidance", "float32", ()))

    def construct(
        self,
        latents: Tensor,
        timestep: Tensor,
        y: Tensor,
        mask: Tensor,
        x_mask: Tensor,
        fps: Tensor,
        height: Tensor,
        width: Tensor,
        guidance: Tensor,
    ) -> Tensor:
        captions = ops.cat((y, self.denoiser.y_embedder.blank(y, ops.ones_like(timestep))))
        twice = ops.cat((latents, latents)), ops.cat((timestep, timestep)), ops.cat((x_mask, x_mask))
        both = self.velocity(twice[0], twice[1], captions, mask, twice[2], (fps, height, width))
        prompted, blank = ops.Split(0, 2)(both)
        return blank + guidance * (prompted - blank)


def guided(graph: Graph, conditions: Batch, guidance: float) -> Velocity:
    """Bind a graph of `GuidedVelocity` to the captions and sizes of one batch."""
    fixed = {**conditions, "guidance": np.array(guidance)}
    return lambda latents, now, active: to_array(
        graph({**fixed, "latents": latents, "timestep": now, "x_mask": active})
    )


def sampling_times(steps: int, ratios: np.ndarray, discrete: bool = False) -> np.ndarray:
    """[steps + 1, B], from noise down to 0. `ratios` holds each sample's shift; 1 is none."""
    times = END_TIME * (1 - np.arange(steps + 1) / steps)
    return shift_times((np.round(times) if discrete else times)[:, None], np.asarray(ratios)[None])


class EulerStep(NamedTuple):
    model_input: np.ndarray
    active: np.ndarray
    latents: np.ndarray


def euler_steps(
    velocity: Velocity,
    latents: np.ndarray,
    times: np.ndarray,
    edit_ratios: np.ndarray,
    step_noise: Callable[[int], np.ndarray],
) -> Iterator[EulerStep]:
    """Follow `velocity(latents, times, active frames)` from noise to data.

    A frame whose edit ratio [B, T] is below 1 holds a clean reference. It is noised and joins in once the time
    has fallen to that share of 1000, so at 0 it comes out unchanged.
    """
    active = edit_ratios == 1
    for index, (now, later) in enumerate(pairwise(times)):
        due = edit_ratios * END_TIME >= now[:, None]
        if (joining := due & ~active).any():
            latents = np.where(joining[:, None, :, None, None], add_noise(latents, step_noise(index), now), latents)
        active = active | due
        moved = latents + velocity(latents, now, active) * ((now - later) / END_TIME).reshape(-1, 1, 1, 1, 1)
        step = EulerStep(latents, active, np.where(active[:, None, :, None, None], moved, latents))
        latents = step.latents
        yield step
