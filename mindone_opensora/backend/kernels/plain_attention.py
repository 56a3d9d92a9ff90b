"""Attention as batched products and a softmax, for the CPU and wherever the fused kernel cannot serve."""

import mindspore as ms
from mindspore import Tensor, nn, ops

from mindone_opensora.backend.kernels.handwritten import Backward, Differentiated
from mindone_opensora.backend.kernels.partial_attention import PlainPart

_batch_matmul = ops.BatchMatMul()
_batch_matmul_transposed = ops.BatchMatMul(transpose_b=True)
_softmax = ops.Softmax(-1)


def _weights(query: Tensor, key: Tensor, bias: Tensor | None) -> Tensor:
    scores = _batch_matmul_transposed(query, key).astype(ms.float32)
    return _softmax(scores if bias is None else scores + bias).astype(query.dtype)


def biased_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
    """softmax(query · key + bias) · value on [batch, length, heads, size], with the softmax in fp32."""
    query, key, value = query.transpose(0, 2, 1, 3), key.transpose(0, 2, 1, 3), value.transpose(0, 2, 1, 3)
    return _batch_matmul(_weights(query, key, bias), value).transpose(0, 2, 1, 3)


def key_mask(keep: Tensor, queries: int) -> Tensor:
    return keep


def key_bias(keep: Tensor) -> Tensor:
    """What to add to the scores so that only the keys marked in [batch, length] count."""
    return ((keep.astype(ms.float32) - 1.0) * 1e9).reshape(keep.shape[0], 1, 1, -1)


class _MixingGradients(Backward):
    """The softmax's gradient subtracts a sum over each row of scores. Here that is one more column of a product."""

    def __init__(self) -> None:
        super().__init__()
        self.product, self.by_rows = ops.BatchMatMul(), ops.BatchMatMul(transpose_b=True)
        self.over_queries = ops.BatchMatMul(transpose_a=True)
        self.mul, self.neg, self.join, self.after = ops.Mul(), ops.Neg(), ops.Concat(3), ops.Depend()
        self.ones, self.shape = ops.Ones(), ops.Shape()

    def construct(
        self, query: Tensor, key: Tensor, value: Tensor, weights: Tensor, out: Tensor, dout: Tensor
    ) -> tuple[Tensor, ...]:
        value = self.after(value, dout)
        batch, heads, keys, size = self.shape(value)
        sums = self.product(self.mul(dout, out), self.ones((batch, heads, size, 1), dout.dtype))
        widened = self.join((value, self.ones((batch, heads, keys, 1), dout.dtype)))
        of_scores = self.mul(weights, self.by_rows(self.join((dout, self.neg(sums))), widened))
        return (
            self.product(of_scores, key),
            self.over_queries(of_scores, query),
            self.over_queries(weights, dout),
            weights,
        )


class _Mixing(Differentiated):
    """Its gradients for the queries and keys cover the weights too, so theirs must be stopped."""

    def __init__(self) -> None:
        super().__init__()
        self.gradients = _MixingGradients()

    def construct(self, query: Tensor, key: Tensor, value: Tensor, weights: Tensor) -> Tensor:
        return _batch_matmul(weights, value)

    def bprop(
        self, query: Tensor, key: Tensor, value: Tensor, weights: Tensor, out: Tensor, dout: Tensor
    ) -> tuple[Tensor, ...]:
        return self.gradients(query, key, value, weights, out, dout)


class Attention(nn.Cell):
    """Scaled attention on [batch, length, heads, size]. `keep` is 1 on the keys that count, or None for all."""

    def __init__(self, head_size: int, on_cpu: bool) -> None:
        super().__init__()
        self.head_size, self.scale, self.mix = head_size, head_size**-0.5, _Mixing() if on_cpu else None

    def part(self, length: int = 0, reach: int | None = None) -> nn.Cell:
        """Return the same attention for a part of the keys: with a reach, for a band among so many tokens."""
        return PlainPart(self.head_size, length, reach)

    def construct(self, query: Tensor, key: Tensor, value: Tensor, keep: Tensor | None) -> Tensor:
        query, bias = query * self.scale, None if keep is None else key_bias(keep)
        if self.mix is None:
            return biased_attention(query, key, value, bias)
        query, key, value = query.transpose(0, 2, 1, 3), key.transpose(0, 2, 1, 3), value.transpose(0, 2, 1, 3)
        return self.mix(query, key, value, ops.stop_gradient(_weights(query, key, bias))).transpose(0, 2, 1, 3)
