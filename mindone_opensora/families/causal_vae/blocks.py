"""The blocks of Open-Sora-Plan's CausalVAE, under the names that its config.json uses. All take [B, C, T, H, W]."""

from collections.abc import Callable

from mindspore import Tensor, nn, ops

from mindone_opensora.backend.kernels import Kernels
from mindone_opensora.encoders.vae_blocks import ResidualUnit, as_frames, as_video
from mindone_opensora.layers.conv import Conv
from mindone_opensora.layers.norm import GroupNorm
from mindone_opensora.layers.parameter import ZEROS

GROUPS = 32
_FAR_SIDE = (0, 1)  # zeros below and to the right


def norm(channels: int, kernels: Kernels) -> GroupNorm:
    return GroupNorm(GROUPS, channels, kernels, 1e-6)


class RepeatingConv(nn.Cell):
    """Sees copies of the first frame before the clip, and nothing after the current frame."""

    def __init__(
        self, inputs: int, outputs: int, kernels: Kernels, size: tuple[int, int, int] = (3, 3, 3), halves: bool = False
    ) -> None:
        super().__init__()
        sides = _FAR_SIDE if halves else (size[1] // 2,) * 2
        self.copies = size[0] - 1
        stride = (2, 2, 2) if halves else None
        self.conv = Conv(inputs, outputs, size, kernels, stride, ((0, 0), sides, sides), bias_draw=ZEROS)

    def lengthened(self, x: Tensor) -> Tensor:
        return ops.cat((x[:, :, :1],) * self.copies + (x,), 2) if self.copies else x

    def construct(self, x: Tensor) -> Tensor:
        return self.conv(self.lengthened(x))


def pointwise(inputs: int, outputs: int, kernels: Kernels) -> RepeatingConv:
    return RepeatingConv(inputs, outputs, kernels, (1, 1, 1))


class _FrameConv(Conv):
    def __init__(self, inputs: int, outputs: int, kernels: Kernels) -> None:
        super().__init__(inputs, outputs, (3, 3), kernels)

    def construct(self, x: Tensor) -> Tensor:
        return as_video(self.convolve(as_frames(x), self.fetch(self.weight), self.bias), x.shape[0])


class _Residual(ResidualUnit):
    """The norms of a `flat` unit see one frame each; the others span the clip."""

    def __init__(self, inputs: int, outputs: int, kernels: Kernels, flat: bool = False) -> None:
        super().__init__()

        def convolution(channels: int, size: int) -> nn.Cell:
            if flat:
                return Conv(channels, outputs, (size, size), kernels)
            return RepeatingConv(channels, outputs, kernels, (size, size, size))

        self.flat = flat
        self.norm1 = norm(inputs, kernels)
        self.conv1 = convolution(inputs, 3)
        self.norm2 = norm(outputs, kernels)
        self.conv2 = convolution(outputs, 3)
        self.nin_shortcut = convolution(inputs, 1) if inputs != outputs else None

    def construct(self, x: Tensor) -> Tensor:
        y = as_frames(x) if self.flat else x
        y = self.branch(y) + (y if self.nin_shortcut is None else self.nin_shortcut(y))
        return as_video(y, x.shape[0]) if self.flat else y


class _FrameAttention(nn.Cell):
    def __init__(self, inputs: int, outputs: int, kernels: Kernels) -> None:
        super().__init__()
        self.channels = inputs
        self.norm = norm(inputs, kernels)
        self.q = pointwise(inputs, inputs, kernels)
        self.k = pointwise(inputs, inputs, kernels)
        self.v = pointwise(inputs, inputs, kernels)
        self.proj_out = pointwise(inputs, outputs, kernels)
        self.attend = kernels.attention(inputs, kernels.bounds.frames)

    def pixels(self, x: Tensor) -> Tensor:
        return x.transpose(0, 2, 3, 4, 1).reshape(x.shape[0] * x.shape[2], -1, 1, self.channels)

    def construct(self, x: Tensor) -> Tensor:
        batch, _, frames, height, width = x.shape
        y = self.norm(x)
        y = self.attend(self.pixels(self.q(y)), self.pixels(self.k(y)), self.pixels(self.v(y)), None)
        return x + self.proj_out(y.reshape(batch, frames, height, width, self.channels).transpose(0, 4, 1, 2, 3))


class _HalveFrames(nn.Cell):
    def __init__(self, inputs: int, outputs: int, kernels: Kernels) -> None:
        super().__init__()
        self.conv = Conv(inputs, outputs, (3, 3), kernels, (2, 2), (_FAR_SIDE, _FAR_SIDE))

    def construct(self, x: Tensor) -> Tensor:
        return as_video(self.conv(as_frames(x)), x.shape[0])


class _HalveClip(nn.Cell):
    def __init__(self, inputs: int, outputs: int, kernels: Kernels) -> None:
        super().__init__()
        self.conv = RepeatingConv(inputs, outputs, kernels, halves=True)

    def construct(self, x: Tensor) -> Tensor:
        return self.conv(x)


class _DoubleFrames(nn.Cell):
    def __init__(self, inputs: int, outputs: int, kernels: Kernels) -> None:
        super().__init__()
        self.channels = inputs
        self.conv = RepeatingConv(inputs, outputs, kernels, (1, 3, 3))
        self.double = kernels.upsample

    def construct(self, x: Tensor) -> Tensor:
        batch, _, frames, height, width = x.shape
        doubled = self.double(x.reshape(batch * frames, self.channels, height, width))  # any order of planes will do
        return self.conv(doubled.reshape(batch, self.channels, frames, 2 * height, 2 * width))


class _DoubleClip(nn.Cell):
    """T frames become 2T - 1: the first stays alone, and is never mixed into the others."""

    def __init__(self, inputs: int, outputs: int, kernels: Kernels) -> None:
        super().__init__()
        self.channels = inputs
        self.conv = RepeatingConv(inputs, outputs, kernels)
        self.stretch = kernels.stretch

    def construct(self, x: Tensor) -> Tensor:
        batch, _, frames, height, width = x.shape
        rows = x.reshape(batch, self.channels, frames, height * width)
        # With a copy of the last frame, even an image has later frames, and no branch on the length is needed.
        later = ops.cat((rows, rows[:, :, -1:]), 2)[:, :, 1:]
        rows = ops.cat((rows[:, :, :1], self.stretch(later, (2, 1))), 2)[:, :, :-2]
        doubled = self.stretch(rows.reshape(-1, self.channels, height, width), (2, 2))
        return self.conv(doubled.reshape(batch, self.channels, 2 * frames - 1, 2 * height, 2 * width))


BLOCKS: dict[str, Callable[[int, int, Kernels], nn.Cell]] = {
    "Conv2d": _FrameConv,
    "CausalConv3d": RepeatingConv,
    "ResnetBlock2D": lambda inputs, outputs, kernels: _Residual(inputs, outputs, kernels, flat=True),
    "ResnetBlock3D": _Residual,
    "AttnBlock3DFix": _FrameAttention,
    "Downsample": _HalveFrames,
    "Spatial2xTime2x3DDownsample": _HalveClip,
    "SpatialUpsample2x": _DoubleFrames,
    "Spatial2xTime2x3DUpsample": _DoubleClip,
}
RECOMPUTED = (_Residual, _FrameAttention, _HalveFrames, _HalveClip, _DoubleFrames, _DoubleClip)
