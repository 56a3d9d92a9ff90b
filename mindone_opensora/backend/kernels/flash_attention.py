"""FlashAttentionScore, kept within its contract. Neither the compiler nor the dry run checks that.

MindSpore documents heads of a multiple of 16 channels and batches of 2,048. CANN, which runs the kernel, documents any
head size and batches of two million. `lenient` relies on CANN's limits, and so needs no padding and no transposing.
"""

from collections.abc import Callable

import mindspore as ms
from mindspore import Tensor, mint, nn, ops
from mindspore.ops.operations.nn_ops import FlashAttentionScore

from mindone_opensora.backend.kernels.ascend import pad
from mindone_opensora.backend.kernels.partial_attention import FusedPart

MAX_BATCH, MAX_LENIENT_BATCH = 2048, 2 * 1024 * 1024
MAX_HEADS = 256
MAX_LENGTH = 512 * 1024
MAX_HEAD_SIZE = 512
HEAD_SIZE_STEP = 16
# Times the scale, this puts a discarded key's score hundreds below any other. It is finite in fp16.
DISCARD = -16384.0


@ops.constexpr(check=False)
def _primitive(heads: int, scale: float, layout: str, kept: bool) -> ops.Primitive:
    primitive = FlashAttentionScore(heads, scale_value=scale, input_layout=layout)
    return primitive.recompute(False) if kept else primitive


def fused_operator(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, heads: int, scale: float, layout: str, kept: bool
) -> Tensor:
    return _primitive(heads, scale, layout, kept)(query, key, value, None, None, None, mask)[3]


def key_mask(keep: Tensor, queries: int) -> Tensor:
    """Turn [batch, keys], 1 on the keys that count, into the operator's own mask, which has a row for every query."""
    return ops.tile((keep == 0).reshape(keep.shape[0], 1, 1, keep.shape[1]), (1, 1, queries, 1))


def _differ(first: int, second: int) -> bool:
    """Whether two sizes are known to differ. Axes that are dynamic cannot be compared while compiling."""
    if ops.isconstant(first) and ops.isconstant(second):
        return first != second
    return False


def _exceeds(size: int, limit: int) -> bool:
    if ops.isconstant(size):
        return size > limit
    return False


def check_contract(query: Tensor, key: Tensor, value: Tensor, keep: Tensor | None, head_size: int) -> None:
    if query.dtype not in (ms.float16, ms.bfloat16) or key.dtype != query.dtype or value.dtype != query.dtype:
        raise TypeError("Fused attention needs queries, keys and values all in fp16 or all in bf16.")
    if query.ndim != 4 or key.ndim != 4 or value.ndim != 4:
        raise ValueError("Fused attention needs tensors shaped [batch, length, heads, size].")
    for axis in range(4):
        if _differ(key.shape[axis], value.shape[axis]):
            raise ValueError("Fused attention needs keys and values of one shape.")
        if axis != 1 and _differ(query.shape[axis], key.shape[axis]):
            raise ValueError("Fused attention needs queries and keys of one batch, head count and head size.")
    if _differ(query.shape[3], head_size):
        raise ValueError("Fused attention was built for another head size.")
    if _exceeds(query.shape[1], MAX_LENGTH) or _exceeds(key.shape[1], MAX_LENGTH):
        raise ValueError("Fused attention takes at most 524288 tokens; raise sequence_parallel_shards.")
    if keep is not None and (
        keep.ndim != 2 or _differ(keep.shape[0], key.shape[0]) or _differ(keep.shape[1], key.shape[1])
    ):
        raise ValueError("Fused attention needs a key mask shaped [batch, keys].")


