"""Wan's two VAEs, 2.1 and 2.2, under diffusers' names. Each half works on a chunk, as `InChunks` calls it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from typing import ClassVar

import numpy as np
from mindspore import Tensor, nn, ops

from mindone_opensora.backend.kernels import Kernels
from mindone_opensora.families.wan import releases
from mindone_opensora.families.wan.vae_layers import (
    Caches,
    CausalConv,
    ChannelNorm,
    Downsampler,
    FoldedMean,
    FrameAttention,
    Residual,
    Slots,
    UnfoldedRepeat,
    Upsampler,
)
from mindone_opensora.layers.conv import Conv
from mindone_opensora.modeling.autoencoder import LatentSpace
from mindone_opensora.modeling.loading import parse_architecture

Crops = tuple[tuple[int, int], ...]  # columns to drop on the left and the right, before each level and at the end


@dataclass(frozen=True)
class WanVAEConfig(LatentSpace):
    kind: ClassVar[str] = "AutoencoderKLWan"

    base_dim: int
    decoder_base_dim: int
    z_dim: int
    dim_mult: tuple[int, ...]
    num_res_blocks: int
    temperal_downsample: tuple[bool, ...]
    is_residual: bool
    in_channels: int
    out_channels: int
    patch_size: int | None
    latents_mean: tuple[float, ...]
    latents_std: tuple[float, ...]

    def __post_init__(self) -> None:
        if 2 ** sum(self.halves_time) != releases.FRAME_STEP or len(self.temperal_downsample) < len(self.dim_mult) - 1:
            raise ValueError("temperal_downsample needs an entry for each level but the last, two of them true")
        if not len(self.latents_mean) == len(self.latents_std) == self.z_dim or 0 in self.latents_std:
            raise ValueError("latents_mean and latents_std need z_dim values each, and no deviation may be 0")
        if not self.in_channels == self.out_channels == 3 * self.patch**2:
            raise ValueError("in_channels and out_channels must hold three colours for each pixel of a patch")

    @property
    def halves_time(self) -> tuple[bool, ...]:
        return self.temperal_downsample[: len(self.dim_mult) - 1]

    @property
    def patch(self) -> int:
        return self.patch_size or 1

    @property
    def channels(self) -> int:
        return self.z_dim

    @property
    def downscale(self) -> int:
        return 2 ** len(self.halves_time) * self.patch

    def latent_frames(self, frames: int) -> int:
        return (frames - 1) // releases.FRAME_STEP + 1

    def crops_for(self, start: int, stop: int, width: int) -> Crops:
        """Return what the decoder may drop if only these columns of the latents are wanted, and no value may change.

        Each convolution spoils one column at a cut, so a level keeps as many more as there are convolutions after it.
        """
        in_a_level = 2 * (self.num_res_blocks + 1)
        margins = [in_a_level + 1]
        for _ in self.halves_time:
            margins.insert(0, in_a_level + math.ceil((margins[0] + 1) / 2))
        scales = [2**level for level in range(len(margins))]
        crops, held, before = [], (0, width), 1
        for margin, scale in zip((*margins, 0), (*scales, scales[-1]), strict=True):
            kept = max(start * scale - margin, 0), min(stop * scale + margin, width * scale)
            crops.append((kept[0] - held[0] * scale // before, held[1] * scale // before - kept[1]))
            held, before = kept, scale
        return tuple(crops)

    def _statistics(self) -> np.ndarray:
        return np.array([self.latents_mean, self.latents_std], np.float32).reshape(2, -1, 1, 1, 1)

    def normalise(self, latents: np.ndarray) -> np.ndarray:
        mean, deviation = self._statistics()
        return (latents - mean) / deviation

    def denormalise(self, latents: np.ndarray) -> np.ndarray:
        mean, deviation = self._statistics()
        return latents * deviation + mean


_TINY = {"base_dim": 8, "decoder_base_dim": 8, "dim_mult": [1, 1, 2, 2], "num_res_blocks": 1, "z_dim": 4}
_TINY |= {"latents_mean": [0.0] * 4, "latents_std": [0.2] * 4}
PRESETS = {
    name: parse_architecture(WanVAEConfig, fields, name)
    for name, fields in {
        "full": releases.VAE_2_1,
        "2.2": releases.VAE_2_2,
        "tiny": releases.VAE_2_1 | _TINY,
        "tiny-2.2": releases.VAE_2_2 | _TINY,
    }.items()
}


def _in_turn(layers: Sequence[nn.Cell], x: Tensor, caches: Caches) -> tuple[Tensor, Caches]:
    kept: Caches = ()
    for layer in layers:
        x, own = layer(x, caches)
        kept += own
    return x, kept


def _residuals(inputs: int, outputs: int, number: int, kernels: Kernels, slots: Slots) -> list[nn.Cell]:
    return [Residual(outputs if index else inputs, outputs, kernels, slots) for index in range(number)]


class _Level(nn.Cell):
    """Residual layers, and a resampler under the one of three names that its VAE has for it."""

    def __init__(self, resnets: list[nn.Cell], name: str, resampler: nn.Cell | None, shortcut: nn.Cell | None) -> None:
        super().__init__()
        self.resnets, self.avg_shortcut = nn.CellList(resnets), shortcut
        self.downsampler = resampler if name == "downsampler" else None
        self.upsampler = resampler if name == "upsampler" else None
        self.upsamplers = nn.CellList([resampler]) if name == "upsamplers" and resampler is not None else None

    def construct(self, x: Tensor, caches: Caches) -> tuple[Tensor, Caches]:
        result, kept = _in_turn(self.resnets, x, caches)
        own: Caches = ()
        if self.downsampler is not None:
            result, own = self.downsampler(result, caches)
        if self.upsampler is not None:
            result, own = self.upsampler(result, caches)
        if self.upsamplers is not None:
            result, own = self.upsamplers[0](result, caches)
        if self.avg_shortcut is not None:
            result = result + self.avg_shortcut(x, not caches)
        return result, kept + own


class _Middle(nn.Cell):
    def __init__(self, channels: int, kernels: Kernels, slots: Slots) -> None:
        super().__init__()
        self.resnets = nn.CellList(_residuals(channels, channels, 2, kernels, slots))
        self.attentions = nn.CellList([FrameAttention(channels, kernels)])

    def construct(self, x: Tensor, caches: Caches) -> tuple[Tensor, Caches]:
        x, first = self.resnets[0](x, caches)
        x, second = self.resnets[1](self.attentions[0](x), caches)
        return x, first + second


class _Encoder(nn.Cell):
    def __init__(self, config: WanVAEConfig, kernels: Kernels) -> None:
        super().__init__()
        slots, widths = count(), [config.base_dim * factor for factor in (1, *config.dim_mult)]
        self.conv_in, blocks = CausalConv(config.in_channels, widths[0], kernels, slots), []
        for (inputs, outputs), in_time in zip(pairwise(widths), (*config.halves_time, None), strict=True):
            resnets = _residuals(inputs, outputs, config.num_res_blocks, kernels, slots)
            resampler = None if in_time is None else Downsampler(outputs, in_time, kernels, slots)
            if config.is_residual:
                shortcut = FoldedMean(inputs, outputs, 2 if in_time else 1, 1 if resampler is None else 2)
                blocks.append(_Level(resnets, "downsampler", resampler, shortcut))
            else:
                blocks += resnets if resampler is None else [*resnets, resampler]
        self.down_blocks, self.mid_block = nn.CellList(blocks), _Middle(widths[-1], kernels, slots)
        self.norm_out, self.conv_out = ChannelNorm(widths[-1]), CausalConv(widths[-1], 2 * config.z_dim, kernels, slots)

    def construct(self, x: Tensor, caches: Caches) -> tuple[Tensor, Caches]:
        x, first = self.conv_in(x, caches)
        x, down = _in_turn(self.down_blocks, x, caches)
        x, middle = self.mid_block(x, caches)
        x, last = self.conv_out(ops.silu(self.norm_out(x)), caches)
        return x, first + down + middle + last


def _cropped(x: Tensor, crop: tuple[int, int]) -> Tensor:
    left, right = crop
    return x[:, :, :, :, left:-right] if right else x[:, :, :, :, left:]


class _Decoder(nn.Cell):
    def __init__(self, config: WanVAEConfig, kernels: Kernels) -> None:
        super().__init__()
        slots, widths = count(), [config.decoder_base_dim * factor for factor in config.dim_mult[::-1]]
        self.conv_in = CausalConv(config.z_dim, widths[0], kernels, slots)
        self.mid_block, inputs, blocks = _Middle(widths[0], kernels, slots), widths[0], []
        for outputs, in_time in zip(widths, (*config.halves_time[::-1], None), strict=True):
            resnets = _residuals(inputs, outputs, config.num_res_blocks + 1, kernels, slots)
            resampler, shortcut = None, None
            passed_on = outputs if config.is_residual else outputs // 2
            if in_time is not None:
                resampler = Upsampler(outputs, passed_on, in_time, kernels, slots)
                shortcut = UnfoldedRepeat(inputs, outputs, 2 if in_time else 1) if config.is_residual else None
            blocks.append(_Level(resnets, "upsampler" if config.is_residual else "upsamplers", resampler, shortcut))
            inputs = passed_on
        self.up_blocks = nn.CellList(blocks)
        self.norm_out = ChannelNorm(widths[-1])
        self.conv_out = CausalConv(widths[-1], config.out_channels, kernels, slots)

    def construct(self, x: Tensor, caches: Caches, crops: Crops) -> tuple[Tensor, Caches]:
        x, kept = self.conv_in(x, caches)
        x, own = self.mid_block(x, caches)
        for index in range(len(self.up_blocks)):
            kept += own
            x, own = self.up_blocks[index](_cropped(x, crops[index]) if crops else x, caches)
        x, last = self.conv_out(ops.silu(self.norm_out(x)), caches)
        return _cropped(x, crops[-1]) if crops else x, kept + own + last


class WanVAE(nn.Cell):
    config_class = WanVAEConfig

    def __init__(self, config: WanVAEConfig, kernels: Kernels, decoding: Kernels | None = None) -> None:
        super().__init__()
        decoding = decoding or kernels
        self.config, self.compute_dtype, self.decoding_dtype = config, kernels.dtype, decoding.dtype
        self.encoder, self.decoder = _Encoder(config, kernels), _Decoder(config, decoding)
        self.quant_conv = Conv(2 * config.z_dim, 2 * config.z_dim, (1, 1, 1), kernels)
        self.post_quant_conv = Conv(config.z_dim, config.z_dim, (1, 1, 1), decoding)


class Half(nn.Cell):
    """The encoder, which gives the mean and the log-variance, or the decoder. Pixels are in patches already."""

    def __init__(self, vae: WanVAE, encodes: bool, crops: Crops = ()) -> None:
        super().__init__(auto_prefix=False)
        self.half: nn.Cell = vae.encoder if encodes else vae.decoder
        self.conv = vae.quant_conv if encodes else vae.post_quant_conv
        self.encodes, self.crops = encodes, crops
        self.compute_dtype = vae.compute_dtype if encodes else vae.decoding_dtype

    def construct(self, x: Tensor, *caches: Tensor) -> tuple[Tensor, ...]:
        x = x.astype(self.compute_dtype)
        result, kept = self.half(x, caches) if self.encodes else self.half(self.conv(x), caches, self.crops)
        return (self.conv(result) if self.encodes else result,) + kept
