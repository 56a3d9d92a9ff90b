"""The per-frame autoencoder of Stable Diffusion, in the layout of diffusers' AutoencoderKL."""

from dataclasses import dataclass
from typing import ClassVar

import mindspore as ms
from mindspore import Tensor, lazy_inline, nn, ops

from mindone_opensora.backend.kernels import Kernels
from mindone_opensora.encoders.vae_blocks import ResidualUnit
from mindone_opensora.layers.conv import Conv
from mindone_opensora.layers.linear import Linear
from mindone_opensora.layers.norm import GroupNorm

EPS = 1e-6


@dataclass(frozen=True)
class SpatialConfig:
    kind: ClassVar[str] = "AutoencoderKL"

    in_channels: int = 3
    out_channels: int = 3
    latent_channels: int = 4
    block_out_channels: tuple[int, ...] = (128, 256, 512, 512)
    layers_per_block: int = 2
    norm_num_groups: int = 32

    def __post_init__(self) -> None:
        if self.norm_num_groups < 1 or any(width % self.norm_num_groups for width in self.block_out_channels):
            raise ValueError(f"block_out_channels must be multiples of norm_num_groups {self.norm_num_groups}")

    @property
    def downscale(self) -> int:
        return int(2 ** (len(self.block_out_channels) - 1))


PRESETS = {
    "full": SpatialConfig(),
    "tiny": SpatialConfig(block_out_channels=(8, 16, 16, 32), layers_per_block=1, norm_num_groups=4),
}


class _Unit(ResidualUnit):
    def __init__(self, inputs: int, outputs: int, groups: int, kernels: Kernels) -> None:
        super().__init__()
        self.norm1 = GroupNorm(groups, inputs, kernels, EPS)
        self.conv1 = Conv(inputs, outputs, (3, 3), kernels)
        self.norm2 = GroupNorm(groups, outputs, kernels, EPS)
        self.conv2 = Conv(outputs, outputs, (3, 3), kernels)
        self.conv_shortcut = Conv(inputs, outputs, (1, 1), kernels) if inputs != outputs else None

    def construct(self, x: Tensor) -> Tensor:
        return self.branch(x) + (x if self.conv_shortcut is None else self.conv_shortcut(x))


class _PixelAttention(nn.Cell):
    def __init__(self, channels: int, groups: int, kernels: Kernels) -> None:
        super().__init__()
        self.channels = channels
        self.group_norm = GroupNorm(groups, channels, kernels, EPS)
        self.to_q = Linear(channels, channels, kernels)
        self.to_k = Linear(channels, channels, kernels)
        self.to_v = Linear(channels, channels, kernels)
        self.to_out = nn.SequentialCell([Linear(channels, channels, kernels)])
        self.attend = kernels.attention(channels, kernels.bounds.frames)

    def construct(self, x: Tensor) -> Tensor:
        batch = x.shape[0]
        pixels = self.group_norm(x).transpose(0, 2, 3, 1).reshape(batch, -1, 1, self.channels)
        mixed = self.to_out(self.attend(self.to_q(pixels), self.to_k(pixels), self.to_v(pixels), None))
        return x + mixed.reshape(batch, x.shape[2], x.shape[3], self.channels).transpose(0, 3, 1, 2)


class _Middle(nn.Cell):
    def __init__(self, channels: int, groups: int, kernels: Kernels) -> None:
        super().__init__()
        self.attentions = nn.CellList([_PixelAttention(channels, groups, kernels)])
        self.resnets = nn.CellList([_Unit(channels, channels, groups, kernels) for _ in range(2)])

    def construct(self, x: Tensor) -> Tensor:
        return self.resnets[1](self.attentions[0](self.resnets[0](x)))


class _Downsample(nn.Cell):
    def __init__(self, channels: int, kernels: Kernels) -> None:
        super().__init__()
        self.conv = Conv(channels, channels, (3, 3), kernels, stride=(2, 2), padding=((0, 1), (0, 1)))

    def construct(self, x: Tensor) -> Tensor:
        return self.conv(x)


