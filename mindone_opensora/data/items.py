"""The items of an epoch: which clips of which datasets, in which buckets, from which frame, and how often."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.rng import generator
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.buckets import TOO_SHORT, Bucket, Buckets
from mindone_opensora.data.dataset import Dataset, Part
from mindone_opensora.data.listed_buckets import ListedBuckets
from mindone_opensora.data.windows import Shape, has_fixed_windows, window_starts

MAX_ITEMS = 50_000_000
ANY_START = -1  # the loader draws it
NOT_REPEATED = 1  # among the refusals: the row's num_repeats is 0
_FULL_STEP = 4  # so that whole clips share some lengths in every family
_GOLDEN = (math.sqrt(5) - 1) / 2


class Drawn(NamedTuple):
    """An entry for each item, and for each clip that is dropped."""

    clips: np.ndarray
    buckets: np.ndarray  # a position in `Items.all`, or a key of `DROP_REASONS`
    starts: np.ndarray

    def repeated(self, copies: np.ndarray) -> "Drawn":
        return Drawn(*(np.repeat(values, copies) for values in self))


class _Group(NamedTuple):
    """Clips of one dataset that get their buckets by one rule. A clip is in a group for each of its target_frames."""

    clips: np.ndarray
    buckets: Buckets | ListedBuckets
    numbers: np.ndarray  # the positions of its buckets in `Items.all`


def _by_length(sizes: np.ndarray, config: DataConfig) -> Iterator[tuple[np.ndarray, np.ndarray, DataConfig]]:
    """Yield the rows of each group, the sizes that they count as having, and its options."""
    lengths = config.own_lengths()
    if not lengths:
        yield np.arange(len(sizes)), sizes, config
        return
    available = np.maximum(sizes[:, 0] // config.frame_stride, 1)
    if config.frame_extraction == "full":
        whole = np.minimum(available, config.max_frames)
        whole -= (whole - 1) % math.lcm(config.frame_step, _FULL_STEP)
        members = {int(length): whole == length for length in np.unique(whole)}
    else:  # the shortest length also decides on the clips that reach none
        members = {length: (available >= length) | (length == lengths[0]) for length in lengths}
    for length, is_member in members.items():
        counted = sizes[is_member]
        if length == 1:
            counted[:, 0] = 1
        yield np.flatnonzero(is_member), counted, config.at_length(length)


def _copies(repeats: np.ndarray, rng: np.random.Generator, epoch: int) -> np.ndarray:
    """Whole numbers with the same sum. The fractions go round the items from epoch to epoch, so each gets its share."""
    whole, order = np.floor(repeats + 1e-9), rng.permutation(len(repeats))
    ends = np.floor(np.cumsum(np.maximum(repeats - whole, 0)[order]) + epoch * _GOLDEN % 1 + 1e-6)
    whole[order] += np.diff(ends, prepend=0)
    return whole.astype(np.int64)


def _require_few_enough(count: float) -> None:
    if count > MAX_ITEMS:
        raise UserError(
            f"An epoch would have {count:,.0f} samples, and the limit is {MAX_ITEMS:,}.",
            "Lower num_repeats, or take fewer windows of each clip.",
        )


class Items:
    """For a table with no repeats and no fixed windows, the items are its clips."""

    def __init__(self, dataset: Dataset, config: DataConfig) -> None:
        self.dataset, self.config, self.parts = dataset, config, dataset.parts_under(config)
        self.all: list[Bucket] = []
        self._groups = [list(self._groups_of(part)) for part in self.parts]
        self._row_repeats = np.ones(len(dataset))
        for clip, details in dataset.details.items():
            self._row_repeats[clip] = details.repeats
        # For each clip, the key of the reason for which every epoch drops it, or 0.
        self.refusals = np.full(len(dataset), TOO_SHORT)
        for clips, buckets, _ in (group for groups in self._groups for group in groups):
            self.refusals[clips] = np.where(self.refusals[clips] == 0, 0, buckets.refusals())
        self.refusals[self._row_repeats == 0] = NOT_REPEATED

    def _groups_of(self, part: Part) -> Iterator[_Group]:
        for rows, sizes, config in _by_length(self.dataset.sizes[part.clips.start : part.clips.stop], part.config):
            buckets = ListedBuckets(sizes, config) if config.has_listed_buckets else Buckets(sizes, config)
            earlier, numbers = {bucket: number for number, bucket in enumerate(self.all)}, []
            for bucket in buckets.all:  # datasets share a bucket that they have in common
                numbers.append(earlier.get(bucket, len(self.all)))
                if bucket not in earlier:
                    self.all.append(bucket)
            yield _Group(rows + part.clips.start, buckets, np.array(numbers, np.int32))

    def drawable(self) -> np.ndarray:
        """The clips that have a chance of some bucket."""
        return np.flatnonzero(self.refusals == 0)

    def odds(self, clip: int) -> dict[Bucket, float]:
        """Every bucket that a clip can be drawn into, with its probability."""
        found: dict[Bucket, float] = {}
        for clips, buckets, _ in self._groups[self.dataset.part_number(clip)] if self.refusals[clip] == 0 else ():
            place = int(np.searchsorted(clips, clip))
            if place < len(clips) and clips[place] == clip:
                found |= buckets.odds(place)
        return found

    def windows(self, clip: int) -> list[tuple[Shape, int]]:
        """The shape and the start of each window that a cache holds."""
        total, config = int(self.dataset.sizes[clip, 0]), self.parts[self.dataset.part_number(clip)].config
        shapes = dict.fromkeys(bucket.shape for bucket in self.odds(clip))
        return [(shape, start) for shape in shapes for start in window_starts(total, shape[0], config)]

    def alike(self) -> Iterator[tuple[int, int, DataConfig]]:
        """Yield one of each set of drawable clips that have the same windows, their number, and their options."""
        drawable = self.drawable()
        for part in self.parts:
            clips = drawable[(drawable >= part.clips.start) & (drawable < part.clips.stop)]
            _, first, counts = np.unique(self.dataset.sizes[clips], axis=0, return_index=True, return_counts=True)
            for clip, count in zip(clips[first].tolist(), counts.tolist(), strict=True):
                yield clip, count, part.config

    def _with_windows(self, drawn: Drawn, config: DataConfig) -> Drawn:
        totals = self.dataset.sizes[drawn.clips, 0]
        # One number for each pair of a length and a bucket, since rows sort many times more slowly.
        pairs = (totals.astype(np.int64) << 32) + drawn.buckets
        _, firsts, kinds = np.unique(pairs, return_index=True, return_inverse=True)
        starts = [
            window_starts(total, self.all[bucket].shape[0], config) if bucket >= 0 else [ANY_START]
            for total, bucket in zip(totals[firsts].tolist(), drawn.buckets[firsts].tolist(), strict=True)
        ]
        lengths = np.array([len(each) for each in starts], np.int64)
        counts = lengths[kinds]
        _require_few_enough(counts.sum())
        offsets = np.cumsum(lengths)[kinds] - np.cumsum(counts)
        places = np.repeat(offsets, counts) + np.arange(counts.sum())
        return drawn.repeated(counts)._replace(starts=np.fromiter(chain.from_iterable(starts), np.int32)[places])

    def _once_each(self, number: int, seed: int, epoch: int) -> Drawn:
        drawn = []
        for place, (clips, buckets, numbers) in enumerate(self._groups[number]):
            own = buckets.draw(seed, epoch, *((number, place) if number or place else ())).copy()
            own[own >= 0] = numbers[own[own >= 0]]
            drawn.append(Drawn(clips, own, np.full(len(clips), ANY_START, np.int32)))
        config, joined = self.parts[number].config, _joined(drawn)
        return self._with_windows(joined, config) if has_fixed_windows(config) else joined

    def _repeats(self, drawn: list[Drawn]) -> list[np.ndarray]:
        """The regularisation datasets that state no repeats fill as much of an epoch as the subject does."""
        configs = [part.config for part in self.parts]
        repeats = [
            self._row_repeats[own.clips] * (own.buckets >= 0) * (config.num_repeats or 1)
            for own, config in zip(drawn, configs, strict=True)
        ]
        balanced = [number for number, each in enumerate(configs) if each.is_regularisation and not each.num_repeats]
        subject = sum(own.sum() for own, config in zip(repeats, configs, strict=True) if not config.is_regularisation)
        if subject and (others := sum(repeats[number].sum() for number in balanced)):
            for number in balanced:
                repeats[number] *= subject / others
        _require_few_enough(sum(own.sum() for own in repeats))
        return repeats

    def draw(self, seed: int, epoch: int) -> Drawn:
        drawn = [self._once_each(number, seed, epoch) for number in range(len(self.parts))]
        for number, repeats in enumerate(self._repeats(drawn)):
            is_dropped = drawn[number].buckets < 0
            if (repeats + is_dropped != 1).any():
                copies = _copies(repeats, generator(seed, "repeats", number), epoch)
                drawn[number] = drawn[number].repeated(np.where(is_dropped, 1, copies))
        return _joined(drawn)

    def is_repeated(self, clip: int) -> bool:
        """Whether an epoch may take it another number of times than once."""
        config = self.parts[self.dataset.part_number(clip)].config
        return bool(self._row_repeats[clip] != 1 or config.num_repeats not in (None, 1) or config.is_regularisation)


def _joined(drawn: list[Drawn]) -> Drawn:
    if not drawn:
        return Drawn(*np.zeros((3, 0), np.int32))
    return drawn[0] if len(drawn) == 1 else Drawn(*map(np.concatenate, zip(*drawn, strict=True)))
