"""Forms of the card's kernels that are written for the fusion of `jit_level` O1. Unfused, they would be slower.

O1 joins a matrix product to the element-wise work after it only if the shapes are static, and no reshape lies between
them. Inside a fused kernel it computes in fp32, and it writes fp32 to memory if a sum joins the kernel before it.
"""

import mindspore as ms
from mindspore import Tensor, nn, ops

from mindone_opensora.backend.kernels import ascend
from mindone_opensora.backend.kernels.handwritten import Backward, Differentiated


class _ProductGradients(Backward):
    def __init__(self) -> None:
        super().__init__()
        self.product, self.over_rows = ops.BatchMatMul(), ops.MatMul(transpose_a=True)
        self.reshape, self.sum, self.after = ops.Reshape(), ops.ReduceSum(), ops.Depend()

    def construct(self, x: Tensor, weight: Tensor, dout: Tensor) -> tuple[Tensor, ...]:
        rows = self.reshape(dout, (-1, weight.shape[0]))
        of_weight = self.over_rows(rows, self.reshape(self.after(x, dout), (-1, weight.shape[1])))
        # A widening layer's gradient comes out of a fused product, which a sum cannot join. The reshape parts them.
        of_bias = self.sum(rows, 0) if weight.shape[0] > weight.shape[1] else self.sum(dout, (0, 1, 2)[: dout.ndim - 1])
        return self.product(dout, weight), of_weight, of_bias


class _Product(Differentiated):
    """The automatic gradient of a batched product would be a whole weight's for every frame. Under dynamic shapes,
    that of Dense would copy the weight.
    """

    def __init__(self, fuses: bool) -> None:
        super().__init__()
        self.fuses, self.gradients = fuses, _ProductGradients()
        self.product = ops.BatchMatMul(transpose_b=True) if fuses else ops.auto_generate.Dense()

    def construct(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return self.product(x, weight) + bias if self.fuses else self.product(x, weight, bias)

    def bprop(self, x: Tensor, weight: Tensor, bias: Tensor, out: Tensor, dout: Tensor) -> tuple[Tensor, ...]:
        return self.gradients(x, weight, dout)


class Product(ascend.Product):
    def __init__(self, fuses: bool) -> None:
        super().__init__(fuses)
        self.static, self.dynamic = _Product(fuses), _Product(False)

    def keep_output(self) -> None:
        super().keep_output()
        for each in (self.static, self.dynamic):
            each.product.recompute(False)

    def construct(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if bias is not None and x.ndim in (3, 4):
            return self.static(x, weight, bias) if ops.isconstant(x.shape) else self.dynamic(x, weight, bias)
        return self.plain(x, weight, bias)


class _ModulationGradients(Backward):
    def __init__(self, base: float) -> None:
        super().__init__()
        self.base = base
        self.cast, self.mul, self.add, self.sub = ops.Cast(), ops.Mul(), ops.Add(), ops.Sub()
        self.sum, self.after = ops.ReduceSum(keep_dims=True), ops.Depend()
        self.ones, self.of_norm = ops.Ones(), ops.auto_generate.LayerNormGradExt()

    def construct(self, x: Tensor, mean: Tensor, rstd: Tensor, scale: Tensor, dout: Tensor) -> tuple[Tensor, ...]:
        width = (x.shape[-1],)
        ones = self.ones(width, x.dtype)
        first = self.cast(dout, ms.float32)
        scaled = self.cast(self.mul(first, self.add(self.after(scale, dout), self.base)), x.dtype)
        of_x = self.of_norm(scaled, x, width, mean, rstd, ones, ones)[0]
        # Each `after` parts a sum from the kernels before it. With dynamic shapes no sum can join them.
        if not ops.isconstant(x.shape):
            first = self.cast(self.after(dout, scaled), ms.float32)
        second = self.after(dout, of_x)
        normalised = self.mul(self.sub(self.cast(self.after(x, of_x), ms.float32), mean), rstd)
        of_scale = self.sum(self.mul(self.cast(second, ms.float32), normalised), x.ndim - 2)
        return of_x, mean, rstd, self.sum(first, x.ndim - 2), of_scale


class _Modulation(Differentiated):
    """Its gradient for `x` covers the statistics too, so theirs must be stopped."""

    def __init__(self, base: float) -> None:
        super().__init__()
        self.base, self.cast, self.gradients = base, ops.Cast(), _ModulationGradients(base)

    def construct(self, x: Tensor, mean: Tensor, rstd: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
        return self.cast((self.cast(x, ms.float32) - mean) * rstd * (scale + self.base) + shift, x.dtype)

    def bprop(
        self, x: Tensor, mean: Tensor, rstd: Tensor, shift: Tensor, scale: Tensor, out: Tensor, dout: Tensor
    ) -> tuple[Tensor, ...]:
        return self.gradients(x, mean, rstd, scale, dout)


class ModulatedNorm(nn.Cell):
    """Keeps each token's two statistics, so that recomputing it reads and writes the tokens once, not twice."""

    def __init__(self, eps: float, base: float) -> None:
        super().__init__()
        self.eps, self.modulate = eps, _Modulation(base)
        self.normalise = ops.auto_generate.LayerNormExt().recompute(False)

    def construct(self, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
        width = (x.shape[-1],)
        _, mean, rstd = self.normalise(x, width, ops.ones(width, x.dtype), ops.zeros(width, x.dtype), self.eps)
        return self.modulate(x, ops.stop_gradient(mean), ops.stop_gradient(rstd), shift, scale)


class _GateGradients(Backward):
    def __init__(self, is_last: bool) -> None:
        super().__init__()
        self.cast, self.mul, self.sum, self.after = ops.Cast(), ops.Mul(), ops.ReduceSum(keep_dims=True), ops.Depend()
        self.is_last = is_last

    def construct(self, rounded: Tensor, x: Tensor, dout: Tensor) -> tuple[Tensor, ...]:
        of_x = self.mul(dout if ops.isconstant(x.shape) else self.after(dout, rounded), rounded)
        if self.is_last and ops.isconstant(x.shape):  # so the kernel that recomputes x can multiply it too
            terms = self.cast(self.after(self.mul(self.after(dout, of_x), x), dout), ms.float32)
        else:
            terms = self.mul(self.cast(self.after(dout, of_x), ms.float32), self.cast(self.after(x, dout), ms.float32))
        return self.sum(terms, x.ndim - 2), rounded, of_x


class _Gate(Differentiated):
    """The automatic gradient would round the gate's, and write its fp32 terms to memory."""

    def __init__(self, is_last: bool) -> None:
        super().__init__()
        self.gradients = _GateGradients(is_last)

    def construct(self, gate: Tensor, rounded: Tensor, x: Tensor) -> Tensor:
        return rounded * x

    def bprop(self, gate: Tensor, rounded: Tensor, x: Tensor, out: Tensor, dout: Tensor) -> tuple[Tensor, ...]:
        return self.gradients(rounded, x, dout)


class Gate(nn.Cell):
    def __init__(self, is_last: bool) -> None:
        super().__init__()
        self.cast, self.multiply = ops.Cast().recompute(False), _Gate(is_last)

    def construct(self, gate: Tensor, x: Tensor) -> Tensor:
        return self.multiply(gate, ops.stop_gradient(self.cast(gate, x.dtype)), x)
