"""Footage that shows each picture several times."""

# ruff: noqa: F811

from pathlib import Path

import numpy as np
import pytest

from mindone_opensora.config.preparation import ScenesConfig
from mindone_opensora.preparation import scenes
from tests.unit.test_prepare import all_cores, film, frame_ranges, prepare, rows, shots  # noqa: F401


def test_a_cartoon_recorded_at_60_fps_is_cut_at_its_cut(script, tmp_path):
    script("prepare", "--val_fraction 0", Path(__file__).parents[1] / "inputs/held-frames", "--output_path", tmp_path)
    assert [(float(row["start"]), float(row["end"])) for row in rows(tmp_path / "train.csv")] == [(0, 3), (3, 6)]


@pytest.mark.parametrize("noise", [0, 2])
@pytest.mark.parametrize(
    ("rate", "holds"), [(24, [2]), (24, [12]), (30, [1, 1, 1, 2]), (60, [2, 3]), (60, [1, 9, 4, 20]), (144, [12])]
)
def test_only_the_cut_is_found_at_any_rate_of_holding(rate, holds, noise):
    shot = np.concatenate([[noise] * (hold - 1) + [9] for hold in holds * 12]).astype(np.float32)
    changes = np.concatenate([shot[:-1], [30], shot[:-1]])
    assert scenes.hard_cuts(changes, ScenesConfig(), np.arange(len(changes) + 2) / rate) == [len(shot)]


def test_two_drawings_a_second_are_not_frozen(prepare, tmp_path):
    film(tmp_path / "in/slow.mp4", *(shot[::8].repeat(12, 0) for shot in shots()[3:5]))
    prepare()
    assert frame_ranges(tmp_path / "out/train.csv") == [(0, 84), (84, 168)]


@pytest.mark.parametrize(
    ("repeats", "times", "reason"), [(10, None, "too short"), (50, None, "frozen"), (1, range(0, 300, 50), "frozen")]
)
def test_a_slide_show_is_no_video(prepare, tmp_path, repeats, times, reason):
    film(tmp_path / "in/slides.mp4", *(shot[:1].repeat(repeats, 0) for shot in shots()), times=times)
    prepare(status=2)
    assert [row["reason"] for row in rows(tmp_path / "out/dropped.csv")] == [reason] * 6
