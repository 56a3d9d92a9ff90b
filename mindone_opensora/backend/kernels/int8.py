"""Products of int8 weights, with a scale for each output, and of inputs that are rounded with one for each token.

The gradient treats that rounding as exact, and reaches the inputs alone. MindSpore's own would be zero, without a word.
"""

from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from mindone_opensora.backend.kernels.handwritten import Backward, Differentiated

LARGEST = 127
_SMALLEST_STEP = 1e-30  # for a token of zeros


class _InputGradient(Backward):
    def __init__(self) -> None:
        super().__init__()
        self.product, self.reshape, self.shape, self.after = ops.MatMul(), ops.Reshape(), ops.Shape(), ops.Depend()
        self.cast, self.mul = ops.Cast(), ops.Mul()

    def construct(self, weight: Tensor, bias: Tensor, scale: Tensor, dout: Tensor) -> tuple[Tensor, ...]:
        outputs, inputs = weight.shape
        whole_numbers = self.cast(self.after(weight, dout), dout.dtype)
        wide = self.mul(self.cast(whole_numbers, ms.float32), self.reshape(self.after(scale, dout), (-1, 1)))
        rows = self.product(self.reshape(dout, (-1, outputs)), self.cast(wide, dout.dtype))
        return self.reshape(rows, self.shape(dout)[:-1] + (inputs,)), weight, bias, scale


class PlainProduct(Differentiated):
    """The same rounding in floating point, for where the kernels cannot serve. It saves no time."""

    def __init__(self, dtype: Any) -> None:
        super().__init__()
        self.gradient, self.result_dtype, self.product = _InputGradient(), dtype, ops.MatMul(transpose_b=True)

    def multiply(self, rows: Tensor, weight: Tensor, bias: Tensor, scale: Tensor) -> Tensor:
        rows = rows.astype(ms.float32)
        steps = ops.maximum(ops.amax(ops.abs(rows), 1, True) / LARGEST, _SMALLEST_STEP)
        sums = self.product(ops.round(rows / steps), weight.astype(ms.float32))
        return (sums * scale * steps + bias.astype(ms.float32)).astype(self.result_dtype)

    def construct(self, x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor) -> Tensor:
        return self.multiply(x.reshape(-1, weight.shape[1]), weight, bias, scale).reshape(x.shape[:-1] + scale.shape)

    def bprop(
        self, x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, out: Tensor, dout: Tensor
    ) -> tuple[Tensor, ...]:
        return self.gradient(weight, bias, scale, dout)


class FusedProduct(PlainProduct):
    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self.quantise = ops.auto_generate.DynamicQuantExt()
        self.product = ops.auto_generate.QuantBatchMatmul(False, True, dtype)

    def multiply(self, rows: Tensor, weight: Tensor, bias: Tensor, scale: Tensor) -> Tensor:
        whole_numbers, steps = self.quantise(rows, None)
        return self.product(whole_numbers, weight, scale, None, bias, steps)
