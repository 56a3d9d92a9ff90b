"""Clips that look alike, and are or are not copies."""

# ruff: noqa: F811

import numpy as np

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
