"""Open-Sora-Plan v1.2's CausalVAE. Its norms span the clip, so despite the name it looks ahead."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import mindspore as ms
from mindspore import Tensor, nn, ops

from mindone_opensora.backend.kernels import Kernels
from mindone_opensora.families.causal_vae.blocks import BLOCKS, GROUPS, RECOMPUTED, RepeatingConv, norm, pointwise
from mindone_opensora.layers.linear import Whole

Convolution = Literal["Conv2d", "CausalConv3d"]
Residual = Literal["ResnetBlock2D", "ResnetBlock3D"]
Down = Literal["", "Downsample", "Spatial2xTime2x3DDownsample"]
Up = Literal["", "SpatialUpsample2x", "Spatial2xTime2x3DUpsample"]
_HALVE: Down = "Spatial2xTime2x3DDownsample"
_DOUBLE: Up = "Spatial2xTime2x3DUpsample"
_MOST_BLOCKS, _MOST_CHANNELS = 100, 1 << 16  # a damaged config must not exhaust the memory


@dataclass(frozen=True)
class CausalVAEConfig:
    """The defaults are v1.2. Lists go by level, from the finest, in the decoder too."""

    kind: ClassVar[str] = "CausalVAEModel"

    hidden_size: int = 128
    hidden_size_mult: tuple[int, ...] = (1, 2, 4, 4)
    num_res_blocks: int = 2
    z_channels: int = 4
    embed_dim: int = 4
    use_quant_layer: bool = True
    encoder_conv_in: Convolution = "Conv2d"
    encoder_resnet_blocks: tuple[Residual, ...] = ("ResnetBlock2D", "ResnetBlock2D", "ResnetBlock3D", "ResnetBlock3D")
    encoder_spatial_downsample: tuple[Down, ...] = ("Downsample", _HALVE, _HALVE, "")
    encoder_mid_resnet: Residual = "ResnetBlock3D"
    encoder_conv_out: Convolution = "CausalConv3d"
    decoder_conv_in: Convolution = "CausalConv3d"
    decoder_mid_resnet: Residual = "ResnetBlock3D"
    decoder_resnet_blocks: tuple[Residual, ...] = ("ResnetBlock3D",) * 4
    decoder_spatial_upsample: tuple[Up, ...] = ("", "SpatialUpsample2x", _DOUBLE, _DOUBLE)
    # Each of these has one supported value. They are fields so that any other is refused.
    double_z: Literal[True] = True
    dropout: float = 0.0
    attn_resolutions: tuple[()] = ()
    encoder_attention: Literal["AttnBlock3DFix"] = "AttnBlock3DFix"
    decoder_attention: Literal["AttnBlock3DFix"] = "AttnBlock3DFix"
    encoder_temporal_downsample: tuple[Literal[""], ...] = ("",) * 4
    decoder_temporal_upsample: tuple[Literal[""], ...] = ("",) * 4
    decoder_conv_out: Literal["CausalConv3d"] = "CausalConv3d"
    q_conv: Literal["CausalConv3d"] = "CausalConv3d"

    def __post_init__(self) -> None:
        down, up = self.encoder_spatial_downsample, self.decoder_spatial_upsample
        by_level = (self.encoder_resnet_blocks, self.decoder_resnet_blocks, down, up)
        if not self.widths or any(len(names) != len(self.widths) for names in by_level):
            raise ValueError("each list of blocks needs one entry for each entry of hidden_size_mult")
        if not all(0 < size <= _MOST_CHANNELS for size in (*self.widths, self.z_channels, self.embed_dim)):
            raise ValueError(f"widths, z_channels and embed_dim must be from 1 to {_MOST_CHANNELS}")
        if self.hidden_size % GROUPS:
            raise ValueError(f"hidden_size must be a multiple of {GROUPS}")
        if not 0 < self.num_res_blocks * len(self.widths) <= _MOST_BLOCKS:
            raise ValueError(f"num_res_blocks must give from 1 to {_MOST_BLOCKS} blocks")
        if (down.count(""), down.count(_HALVE)) != (up.count(""), up.count(_DOUBLE)):
            raise ValueError("decoder_spatial_upsample must undo encoder_spatial_downsample")
        if self.dropout:
            raise ValueError("dropout must be 0")

    @property
    def widths(self) -> list[int]:
        return [self.hidden_size * multiplier for multiplier in self.hidden_size_mult]

    @property
    def latent_channels(self) -> int:
        return self.embed_dim if self.use_quant_layer else self.z_channels

    @property
    def downscale(self) -> int:
        return int(2 ** sum(map(bool, self.encoder_spatial_downsample)))

    @property
    def time_downscale(self) -> int:
        return int(2 ** self.encoder_spatial_downsample.count(_HALVE))

    def latent_size(self, frames: int, height: int, width: int) -> tuple[int, int, int]:
        return (frames - 1) // self.time_downscale + 1, height // self.downscale, width // self.downscale

    def whole_length(self, frames: int) -> int:
        """The least length from `frames` up that the decoder can give."""
        return frames + (1 - frames) % self.time_downscale


PRESETS = {
    "full": CausalVAEConfig(),
    # With 32 channels each norm's group would be one channel, which loses a clip's colour.
    "tiny": CausalVAEConfig(
        hidden_size=64,
        hidden_size_mult=(1, 1, 1),
        num_res_blocks=1,
        encoder_resnet_blocks=("ResnetBlock2D", "ResnetBlock2D", "ResnetBlock3D"),
        encoder_spatial_downsample=(_HALVE, _HALVE, ""),
        decoder_resnet_blocks=("ResnetBlock2D", "ResnetBlock2D", "ResnetBlock3D"),
        decoder_spatial_upsample=("", _DOUBLE, _DOUBLE),
    ),
}


class _Level(nn.Cell):
    def __init__(self, widths: list[int], unit: str, down: str, up: str, kernels: Kernels) -> None:
        super().__init__()
        width = widths[-1]
        self.block = nn.SequentialCell([BLOCKS[unit](inputs, width, kernels) for inputs in widths[:-1]])
        self.downsample = BLOCKS[down](width, width, kernels) if down else Whole()
        self.upsample = BLOCKS[up](width, width, kernels) if up else Whole()

    def construct(self, x: Tensor) -> Tensor:
        return self.upsample(self.downsample(self.block(x)))


class _Middle(nn.Cell):
    def __init__(self, width: int, unit: str, attention: str, kernels: Kernels) -> None:
        super().__init__()
        self.block_1 = BLOCKS[unit](width, width, kernels)
        self.attn_1 = BLOCKS[attention](width, width, kernels)
        self.block_2 = BLOCKS[unit](width, width, kernels)

    def construct(self, x: Tensor) -> Tensor:
        return self.block_2(self.attn_1(self.block_1(x)))


class Encoder(nn.Cell):
    def __init__(self, config: CausalVAEConfig, kernels: Kernels) -> None:
        super().__init__()
        widths = config.widths
        inputs = [config.hidden_size, *widths[:-1]]
        levels = zip(inputs, widths, config.encoder_resnet_blocks, config.encoder_spatial_downsample, strict=True)
        self.conv_in = BLOCKS[config.encoder_conv_in](3, config.hidden_size, kernels)
        self.down = nn.SequentialCell(
            [
                _Level([first] + [width] * config.num_res_blocks, unit, down, "", kernels)
                for first, width, unit, down in levels
            ]
        )
        self.mid = _Middle(widths[-1], config.encoder_mid_resnet, config.encoder_attention, kernels)
        self.norm_out = norm(widths[-1], kernels)
        self.conv_out = BLOCKS[config.encoder_conv_out](widths[-1], 2 * config.z_channels, kernels)

    def construct(self, x: Tensor) -> Tensor:
        return self.conv_out(ops.silu(self.norm_out(self.mid(self.down(self.conv_in(x))))))


class Decoder(nn.Cell):
    """`construct` stops before `conv_out`, whose input the adversarial loss needs."""

    def __init__(self, config: CausalVAEConfig, kernels: Kernels) -> None:
        super().__init__()
        widths = config.widths
        inputs = [*widths[1:], widths[-1]]
        levels = zip(inputs, widths, config.decoder_resnet_blocks, config.decoder_spatial_upsample, strict=True)
        self.conv_in = BLOCKS[config.decoder_conv_in](config.z_channels, widths[-1], kernels)
        self.mid = _Middle(widths[-1], config.decoder_mid_resnet, config.decoder_attention, kernels)
        self.up = nn.CellList(
            [
                _Level([first] + [width] * (config.num_res_blocks + 1), unit, "", up, kernels)
                for first, width, unit, up in levels
            ]
        )
        self.norm_out = norm(widths[0], kernels)
        self.conv_out = RepeatingConv(widths[0], 3, kernels)

    def construct(self, z: Tensor) -> Tensor:
        x = self.mid(self.conv_in(z))
        for level in range(len(self.up) - 1, -1, -1):
            x = self.up[level](x)
        return ops.silu(self.norm_out(x))


class CausalVAE(nn.Cell):
    """Video [B, 3, T, H, W] to unscaled moments, and latents back to video. Both take and give fp32."""

    config_class = CausalVAEConfig

    def __init__(self, config: CausalVAEConfig, kernels: Kernels) -> None:
        super().__init__()
        self.config = config
        self.compute_dtype = kernels.dtype
        self.encoder = Encoder(config, kernels)
        self.decoder = Decoder(config, kernels)
        inner, outer, projects = config.z_channels, config.embed_dim, config.use_quant_layer
        self.quant_conv = pointwise(2 * inner, 2 * outer, kernels) if projects else Whole()
        self.post_quant_conv = pointwise(outer, inner, kernels) if projects else Whole()

    def encode(self, x: Tensor) -> Tensor:
        return self.quant_conv(self.encoder(x.astype(self.compute_dtype))).astype(ms.float32)

    def last_features(self, z: Tensor) -> Tensor:
        return self.decoder(self.post_quant_conv(z.astype(self.compute_dtype)))

    def pixels(self, last_features: Tensor) -> Tensor:
        return self.decoder.conv_out(last_features).astype(ms.float32)

    def decode(self, z: Tensor) -> Tensor:
        return self.pixels(self.last_features(z))

    def units(self) -> list[nn.Cell]:
        """The units of recomputation."""
        return [cell for _, cell in self.cells_and_names() if isinstance(cell, RECOMPUTED)]
