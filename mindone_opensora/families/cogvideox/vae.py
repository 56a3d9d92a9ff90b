"""CogVideoX's causal 3D autoencoder. Each half takes one batch of frames; `CogVideoXCodec` runs whole clips."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindone_opensora.backend.kernels import Kernels
from mindone_opensora.layers.conv import Conv
from mindone_opensora.layers.embeddings import MAX_POSITIONS
from mindone_opensora.layers.norm import GroupNorm
from mindone_opensora.modeling.autoencoder import LatentSpace

EPS = 1e-6
TIME_LEVELS = 2  # the first levels of each half also halve or double the frames
CACHED_FRAMES = 2
Caches = tuple[Tensor, ...]


@dataclass(frozen=True)
class CogVideoXVAEConfig(LatentSpace):
    """Diffusers' fields and defaults, which are the 2b model's. The sample size, in pixels, is twice a tile's."""

    kind: ClassVar[str] = "AutoencoderKLCogVideoX"

    in_channels: int = 3
    out_channels: int = 3
    latent_channels: int = 16
    block_out_channels: tuple[int, ...] = (128, 256, 256, 512)
    layers_per_block: int = 3
    norm_num_groups: int = 32
    norm_eps: float = EPS
    sample_height: int = 480
    sample_width: int = 720
    scaling_factor: float = 1.15258426
    invert_scale_latents: bool = False
    # No released model varies these. They are fields so that a config that does is refused.
    temporal_compression_ratio: Literal[4] = 4
    act_fn: Literal["silu"] = "silu"
    use_quant_conv: Literal[False] = False
    use_post_quant_conv: Literal[False] = False

    def __post_init__(self) -> None:
        widths, groups = self.block_out_channels, self.norm_num_groups
        if len(widths) <= TIME_LEVELS:
            raise ValueError(f"block_out_channels needs at least {TIME_LEVELS + 1} entries")
        if min(self.latent_channels, self.layers_per_block, groups, *widths, self.scaling_factor) <= 0:
            raise ValueError("every size, and scaling_factor, must be above 0")
        if any(width % groups for width in widths):
            raise ValueError(f"block_out_channels {list(widths)} must be multiples of norm_num_groups {groups}")

    @property
    def channels(self) -> int:
        return self.latent_channels

    @property
    def downscale(self) -> int:
        return int(2 ** (len(self.block_out_channels) - 1))

    def latent_frames(self, frames: int) -> int:
        """For 8N + 1 frames."""
        return (frames - 1) // self.temporal_compression_ratio + 1

    def normalise(self, latents: np.ndarray) -> np.ndarray:
        return latents * np.float32(self.scaling_factor)

    def image_scale(self, sampling: bool) -> float:
        """The factor on a conditioning image's latents. Upstream's trainer ignores `invert_scale_latents`."""
        return 1 / self.scaling_factor if sampling and self.invert_scale_latents else self.scaling_factor


PRESETS = {
    "full": CogVideoXVAEConfig(),
    "tiny": CogVideoXVAEConfig(3, 3, 4, (8, 8, 16, 16), layers_per_block=1, norm_num_groups=4),
}


class _CachedConv(nn.Cell):
    """A 3x3x3 kernel that sees the end of the previous batch of frames or, with no caches, copies of the first."""

    def __init__(self, inputs: int, outputs: int, kernels: Kernels) -> None:
        super().__init__()
        self.conv = Conv(inputs, outputs, (3, 3, 3), kernels, padding=((0, 0), (1, 1), (1, 1)))

    def construct(self, x: Tensor, old: Caches, new: Caches) -> tuple[Tensor, Caches]:
        """`new` holds a cache for each convolution that has run, so its length is this one's place in `old`."""
        x = ops.cat(((old[len(new)],) if old else (x[:, :, :1],) * CACHED_FRAMES) + (x,), 2)
        cache = x[:, :, -CACHED_FRAMES:]
        # Cut now, or every layer's whole input may be kept until the graph ends.
        return self.conv(ops.depend(x, cache)), new + (cache,)


class _Pointwise(nn.Cell):
    def __init__(self, inputs: int, outputs: int, kernels: Kernels) -> None:
        super().__init__()
        self.conv = Conv(inputs, outputs, (1, 1, 1), kernels)

    def construct(self, x: Tensor) -> Tensor:
        return self.conv(x)


