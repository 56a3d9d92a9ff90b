"""What every decoder offers, and the limits that all of them apply."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from mindone_opensora.base.errors import UserError

MAX_PIXELS = 80_000_000
MAX_ELONGATION = 100
MAX_FRAMES = 2_000_000
DEFAULT_RATE = 24.0
# What is done to some files only. Caches are keyed by these words, so they must not change.
COLOURS, DEINTERLACING, WHOLE_HEIF = "colours", "deinterlacing", "whole HEIF"

# Called whenever a decoder gets further, so that a watcher can tell a long file from a hung one.
progress_listeners: list[Callable[[], None]] = []
# Each encloses a wait for object storage, which has a limit of its own, and is told what to call it.
wait_listeners: list[Callable[[str], AbstractContextManager]] = []


class BadClip(UserError):
    """A file that cannot be used. `lasting` is False where a second try could succeed on the same bytes."""

    def __init__(self, path: object, reason: str, lasting: bool = True) -> None:
        super().__init__(f"Cannot use {str(path)!r}: {reason}.", "Check the path, or replace the file.")
        self.args = (path, reason, lasting)
        self.reason = reason
        self.lasting = lasting


class Source(Protocol):
    """A clip as it is displayed: upright, with square pixels."""

    num_frames: int
    height: int
    width: int
    is_still: bool
    remarks: list[str]  # for `scan`: where the frames are not simply what the file stores
    corrections: list[str]  # those of the three above that its pixels depend on

    def frames(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        """uint8 [H, W, 3] for each of the strictly rising indices."""

    def times(self) -> np.ndarray:
        """Each frame's seconds since the clip began."""

    def rate(self, first: int, last: int) -> float:
        """Frames per second between two frames."""


def report_progress() -> None:
    for listener in progress_listeners:
        listener()


def check_limits(path: object, height: int = 0, width: int = 0, frames: int = 0) -> None:
    if height * width > MAX_PIXELS:
        raise BadClip(path, f"{height}x{width} is above the limit of {MAX_PIXELS:,} pixels")
    if max(height, width) > MAX_ELONGATION * min(height, width) > 0:  # covering a bucket would blow it up
        raise BadClip(path, f"{height}x{width} is thinner than the limit of 1:{MAX_ELONGATION}")
    if frames > MAX_FRAMES:
        raise BadClip(path, f"it is longer than the limit of {MAX_FRAMES:,} frames")


def measured_rate(intervals: int, seconds: float, tick: float, declared: Sequence[float]) -> float:
    """Frames per second. Timestamps are rounded to a tick, so a declared or whole rate wins if it explains them."""
    if intervals < 1 or seconds <= 0:
        return declared[0] if declared else DEFAULT_RATE
    rate = intervals / seconds
    slack = min(tick, 0.5 / rate) * 1.001
    return next((r for r in (*declared, round(rate)) if r > 0 and abs(intervals / r - seconds) <= slack), rate)
