"""Rotary positions for attention among all tokens, applied in fp32 to adjacent pairs of channels."""

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindone_opensora.backend.kernels import Kernels
from mindone_opensora.backend.kernels.handwritten import Backward, Differentiated
from mindone_opensora.parallel.sequence import HeadSplit


class RotationTables(nn.Cell):
    """Turns the cosines and sines [tokens, head size] of a whole sample into what `RotatePairs` takes on this rank."""

    def __init__(self, heads: int, head_size: int, kernels: Kernels, sequence: HeadSplit) -> None:
        super().__init__()
        self.heads, self.head_size, self.sequence = heads, head_size, sequence
        self.quarter_turn = Tensor(np.kron(np.eye(head_size // 2), [[0, -1], [1, 0]]).astype(np.float32))
        self.compute_dtype, self.spread = kernels.dtype, kernels.spread

    def construct(self, cos: Tensor, sin: Tensor, batch: int) -> tuple[Tensor, ...]:
        return self.by_head(cos, batch), self.by_head(sin, batch), self.quarter_turn.astype(self.compute_dtype)

    def by_head(self, table: Tensor, batch: int) -> Tensor:
        own = self.sequence.split(table.expand_dims(0))
        rows = ops.tile(own.reshape(1, -1, 1, self.head_size), (batch, 1, 1, 1))
        like = ops.zeros((batch, own.shape[1], self.heads, 1), ms.float32)
        return ops.stop_gradient(self.spread(rows, like))


class _RotationGradient(Backward):
    """Turns back. The automatic gradient would keep fp32 copies of everything."""

    def __init__(self) -> None:
        super().__init__()
        self.product, self.reshape, self.shape, self.cast = ops.MatMul(), ops.Reshape(), ops.Shape(), ops.Cast()
        self.mul, self.add = ops.Mul(), ops.Add()

    def construct(self, cos: Tensor, sin: Tensor, quarter_turn: Tensor, dout: Tensor) -> tuple[Tensor, ...]:
        turned = self.reshape(
            self.product(self.reshape(dout, (-1, quarter_turn.shape[0])), quarter_turn), self.shape(dout)
        )
        wide = self.add(self.mul(self.cast(dout, ms.float32), cos), self.mul(self.cast(turned, ms.float32), sin))
        return self.cast(wide, dout.dtype), cos, sin, quarter_turn


class _Rotation(Differentiated):
    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.linear, self.cast, self.gradient = kernels.linear, ops.Cast(), _RotationGradient()

    def construct(self, x: Tensor, cos: Tensor, sin: Tensor, quarter_turn: Tensor) -> Tensor:
        turned = self.linear(x, quarter_turn, None)  # exact in any type, and cheaper than interleaving two slices
        return self.cast(self.cast(x, ms.float32) * cos + self.cast(turned, ms.float32) * sin, x.dtype)

    def bprop(
        self, x: Tensor, cos: Tensor, sin: Tensor, quarter_turn: Tensor, out: Tensor, dout: Tensor
    ) -> tuple[Tensor, ...]:
        return self.gradient(cos, sin, quarter_turn, dout)


class RotatePairs(nn.Cell):
    """On [batch, tokens, heads, size]. Without tables nothing turns, and the tables get no gradient."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.rotate = _Rotation(kernels)

    def construct(self, x: Tensor, rotation: tuple[Tensor, ...]) -> Tensor:
        if not rotation:
            return x
        cos, sin, quarter_turn = rotation
        return self.rotate(x, ops.stop_gradient(cos), ops.stop_gradient(sin), ops.stop_gradient(quarter_turn))