class _FrameConv(Conv):
    """A 3x3 kernel, stored as 2D and run as 3D so that the frames need no transposing."""

    def __init__(self, width: int, stride: int, sides: tuple[int, int], kernels: Kernels) -> None:
        super().__init__(width, width, (3, 3), kernels)
        self.convolve = kernels.convolution(width, (1, 3, 3), (1, stride, stride), ((0, 0), sides, sides))

    def construct(self, x: Tensor) -> Tensor:
        return self.convolve(x, self.fetch(self.weight).expand_dims(2), self.bias)


class _PlainNorm(GroupNorm):
    def construct(self, x: Tensor, guide: None) -> Tensor:  # type: ignore[override]
        return super().construct(x)


class _GuidedNorm(nn.Cell):
    """The decoder's norm, scaled and shifted by `guide`: the latents at the size of `x`."""

    def __init__(self, width: int, config: CogVideoXVAEConfig, kernels: Kernels) -> None:
        super().__init__()
        self.norm_layer = GroupNorm(config.norm_num_groups, width, kernels, EPS)
        self.conv_y = _Pointwise(config.latent_channels, width, kernels)
        self.conv_b = _Pointwise(config.latent_channels, width, kernels)

    def construct(self, x: Tensor, guide: Tensor) -> Tensor:
        guide = ops.depend(guide, x)  # or both convolutions run for all layers at once
        return self.norm_layer(x) * self.conv_y(guide) + self.conv_b(guide)


class _Residual(nn.Cell):
    def __init__(self, inputs: int, outputs: int, norm: Callable[[int], nn.Cell], kernels: Kernels) -> None:
        super().__init__()
        self.norm1, self.conv1 = norm(inputs), _CachedConv(inputs, outputs, kernels)
        self.norm2, self.conv2 = norm(outputs), _CachedConv(outputs, outputs, kernels)
        self.conv_shortcut = Conv(inputs, outputs, (1, 1, 1), kernels) if inputs != outputs else None

    def construct(self, x: Tensor, guide: Tensor | None, old: Caches, new: Caches) -> tuple[Tensor, Caches]:
        y, new = self.conv1(ops.silu(self.norm1(x, guide)), old, new)
        y, new = self.conv2(ops.silu(self.norm2(y, guide)), old, new)
        return y + (x if self.conv_shortcut is None else self.conv_shortcut(x)), new


class _Level(nn.Cell):
    """Residual blocks. Its owner adds the resampler, under the name that the checkpoints use."""

    def __init__(self, inputs: int, outputs: int, count: int, norm: Callable[[int], nn.Cell], kernels: Kernels) -> None:
        super().__init__()
        widths = [inputs] + [outputs] * (count - 1)
        self.resnets = nn.CellList([_Residual(width, outputs, norm, kernels) for width in widths])

    def construct(self, x: Tensor, guide: Tensor | None, old: Caches, new: Caches) -> tuple[Tensor, Caches]:
        for block in self.resnets:
            x, new = block(x, guide, old, new)
        return x, new


class _Shrink(nn.Cell):
    def __init__(self, width: int, in_time: bool, kernels: Kernels) -> None:
        super().__init__()
        self.conv = _FrameConv(width, 2, (0, 1), kernels)
        self.in_time = in_time
        self.indices = Tensor(np.arange(MAX_POSITIONS, dtype=np.int32))

    def construct(self, x: Tensor) -> Tensor:
        if self.in_time:  # of an odd number of frames, the first is paired with itself
            frames = x.shape[2]
            seconds = self.indices[1 - frames % 2 : frames : 2]
            x = (ops.gather(x, ops.maximum(seconds - 1, 0), 2) + ops.gather(x, seconds, 2)) * 0.5
        return self.conv(x)


