"""Finds black borders. A box is `[x0, x1, y0, y1]`, without its ends."""

import numpy as np

from mindone_opensora.media.transforms import cv2

_THINNEST = 4  # pixels
_SOFTNESS = 3  # pixels over which compression smears a border's edge
_POINTS = 96  # looked at along each row and column


def lit_box(rgb: np.ndarray, level: int) -> tuple[list[int], list[bool]]:
    """The box without the dark rows and columns around it, and whether each side is a straight edge.

    The box of a black frame is inside out, so that it adds nothing to the others of its scene.
    """
    height, width = rgb.shape[:2]
    columns, rows = (
        cv2.cvtColor(cv2.resize(rgb, size, interpolation=cv2.INTER_NEAREST), cv2.COLOR_RGB2GRAY)
        for size in ((width, _POINTS), (_POINTS, height))
    )
    xs, ys = np.flatnonzero(columns.mean(0) > level), np.flatnonzero(rows.mean(1) > level)
    if min(len(xs), len(ys)) <= 2 * _SOFTNESS:
        return [width, 0, height, 0], [False] * 4
    x0, x1, y0, y1 = int(xs[0]), int(xs[-1]) + 1, int(ys[0]), int(ys[-1]) + 1
    inside = rgb[y0:y1, x0:x1]
    lines = inside[:, _SOFTNESS], inside[:, -1 - _SOFTNESS], inside[_SOFTNESS], inside[-1 - _SOFTNESS]
    return [x0, x1, y0, y1], [np.count_nonzero(line > level) > 0.7 * line.size for line in lines]


def common_crop(boxes: np.ndarray, straight: np.ndarray, height: int, width: int) -> list[int] | None:
    """What holds the picture of all these frames. A side without a straight edge is a dark background, and stays."""
    whole = np.array([0, width, 0, height])
    union = np.where([True, False, True, False], boxes.min(0), boxes.max(0))
    has_edge = (straight & (abs(boxes - union) <= _SOFTNESS)).any(0)
    # A picture may well be dark along one of two bars, which are then alike in width.
    thickness = abs(union - whole)
    opposite = [1, 0, 3, 2]
    has_edge |= has_edge[opposite] & (abs(thickness - thickness[opposite]) <= _SOFTNESS)
    is_border = has_edge & (thickness >= _THINNEST)
    return np.where(is_border, union, whole).tolist() if is_border.any() else None
