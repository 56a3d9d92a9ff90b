"""Marks what the backward pass computes again, and what the forward pass keeps for it."""

from collections.abc import Sequence

from mindspore import nn

from mindone_opensora.backend.kernels.flash_attention import FlashAttention
from mindone_opensora.layers.linear import DiffusersFeedForward, FeedForward
from mindone_opensora.planning.setup import Kept


def _long_attention(block: nn.Cell) -> list[nn.Cell]:
    return [cell for _, cell in block.cells_and_names() if isinstance(cell, FlashAttention) and cell.is_long]


def _feed_forward_outputs(block: nn.Cell) -> list[nn.Cell]:
    cells = (cell for _, cell in block.cells_and_names() if isinstance(cell, FeedForward | DiffusersFeedForward))
    return [cell.output_layer().product for cell in cells]


def _last(blocks: Sequence[nn.Cell], share: float) -> Sequence[nn.Cell]:
    return blocks[len(blocks) - round(share * len(blocks)) :]


def _set_apart(block: nn.Cell, mark: str) -> None:
    """`lazy_inline` shares one graph among all blocks for which this text is equal."""
    if hasattr(block, "cell_init_args"):
        block.cell_init_args += mark


def recompute_blocks(blocks: Sequence[nn.Cell], kept: Kept) -> None:
    """Call it before anything is compiled."""
    recomputed = blocks[: len(blocks) - round(kept.whole * len(blocks))]
    for find, share in ((_long_attention, kept.attention), (_feed_forward_outputs, kept.feed_forward)):
        for block in _last([block for block in recomputed if find(block)], share):
            for cell in find(block):
                cell.keep_output()
            _set_apart(block, find.__name__)
    for block in recomputed:
        block.recompute()
        _set_apart(block, "recomputed")