class _Grow(nn.Cell):
    def __init__(self, width: int, in_time: bool, kernels: Kernels) -> None:
        super().__init__()
        self.conv = _FrameConv(width, 1, (1, 1), kernels)
        self.in_time = in_time
        self.twice = Tensor(np.arange(MAX_POSITIONS, dtype=np.int32) // 2)
        self.upsample = kernels.upsample

    def repeated(self, x: Tensor) -> Tensor:
        batch, channels, frames, height, width = x.shape
        if self.in_time:  # of an odd number of frames, the first is not repeated
            x = ops.gather(x, self.twice[frames % 2 : 2 * frames], 2)
        return self.upsample(x.reshape(batch, -1, height, width)).reshape(batch, channels, -1, 2 * height, 2 * width)

    def construct(self, x: Tensor, guide: Tensor) -> tuple[Tensor, Tensor]:
        return self.conv(self.repeated(x)), self.repeated(guide)


def _levels(
    widths: tuple[int, ...], count: int, norm: Callable[[int], nn.Cell], resampler: Any, name: str, kernels: Kernels
) -> nn.CellList:
    levels = []
    for index, width in enumerate(widths):
        levels.append(_Level(widths[max(index - 1, 0)], width, count, norm, kernels))
        if index < len(widths) - 1:
            setattr(levels[-1], name, nn.CellList([resampler(width, index < TIME_LEVELS, kernels)]))
    return nn.CellList(levels)


class Encoder(nn.Cell):
    def __init__(self, config: CogVideoXVAEConfig, kernels: Kernels) -> None:
        super().__init__()
        widths, groups = config.block_out_channels, config.norm_num_groups

        def norm(width: int) -> nn.Cell:
            return _PlainNorm(groups, width, kernels, config.norm_eps)

        self.compute_dtype = kernels.dtype
        self.conv_in = _CachedConv(config.in_channels, widths[0], kernels)
        self.down_blocks = _levels(widths, config.layers_per_block, norm, _Shrink, "downsamplers", kernels)
        self.mid_block = _Level(widths[-1], widths[-1], 2, norm, kernels)
        self.norm_out = GroupNorm(groups, widths[-1], kernels, EPS)
        self.conv_out = _CachedConv(widths[-1], 2 * config.latent_channels, kernels)

    def construct(self, x: Tensor, *old: Tensor) -> Caches:
        """Pixels in [-1, 1] to the mean and the unclamped log-variance, followed by the next batch's caches."""
        x, new = self.conv_in(x.astype(self.compute_dtype), old, ())
        for index in range(len(self.down_blocks)):
            x, new = self.down_blocks[index](x, None, old, new)
            if index < len(self.down_blocks) - 1:
                x = self.down_blocks[index].downsamplers[0](x)
        x, new = self.mid_block(x, None, old, new)
        x, new = self.conv_out(ops.silu(self.norm_out(x)), old, new)
        return (x.astype(ms.float32),) + new


class Decoder(nn.Cell):
    def __init__(self, config: CogVideoXVAEConfig, kernels: Kernels) -> None:
        super().__init__()
        widths = config.block_out_channels[::-1]

        def norm(width: int) -> nn.Cell:
            return _GuidedNorm(width, config, kernels)

        self.compute_dtype = kernels.dtype
        self.conv_in = _CachedConv(config.latent_channels, widths[0], kernels)
        self.mid_block = _Level(widths[0], widths[0], 2, norm, kernels)
        self.up_blocks = _levels(widths, config.layers_per_block + 1, norm, _Grow, "upsamplers", kernels)
        self.norm_out = norm(widths[-1])
        self.conv_out = _CachedConv(widths[-1], config.out_channels, kernels)

    def construct(self, z: Tensor, *old: Tensor) -> Caches:
        """Unscaled latents to pixels, followed by the next batch's caches."""
        guide = z.astype(self.compute_dtype)
        x, new = self.conv_in(guide, old, ())
        x, new = self.mid_block(x, guide, old, new)
        for index in range(len(self.up_blocks)):
            x, new = self.up_blocks[index](x, guide, old, new)
            if index < len(self.up_blocks) - 1:
                x, guide = self.up_blocks[index].upsamplers[0](x, guide)
        x, new = self.conv_out(ops.silu(self.norm_out(x, guide)), old, new)
        return (x.astype(ms.float32),) + new


class CogVideoXVAE(nn.Cell):
    """Tensors are [B, C, T, H, W]. Its norms span a batch of frames, so the batches are part of the function."""

    config_class = CogVideoXVAEConfig

    def __init__(self, config: CogVideoXVAEConfig, kernels: Kernels) -> None:
        super().__init__()
        self.config = config
        self.encoder = Encoder(config, kernels)
        self.decoder = Decoder(config, kernels)
