"""FlashAttentionScore and its gradient.

The batch and the head size have CANN's documented limits, or with --narrow_attention those that MindSpore documents.
CANN's newest releases also take fp32, which nothing may rely on.
"""

import os
from typing import Annotated

import torch
from torch import Tensor

from virtual_card.contract import (
    FIRST_GENERATION,
    HALVES,
    Ints,
    Singles,
    kernel,
    require,
    require_shape,
    same_type,
    takes,
    write,
)

MAX_HEADS, MAX_LENGTH, MAX_HEAD_SIZE = 256, 512 * 1024, 512
MAX_BATCH, HEAD_SIZE_STEP = (2048, 16) if os.environ.get("VIRTUAL_CARD_NARROW_ATTENTION") else (2 * 1024 * 1024, 1)
STATISTIC_COPIES = 8  # each row's largest score and sum are stored so many times
_BAND, _TRIANGLE_SIDE = 4, 2048  # the sparse mode, and the mask that it needs
_DISCARDED = torch.finfo(torch.float32).min
_TO_BNSD = {"BNSD": (0, 1, 2, 3), "BSND": (0, 2, 1, 3), "BSH": (0, 2, 1, 3), "SBH": (1, 2, 0, 3)}

Halves = Annotated[Tensor, takes(*HALVES)]
OptionalHalves = Annotated[Tensor | None, takes(*HALVES)]
OptionalMask = Annotated[Tensor | None, takes(torch.bool, torch.uint8)]


def _outside_band(mask: Tensor, sides: list[int], window: tuple[int, int]) -> Tensor:
    """The band is counted from the diagonal that ends in the last query and the last key."""
    triangle = torch.ones(_TRIANGLE_SIDE, _TRIANGLE_SIDE, dtype=torch.bool).triu(1)
    require(torch.equal(mask.bool(), triangle), f"a band needs the upper triangle of {_TRIANGLE_SIDE} squared as mask")
    ahead = torch.arange(sides[1]) - torch.arange(sides[0])[:, None] - (sides[1] - sides[0])
    return (ahead < -window[0]) | (ahead > window[1])


class _Problem:
    """The checked inputs, in fp32 as [batch, heads, length, size]."""

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, heads: int, layout: str) -> None:
        require(not FIRST_GENERATION, "this chip has no fused attention")
        require(layout in _TO_BNSD, f"the layout {layout} is not one of {', '.join(_TO_BNSD)}")
        require(query.ndim == key.ndim == len(layout), f"the layout {layout} takes tensors of {len(layout)} axes")
        require(1 <= heads <= MAX_HEADS, f"there may be 1 to {MAX_HEADS} heads")
        same_type(query, key, value)
        require_shape("value", value, key.shape)
        require(len(layout) == 4 or query.shape[2] % heads == 0, "headNum must divide the hidden size")
        self.layout, self.dtype = layout, query.dtype
        self.size = query.shape[3] if len(layout) == 4 else query.shape[2] // heads
        require(self.size % HEAD_SIZE_STEP == 0, f"the head size {self.size} is not a multiple of {HEAD_SIZE_STEP}")
        require(0 < self.size <= MAX_HEAD_SIZE, f"the head size may be {MAX_HEAD_SIZE} at most")
        self.query, key, value = (self.by_heads(tensor).float() for tensor in (query, key, value))
        batch, query_heads, length, _ = self.query.shape
        require(query_heads == heads, f"headNum is {heads}, and the query has {query_heads} heads")
        require((len(key), key.shape[3]) == (batch, self.size), "queries and keys differ in batch or head size")
        require(key.shape[1] and heads % key.shape[1] == 0, "the keys' heads must divide the queries'")
        require(1 <= batch <= MAX_BATCH, f"the batch may be 1 to {MAX_BATCH}")
        require(all(1 <= n <= MAX_LENGTH for n in (length, key.shape[2])), f"lengths may be 1 to {MAX_LENGTH}")
        self.sharing = heads // key.shape[1]
        self.key, self.value = key.repeat_interleave(self.sharing, 1), value.repeat_interleave(self.sharing, 1)

    def by_heads(self, x: Tensor) -> Tensor:
        """A view, so that results can be written through it."""
        return (x.unflatten(2, (-1, self.size)) if len(self.layout) == 3 else x).permute(_TO_BNSD[self.layout])

    def rounded(self, x: Tensor) -> Tensor:
        """What the vector unit hands to the cube unit has the inputs' type."""
        return x.to(self.dtype).float()

    def scores(self, scale: float, mask: Tensor | None, window: tuple[int, int], sparse_mode: int) -> Tensor:
        scores = self.query @ self.key.mT * scale
        if mask is None:  # then CANN ignores the mode and the window, and says nothing
            return scores
        batch, heads, *sides = scores.shape
        if sparse_mode == _BAND:
            return scores.masked_fill(_outside_band(mask, sides, window), _DISCARDED)
        shapes = [[batch, heads, *sides], [batch, 1, *sides], sides]
        require(list(mask.shape) in shapes, f"the mask has the shape {list(mask.shape)}, and may have {shapes}")
        require(window[0] >= sides[0] and window[1] >= sides[1], "sliding windows are not implemented")
        return scores.masked_fill(mask.bool(), _DISCARDED)