class _Upsample(nn.Cell):
    def __init__(self, channels: int, kernels: Kernels) -> None:
        super().__init__()
        self.conv = Conv(channels, channels, (3, 3), kernels)
        self.double = kernels.upsample

    def construct(self, x: Tensor) -> Tensor:
        return self.conv(self.double(x))


class _Level(nn.Cell):
    """Residual units, then at most one change of size."""

    def __init__(self, inputs: int, outputs: int, units: int, groups: int, resize: str, kernels: Kernels) -> None:
        super().__init__()
        widths = [inputs] + [outputs] * (units - 1)
        self.resnets = nn.SequentialCell([_Unit(width, outputs, groups, kernels) for width in widths])
        self.downsamplers = nn.SequentialCell([_Downsample(outputs, kernels)] if resize == "down" else [])
        self.upsamplers = nn.SequentialCell([_Upsample(outputs, kernels)] if resize == "up" else [])

    def construct(self, x: Tensor) -> Tensor:
        return self.upsamplers(self.downsamplers(self.resnets(x)))


def _levels(widths: tuple[int, ...], units: int, groups: int, resize: str, kernels: Kernels) -> nn.Cell:
    last = len(widths) - 1
    return nn.SequentialCell(
        [
            _Level(widths[max(level - 1, 0)], width, units, groups, resize if level < last else "", kernels)
            for level, width in enumerate(widths)
        ]
    )


class Encoder(nn.Cell):
    @lazy_inline(policy="front")
    def __init__(self, config: SpatialConfig, kernels: Kernels) -> None:
        super().__init__()
        widths, groups = config.block_out_channels, config.norm_num_groups
        self.conv_in = Conv(config.in_channels, widths[0], (3, 3), kernels)
        self.down_blocks = _levels(widths, config.layers_per_block, groups, "down", kernels)
        self.mid_block = _Middle(widths[-1], groups, kernels)
        self.conv_norm_out = GroupNorm(groups, widths[-1], kernels, EPS)
        self.conv_out = Conv(widths[-1], 2 * config.latent_channels, (3, 3), kernels)

    def construct(self, x: Tensor) -> Tensor:
        return self.conv_out(ops.silu(self.conv_norm_out(self.mid_block(self.down_blocks(self.conv_in(x))))))


class Decoder(nn.Cell):
    @lazy_inline(policy="front")
    def __init__(self, config: SpatialConfig, kernels: Kernels) -> None:
        super().__init__()
        widths, groups = config.block_out_channels[::-1], config.norm_num_groups
        self.conv_in = Conv(config.latent_channels, widths[0], (3, 3), kernels)
        self.mid_block = _Middle(widths[0], groups, kernels)
        self.up_blocks = _levels(widths, config.layers_per_block + 1, groups, "up", kernels)
        self.conv_norm_out = GroupNorm(groups, widths[-1], kernels, EPS)
        self.conv_out = Conv(widths[-1], config.out_channels, (3, 3), kernels)

    def construct(self, z: Tensor) -> Tensor:
        return self.conv_out(ops.silu(self.conv_norm_out(self.up_blocks(self.mid_block(self.conv_in(z))))))


class SpatialVAE(nn.Cell):
    """Pictures [N, C, H, W] to unscaled moments, and latents back to pictures. Both take and give fp32."""

    config_class = SpatialConfig

    def __init__(self, config: SpatialConfig, kernels: Kernels) -> None:
        super().__init__()
        self.config = config
        self.compute_dtype = kernels.dtype
        self.encoder = Encoder(config, kernels)
        self.decoder = Decoder(config, kernels)
        self.quant_conv = Conv(2 * config.latent_channels, 2 * config.latent_channels, (1, 1), kernels)
        self.post_quant_conv = Conv(config.latent_channels, config.latent_channels, (1, 1), kernels)

    def encode(self, x: Tensor) -> Tensor:
        return self.quant_conv(self.encoder(x.astype(self.compute_dtype))).astype(ms.float32)

    def decode(self, z: Tensor) -> Tensor:
        return self.decoder(self.post_quant_conv(z.astype(self.compute_dtype))).astype(ms.float32)
