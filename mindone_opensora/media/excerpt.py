"""A part of a clip: a range of its frames, and a rectangle of its picture."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mindone_opensora.base.places import Stored
from mindone_opensora.media.source import BadClip, Source, check_limits

_ROUNDING = 0.0005  # seconds; a frame's time may have been written with three decimals
_OVERSHOOT = 1.0  # seconds by which an end may lie beyond the file's without a remark
_REMEDY = "if the file is cut already, set use_ranges to False"


class Moment(NamedTuple):
    """A time since the clip began. With `frames` it is a timecode, which counts whole frames."""

    seconds: float = 0.0
    frames: int | None = None
    drops_frames: bool = False  # as NTSC's timecodes do

    def __str__(self) -> str:
        if self.frames is None:
            return f"{self.seconds:.10g} s"
        minutes, seconds = divmod(int(self.seconds), 60)
        clock = f"{minutes // 60:02d}:{minutes % 60:02d}:{seconds:02d}{';' if self.drops_frames else ':'}"
        return f"{clock}{self.frames:02d}" if self.seconds else f"frame {self.frames}"

    def frame_index(self, times: np.ndarray, rate: float) -> int:
        """Return the earliest frame that is not before it."""
        if self.frames is None:
            return int(np.searchsorted(times, self.seconds - _ROUNDING))
        nominal, minutes = round(rate), int(self.seconds) // 60
        dropped = nominal // 15 * (minutes - minutes // 10) if self.drops_frames else 0
        return nominal * int(self.seconds) + self.frames - dropped


class Cut(NamedTuple):
    start: Moment | None = None
    end: Moment | None = None  # not included
    crop: tuple[int, int, int, int] | None = None  # left, right, top and bottom

    def __str__(self) -> str:
        parts = [f"{self.start or 'the start'} to {self.end or 'the end'}"] if self.start or self.end else []
        return ", ".join(parts + ([f"crop {' '.join(map(str, self.crop))}"] if self.crop else []))


class Excerpt(NamedTuple):
    path: Stored
    cut: Cut
    timed_by: Stored | None = None  # a video with as many frames, whose times they take

    def __str__(self) -> str:
        return f"{self.path} [{self.cut}]"


ClipFile = Stored | Excerpt


class CutSource:
    def __init__(self, source: Source, excerpt: Excerpt) -> None:
        start, end, crop = excerpt.cut
        times, rate = source.times(), source.rate(0, source.num_frames - 1)
        self.source, self.is_still, self.remarks = source, source.is_still, list(source.remarks)
        self.corrections = source.corrections
        self._first = start.frame_index(times, rate) if start else 0
        stop = end.frame_index(times, rate) if end else len(times)
        if source.is_still and not self._first:
            stop = 1
        self.num_frames, length = min(stop, len(times)) - self._first, times[-1] + 1 / rate
        extent = f"the file has {len(times)} frame(s) in {length:.2f} s"
        if self.num_frames < 1:
            raise BadClip(excerpt.path, f"its range holds no frame, as {extent}; {_REMEDY}")
        if end and (stop > len(times) + 1 or end.seconds > length + _OVERSHOOT) and not source.is_still:
            self.remarks.append(f"its range ends late, as {extent}")
        left, right, top, bottom = crop or (0, source.width, 0, source.height)
        if right > source.width or bottom > source.height:
            size = f"{source.width} wide and {source.height} high"
            raise BadClip(excerpt.path, f"its crop lies outside the picture, which is {size}; {_REMEDY}")
        self._rectangle, self.height, self.width = np.s_[top:bottom, left:right], bottom - top, right - left
        check_limits(excerpt.path, self.height, self.width)

    def frames(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        for frame in self.source.frames([self._first + index for index in indices]):
            yield frame[self._rectangle]

    def times(self) -> np.ndarray:
        times = self.source.times()[self._first : self._first + self.num_frames]
        return times - times[0]

    def rate(self, first: int, last: int) -> float:
        return self.source.rate(self._first + first, self._first + last)
