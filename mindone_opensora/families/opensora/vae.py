"""The Open-Sora 1.2 autoencoder: the per-frame one, then the temporal one on chunks of 17 frames."""

from dataclasses import dataclass, field
from typing import ClassVar

import mindspore as ms
import numpy as np
from mindspore import nn

from mindone_opensora.backend.kernels import Kernels
from mindone_opensora.encoders import spatial_vae
from mindone_opensora.encoders.spatial_vae import SpatialConfig, SpatialVAE
from mindone_opensora.encoders.vae_blocks import ResidualUnit
from mindone_opensora.families.opensora.temporal_vae import TemporalConfig, TemporalVAE
from mindone_opensora.layers.parameter import constant, parameter
from mindone_opensora.modeling.autoencoder import LatentSpace


@dataclass(frozen=True)
class OpenSoraVAEConfig(LatentSpace):
    """The defaults are the released model."""

    kind: ClassVar[str] = "VideoAutoencoderPipeline"

    vae_2d: SpatialConfig = field(default_factory=SpatialConfig)
    vae_temporal: TemporalConfig = field(default_factory=TemporalConfig)
    micro_frame_size: int | None = 17
    shift: tuple[float, ...] = (-0.10, 0.34, 0.27, 0.98)
    scale: tuple[float, ...] = (3.85, 2.32, 2.33, 3.06)

    def __post_init__(self) -> None:
        if not len(self.shift) == len(self.scale) == self.vae_temporal.embed_dim:
            raise ValueError("shift and scale need one value for each latent channel")

    @property
    def channels(self) -> int:
        return self.vae_temporal.embed_dim

    @property
    def downscale(self) -> int:
        return self.vae_2d.downscale

    def chunks(self, frames: int) -> list[int]:
        """The length of each chunk of a clip."""
        size = self.micro_frame_size or frames
        return [min(size, frames - start) for start in range(0, frames, size)]

    def latent_frames(self, frames: int) -> int:
        return sum(-(-length // self.vae_temporal.downscale) for length in self.chunks(frames))

    def frames_of_first(self, count: int, frames: int) -> int:
        """How many of a clip's frames its first `count` latent frames stand for."""
        covered = 0
        for length in self.chunks(frames):
            left_over = max(self.latent_frames(length) - count, 0)
            covered += max(length - left_over * self.vae_temporal.downscale, 0)  # the padding is at a chunk's front
            count = max(count - self.latent_frames(length), 0)
        return covered

    def normalise(self, latents: np.ndarray) -> np.ndarray:
        return (latents - _by_channel(self.shift)) / _by_channel(self.scale)

    def denormalise(self, latents: np.ndarray) -> np.ndarray:
        return latents * _by_channel(self.scale) + _by_channel(self.shift)


def _by_channel(values: tuple[float, ...]) -> np.ndarray:
    return np.array(values, np.float32).reshape(1, -1, 1, 1, 1)


PRESETS = {
    "full": OpenSoraVAEConfig(),
    "tiny": OpenSoraVAEConfig(
        spatial_vae.PRESETS["tiny"],
        TemporalConfig(
            filters=16, num_res_blocks=1, channel_multipliers=(1, 1, 2), temporal_downsample=(True, True), num_groups=4
        ),
        shift=(0.0,) * 4,
        scale=(1.0,) * 4,
    ),
}


class _PerFrame(nn.Cell):
    """Gives the per-frame tensors the prefix that they have in checkpoints."""

    def __init__(self, config: SpatialConfig, kernels: Kernels) -> None:
        super().__init__()
        self.module = SpatialVAE(config, kernels)


class OpenSoraVAE(nn.Cell):
    """The weights of both stages. `VideoCodec` runs them chunk by chunk."""

    config_class = OpenSoraVAEConfig

    def __init__(self, config: OpenSoraVAEConfig, kernels: Kernels) -> None:
        super().__init__()
        self.config = config
        shape = (1, config.vae_temporal.embed_dim, 1, 1, 1)
        self.scale = parameter(shape, ms.float32, constant(_by_channel(config.scale)), trainable=False)
        self.shift = parameter(shape, ms.float32, constant(_by_channel(config.shift)), trainable=False)
        self.spatial_vae = _PerFrame(config.vae_2d, kernels)
        self.temporal_vae = TemporalVAE(config.vae_temporal, kernels)

    def units(self) -> list[nn.Cell]:
        """The units of recomputation."""
        return [cell for _, cell in self.cells_and_names() if isinstance(cell, ResidualUnit)]
