"""A formula for the peak memory of VAE training on one card, in bf16 or fp16.

It counts the activations of the networks' blocks. docs/autoencoders.md compares it with the dry run.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.planning.memory import GIB
from mindone_opensora.planning.setup import EVERYTHING, NOTHING, Kept, Setup

# In bytes for each value of a block's input and output:
KEPT_BY_A_BLOCK = 8.0  # without recomputation; with it, only the input, at 2
WORKING_SET = 10.0  # the backward pass of the largest block
FORWARD_ONLY = 5.0  # the largest block of a frozen network
PER_LPIPS_PIXEL = 2500  # bytes, of one chunk


class Block(NamedTuple):
    """Values for each pixel of the clip."""

    inputs: float
    outputs: float


def level_blocks(widths: Sequence[int], shares: Sequence[float], units: int, decodes: bool) -> list[Block]:
    """Return the blocks of one half. Levels go from the finest; `shares` are their sizes relative to the clip."""
    order = list(zip(widths, shares, strict=True))[:: -1 if decodes else 1]
    blocks, (width, share) = [], order[0]
    for next_width, next_share in order:
        if next_share != share:
            blocks.append(Block(width * share, width * next_share))
        inputs = [width] + [next_width] * (units - 1)
        blocks += [Block(channels * next_share, next_width * next_share) for channels in inputs]
        width, share = next_width, next_share
    return blocks + [Block(widths[-1] * shares[-1], widths[-1] * shares[-1])] * 3  # the middle


class Blocks(NamedTuple):
    """What a family states about its networks, for one shape."""

    trained: list[Block]  # all that the gradient passes through
    encoder: list[Block]
    is_chunked: bool = False  # whether they work on `vae_micro_batch_size` frames at a time
    excess: float = 1.0  # of the dry run over this count


@dataclass(frozen=True)
class AutoencoderMemory:
    parameters: int
    trained: int
    blocks: Callable[[BatchShape], Blocks]
    frames_per_chunk: int | None
    has_lpips: bool
    encoders: tuple[str, ...] = ()
    simulates_vae: bool = False
    unsimulated_gib: float = 0.0

    def arithmetic(self, shape: BatchShape) -> float:
        """Up to a factor, this is the count of pixels: convolutions do the same work for each."""
        return math.prod(shape)

    def ways_to_keep(self, shape: BatchShape, setup: Setup, is_auto: bool) -> list[Kept]:
        return [NOTHING, EVERYTHING] if is_auto else [NOTHING]

    def _activations(self, shape: BatchShape, recomputes: bool) -> float:
        blocks, frames = self.blocks(shape), shape.samples * shape.frames
        chunk = min(1.0, (self.frames_per_chunk or frames) / frames)
        at_once = chunk if blocks.is_chunked else 1.0
        kept = sum(2 * block.inputs if recomputes else KEPT_BY_A_BLOCK * sum(block) for block in blocks.trained)
        working = WORKING_SET * max(map(sum, blocks.trained)) * at_once if recomputes else 0
        lpips = PER_LPIPS_PIXEL * chunk if self.has_lpips else 0
        encoding = FORWARD_ONLY * max(map(sum, blocks.encoder)) * at_once
        return blocks.excess * math.prod(shape) * max(kept + max(working, lpips), encoding)

    def peak_gib(self, shape: BatchShape, setup: Setup) -> float:
        optimizer = 0 if setup.offload_optimizer else 12 * self.trained / setup.parts_from(1)
        gradients = 4 * self.trained / setup.parts_from(2)
        summed = gradients if setup.accumulates else 0
        batch = max(self._activations(shape, setup.use_recompute), gradients + 2 * self.trained)
        return (2 * self.parameters + optimizer + summed + batch) / GIB
