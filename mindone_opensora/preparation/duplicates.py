"""Perceptual hashes, and a search for near ones among some thousands."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import pairwise

import numpy as np

HASH_BITS = 192  # of a clip: three frames
MOST_IN_BUCKET = 64  # so that a crowd of like hashes costs no more than any others
_STRETCHES = 8
_NOISE = 0.2  # of motion, which compression alone causes
_ALIKE_SHARE = 0.2


@cache
def _cosines(length: int) -> np.ndarray:
    return np.cos(np.pi * np.outer(np.arange(8), np.arange(length) + 0.5) / length).astype(np.float32)


def picture_hash(grey: np.ndarray) -> int:
    """pHash: which of the 64 lowest frequencies lie above their median.

    Every frame is hashed, so that copies of a shot are compared at the same moments. A library's call, by way of
    Pillow, would take longer than all the other scores together.
    """
    frequencies = (_cosines(grey.shape[0]) @ grey @ _cosines(grey.shape[1]).T).round().ravel()
    return int.from_bytes(np.packbits(frequencies > np.sort(frequencies)[31]).tobytes(), "big")


def motion_profile(motions: np.ndarray) -> np.ndarray | None:
    """The share of a clip's motion in each stretch of it."""
    if len(motions) < _STRETCHES:
        return None
    means = np.array([stretch.mean() + _NOISE for stretch in np.array_split(motions, _STRETCHES)], np.float32)
    return means / means.sum()


def move_alike(profile: np.ndarray | None, other: np.ndarray | None) -> bool:
    """Takes before a fixed camera have like hashes, but only a copy also moves at the same moments."""
    return profile is None or other is None or bool(abs(profile - other).sum() < _ALIKE_SHARE)


class NearHashes:
    """Hashes that differ in at most d bits agree wholly in one of d + 1 bands, so only those are compared."""

    def __init__(self, distance: int) -> None:
        self._distance = distance
        self._bands = list(pairwise(np.linspace(0, HASH_BITS, distance + 2, dtype=int).tolist()))
        self._buckets: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)

    def _keys(self, value: int) -> Iterator[tuple[int, int]]:
        return ((low, (value >> low) & ((1 << high - low) - 1)) for low, high in self._bands)

    def add(self, value: int, number: int) -> None:
        entry = (value, number)
        for key in self._keys(value):
            if len(self._buckets[key]) < MOST_IN_BUCKET:
                self._buckets[key].append(entry)

    def near(self, value: int) -> list[tuple[int, int]]:
        """The distance and the number of each near hash, the nearest first."""
        entries = (entry for key in self._keys(value) for entry in self._buckets.get(key, ()))
        return sorted({(bits, n) for other, n in entries if (bits := (value ^ other).bit_count()) <= self._distance})
