"""A clip at another frame rate, with the same speed."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from mindone_opensora.media.source import Source

_SLACK = 1e-6  # for times that are equal but for rounding


def resampled_length(frames: int, ratio: float) -> int:
    """`ratio` is the new rate over the old."""
    return max(math.floor((frames - 1) * ratio + _SLACK) + 1, math.floor(frames * ratio + _SLACK))


class Resampled:
    """Each frame is the source's that is nearest in time. So frames are dropped or repeated, and never blended."""

    def __init__(self, source: Source, fps: float) -> None:
        self.source, self.fps = source, fps
        self.height, self.width, self.is_still = source.height, source.width, source.is_still
        self.remarks, self.corrections = source.remarks, source.corrections
        self.num_frames = resampled_length(source.num_frames, fps / source.rate(0, source.num_frames - 1))

    def _time_of(self, index: int) -> float:
        return index / self.source.rate(0, index)

    def _nearest(self, time: float) -> int:
        after = bisect_right(range(self.source.num_frames), time, key=self._time_of)
        if after == self.source.num_frames or time - self._time_of(after - 1) < self._time_of(after) - time + _SLACK:
            return after - 1
        return after

    def frames(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        repeats = Counter(self._nearest(index / self.fps) for index in indices)
        for frame, count in zip(self.source.frames(list(repeats)), repeats.values(), strict=True):
            yield from [frame] * count

    def times(self) -> np.ndarray:
        return np.arange(self.num_frames) / self.fps

    def rate(self, first: int, last: int) -> float:
        return self.fps
