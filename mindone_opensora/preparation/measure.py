"""Takes every score from one decode of a piece, and stores them. No threshold but the borders' is applied here."""

import operator
from collections import deque
from pathlib import Path

import numpy as np

from mindone_opensora.base.files import atomic_path
from mindone_opensora.media.source import report_progress
from mindone_opensora.media.transforms import cv2
from mindone_opensora.preparation.borders import lit_box
from mindone_opensora.preparation.duplicates import picture_hash
from mindone_opensora.preparation.pieces import Piece, frames_of

_SAMPLE_SIDE = 448  # the longer side of a stored frame, which is what many vision models take
# Hue is mostly noise where a picture is grey, and footage without colour has only its brightness to tell cuts by.
HSV_WEIGHTS = (0.5, 1, 2)

# One for each frame. Change compares it with the next frame, and motion with the one `lag` later.
FRAME = np.dtype([("end", "f8"), ("change", "f4"), ("motion", "f4"), ("brightness", "f4"), ("hash", "u8")])
# About one for each second, with a picture.
SAMPLE = np.dtype([("frame", "i4"), ("sharpness", "f4"), ("box", "i4", 4), ("straight", "?", 4)])


def piece_file(folder: Path, first: int) -> Path:
    return folder / f"{first}.npz"


def picture_file(folder: Path, frame: int) -> Path:
    return folder / f"{frame}.jpg"


def change_between(hsv: np.ndarray, other: np.ndarray) -> float:
    """PySceneDetect's content score. Its own call takes a tenth as long as decoding a 720p frame does."""
    return sum(map(operator.mul, cv2.mean(cv2.absdiff(hsv, other)), HSV_WEIGHTS)) / sum(HSV_WEIGHTS)


def _shrink(pixels: np.ndarray) -> np.ndarray:
    # Exact halving is many times faster than averaging by any other factor.
    while max(pixels.shape) >= 2 * _SAMPLE_SIDE and min(pixels.shape[:2]) >= 2:
        height, width = pixels.shape[0] // 2, pixels.shape[1] // 2
        pixels = cv2.resize(pixels[: 2 * height, : 2 * width], (width, height), interpolation=cv2.INTER_AREA)
    scale = min(_SAMPLE_SIDE / max(pixels.shape), 1)
    return cv2.resize(pixels, [max(round(side * scale), 1) for side in pixels.shape[1::-1]])


def _sample(pixels: np.ndarray, frame: int, folder: Path, border_level: int) -> tuple:
    box, straight = lit_box(pixels, border_level)
    picture = cv2.cvtColor(_shrink(pixels), cv2.COLOR_RGB2BGR)
    with atomic_path(picture_file(folder, frame), durable=False) as temporary:
        temporary.write_bytes(cv2.imencode(".jpg", picture, [cv2.IMWRITE_JPEG_QUALITY, 80])[1])
    grey = cv2.cvtColor(picture, cv2.COLOR_BGR2GRAY)
    x0, x1, y0, y1 = (round(side * len(picture) / len(pixels)) for side in box)
    inside = grey[y0 + 2 : y1 - 2, x0 + 2 : x1 - 2]  # a border's edge is sharp, however blurred the picture
    sharpness = cv2.meanStdDev(cv2.Laplacian(inside if inside.size else grey, cv2.CV_16S))[1].item() ** 2
    return frame, sharpness, box, straight


class _Sampler:
    """Picks a frame each second, and three in the first second of a shot, so that a short clip shows its action."""

    def __init__(self, start: float) -> None:
        self._shot_began, self._picked = start, -np.inf
        self._changes = deque([0.0], maxlen=3)

    def picks(self, time: float, change: float) -> bool:
        may_be_cut = change > 1.5 * max(self._changes) + 5  # cuts are decided later, by thresholds that may change
        self._changes.append(change)
        if may_be_cut:
            self._shot_began = time
        if time - self._picked < (0.19 if may_be_cut else 0.39 if time - self._shot_began < 0.95 else 0.99):
            return False
        self._picked = time
        return True


def measure(piece: Piece, folder: Path, border_level: int) -> None:
    frames = np.zeros(piece.length, FRAME)
    changes, motions, brightnesses, hashes = (frames[name] for name in ("change", "motion", "brightness", "hash"))
    own, samples, last_hsv = len(piece.times) - 1, [], None
    recent: deque[np.ndarray] = deque(maxlen=piece.lag)
    sampler = _Sampler(piece.times[0])
    for index, (small, full) in enumerate(frames_of(piece)):
        grey = cv2.cvtColor(small, cv2.COLOR_BGR2GRAY)
        hsv, change = cv2.cvtColor(small, cv2.COLOR_BGR2HSV), 0.0
        if last_hsv is not None:
            changes[index - 1] = change = change_between(hsv, last_hsv)
        last_hsv = hsv
        if index >= piece.lag:
            motions[index - piece.lag] = cv2.norm(grey, recent[0], cv2.NORM_L1) / grey.size
        recent.append(grey)
        brightnesses[index], hashes[index] = sum(cv2.mean(small)) / 3, picture_hash(grey)
        if index < own and sampler.picks(piece.times[index], change):
            samples.append(_sample(full(), piece.first + index, folder, border_level))
        report_progress()
    frames["end"][:own] = piece.times[1:]
    with atomic_path(piece_file(folder, piece.first)) as temporary:
        np.savez(temporary, frames=frames[:own], samples=np.array(samples, SAMPLE))
