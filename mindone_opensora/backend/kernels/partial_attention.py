"""Attention to a part of the keys. It also gives the logarithm of each softmax's sum, by which parts are merged.

Tensors are [batch, length, heads, size], and that logarithm is fp32 [batch, length, heads, 1]. A part is what a mask
[queries, keys] leaves, in which True discards, or else the keys within `reach` of each query's own place.
"""

import mindspore as ms
import numpy as np
from mindspore import Tensor, mint, nn, ops
from mindspore.ops.operations.nn_ops import FlashAttentionScore

_BAND_MODE, _TRIANGLE_SIDE = 4, 2048


def outside_band(queries: np.ndarray, keys: np.ndarray, reach: int) -> np.ndarray:
    """Return the mask for queries and keys at these places."""
    return np.abs(queries[:, None] - keys) > reach


class PlainPart(nn.Cell):
    def __init__(self, head_size: int, length: int = 0, reach: int | None = None) -> None:
        super().__init__()
        self.scale, places = head_size**-0.5, np.arange(length, dtype=np.int32)
        self.band = None if reach is None else Tensor(outside_band(places, places, reach))
        self.by_rows, self.product = ops.BatchMatMul(transpose_b=True), ops.BatchMatMul()

    def construct(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        query, key, value = query.transpose(0, 2, 1, 3), key.transpose(0, 2, 1, 3), value.transpose(0, 2, 1, 3)
        scores, mask = self.by_rows(query * self.scale, key).astype(ms.float32), self.band if mask is None else mask
        if mask is not None:
            scores = scores - 1e9 * mask.astype(ms.float32)
        largest = ops.amax(scores, 3, True)
        weights = ops.exp(scores - largest)
        total = weights.sum(3, keepdims=True)
        mixed = self.product((weights / total).astype(value.dtype), value)
        return mixed.transpose(0, 2, 1, 3), (largest + ops.log(total)).transpose(0, 2, 1, 3)


@ops.constexpr(check=False)
def _primitive(heads: int, scale: float, reach: int | None) -> ops.Primitive:
    band = {} if reach is None else {"pre_tokens": reach, "next_tokens": reach, "sparse_mode": _BAND_MODE}
    return FlashAttentionScore(heads, scale_value=scale, input_layout="BSND", **band)


class FusedPart(nn.Cell):
    """`extra` channels widen the heads. Without the triangle, CANN would ignore the band and say nothing."""

    def __init__(self, head_size: int, extra: int, reach: int | None = None) -> None:
        super().__init__()
        self.head_size, self.scale, self.extra, self.reach = head_size, head_size**-0.5, extra, reach
        self.triangle = None if reach is None else Tensor(~np.tri(_TRIANGLE_SIDE, dtype=bool))

    def widened(self, x: Tensor) -> Tensor:
        return mint.nn.functional.pad(x, (0, self.extra)) if self.extra else x

    def construct(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        attend, mask = _primitive(query.shape[2], self.scale, self.reach), self.triangle if mask is None else mask
        largest, total, _, mixed = attend(
            self.widened(query), self.widened(key), self.widened(value), None, None, None, mask
        )
        log_total = (largest + ops.log(total))[..., :1].transpose(0, 2, 1, 3)
        return mixed[..., : self.head_size] if self.extra else mixed, log_total
