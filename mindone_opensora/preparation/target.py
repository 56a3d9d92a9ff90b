"""What a training config asks of a clip: how long its parts should be, and whether any bucket takes it."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.preparation import ScenesConfig
from mindone_opensora.data.buckets import DROP_REASONS, TOO_SHORT, TOO_SMALL, Buckets
from mindone_opensora.data.windows import covers_clips
from mindone_opensora.media.source import MAX_FRAMES, measured_rate
from mindone_opensora.media.video import resampled_length
from mindone_opensora.preparation import scenes

_TICK = 0.001  # seconds; the coarsest that containers round their times to
_REASONS = {TOO_SHORT: "too short", TOO_SMALL: "too small"}


class Target:
    def __init__(self, data: DataConfig, config: ScenesConfig) -> None:
        data.resolutions()  # a config without sizes is refused before any decoding
        self._max_seconds, self._may_be_longer = config.max_seconds, "max_seconds" not in config.model_fields_set
        self.decides_shortest = "min_seconds" not in config.model_fields_set
        # Training may take shorter clips, but they are not what the model is to learn.
        self._data = data.model_copy(update={"short_clips": "drop"}) if self.decides_shortest else data
        self._windows = data.max_views_per_clip if covers_clips(data) else data.views_per_clip or 1
        self._longest: dict[tuple[int, int], int] = {}

    def _longest_window(self, size: tuple[int, int]) -> int:
        """The frames that the longest bucket for this size spans, at the config's rate."""
        if size not in self._longest:
            buckets = Buckets(np.array([[MAX_FRAMES, *size]]), self._data).odds(0)
            self._longest[size] = max((each.shape[0] for each in buckets), default=1)
        return self._longest[size] * self._data.frame_stride if self._longest[size] > 1 else 0

    def length(self, first: int, stop: int, times: np.ndarray, file_rate: float) -> int:
        """The frames that training finds in this range."""
        if not self._data.target_fps or stop - first == 1:
            return stop - first
        rate = measured_rate(stop - first - 1, times[stop - 1] - times[first], _TICK, [file_rate])
        return resampled_length(stop - first, self._data.target_fps / rate)

    def divide(self, first: int, stop: int, times: np.ndarray, size: tuple[int, int]) -> Iterator[tuple[int, int]]:
        """Parts that fill the longest bucket if the scene can, and that its windows cover."""
        frames, seconds = stop - first, times[stop] - times[first]
        per_frame = frames / seconds / self._data.target_fps if self._data.target_fps else 1
        window = math.ceil(self._longest_window(size) * per_frame - 0.01)
        count = math.ceil(seconds / self._max_seconds - 1e-6)
        if window and (self._may_be_longer or window * seconds / frames <= self._max_seconds):
            if self._windows == 1:
                return pairwise([*range(first, stop, window), stop])
            if self._may_be_longer:
                count = min(count, frames // window)
            count = max(count, math.ceil(frames / (self._windows * window)))
        return scenes.divide(first, stop, times, seconds / max(count, 1))

    def objections(self, sizes: Sequence[tuple[int, int, int]]) -> dict[int, tuple[str, str]]:
        """The reason and its detail for each of these frames, heights and widths that no bucket takes."""
        buckets = Buckets(np.array(sizes, np.int32).reshape(-1, 3), self._data)
        outcomes = buckets.draw(seed=0, epoch=0).tolist()
        objections = {}
        for clip in sorted(set(range(len(sizes))) - set(buckets.drawable().tolist())):
            frames, height, width = sizes[clip]
            why = DROP_REASONS[outcomes[clip]].partition(" (")[0]
            detail = f"the config finds {frames} frame(s) of {height}x{width} in it: {why}"
            objections[clip] = _REASONS.get(outcomes[clip], "no bucket"), detail
        return objections
