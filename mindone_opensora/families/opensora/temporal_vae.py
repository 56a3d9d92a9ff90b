"""Open-Sora 1.2's causal autoencoder, which shortens per-frame latents in time."""

from dataclasses import dataclass

import mindspore as ms
from mindspore import Tensor, lazy_inline, nn, ops

from mindone_opensora.backend.kernels import Kernels
from mindone_opensora.encoders.vae_blocks import ResidualUnit
from mindone_opensora.layers.conv import CausalConv
from mindone_opensora.layers.linear import Whole
from mindone_opensora.layers.norm import GroupNorm

EPS = 1e-5


@dataclass(frozen=True)
class TemporalConfig:
    """The defaults are the released model."""

    in_out_channels: int = 4
    latent_embed_dim: int = 4
    embed_dim: int = 4
    filters: int = 128
    num_res_blocks: int = 4
    channel_multipliers: tuple[int, ...] = (1, 2, 2, 4)
    temporal_downsample: tuple[bool, ...] = (False, True, True)
    num_groups: int = 32

    def __post_init__(self) -> None:
        if len(self.temporal_downsample) != len(self.channel_multipliers) - 1:
            raise ValueError("temporal_downsample needs one entry fewer than channel_multipliers")
        if self.num_groups < 1 or self.filters % self.num_groups:
            raise ValueError(f"filters {self.filters} must be a multiple of num_groups {self.num_groups}")

    @property
    def downscale(self) -> int:
        return int(2 ** sum(self.temporal_downsample))

    @property
    def widths(self) -> list[int]:
        return [self.filters * multiplier for multiplier in self.channel_multipliers]


class _Unit(ResidualUnit):
    def __init__(self, inputs: int, outputs: int, groups: int, kernels: Kernels) -> None:
        super().__init__()
        self.norm1 = GroupNorm(groups, inputs, kernels, EPS)
        self.conv1 = CausalConv(inputs, outputs, 3, kernels, bias=False)
        self.norm2 = GroupNorm(groups, outputs, kernels, EPS)
        self.conv2 = CausalConv(outputs, outputs, 3, kernels, bias=False)
        self.conv3 = CausalConv(inputs, outputs, 1, kernels, bias=False) if inputs != outputs else None

    def construct(self, x: Tensor) -> Tensor:
        return self.branch(x) + (x if self.conv3 is None else self.conv3(x))


def _units(inputs: int, outputs: int, config: TemporalConfig, kernels: Kernels) -> nn.Cell:
    widths = [inputs] + [outputs] * (config.num_res_blocks - 1)
    return nn.SequentialCell([_Unit(width, outputs, config.num_groups, kernels) for width in widths])


class _Lengthen(CausalConv):
    """Doubles the channels, then deals each pair of them out to two frames."""

    def __init__(self, channels: int, kernels: Kernels) -> None:
        super().__init__(channels, 2 * channels, 3, kernels)
        self.channels = channels

    def construct(self, x: Tensor) -> Tensor:
        batch, _, frames, height, width = x.shape
        pairs = self.conv(x).reshape(batch * self.channels, 2, frames, height * width)
        return pairs.transpose(0, 2, 1, 3).reshape(batch, self.channels, 2 * frames, height, width)


class Encoder(nn.Cell):
    @lazy_inline(policy="front")
    def __init__(self, config: TemporalConfig, kernels: Kernels) -> None:
        super().__init__()
        widths = config.widths
        self.conv_in = CausalConv(config.in_out_channels, config.filters, 3, kernels, bias=False)
        self.block_res_blocks = nn.CellList(
            [_units(*pair, config, kernels) for pair in zip([config.filters, *widths], widths, strict=False)]
        )
        self.conv_blocks = nn.CellList(
            [
                CausalConv(width, width, 3, kernels, time_stride=2) if shortens else Whole()
                for width, shortens in zip(widths, (*config.temporal_downsample, False), strict=True)
            ]
        )
        self.res_blocks = _units(widths[-1], widths[-1], config, kernels)
        self.norm1 = GroupNorm(config.num_groups, widths[-1], kernels, EPS)
        self.conv2 = CausalConv(widths[-1], 2 * config.latent_embed_dim, 1, kernels)

    def construct(self, x: Tensor) -> Tensor:
        x = self.conv_in(x)
        for level in range(len(self.block_res_blocks)):
            x = self.conv_blocks[level](self.block_res_blocks[level](x))
        return self.conv2(ops.silu(self.norm1(self.res_blocks(x))))


class Decoder(nn.Cell):
    """Its lists are indexed by level, as in the checkpoints, and run from the last to the first."""

    @lazy_inline(policy="front")
    def __init__(self, config: TemporalConfig, kernels: Kernels) -> None:
        super().__init__()
        widths = config.widths
        self.conv1 = CausalConv(config.latent_embed_dim, widths[-1], 3, kernels)
        self.res_blocks = _units(widths[-1], widths[-1], config, kernels)
        self.block_res_blocks = nn.CellList(
            [_units(*pair, config, kernels) for pair in zip([*widths[1:], widths[-1]], widths, strict=True)]
        )
        self.conv_blocks = nn.CellList(
            [
                _Lengthen(width, kernels) if lengthens else Whole()
                for width, lengthens in zip(widths[1:], config.temporal_downsample, strict=True)
            ]
        )
        self.norm1 = GroupNorm(config.num_groups, widths[0], kernels, EPS)
        self.conv_out = CausalConv(widths[0], config.in_out_channels, 3, kernels)

    def construct(self, z: Tensor) -> Tensor:
        x = self.res_blocks(self.conv1(z))
        for level in range(len(self.block_res_blocks) - 1, 0, -1):
            x = self.conv_blocks[level - 1](self.block_res_blocks[level](x))
        return self.conv_out(ops.silu(self.norm1(self.block_res_blocks[0](x))))


class TemporalVAE(nn.Cell):
    """[B, C, T, H, W] to moments of a shorter length, and back. Both take and give fp32.

    Its norms span all frames, so the result depends on how a clip is cut into chunks.
    """

    def __init__(self, config: TemporalConfig, kernels: Kernels) -> None:
        super().__init__()
        self.config = config
        self.downscale = config.downscale
        self.compute_dtype = kernels.dtype
        self.pad = kernels.pad
        self.encoder = Encoder(config, kernels)
        self.decoder = Decoder(config, kernels)
        self.quant_conv = CausalConv(2 * config.latent_embed_dim, 2 * config.embed_dim, 1, kernels)
        self.post_quant_conv = CausalConv(config.embed_dim, config.latent_embed_dim, 1, kernels)

    def encode(self, x: Tensor) -> Tensor:
        leading = (self.downscale - x.shape[2] % self.downscale) % self.downscale
        x = self.pad(x, (0, 0, 0, 0, leading, 0))
        return self.quant_conv(self.encoder(x.astype(self.compute_dtype))).astype(ms.float32)

    def decode(self, z: Tensor) -> Tensor:
        """A clip of n frames is the last n of the result; those before it stand for `encode`'s padding."""
        return self.decoder(self.post_quant_conv(z.astype(self.compute_dtype))).astype(ms.float32)