def _refuse_extras(extras: tuple[Tensor | Ints | None, ...], keep_probability: float, sparse_mode: int) -> None:
    require(all(extra is None or not len(extra) for extra in extras), "pse, dropout and prefixes are not implemented")
    require(keep_probability == 1, "dropout is not implemented")
    require(sparse_mode in (0, 1, _BAND), "of the sparse modes, only the band is implemented")


@kernel("aclnnFlashAttentionScore")
def attention(
    query: Halves,
    key: Halves,
    value: Halves,
    shift: OptionalHalves,
    drop_mask: OptionalMask,
    padding_mask: OptionalMask,
    mask: OptionalMask,
    prefix: Ints | None,
    scale: float,
    keep_probability: float,
    tokens_before: int,
    tokens_after: int,
    heads: int,
    layout: str,
    inner_precise: int,
    sparse_mode: int,
    largest_out: Singles,
    sum_out: Singles,
    unused_out: Tensor | None,
    out: Halves,
) -> None:
    _refuse_extras((shift, drop_mask, padding_mask, prefix), keep_probability, sparse_mode)
    problem = _Problem(query, key, value, heads, layout)
    same_type(query, out)
    require_shape("the output", out, query.shape)
    scores = problem.scores(scale, mask, (tokens_before, tokens_after), sparse_mode)
    largest = scores.amax(3, True)
    weights = (scores - largest).exp()
    total = weights.sum(3, True)
    write(problem.by_heads(out), problem.rounded(weights) @ problem.value / total)
    write(largest_out, largest.repeat(1, 1, 1, STATISTIC_COPIES))
    write(sum_out, total.repeat(1, 1, 1, STATISTIC_COPIES))


@kernel("aclnnFlashAttentionScoreGrad")
def attention_backward(
    query: Halves,
    key: Halves,
    value: Halves,
    gradient: Halves,
    shift: OptionalHalves,
    drop_mask: OptionalMask,
    padding_mask: OptionalMask,
    mask: OptionalMask,
    largest: Singles,
    total: Singles,
    unused: Tensor | None,
    result: Halves,
    prefix: Ints | None,
    scale: float,
    keep_probability: float,
    tokens_before: int,
    tokens_after: int,
    heads: int,
    layout: str,
    inner_precise: int,
    sparse_mode: int,
    query_out: Halves,
    key_out: Halves,
    value_out: Halves,
    shift_out: Tensor | None,
) -> None:
    """Like the real kernel, it rebuilds the softmax from the forward pass's statistics and result."""
    _refuse_extras((shift, drop_mask, padding_mask, prefix), keep_probability, sparse_mode)
    problem = _Problem(query, key, value, heads, layout)
    same_type(query, gradient, result, query_out, key_out, value_out)
    require_shape("the gradient", gradient, query.shape)
    require_shape("the forward result", result, query.shape)
    for statistic in (largest, total):
        require_shape("a statistic", statistic, (*problem.query.shape[:3], STATISTIC_COPIES))
    weights = (
        problem.scores(scale, mask, (tokens_before, tokens_after), sparse_mode) - largest[..., :1]
    ).exp() / total[..., :1]
    slope = problem.by_heads(gradient).float()
    expected = (slope * problem.by_heads(result).float()).sum(3, True)
    of_scores = problem.rounded(weights * (slope @ problem.value.mT - expected))
    write(problem.by_heads(query_out), of_scores @ problem.key * scale)
    of_key, of_value = of_scores.mT @ problem.query * scale, problem.rounded(weights).mT @ slope
    for out, shared in ((key_out, of_key), (value_out, of_value)):
        write(problem.by_heads(out), shared.unflatten(1, (-1, problem.sharing)).sum(2))
