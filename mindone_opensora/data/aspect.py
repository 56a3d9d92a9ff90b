"""Sizes and lengths by name: `720p` at `9:16`, `4s`."""

import re

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.config import buckets

_FRAMES_IN_TWO_SECONDS = 51
_RATIO_TOLERANCE = 0.1
_MISNAMED_RATIOS = {"50:27": 2.08}  # upstream's name for its tallest size


def nearest_ratio(table: buckets.Resolution, ratios: np.ndarray) -> np.ndarray:
    """For each height / width, the position of the nearest size in the table; the earlier one on a tie."""
    keys, positions = np.unique([float(key) for key in table.sizes], return_index=True)
    above = np.minimum(np.searchsorted(keys, ratios), len(keys) - 1)
    below = np.maximum(above - 1, 0)
    lead = np.abs(keys[above] - ratios) - np.abs(keys[below] - ratios)
    lower_wins = (lead > 0) | ((lead == 0) & (positions[below] < positions[above]))
    return positions[np.where(lower_wins, below, above)]


def image_size(resolution: str, aspect_ratio: str) -> tuple[int, int]:
    """Height and width for a resolution and a ratio written height:width, so `9:16` is landscape."""
    try:
        table = buckets.resolution(str(resolution))
    except ValueError as error:
        raise UserError(str(error)) from None
    sides = re.fullmatch(r"\s*([1-9]\d{0,4})\s*:\s*([1-9]\d{0,4})\s*", str(aspect_ratio))
    if not sides:
        raise UserError(f"{aspect_ratio!r} is not an aspect ratio.", 'Write height:width, in YAML with quotes: "9:16".')
    ratio = _MISNAMED_RATIOS.get(f"{sides[1]}:{sides[2]}", int(sides[1]) / int(sides[2]))
    key = list(table.sizes)[int(nearest_ratio(table, np.array(ratio)))]
    if abs(float(key) / ratio - 1) > _RATIO_TOLERANCE:
        raise UserError(
            f"{resolution} has no size near the aspect ratio {aspect_ratio}; its nearest height / width is {key}.",
            "Choose another ratio, or give image_size.",
        )
    return table.sizes[key]


def frame_count(length: str | int) -> int:
    """Frames in `51`, in `4s` (51 for every two seconds) or in `2x` (multiples of 51)."""
    parts = re.fullmatch(r"(\d{1,9})([sx]?)", str(length).strip().lower())
    halves_per_unit = {"": 2, "s": _FRAMES_IN_TWO_SECONDS, "x": 2 * _FRAMES_IN_TWO_SECONDS}
    frames, half = divmod(int(parts[1]) * halves_per_unit[parts[2]], 2) if parts else (0, 0)
    if half or not 1 <= frames <= buckets.MAX_BUCKET_FRAMES:
        raise UserError(
            f"{length!r} is not a length.",
            f"Give 1 to {buckets.MAX_BUCKET_FRAMES} frames, an even number of seconds (4s) or a multiple of 51 (2x).",
        )
    return frames