class FlashAttention(nn.Cell):
    """Scaled attention on [batch, length, heads, size], for any batch and head count.

    Unless it is lenient, heads are widened to a multiple of 16 (72 to 80) and keep the scale of their true size. A key
    mask then travels in the added channels, 1 in queries and DISCARD in unwanted keys. `largest` bounds batch x heads
    where either axis is dynamic.
    """

    def __init__(
        self, head_size: int, largest: int, lenient: bool = False, operator: Callable[..., Tensor] = fused_operator
    ) -> None:
        super().__init__()
        if head_size > MAX_HEAD_SIZE:
            raise ValueError(f"Fused attention takes heads of at most {MAX_HEAD_SIZE} channels, not {head_size}.")
        self.head_size, self.lenient = head_size, lenient
        self.extra = 0 if lenient else -head_size % HEAD_SIZE_STEP
        self.max_batch = MAX_LENIENT_BATCH if lenient else MAX_BATCH
        self.scale = head_size**-0.5
        self.largest = largest
        self.operator = operator
        self.kept = False
        self.is_long = True  # whether its output is worth keeping; the layer says if not

    def keep_output(self) -> None:
        """Inside a recomputed block, the backward pass then reads the output and statistics of the forward pass."""
        self.kept = True

    def part(self, length: int = 0, reach: int | None = None) -> nn.Cell:
        """Return the same attention for a part of the keys: with a reach, for a band among so many tokens."""
        return FusedPart(self.head_size, self.extra, reach)

    def construct(self, query: Tensor, key: Tensor, value: Tensor, keep: Tensor | None) -> Tensor:
        check_contract(query, key, value, keep, self.head_size)
        extra = self.extra
        if keep is not None and self.lenient:
            if _exceeds(query.shape[2], MAX_HEADS):
                raise ValueError("Fused attention takes a key mask with at most 256 heads.")
            mask = key_mask(keep, query.shape[1])
            return self.operator(query, key, value, mask, query.shape[2], self.scale, "BSND", self.kept)
        if keep is not None:
            extra = extra or HEAD_SIZE_STEP
            if self.head_size + extra > MAX_HEAD_SIZE:
                raise ValueError("Fused attention has no room for a key mask in heads of 512 channels.")
            marks = ((1.0 - keep.astype(ms.float32)) * DISCARD).astype(key.dtype).reshape(keep.shape + (1, 1))
            key = mint.cat((key, ops.tile(marks, (1, 1, key.shape[2], extra))), 3)
            query = mint.nn.functional.pad(query, (0, extra), value=1.0)
        elif extra:
            query, key = mint.nn.functional.pad(query, (0, extra)), mint.nn.functional.pad(key, (0, extra))
        if extra:
            return self.attend(query, key, mint.nn.functional.pad(value, (0, extra)))[..., : self.head_size]
        return self.attend(query, key, value)

    def joined(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, layout: str) -> Tensor:
        """Attend with the heads joined in the last of three axes: BSH or SBH. `mask` comes from `key_mask`."""
        if not self.lenient or query.dtype not in (ms.float16, ms.bfloat16):
            raise TypeError("Fused attention joins heads only if it is lenient, and in fp16 or bf16.")
        return self.operator(query, key, value, mask, query.shape[2] // self.head_size, self.scale, layout, self.kept)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        batch, length, heads, size = query.shape
        problems = batch * heads if ops.isconstant(batch * heads) else self.largest
        if problems == 0:
            raise ValueError("Fused attention with dynamic shapes must be told the largest batch.")
        if ops.isconstant(heads) and heads <= MAX_HEADS and problems <= self.max_batch * heads:
            return self.operator(query, key, value, None, heads, self.scale, "BSND", self.kept)
        # Every head of every sample is a problem of its own. Deal them into full rows of heads, and split the
        # rows among as many calls as the batch limit asks for.
        calls = (problems - 1) // (MAX_BATCH * MAX_HEADS) + 1
        queries, keys, values = self.deal(query, calls), self.deal(key, calls), self.deal(value, calls)
        results = [
            self.operator(queries[i], keys[i], values[i], None, MAX_HEADS, self.scale, "BNSD", self.kept)
            for i in range(calls)
        ]
        joined = results[0] if calls == 1 else mint.cat(results, 0)
        return (
            joined.reshape(-1, length, size)[: batch * heads].reshape(batch, heads, length, size).transpose(0, 2, 1, 3)
        )

    def deal(self, x: Tensor, calls: int) -> tuple[Tensor, ...]:
        batch, length, heads, size = x.shape
        problems = x.transpose(0, 2, 1, 3).reshape(-1, length, size)
        spare = (calls * MAX_HEADS - batch * heads % (calls * MAX_HEADS)) % (calls * MAX_HEADS)
        rows = pad(problems, (0, 0, 0, 0, 0, spare)).reshape(-1, MAX_HEADS, length, size)
        return (rows,) if calls == 1 else ops.Split(0, calls)(rows)


@ops.constexpr(check=False)
def _gradient_primitive(heads: int, scale: float) -> ops.Primitive:
    return ops.auto_generate.FlashAttentionScoreGrad(heads, scale_value=scale, input_layout="BSND")


class Replayed(nn.Cell):
    """Attention whose output was kept by one graph, for a backward pass in another. It widens no heads."""

    def __init__(self, attention: FlashAttention) -> None:
        super().__init__()
        self.scale = attention.scale

    def record(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the output and its two statistics."""
        largest, total, _, mixed = _primitive(query.shape[2], self.scale, "BSND", False)(
            query, key, value, None, None, None, None
        )
        return mixed, largest, total

    def construct(
        self, query: Tensor, key: Tensor, value: Tensor, mixed: Tensor, largest: Tensor, total: Tensor
    ) -> Tensor:
        return mixed

    def bprop(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mixed: Tensor,
        largest: Tensor,
        total: Tensor,
        out: Tensor,
        dout: Tensor,
    ) -> tuple[Tensor, ...]:
        found = _gradient_primitive(query.shape[2], self.scale)(
            query, key, value, dout, None, None, None, None, largest, total, None, mixed
        )
        return found[0], found[1], found[2], mixed, largest, total
