"""Clips that look alike, and are or are not copies."""

# ruff: noqa: F811

import random

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

from mindone_opensora.preparation import neighbours
from mindone_opensora.preparation.duplicates import HASH_BITS
from tests.unit.test_prepare import FAST, all_cores, film, prepare, rows, shots  # noqa: F401


def take(moving):
    """A fixed camera, before which a small thing flickers during these frames."""
    frames = shots()[3][:1].repeat(50, 0)
    frames[:, 30:42, 20:32] = 100 + 2 * np.arange(50)[:, None, None, None]
    frames[moving, 30:42, 90:102] = np.random.default_rng(0).integers(0, 255, (20, 1, 1, 1))
    return frames


def test_two_takes_before_a_fixed_camera_are_kept_and_a_copy_of_one_is_not(prepare, tmp_path):
    film(tmp_path / "in/first.mp4", take(slice(0, 20)))
    film(tmp_path / "in/second.mp4", take(slice(30, 50)))
    film(tmp_path / "in/second.mkv", take(slice(30, 50)), options=FAST | {"crf": "24"})
    prepare()
    assert [row["path"][:-4] for row in rows(tmp_path / "out/train.csv")] == ["../in/first", "../in/second"]
    assert [row["reason"] for row in rows(tmp_path / "out/dropped.csv")] == ["duplicate"]


def flipped(value, bits, draw):
    return value ^ sum(1 << bit for bit in draw.sample(range(HASH_BITS), bits))


@pytest.mark.parametrize("radius", [0, 1, 2])
@pytest.mark.parametrize("distance", [0, 4, 15, 31])
def test_neighbourhoods_are_those_that_comparing_all_pairs_gives(distance, radius, monkeypatch):
    monkeypatch.setattr(neighbours, "_RADII", [radius])
    draw = random.Random(0)
    hashes = [draw.getrandbits(HASH_BITS) for _ in range(100)]
    for _ in range(300):
        hashes.append(flipped(draw.choice(hashes), draw.choice([0, distance, distance, distance + 1]), draw))
    _, labels = connected_components(np.array([[(a ^ b).bit_count() <= distance for a in hashes] for b in hashes]))
    expected = [np.flatnonzero(labels == label).tolist() for label in np.flatnonzero(np.bincount(labels) > 1)]
    assert sorted(neighbours.neighbourhoods(hashes, distance)) == sorted(expected)


def comparisons(hashes, monkeypatch):
    counts, bit_counts = [], neighbours._bit_counts
    with monkeypatch.context() as patch:
        patch.setattr(neighbours, "_bit_counts", lambda words: counts.append(len(words)) or bit_counts(words))
        return list(neighbours.neighbourhoods(hashes, 15)), sum(counts) / len(hashes)


def test_among_many_clips_each_is_compared_with_a_few_and_no_copy_is_missed(monkeypatch):
    draw = random.Random(0)
    hashes = [draw.getrandbits(HASH_BITS) for _ in range(100_000)]
    found, each = comparisons([*hashes, *(flipped(value, 15, draw) for value in hashes[-1000:])], monkeypatch)
    assert sorted(found) == [[number, number + 1000] for number in range(99_000, 100_000)] and each < 5


def test_a_crowd_of_like_clips_is_not_compared_pair_by_pair(monkeypatch):
    draw = random.Random(0)
    found, each = comparisons([flipped(0, 3, draw) for _ in range(20_000)], monkeypatch)
    assert found == [list(range(20_000))] and each < 2000
