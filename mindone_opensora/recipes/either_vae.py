"""For jobs that take Open-Sora 1.2's VAE or a per-frame VAE by itself."""

from functools import cached_property
from typing import Any

from mindone_opensora.backend import kernels
from mindone_opensora.base.errors import UserError
from mindone_opensora.models.vae.codec import FrameCodec
from mindone_opensora.models.vae.spatial import SpatialConfig
from mindone_opensora.recipes import loading
from mindone_opensora.recipes.encoders import VideoEncoder
from mindone_opensora.weights.identify import identify
from mindone_opensora.weights.released import SPATIAL_VAE


class EitherVae(VideoEncoder):
    """`codec` exists only if `is_temporal`; `frames` always does."""

    @cached_property
    def is_temporal(self) -> bool:
        return self.is_random or identify(self.weights)[0] != SPATIAL_VAE

    @cached_property
    def architecture(self) -> Any:
        return super().architecture if self.is_temporal else loading.architecture_of(self.weights, SPATIAL_VAE)

    @property
    def spatial(self) -> SpatialConfig:
        return self.architecture.vae_2d if self.is_temporal else self.architecture

    def check_size(self, height: int, width: int, least: int = 1) -> None:
        """`least` is the smallest side that the caller can use, of what the decoder gives back."""
        needed = -(-least // self.spatial.downscale) * self.spatial.downscale
        if min(height, width) < needed:
            raise UserError(f"image_size {height}x{width} is too small.", f"Use sides of at least {needed}.")

    @cached_property
    def frames(self) -> FrameCodec:
        if self.is_temporal:
            return self.codec
        kernel_set = kernels.select(self.title, self.precision, self.fused_attention)
        return FrameCodec(self.load(kernel_set.within(kernels.Bounds(self.frames_per_call))), self.frames_per_call)
