"""Given a training config, `prepare` makes clips that suit it."""

# ruff: noqa: F811

import numpy as np
import pytest
from PIL import Image

from mindone_opensora.config.load import Layer, read_layers, resolve_training
from mindone_opensora.config.preparation import ScenesConfig
from mindone_opensora.media.video import resampled_length
from tests.unit.test_prepare import frame_ranges, rows, shots
from tests.unit.test_prepare_edits import all_cores, decoded, out, run, save, texts  # noqa: F401


def parts(name, seconds, rate, scenes=None, **settings):
    """The frames that training finds in each part of one scene."""
    from mindone_opensora.preparation.target import Target

    layers = [*read_layers(name), Layer("", settings)]
    data, times = resolve_training(layers).data, np.arange(round(seconds * rate) + 1) / rate
    ranges = list(Target(data, ScenesConfig(**scenes or {})).divide(0, len(times) - 1, times, (720, 1280)))
    assert [0, *(stop for _, stop in ranges)] == [*(first for first, _ in ranges), len(times) - 1]
    return [resampled_length(stop - first, (data.target_fps or rate) / rate) for first, stop in ranges]


@pytest.mark.parametrize("rate", [12, 24, 30000 / 1001, 60])
@pytest.mark.parametrize("seconds", [5.1, 10.1, 10.3, 61, 600])
def test_every_part_fills_the_longest_bucket(seconds, rate):
    lengths = parts("wan/2.1-t2v-1.3b-lora", seconds, rate)
    assert 81 <= min(lengths) <= max(lengths) <= 2 * 81 + 2


def test_parts_are_as_long_as_the_buckets_and_their_windows_need():
    assert parts("opensora-v1-2/stage1", 60, 24) == [480] * 3
    assert parts("opensora-v1-2/stage1", 60, 24, {"max_seconds": 5}) == [120] * 12
    assert parts("wan/tiny-t2v", 9, 16, views_per_clip=4) == [36] * 4
    assert parts("wan/2.1-t2v-1.3b-lora", 12, 16, views_per_clip=1) == [81, 81, 30]


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ("family: wan\ndata: {image_size: [32, 64], num_frames: 33}", [(76, 137), (50, 105)]),
        ("data: {image_size: [32, 64], num_frames: 25, frame_stride: 2}", [(76, 137), (0, 50), (50, 105)]),
    ],
)
def test_a_clip_below_the_shortest_bucket_is_dropped_at_the_configs_rate(run, out, settings, kept):
    config = out.with_name("mine.yaml")
    config.write_text(f"{settings}\nrun: {{output_path: elsewhere}}")
    Image.fromarray(shots()[5][0]).save(out.parent / "in/still.png")
    run(f"-c {config} --val_fraction 0")
    assert frame_ranges(out / "train.csv") == kept
    assert [row["reason"] for row in rows(out / "dropped.csv")] == ["too short"] * (6 - len(kept))


def test_a_published_stage_drops_what_is_too_small(run, out):
    assert "No clip is left" in run("-c opensora-v1-2/stage1", status=2).err
    assert {(row["reason"], "72x128" in row["detail"]) for row in rows(out / "dropped.csv")} == {("too small", True)}


def test_a_config_of_its_own_is_still_read(run, out):
    config = out.with_name("mine.yaml")
    config.write_text("config_version: 1\nval_fraction: 0\nscenes: {min_seconds: 2.1}\nnum_parallel_workers: 1")
    run(f"-c {config}")
    assert frame_ranges(out / "train.csv") == [(76, 137), (50, 105)]
    config.write_text("min_secnds: 2")
    assert "Did you mean 'min_seconds'" in run(f"-c {config}", status=2).err
    config.write_text("family: wan")
    assert "size to train at is not given" in run(f"-c {config}", status=2).err


def test_the_page_gives_each_clips_resolution_after_its_crop(run, out):
    run()
    first, *others = rows(out / "train.csv")
    save(out / "train.csv", [first | {"crop": "0 64 8 72"}, *others, first | {"end": "0.5"}])
    run()
    page = (out / "index.html").read_text()
    assert (page.count("resolution 72x128"), page.count("resolution 64x64")) == (5, 1)


def test_captions_and_edits_pass_to_clips_that_are_cut_differently(run, out):
    run("--caption Plain --max_seconds 2")
    *others, fourth = rows(out / "train.csv")
    save(out / "train.csv", [*others, fourth | {"text": "Mine"}])
    for _ in range(2):
        assert "edited row" not in run("-c wan/tiny-t2v").err
        assert frame_ranges(out / "train.csv") == [(0, 30), (30, 76), (76, 137)]
        assert (texts(out / "train.csv"), texts(out / "val.csv")) == (["Plain", "Plain", "Mine"], ["Plain"] * 2)
