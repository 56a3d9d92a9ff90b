"""2D, 3D and causal convolutions."""

import math

from mindspore import Tensor, nn

from mindone_opensora.backend.kernels import Kernels
from mindone_opensora.layers.linear import Whole
from mindone_opensora.layers.parameter import Draw, parameter, uniform


class Conv(nn.Cell):
    """`padding` holds a (before, after) pair for each axis; by default half the kernel on both sides."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: tuple[int, ...],
        kernels: Kernels,
        stride: tuple[int, ...] | None = None,
        padding: tuple[tuple[int, int], ...] | None = None,
        bias: bool = True,
        weight_draw: Draw | None = None,
        bias_draw: Draw | None = None,
    ) -> None:
        super().__init__()
        draw = uniform((inputs * math.prod(kernel)) ** -0.5)
        self.weight = parameter((outputs, inputs, *kernel), kernels.dtype, weight_draw or draw)
        self.bias = parameter((outputs,), kernels.dtype, bias_draw or draw) if bias else None
        self.fetch = Whole()
        self.convolve = kernels.convolution(
            outputs, kernel, stride or (1,) * len(kernel), padding or tuple((size // 2,) * 2 for size in kernel)
        )

    def construct(self, x: Tensor) -> Tensor:
        return self.convolve(x, self.fetch(self.weight), self.bias)


class CausalConv(nn.Cell):
    """A cubic kernel on [B, C, T, H, W] that sees zeros before the clip, and nothing after it."""

    def __init__(
        self, inputs: int, outputs: int, size: int, kernels: Kernels, time_stride: int = 1, bias: bool = True
    ) -> None:
        super().__init__()
        sides = (size // 2, size // 2)
        padding = ((size - time_stride, 0), sides, sides)
        self.conv = Conv(inputs, outputs, (size,) * 3, kernels, (time_stride, 1, 1), padding, bias)

    def construct(self, x: Tensor) -> Tensor:
        return self.conv(x)
