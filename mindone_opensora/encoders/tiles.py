"""Runs an encoder or a decoder on parts of a clip: overlapping tiles, or one chunk of frames after another.

Such a half of a VAE takes a chunk and the caches of the chunk before, and gives its result and new caches. It has two
graphs with dynamic shapes, for a clip's first chunk and for the later ones. The caches stay on the device.
"""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from mindspore import Tensor, nn

from mindone_opensora.backend import device
from mindone_opensora.backend.graph import Field, Graph, Method, dtype_name, to_array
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


class InChunks:
    def __init__(self, half: nn.Cell, cuts: Callable[[int], Sequence[int]]) -> None:
        """`cuts` gives the frames at which the later chunks of a clip of some length begin."""
        self.half, self.cuts = half, cuts
        self._graphs: dict[int, Graph] = {}  # by the number of caches

    def _run(self, x: np.ndarray, caches: list[Tensor]) -> tuple[Tensor, ...]:
        named = {f"cache {n}": cache for n, cache in enumerate(caches)}
        if len(caches) not in self._graphs:
            fields = [Field(n, dtype_name(c.dtype), (*c.shape[:3], f"{n} H", f"{n} W")) for n, c in named.items()]
            clip = Field("x", "float32", (*x.shape[:2], "T", "H", "W"))
            self._graphs[len(caches)] = Graph(Method(self.half), [clip, *fields], title="a part of the VAE")
        return self._graphs[len(caches)]({"x": x, **named})

    def __call__(self, clip: np.ndarray) -> np.ndarray:
        """Convert [1, C, T, H, W], which may be uint8 pixels."""
        results: list[np.ndarray] = []
        caches: list[Tensor] = []
        for batch in np.split(clip, self.cuts(clip.shape[2]), axis=2):
            if batch.dtype == np.uint8:  # here, so that a whole clip never exists as floats
                batch = batch.astype(np.float32) / 127.5 - 1
            result, *later = self._run(batch, caches)
            results.append(to_array(result))
            device.discard(caches)
            caches = later
        device.discard(caches)
        return np.concatenate(results, axis=2)
