"""The Ascend kernels. Fused attention is in flash_attention.py."""

import mindspore as ms
from mindspore import Tensor, mint, nn, ops

from mindone_opensora.backend.kernels import reference

_gelu = ops.GeLU()  # the tanh form
batch_norm = reference.batch_norm  # the fused kernel would also keep running statistics, which nothing reads


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return mint.nn.functional.linear(x, weight, bias)


class Product(nn.Cell):
    def __init__(self, fuses: bool) -> None:
        super().__init__()
        self.dense, self.unbiased = ops.auto_generate.Dense(), ops.MatMul(transpose_b=True)

    def keep_output(self) -> None:
        """Inside a recomputed block, the backward pass then reads the output of the forward pass."""
        self.dense.recompute(False)

    def construct(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.plain(x, weight, bias)

    def plain(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if bias is not None:
            return self.dense(x, weight, bias)
        # Without a bias, the gradient of Dense transposes `x` in memory, and does so in the forward pass if it is kept.
        return self.unbiased(x.reshape(-1, weight.shape[1]), weight).reshape(x.shape[:-1] + (weight.shape[0],))


class ModulatedNorm(nn.Cell):
    def __init__(self, eps: float, base: float) -> None:
        super().__init__()
        self.eps, self.base, self.cast = eps, base, ops.Cast()

    def construct(self, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
        return layer_norm(x, self.eps) * self.cast(scale + self.base, x.dtype) + self.cast(shift, x.dtype)


class Gate(nn.Cell):
    def __init__(self, is_last: bool) -> None:
        super().__init__()
        self.cast = ops.Cast()

    def construct(self, gate: Tensor, x: Tensor) -> Tensor:
        return self.cast(gate, x.dtype) * x


def gelu(x: Tensor) -> Tensor:
    return _gelu(x)


def spread(row: Tensor, like: Tensor) -> Tensor:
    """Return the values as they are: broadcasting is fused into the operation that follows."""
    return row


def layer_norm(x: Tensor, eps: float) -> Tensor:
    """Layer norm. The kernel takes and gives half precision, and keeps its mean and deviation in fp32."""
    shape = (x.shape[-1],)
    return mint.nn.functional.layer_norm(x, shape, ops.ones(shape, x.dtype), ops.zeros(shape, x.dtype), eps)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return ops.rms_norm(x, weight, eps)[0]


def group_norm(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Group norm in fp32, since the kernel's statistics have the type of its input."""
    return mint.nn.functional.group_norm(x.astype(ms.float32), groups, weight, bias, eps).astype(x.dtype)


def pad(x: Tensor, widths: tuple[int, ...]) -> Tensor:
    """Pad with zeros. Widths that vary are concatenated, since the dry run cannot follow the kernel's."""
    if not ops.isconstant(widths):
        return reference.pad(x, widths)
    return mint.nn.functional.pad(x, widths) if any(widths) else x


def upsample(x: Tensor) -> Tensor:
    return mint.nn.functional.interpolate(x, scale_factor=2.0, mode="nearest")


def stretch(x: Tensor, factors: tuple[int, int]) -> Tensor:
    scales = (float(factors[0]), float(factors[1]))
    return mint.nn.functional.interpolate(x, scale_factor=scales, mode="bilinear", align_corners=False)


def max_pool(x: Tensor) -> Tensor:
    """Pool squares of 2x2. The kernel has no bf16."""
    return mint.nn.functional.max_pool2d(x.astype(ms.float32), 2, 2).astype(x.dtype)


class Convolution(nn.Cell):
    """The kernels pad both sides alike, so the rest of an uneven padding is added beforehand."""

    def __init__(
        self, channels: int, kernel: tuple[int, ...], stride: tuple[int, ...], padding: tuple[tuple[int, int], ...]
    ) -> None:
        super().__init__()
        self.convolve = mint.nn.functional.conv2d if len(kernel) == 2 else mint.nn.functional.conv3d
        self.stride = stride
        self.even = tuple(min(pair) for pair in padding)
        self.uneven = tuple(side - min(pair) for pair in reversed(padding) for side in pair)
        self.pads_first = any(self.uneven)

    def construct(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.pads_first:
            x = pad(x, self.uneven)
        return self.convolve(x, weight, bias, self.stride, self.even)


class _Conv3d(nn.Cell):
    """MindSpore's general convolution infers dynamic shapes in 2D only, so here its gradient is called directly."""

    def __init__(self, stride: tuple[int, ...], padding: tuple[int, ...]) -> None:
        super().__init__()
        self.stride, self.padding = stride, padding
        self.gradients = ops.auto_generate.ConvolutionGrad()

    def construct(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return mint.nn.functional.conv3d(x, weight, bias, self.stride, self.padding)

    def bprop(self, x: Tensor, weight: Tensor, bias: Tensor, out: Tensor, dout: Tensor) -> tuple[Tensor, ...]:
        found = self.gradients(
            dout, x, weight, bias, self.stride, self.padding, (1, 1, 1), False, (0, 0, 0), 1, (1, 1, 1)
        )
        return found[0], found[1], found[2]


class DynamicConvolution(Convolution):
    """For gradients under dynamic shapes, where the rules of the `mint` forms branch on the input's rank."""

    def __init__(
        self, channels: int, kernel: tuple[int, ...], stride: tuple[int, ...], padding: tuple[tuple[int, int], ...]
    ) -> None:
        super().__init__(channels, kernel, stride, padding)
        self.channels = channels
        self.in_2d = ops.auto_generate.Convolution()
        self.in_3d = _Conv3d(stride, self.even) if len(kernel) == 3 else None

    def construct(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.pads_first:
            x = pad(x, self.uneven)
        if self.in_3d is None:
            return self.in_2d(x, weight, bias, self.stride, self.even, (1, 1), False, (0, 0), 1)
        return self.in_3d(x, weight, ops.zeros((self.channels,), x.dtype) if bias is None else bias)
