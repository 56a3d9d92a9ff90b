"""The layers of Wan's VAEs, on one chunk [1, C, T, H, W] of one clip.

A `Causal` layer takes the caches of all layers from the chunk before, and gives its result and its own new caches. For
the first chunk, which is frame 0 alone, there are none.
"""

from collections.abc import Iterator

import mindspore as ms
from mindspore import Tensor, nn, ops

from mindone_opensora.backend.kernels import Kernels
from mindone_opensora.encoders.vae_blocks import as_frames, as_video
from mindone_opensora.layers.conv import Conv
from mindone_opensora.layers.linear import Whole
from mindone_opensora.layers.parameter import ONES, parameter

Caches = tuple[Tensor, ...]
Slots = Iterator[int]  # numbers the caches, in the order in which the layers run
_UNPADDED = (0, 0)


class ChannelNorm(nn.Cell):
    """RMS norm along the channels, in fp32."""

    def __init__(self, channels: int, axes: int = 3) -> None:
        super().__init__()
        self.gamma = parameter((channels, *[1] * axes), ms.float32, ONES)
        self.floor = 1e-24 / channels

    def construct(self, x: Tensor) -> Tensor:
        wide = x.astype(ms.float32)
        return (wide * ops.rsqrt((wide * wide).mean(1, True) + self.floor) * self.gamma).astype(x.dtype)


def _two_blank_frames(x: Tensor) -> Tensor:
    return ops.zeros((1, x.shape[1], 2, x.shape[3], x.shape[4]), x.dtype)


