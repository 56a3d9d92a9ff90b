"""Sorts a million hashes into the small groups within which duplicates can lie, by multi-index hashing.

Hashes that differ in at most d bits differ in at most r bits of one of (d + 1) / (r + 1) bands. A larger r takes more
look-ups, but its bands are wider, so that few hashes meet by chance however many there are.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from mindone_opensora.preparation.duplicates import HASH_BITS, MOST_IN_BUCKET

_WIDEST = 24  # bits of a band, which index a table
_RADII = range(4)
_COMPARISON = 10  # its cost in look-ups, allowing for hashes that are not spread evenly


def _bands(distance: int, radius: int, hashes: int) -> tuple[int, int]:
    """Their number and width. A band need not use all the bits between it and the next."""
    count = math.ceil((distance + 1) / (radius + 1))
    return count, min(HASH_BITS // count, _WIDEST, hashes.bit_length() + 6)


def _cost(distance: int, radius: int, hashes: int) -> float:
    count, width = _bands(distance, radius, hashes)
    look_ups = count * sum(math.comb(width, flips) for flips in range(radius + 1))
    return look_ups * (1 + _COMPARISON * hashes / 2**width)


def _bit_counts(words: np.ndarray) -> np.ndarray:
    """Of each row. NumPy has its own from version 2 on."""
    ones = np.uint64(0x0101010101010101)
    words = words - (words >> 1 & ones * np.uint64(0x55))
    words = (words & ones * np.uint64(0x33)) + (words >> 2 & ones * np.uint64(0x33))
    return sum((words + (words >> 4) & ones * np.uint64(0x0F)).T) * ones >> 56


def _keys(data: np.ndarray, first: int, width: int) -> np.ndarray:
    bits = np.unpackbits(data[:, first // 8 : (first + width + 7) // 8], 1)[:, first % 8 :][:, :width]
    return bits @ (1 << np.arange(width, dtype=np.int32))


def _candidates(keys: np.ndarray, width: int, radius: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pairs of places in these sorted keys that differ in at most `radius` bits, a batch at a time."""
    starts = np.concatenate([[0], np.bincount(keys, minlength=1 << width).cumsum()]).astype(np.int32)
    for flips in (each for count in range(radius + 1) for each in combinations(range(width), count)):
        probed = keys ^ sum(1 << bit for bit in flips)
        own = np.flatnonzero(probed <= keys)  # each pair once
        other = starts[probed[own]]
        stop = np.minimum(np.minimum(starts[probed[own] + 1], other + MOST_IN_BUCKET), own)
        while (left := np.flatnonzero(other < stop)).size:
            own, other, stop = own[left], other[left], stop[left]
            yield own, other
            other = other + 1


def _joined(labels: np.ndarray, links: list[np.ndarray]) -> np.ndarray:
    """The labels, once those that are linked have become one."""
    pairs = np.concatenate([np.zeros((2, 0), labels.dtype), *links], 1)
    graph = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), shape=(len(labels),) * 2)
    return connected_components(graph, directed=False)[1][labels]


def _labels(data: np.ndarray, distance: int) -> np.ndarray:
    labels = np.arange(len(data), dtype=np.int32)
    radius = min(_RADII, key=lambda radius: _cost(distance, radius, len(data)))
    count, width = _bands(distance, radius, len(data))
    links, linked = [], 0
    for band in range(count):
        keys = _keys(data, band * HASH_BITS // count, width)
        order = np.argsort(keys, kind="stable")
        words = data[order].view(np.uint64)
        for own, other in _candidates(keys[order], width, radius):
            is_near = _bit_counts(words.take(own, 0) ^ words.take(other, 0)) <= distance
            pairs = labels[order[np.stack([own[is_near], other[is_near]])]]
            links.append(pairs[:, pairs[0] != pairs[1]])
            if (linked := linked + links[-1].shape[1] + 1) > len(data):  # a crowd of like hashes would fill the memory
                labels, links, linked = _joined(labels, links), [], 0
    return _joined(labels, links)


def neighbourhoods(hashes: Sequence[int], distance: int) -> Iterator[list[int]]:
    """The numbers, in order, of each two or more hashes that steps of at most `distance` bits connect."""
    if not hashes:
        return
    data = np.frombuffer(b"".join(value.to_bytes(HASH_BITS // 8, "little") for value in hashes), f"V{HASH_BITS // 8}")
    distinct, places = np.unique(data, return_inverse=True)
    labels = _labels(distinct.view(np.uint8).reshape(len(distinct), -1), distance)[places]
    order, sizes = np.argsort(labels, kind="stable"), np.bincount(labels)
    for stop, size in zip(sizes.cumsum()[sizes > 1].tolist(), sizes[sizes > 1].tolist(), strict=True):
        yield order[stop - size : stop].tolist()
