"""Assigns clips to buckets of resolution, length and aspect ratio, from their sizes alone."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mindone_opensora.base.rng import generator
from mindone_opensora.config.buckets import Resolution
from mindone_opensora.config.data import LEAST_SIDE_STEP, DataConfig
from mindone_opensora.data.aspect import nearest_ratio
from mindone_opensora.data.windows import Shape

TOO_SMALL, TOO_SHORT, WRONG_KIND, NOT_DRAWN = -1, -2, -3, -4
DROP_REASONS = {
    TOO_SMALL: "smaller than every resolution (add a lower one to bucket_config, or set small_clips: keep)",
    TOO_SHORT: "shorter than every bucket (add a shorter one, or set short_clips: repeat_last)",
    WRONG_KIND: "videos of a size that has only one-frame buckets",
    NOT_DRAWN: "turned down by the probabilities in bucket_config",
}
_SMALLEST_SHARE = 0.8  # of a resolution's pixels, that a clip must have
_REDRAWS = 100
OWN_SIZE = "own size"


class Bucket(NamedTuple):
    resolution: str
    shape: Shape
    batch_size: int


class _Entry(NamedTuple):
    """One length at one resolution. Its buckets, one per aspect ratio, are numbered from `first_bucket`."""

    resolution: str
    table: Resolution
    frames: int
    keep_resolution: float
    keep_length: float
    first_bucket: int


class Buckets:
    """Clips that clear the same thresholds have the same odds, so those are worked out once for each such class."""

    def __init__(self, sizes: np.ndarray, config: DataConfig) -> None:
        self.config = config
        self.all: list[Bucket] = []
        self._entries: list[_Entry] = []
        for name, table, lengths in sorted(config.resolutions(), key=lambda each: -each[1].pixels):
            for length, (odds, batch_size) in sorted(lengths.items(), reverse=True):
                keep_resolution, keep_length = odds if isinstance(odds, tuple) else (odds, 1.0)
                self._entries.append(_Entry(name, table, length, keep_resolution, keep_length, len(self.all)))
                self.all += [Bucket(name, (length, *size), batch_size or 0) for size in table.sizes.values()]
        self._sizes = sizes
        self._ratios = sizes[:, 1] / sizes[:, 2]
        frames, pixels = sizes[:, 0], sizes[:, 1].astype(np.int64) * sizes[:, 2]
        self._least_frames = (config.frame_step + 1) * config.frame_stride  # of a video that keeps its own length
        spans = [entry.frames * config.frame_stride for entry in self._entries]
        if config.short_clips == "keep":
            spans.append(self._least_frames)
        lengths_needed = np.unique([2, *spans])
        pixels_needed = np.unique([_SMALLEST_SHARE * entry.table.pixels for entry in self._entries])
        classes = np.searchsorted(lengths_needed, frames, "right") * (len(pixels_needed) + 1)
        self._class_of = classes + np.searchsorted(pixels_needed, pixels, "right")
        self._members = dict(group_rows(self._class_of))
        self._odds: dict[int, dict[int, float]] = {}
        self._own: dict[tuple[int, int], np.ndarray] = {}  # by class and entry, the bucket of each member
        self._numbers: dict[Bucket, int] = {}  # of the buckets that were made for such clips
        for key, rows in self._members.items():
            counted = self._counted_pixels(frames[rows[0]], pixels[rows[0]])
            self._odds[key] = self._entry_odds(frames[rows[0]], counted)
            for outcome in self._odds[key]:
                self._add_own_buckets(key, outcome, is_small=counted > pixels[rows[0]] and not config.has_exact_sizes)
        self.batch_sizes = np.array([bucket.batch_size for bucket in self.all])

    def _counted_pixels(self, frames: int, pixels: int) -> int:
        """A small clip that is kept takes the lengths and batch sizes of the lowest resolution for its kind."""
        entries = [entry for entry in self._entries if entry.keep_resolution and entry.keep_length]
        of_its_kind = [entry for entry in entries if (entry.frames > 1) == (frames > 1)] or entries
        lowest = min(entry.table.pixels for entry in of_its_kind)
        return lowest if self.config.small_clips == "keep" and pixels < _SMALLEST_SHARE * lowest else pixels

    def _add_own_buckets(self, key: int, outcome: int, is_small: bool) -> None:
        """Make buckets for a class's clips, if they keep their own size or length in this entry."""
        if outcome < 0:
            return
        config, entry, clips = self.config, self._entries[outcome], self._members[key]
        lengths = self._sizes[clips, 0] // config.frame_stride
        is_short = config.short_clips == "keep" and 1 < entry.frames > lengths[0]
        if not (is_small or is_short):
            return
        shapes = np.full((len(clips), 3), entry.frames)
        shapes[:, 1:] = np.array(list(entry.table.sizes.values()))[nearest_ratio(entry.table, self._ratios[clips])]
        if is_short:
            shapes[:, 0] = (lengths - 1) // config.frame_step * config.frame_step + 1
        if is_small:
            step = math.lcm(config.side_step, LEAST_SIDE_STEP)
            shapes[:, 1:] = np.maximum(self._sizes[clips, 1:] // step, 1) * step
        distinct, places = np.unique(shapes, axis=0, return_inverse=True)
        name, batch_size = OWN_SIZE if is_small else entry.resolution, self.all[entry.first_bucket].batch_size
        numbers = [self._number_of(Bucket(name, tuple(shape), batch_size)) for shape in distinct.tolist()]
        self._own[key, outcome] = np.array(numbers)[places.ravel()]

    def _number_of(self, bucket: Bucket) -> int:
        if bucket not in self._numbers:
            self._numbers[bucket] = len(self.all)
            self.all.append(bucket)
        return self._numbers[bucket]

    def _entry_odds(self, frames: int, pixels: int) -> dict[int, float]:
        """The probability of each entry's number, and of each (negative) reason for being dropped."""
        config = self.config
        entries = {n: entry for n, entry in enumerate(self._entries) if pixels >= _SMALLEST_SHARE * entry.table.pixels}
        lengths = {entry.frames for entry in entries.values() if entry.keep_resolution and entry.keep_length}
        if not lengths:
            return {TOO_SMALL: 1.0}
        if lengths == {1} and frames > 1 and not config.image_size:
            return {WRONG_KIND: 1.0}
        if 1 in lengths and (frames == 1 or config.image_size):
            fitting = {1}
        else:
            shortest = min(lengths - {1})
            needed = {"drop": shortest * config.frame_stride, "keep": self._least_frames, "repeat_last": 1}
            if frames < needed[config.short_clips]:
                return {TOO_SHORT: 1.0}
            longest = max(frames // config.frame_stride, shortest)
            fitting = {entry.frames for entry in entries.values() if 1 < entry.frames <= longest}
        odds, unplaced = {}, 1.0
        for name in dict.fromkeys(entry.resolution for entry in entries.values()):
            # The first length that is not skipped is a clip's only chance at this resolution.
            looking, refused = unplaced, 0.0
            for number, entry in entries.items():
                if entry.resolution == name and entry.frames in fitting:
                    odds[number] = looking * entry.keep_length * entry.keep_resolution
                    refused += looking * entry.keep_length * (1 - entry.keep_resolution)
                    looking *= 1 - entry.keep_length
            unplaced = looking + refused
        return {outcome: share for outcome, share in (odds | {NOT_DRAWN: unplaced}).items() if share > 0}

    def _bucket_numbers(self, key: int, outcome: int, clips: np.ndarray | int) -> np.ndarray | int:
        if outcome < 0:
            return outcome
        if (key, outcome) in self._own:
            return self._own[key, outcome][np.searchsorted(self._members[key], clips)]
        entry = self._entries[outcome]
        return entry.first_bucket + nearest_ratio(entry.table, self._ratios[clips])

    def odds(self, clip: int) -> dict[Bucket, float]:
        """Every bucket that a clip can be drawn into, with its probability."""
        key = int(self._class_of[clip])
        shares = self._odds[key].items()
        return {self.all[self._bucket_numbers(key, outcome, clip)]: share for outcome, share in shares if outcome >= 0}

    def refusals(self) -> np.ndarray:
        """For each clip the key of the reason for which every epoch drops it, or 0."""
        found = np.zeros(len(self._ratios), np.int32)
        for key, odds in self._odds.items():
            found[self._members[key]] = min(max(odds), 0)
        return found

    def drawable(self) -> np.ndarray:
        """The clips that have a chance of some bucket."""
        return np.flatnonzero(self.refusals() == 0)

    def draw(self, seed: int, epoch: int, *stream: int) -> np.ndarray:
        """For each clip its position in `all`, or a key of `DROP_REASONS`."""
        numbers = np.empty(len(self._ratios), np.int32)
        by_chance = any(len(odds) > 1 for odds in self._odds.values())
        # With a handful of clips, an unlucky draw could leave one epoch of a long run without a batch.
        for attempt in range(_REDRAWS if by_chance else 1):
            rng = generator(seed, "buckets", epoch, attempt, *stream)
            for key, clips in self._members.items():
                odds = self._odds[key]
                drawn = rng.choice(len(odds), len(clips), p=list(odds.values()))
                for position, outcome in enumerate(odds):
                    chosen = clips[drawn == position]
                    numbers[chosen] = self._bucket_numbers(key, outcome, chosen)
            counts = np.bincount(numbers[numbers >= 0], minlength=len(self.all))
            if (counts >= (np.maximum(self.batch_sizes, 1) if self.config.drop_remainder else 1)).any():
                break
        return numbers


def group_rows(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct key with the positions that hold it."""
    if not len(keys):
        return
    small = keys.min() >= -(1 << 15) and keys.max() < 1 << 15  # NumPy sorts 16-bit keys in linear time
    order = np.argsort(keys.astype(np.int16) if small else keys, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        yield int(keys[rows[0]]), rows
