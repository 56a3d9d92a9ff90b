"""The portable kernels: operators that every device has, in the forms that are fastest on a CPU.

MindSpore's CPU broadcasts and reductions are several times slower than its matrix products, above all in the
backward pass, so means and repeats are written as products with a vector of ones.
"""

import mindspore as ms
from mindspore import Tensor, nn, ops

from mindone_opensora.backend.kernels.handwritten import Backward, Differentiated
from mindone_opensora.backend.kernels.winograd import NARROWEST, Winograd

_matmul = ops.MatMul()
_matmul_transposed = ops.MatMul(transpose_b=True)
_batch_matmul = ops.BatchMatMul()
_bias_add = ops.BiasAdd()
_bilinear = ops.ResizeBilinearV2(half_pixel_centers=True)
_max_pool = ops.MaxPool(2, 2)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = _matmul_transposed(x.reshape(-1, weight.shape[1]), weight)
    if bias is not None:
        y = _bias_add(y, bias)
    return y.reshape(x.shape[:-1] + (weight.shape[0],))


class _ProductGradients(Backward):
    def __init__(self) -> None:
        super().__init__()
        self.product, self.over_rows = ops.MatMul(), ops.MatMul(transpose_a=True)
        self.ones, self.reshape = ops.Ones(), ops.Reshape()

    def construct(self, rows: Tensor, weight: Tensor, dout: Tensor) -> tuple[Tensor, ...]:
        of_bias = self.reshape(self.product(self.ones((1, dout.shape[0]), dout.dtype), dout), (weight.shape[0],))
        return self.product(dout, weight), self.over_rows(dout, rows), of_bias


class _BiasedProduct(Differentiated):
    """The automatic gradient of the bias is ten times slower."""

    def __init__(self) -> None:
        super().__init__()
        self.gradients = _ProductGradients()

    def construct(self, rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return _bias_add(_matmul_transposed(rows, weight), bias)

    def bprop(self, rows: Tensor, weight: Tensor, bias: Tensor, out: Tensor, dout: Tensor) -> tuple[Tensor, ...]:
        return self.gradients(rows, weight, dout)


class Product(nn.Cell):
    def __init__(self, fuses: bool) -> None:
        super().__init__()
        self.biased = _BiasedProduct()

    def construct(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if bias is None:
            return linear(x, weight, None)
        return self.biased(x.reshape(-1, weight.shape[1]), weight, bias).reshape(x.shape[:-1] + (weight.shape[0],))


class ModulatedNorm(nn.Cell):
    def __init__(self, eps: float, base: float) -> None:
        super().__init__()
        self.eps, self.base = eps, base

    def construct(self, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
        return layer_norm(x, self.eps) * spread(scale + self.base, x) + spread(shift, x)


class Gate(nn.Cell):
    def __init__(self, is_last: bool) -> None:
        super().__init__()

    def construct(self, gate: Tensor, x: Tensor) -> Tensor:
        return spread(gate, x) * x


def gelu(x: Tensor) -> Tensor:
    """The tanh form, through the identity (1 + tanh(a)) / 2 = sigmoid(2a)."""
    return x * ops.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))


def spread(row: Tensor, like: Tensor) -> Tensor:
    """Make [..., 1, D] usable in element-wise operations with [..., S, D]."""
    return _batch_matmul(ops.ones(like.shape[:-1] + (1,), row.dtype), row)


def _inverse_rms(rows: Tensor, eps: float) -> Tensor:
    width = rows.shape[1]
    return ops.rsqrt(_matmul(rows * rows, ops.ones((width, 1), rows.dtype)) / width + eps)


def layer_norm(x: Tensor, eps: float) -> Tensor:
    """Over the last axis, without parameters."""
    width = x.shape[-1]
    rows, ones = x.reshape(-1, width), ops.ones((1, width), x.dtype)
    centred = rows - _matmul(_matmul_transposed(rows, ones) / width, ones)
    return (centred * _matmul(_inverse_rms(centred, eps), ones)).reshape(x.shape)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    rows = x.reshape(-1, weight.shape[0])
    return (rows * _matmul(_inverse_rms(rows, eps), weight.reshape(1, -1))).reshape(x.shape)


def group_norm(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return ops.group_norm(x, groups, weight, bias, eps)


def batch_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """With the statistics of this batch, in fp32."""
    rows = x.astype(ms.float32).reshape(x.shape[0], weight.shape[0], -1)
    centred = rows - rows.mean((0, 2), True)
    gain = weight.reshape(1, -1, 1) * ops.rsqrt((centred * centred).mean((0, 2), True) + eps)
    return (centred * gain + bias.reshape(1, -1, 1)).reshape(x.shape).astype(x.dtype)


def pad(x: Tensor, widths: tuple[int, ...]) -> Tensor:
    """Zeros; `widths` holds (before, after) pairs from the last axis backwards."""
    # The pad operator has no gradient for widths that vary.
    for index in range(len(widths)):
        axis, width = x.ndim - 1 - index // 2, widths[index]
        if ops.isconstant(width):
            if width:
                x = _with_zeros(x, axis, width, index % 2 == 0)
        elif index % 2 == 0:  # the width may turn out to be 0, which cannot be concatenated
            x = _with_zeros(x, axis, width + 1, True)[(slice(None),) * axis + (slice(1, None),)]
        else:
            x = _with_zeros(x, axis, width + 1, False)[(slice(None),) * axis + (slice(None, -1),)]
    return x


def _with_zeros(x: Tensor, axis: int, width: int, before: bool) -> Tensor:
    zeros = ops.zeros(x.shape[:axis] + (width,) + x.shape[axis + 1 :], x.dtype)
    return ops.cat((zeros, x) if before else (x, zeros), axis)


def upsample(x: Tensor) -> Tensor:
    """Double the height and width of [N, C, H, W] by repeating pixels."""
    batch, channels, height, width = x.shape
    wide = _matmul(x.reshape(-1, 1), ops.ones((1, 2), x.dtype)).reshape(-1, 2 * width)
    return ops.cat((wide, wide), 1).reshape(batch, channels, 2 * height, 2 * width)


def stretch(x: Tensor, factors: tuple[int, int]) -> Tensor:
    """Enlarge the last two axes of [N, C, H, W] by linear interpolation between pixel centres."""
    return _bilinear(x, (x.shape[2] * factors[0], x.shape[3] * factors[1]))


def max_pool(x: Tensor) -> Tensor:
    """Over squares of 2x2; an odd row or column is dropped."""
    return _max_pool(x)


class Convolution(nn.Cell):
    """2D or 3D; `padding` holds a (before, after) pair for each axis of the kernel."""

    def __init__(
        self, channels: int, kernel: tuple[int, ...], stride: tuple[int, ...], padding: tuple[tuple[int, int], ...]
    ) -> None:
        super().__init__()
        operator = ops.Conv2D if len(kernel) == 2 else ops.Conv3D
        self.convolve = operator(channels, kernel, pad_mode="pad", pad=sum(padding, ()), stride=stride)
        is_usual = (kernel, stride, padding) == ((3, 3), (1, 1), ((1, 1), (1, 1)))
        self.winograd = Winograd(channels) if is_usual and channels >= NARROWEST else None

    def construct(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.winograd is not None and weight.shape[1] >= NARROWEST:
            y = self.winograd(x, weight)
        else:
            y = self.convolve(x, weight)
        return y if bias is None else _bias_add(y, bias)
