"""CogVideoX's position tables. They are made on the host, with a row for each video token: by time, row and column."""

from collections.abc import Sequence

import numpy as np

from mindone_opensora.layers.embeddings import frequencies

Grid = tuple[int, int, int]


def _by_token(time: np.ndarray, row: np.ndarray, column: np.ndarray) -> list[np.ndarray]:
    """Each axis's [positions, channels], repeated along the other two axes."""
    grid = (len(time), len(row), len(column))
    parts = (time[:, None, None], row[None, :, None], column[None, None])
    return [np.broadcast_to(part.astype(np.float32), (*grid, part.shape[-1])) for part in parts]


def _angles(positions: Sequence[np.ndarray], width: int) -> list[np.ndarray]:
    """Time has a quarter of the channels, and rows and columns share the rest."""
    widths = (width // 4, 3 * width // 8, 3 * width // 8)
    return [np.outer(along, frequencies(channels)) for along, channels in zip(positions, widths, strict=True)]


def additive_table(grid: Grid, width: int, time_scale: float, space_scale: float) -> np.ndarray:
    """[tokens, width]. Unlike in the rotary table, the column's channels come before the row's."""
    positions = [
        np.arange(size) / scale for size, scale in zip(grid, (time_scale, space_scale, space_scale), strict=True)
    ]
    time, row, column = _by_token(*(np.hstack((np.sin(part), np.cos(part))) for part in _angles(positions, width)))
    return np.concatenate((time, column, row), -1).reshape(-1, width)


def _fitted(rows: int, columns: int, base: tuple[int, int]) -> list[np.ndarray]:
    """Positions in the largest centred part of `base` that has the grid's aspect ratio, as upstream spaces them."""
    if rows / columns > base[0] / base[1]:
        extents = (base[0], round(base[0] / rows * columns))
    else:
        extents = (round(base[1] / columns * rows), base[1])
    positions = []
    for count, extent, whole in zip((rows, columns), extents, base, strict=True):
        start = round((whole - extent) / 2)
        positions.append(np.linspace(start, (start + extent) * (count - 1) / count, count))
    return positions


def rotary_table(grid: Grid, head_size: int, fit_into: tuple[int, int] | None = None) -> np.ndarray:
    """[cosines and sines, tokens, head_size]. Both channels of a pair have the same angle."""
    time, *space = (np.arange(size) for size in grid)
    angles = _angles([time, *(_fitted(grid[1], grid[2], fit_into) if fit_into else space)], head_size)
    halves = [np.concatenate(_by_token(*map(wave, angles)), -1) for wave in (np.cos, np.sin)]
    return np.stack(halves).repeat(2, -1).reshape(2, -1, head_size)
