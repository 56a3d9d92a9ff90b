"""What both of Open-Sora's processes tell the denoiser, and what both samplers give back."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from mindspore import Tensor, nn

from mindone_opensora.backend.graph import Field

Predict = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]  # of latents, times [B] and noisy frames [B, T]


class Step(NamedTuple):
    model_input: np.ndarray
    active: np.ndarray
    latents: np.ndarray


def where_frames(chosen: np.ndarray, these: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.where(chosen[:, None, :, None, None], these, others)


def latent_field(name: str, config: Any) -> Field:
    return Field(name, "float32", ("B", config.in_channels, "T", "H", "W"))


def sample_fields(*names: str) -> tuple[Field, ...]:
    return tuple(Field(name, "float32", ("B",)) for name in names)


def caption_field(config: Any) -> Field:
    return Field("y", "float32", ("B", 1, "L", config.caption_channels))


TEXT_MASK, FRAME_MASK = Field("mask", "float32", ("B", "L")), Field("x_mask", "float32", ("B", "T"))


class DenoisingLoss(nn.Cell):
    """`construct` takes these fields. Frames that `x_mask` marks with 0 are conditions, and are not scored."""

    details: tuple[str, ...] = ()

    def __init__(self, denoiser: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.denoiser = denoiser
        self.channels = denoiser.in_channels

    def fields(self) -> tuple[Field, ...]:
        config = self.denoiser.config
        drawn = (latent_field("latents", config), latent_field("noise", config), *sample_fields("timestep"))
        return (*drawn, caption_field(config), TEXT_MASK, FRAME_MASK, *sample_fields("dropped", *config.size_names))

    def output(
        self, x: Tensor, timestep: Tensor, captions: tuple[Tensor, ...], x_mask: Tensor, sizes: tuple[Tensor, ...]
    ) -> Tensor:
        y, mask, dropped = captions
        y = self.denoiser.y_embedder.blank(y, dropped)
        return self.denoiser.predict(x, timestep, y, mask, self.denoiser.token_frames(x_mask), sizes)

    def by_sample(self, values: Tensor, x_mask: Tensor) -> Tensor:
        return (values.mean((1, 3, 4)) * x_mask).sum(1) / x_mask.sum(1)
