"""Runs an encoder or a decoder on overlapping squares, and blends the results."""

from collections.abc import Callable

import numpy as np

Convert = Callable[[np.ndarray], np.ndarray]  # on [B, C, T, H, W]


def _fade_in(tile: np.ndarray, neighbour: np.ndarray, lines: int, axis: int) -> None:
    own, other = np.moveaxis(tile, axis, -1), np.moveaxis(neighbour, axis, -1)
    if lines := min(lines, own.shape[-1], other.shape[-1]):
        share = np.arange(lines, dtype=np.float32) / lines
        own[..., :lines] = share * own[..., :lines] + (1 - share) * other[..., -lines:]


def by_squares(convert: Convert, x: np.ndarray, side: int, side_out: int, overlap: float) -> np.ndarray:
    stride, faded = int(side * (1 - overlap)), int(side_out * overlap)
    kept = side_out - faded
    rows: list[np.ndarray] = []
    above: list[np.ndarray] = []
    for top in range(0, x.shape[3], stride):
        row = [convert(x[..., top : top + side, left : left + side]) for left in range(0, x.shape[4], stride)]
        for column, tile in enumerate(row):
            if above:
                _fade_in(tile, above[column], faded, 3)
            if column:
                _fade_in(tile, row[column - 1], faded, 4)
        rows.append(np.concatenate([tile[..., :kept, :kept] for tile in row], 4))
        above = row
    return np.concatenate(rows, 3)