class CausalConv(Conv):
    """Over three frames. Zeros stand before the first."""

    def __init__(self, inputs: int, outputs: int, kernels: Kernels, slots: Slots, side: int = 3) -> None:
        sides = (side // 2, side // 2)
        super().__init__(inputs, outputs, (3, side, side), kernels, padding=(_UNPADDED, sides, sides))
        self.slot = next(slots)

    def construct(self, x: Tensor, caches: Caches) -> tuple[Tensor, Caches]:  # type: ignore[override]
        joined = ops.cat((caches[self.slot] if caches else _two_blank_frames(x), x), 2)
        # A slice is a view, and would keep the whole chunk in memory.
        return self.convolve(joined, self.weight, self.bias), (joined[:, :, -2:] * 1,)


class Residual(nn.Cell):
    def __init__(self, inputs: int, outputs: int, kernels: Kernels, slots: Slots) -> None:
        super().__init__()
        self.norm1, self.conv1 = ChannelNorm(inputs), CausalConv(inputs, outputs, kernels, slots)
        self.norm2, self.conv2 = ChannelNorm(outputs), CausalConv(outputs, outputs, kernels, slots)
        self.conv_shortcut = Conv(inputs, outputs, (1, 1, 1), kernels) if inputs != outputs else Whole()

    def construct(self, x: Tensor, caches: Caches) -> tuple[Tensor, Caches]:
        inner, first = self.conv1(ops.silu(self.norm1(x)), caches)
        inner, second = self.conv2(ops.silu(self.norm2(inner)), caches)
        return self.conv_shortcut(x) + inner, first + second


class FrameAttention(nn.Cell):
    """One head, among the sites of each frame."""

    def __init__(self, channels: int, kernels: Kernels) -> None:
        super().__init__()
        self.norm, self.channels = ChannelNorm(channels, axes=2), channels
        self.to_qkv = Conv(channels, 3 * channels, (1, 1), kernels)
        self.proj = Conv(channels, channels, (1, 1), kernels)
        self.attend, self.thirds = kernels.attention(channels, 1), ops.Split(2, 3)

    def construct(self, x: Tensor) -> Tensor:
        frames = as_frames(x)
        stacked = self.to_qkv(self.norm(frames)).reshape(frames.shape[0], 3, self.channels, -1)
        query, key, value = self.thirds(stacked.transpose(0, 3, 1, 2))
        mixed = self.attend(query, key, value, None).transpose(0, 2, 3, 1).reshape(frames.shape)
        return x + as_video(self.proj(mixed), 1)


class Downsampler(nn.Cell):
    """Halves the sides, and with `in_time` the frames after the first."""

    def __init__(self, channels: int, in_time: bool, kernels: Kernels, slots: Slots) -> None:
        super().__init__()
        self.resample = nn.SequentialCell(
            [Whole(), Conv(channels, channels, (3, 3), kernels, (2, 2), ((0, 1), (0, 1)))]
        )
        self.time_conv = Conv(channels, channels, (3, 1, 1), kernels, (2, 1, 1), (_UNPADDED,) * 3) if in_time else None
        self.slot = next(slots) if in_time else 0

    def construct(self, x: Tensor, caches: Caches) -> tuple[Tensor, Caches]:
        x = as_video(self.resample(as_frames(x)), 1)
        if self.time_conv is None:
            return x, ()
        last = x[:, :, -1:].reshape(1, x.shape[1], 1, x.shape[3], x.shape[4]) * 1
        return self.time_conv(ops.cat((caches[self.slot], x), 2)) if caches else x, (last,)


class _Double(nn.Cell):
    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.upsample = kernels.upsample

    def construct(self, frames: Tensor) -> Tensor:
        return self.upsample(frames)


class Upsampler(nn.Cell):
    """Doubles the sides, and with `in_time` the frames after the first."""

    def __init__(self, inputs: int, outputs: int, in_time: bool, kernels: Kernels, slots: Slots) -> None:
        super().__init__()
        self.resample = nn.SequentialCell([_Double(kernels), Conv(inputs, outputs, (3, 3), kernels)])
        self.time_conv = CausalConv(inputs, 2 * inputs, kernels, slots, side=1) if in_time else None

    def construct(self, x: Tensor, caches: Caches) -> tuple[Tensor, Caches]:
        _, channels, _, height, width = x.shape
        kept: Caches = ()
        if self.time_conv is not None and caches:
            pairs, kept = self.time_conv(x, caches)
            frames = as_frames(pairs).reshape(-1, channels, height, width)
        else:
            frames = as_frames(x)
            if self.time_conv is not None:
                kept = (_two_blank_frames(x),)
        return as_video(self.resample(frames), 1), kept


class FoldedMean(nn.Cell):
    """VAE 2.2's shortcut on the way down: pixels become channels, of which groups are averaged."""

    def __init__(self, inputs: int, outputs: int, frames: int, side: int) -> None:
        super().__init__()
        self.inputs, self.outputs, self.frames, self.side = inputs, outputs, frames, side
        self.group = inputs * frames * side**2 // outputs

    def construct(self, x: Tensor, is_first: bool) -> Tensor:
        if is_first and self.frames == 2:
            x = ops.cat((x * 0, x), 2)
        height, width = x.shape[3] // self.side, x.shape[4] // self.side
        x = x.reshape(-1, height, self.side, width, self.side).transpose(0, 2, 4, 1, 3)
        x = x.reshape(self.inputs, -1, self.frames * self.side**2, height * width).transpose(0, 2, 1, 3)
        return x.reshape(self.outputs, self.group, -1).mean(1).reshape(1, self.outputs, -1, height, width)


class UnfoldedRepeat(nn.Cell):
    """VAE 2.2's shortcut on the way up: channels are repeated, and become pixels."""

    def __init__(self, inputs: int, outputs: int, frames: int) -> None:
        super().__init__()
        self.inputs, self.outputs, self.frames = inputs, outputs, frames
        self.repeats = outputs * frames * 4 // inputs

    def construct(self, x: Tensor, is_first: bool) -> Tensor:
        height, width = x.shape[3:]
        x = ops.cat((x.reshape(self.inputs, 1, -1),) * self.repeats, 1)
        x = x.reshape(self.outputs, 4 * self.frames, -1, height * width).transpose(0, 2, 1, 3)
        x = x.reshape(-1, 2, 2, height, width).transpose(0, 3, 1, 4, 2)
        x = x.reshape(1, self.outputs, -1, 2 * height, 2 * width)
        return x[:, :, self.frames - 1 :] if is_first else x
