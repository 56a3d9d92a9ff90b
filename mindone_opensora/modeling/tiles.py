"""Runs an encoder or a decoder on overlapping tiles, and blends the results."""

from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import numpy as np

from mindone_opensora.parallel.exchange import ONE_RANK, Exchange

Convert = Callable[[np.ndarray], np.ndarray]  # on [B, C, T, H, W]


class Cuts(NamedTuple):
    """Along one axis."""

    size: int  # of a tile going in
    stride: int
    blend: int  # lines of a tile coming out
    keep: int

    @classmethod
    def of(cls, size_in: int, size_out: int, overlap: float) -> "Cuts":
        blend = int(size_out * overlap)
        return cls(size_in, int(size_in * (1 - overlap)), blend, size_out - blend)


def _blend(neighbour: np.ndarray, tile: np.ndarray, lines: int, axis: int) -> None:
    """Fade from the neighbour's last lines into the tile's first, in place."""
    before, own = neighbour.swapaxes(axis, -1), tile.swapaxes(axis, -1)
    if lines := min(lines, before.shape[-1], own.shape[-1]):
        share = np.arange(lines, dtype=np.float32) / lines
        own[..., :lines] = before[..., -lines:] * (1 - share) + own[..., :lines] * share


def by_tiles(run: Convert, clip: np.ndarray, down: Cuts, across: Cuts, exchange: Exchange = ONE_RANK) -> np.ndarray:
    """The ranks of `exchange` share out the tiles, and each gets the whole result."""
    tops, lefts = range(0, clip.shape[3], down.stride), range(0, clip.shape[4], across.stride)
    pieces = [clip[..., top : top + down.size, left : left + across.size] for top in tops for left in lefts]
    tiles, strips = exchange.map(run, pieces), []
    above: list[np.ndarray] = []
    for _ in tops:
        row: list[np.ndarray] = []
        for tile in islice(tiles, len(lefts)):
            if above:
                _blend(above[len(row)], tile, down.blend, 3)
            if row:
                _blend(row[-1], tile, across.blend, 4)
            row.append(tile)
        strips.append(np.concatenate([tile[..., : down.keep, : across.keep] for tile in row], axis=4))
        above = row
    return np.concatenate(strips, axis=3)


def by_squares(run: Convert, clip: np.ndarray, side: int, side_out: int, overlap: float) -> np.ndarray:
    cuts = Cuts.of(side, side_out, overlap)
    return by_tiles(run, clip, cuts, cuts)
