"""With default settings, training sees all of the footage, at its own size and speed, or says that it cannot."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from mindone_opensora import UserError
from mindone_opensora.cli.legacy.scripts import read_request
from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.load import Layer, read_layers, resolve_training
from mindone_opensora.data.batching import Batcher, Cursor, MicroBatch
from mindone_opensora.data.buckets import Buckets
from mindone_opensora.data.cache import Cache, Encoder
from mindone_opensora.data.cache.filling import fill_cache
from mindone_opensora.data.inspection import load_dataset
from mindone_opensora.data.items import Items
from mindone_opensora.data.loader import Loader
from mindone_opensora.data.losses import footage_share, require_most_of_each_table
from mindone_opensora.data.windows import window_starts
from mindone_opensora.media.transforms import fit_frame
from tests.made_clips import dataset_of_sizes, frame_numbers, numbered_frames, write_table, write_video
from tests.start_images import with_start_images

INPUTS = Path(__file__).parents[1] / "inputs"
WAN = "wan/2.1-t2v-1.3b-lora"
PIXELS = Encoder("pixels", {}, lambda clips: clips.astype(np.float32))


@pytest.fixture(scope="module", autouse=True)
def all_cores():
    """Replaces the suite's fixture, which imports MindSpore."""


def config_of(name, **changes):
    layers = [*read_layers(name), Layer("test", changes)]
    return resolve_training(layers)


def shapes_of(size, name=WAN, **changes):
    return {bucket.shape for bucket in Buckets(np.array([size]), config_of(name, **changes).data).odds(0)}


def first_batches(dataset, config, count, *stored):
    updates = itertools.islice(Batcher(dataset, config, 0, 1).updates(Cursor()), count)
    with Loader(dataset, config, 0, *stored) as loader:
        return list(loader.load(update.micro_batches[0] for update in updates))


def test_a_few_epochs_from_a_cache_see_the_whole_clip(tmp_path):
    config = DataConfig(csv_path=write_table(tmp_path, [50]), image_size=(16, 16), num_frames=9)
    dataset, cache = load_dataset(config), Cache(tmp_path / "cache")
    assert fill_cache(dataset, config, cache, text=None, video=PIXELS).latents_written == 6
    seen = {number for batch in first_batches(dataset, config, 6, cache) for number in frame_numbers(batch.moments[0])}
    assert seen == set(range(49))


@pytest.mark.parametrize(
    ("seconds", "changes", "windows", "share"),
    [
        (60, {}, 12, 0.999),
        (5.25, {}, 1, 81 / 84),
        (600, {}, 16, 16 * 81 / 9600),
        (600, {"max_views_per_clip": 200}, 113, 113 * 81 / 9600),
        (60, {"views_per_clip": 1}, 1, 81 / 960),
        (60, {"data_rules": 1}, 1, 81 / 960),
    ],
)
def test_the_windows_of_a_clip_and_their_share_of_it(seconds, changes, windows, share):
    data, dataset = config_of(WAN, **changes).data, dataset_of_sizes([(16 * seconds, 480, 832)])
    assert len(window_starts(int(16 * seconds), 81, data)) == windows
    assert footage_share(Items(dataset, data), is_cached=True) == pytest.approx(share, abs=1e-3)


def test_scan_gives_the_share_of_the_footage_and_counts_dropped_clips_against_it(tmp_path, script):
    table, options = write_table(tmp_path, [40, 10]), "--image_size 16 16 --num_frames 20 --cache_folder cache"
    for more, share in (("", 0.98), ("--views_per_clip 1", 0.6), ("--views_per_clip 1 --short_clips drop", 0.4)):
        plan = json.loads(script("scan", f"--json {options} {more}", table).out)["plan"]
        assert plan["footage_share"] == pytest.approx(share)
    assert "Training uses 98% of the usable footage." in script("scan", options, table).out


@pytest.mark.parametrize(
    ("name", "size", "shape"),
    [
        (WAN, (100, 272, 640), (81, 272, 640)),
        (WAN, (40, 144, 176), (33, 144, 176)),
        (WAN, (1, 300, 200), (1, 288, 192)),
        (WAN, (15, 1080, 1920), (13, 480, 832)),
        (WAN, (6, 100, 100), (5, 96, 96)),
        ("wan/2.2-ti2v-5b-lora", (30, 272, 640), (25, 256, 640)),
        ("cogvideox/5b-lora", (30, 272, 640), (25, 480, 720)),
        ("opensora-v1-2/720x1280x51", (40, 720, 1280), (40, 720, 1280)),
    ],
)
def test_a_small_or_short_clip_is_fine_tuned_on_as_it_is(name, size, shape):
    assert shapes_of(size, name) == {shape}


def test_clips_of_their_own_sizes_are_batched_with_their_like():
    sizes = [(1, 100, 200), (1, 110, 205), (1, 200, 100), (1, 480, 832), (20, 100, 200)]
    batcher = Batcher(dataset_of_sizes(sizes), config_of(WAN).data, 0, 1)
    batches = [update.micro_batches[0] for update in itertools.islice(batcher.updates(Cursor()), 4)]
    assert {batch.bucket: set(batch.clips) for batch in batches} == {
        (1, 96, 192): {0, 1},
        (1, 192, 96): {2},
        (1, 480, 832): {3},
        (17, 96, 192): {4},
    }


@pytest.mark.parametrize("name", [f"opensora-v1-{minor}/stage{stage}" for minor in (1, 2) for stage in (1, 2, 3)])
def test_the_published_stages_drop_them(name):
    assert not shapes_of((500, 64, 64), name) and not shapes_of((10, 1080, 1920), name)


def test_a_model_of_one_size_enlarges_a_small_clip():
    assert shapes_of((49, 96, 144), "cogvideox/5b-lora", bucket_config={"480x720": {49: (1, 1)}}) == {(49, 480, 720)}


@pytest.mark.parametrize(
    ("name", "size", "changes"),
    [
        (WAN, (480, 832), {}),
        (WAN, (832, 480), {}),
        ("wan/2.1-t2v-14b-lora", (720, 1280), {}),
        ("wan/2.2-ti2v-5b-lora", (704, 1280), {}),
        ("wan/2.2-ti2v-5b-lora", (480, 832), {}),
        ("cogvideox/2b-lora", (480, 720), {"bucket_config": {"480p": {81: (1, 1)}}}),
        ("cogvideox/1.5-t2v-lora", (768, 1360), {"bucket_config": {"1024": {81: (1, 1)}}}),
    ],
)
def test_a_clip_of_a_released_size_keeps_it(name, size, changes):
    assert shapes_of((81, *size), name, **changes) == {(81, *size)}


def test_an_earlier_run_keeps_its_sizes():
    assert shapes_of((81, 480, 832), data_rules=1) == {(81, 480, 848)}


@pytest.fixture
def square(tmp_path):
    """A table of one clip at 24 fps, whose red corner is square."""
    write_video(tmp_path / "a.mp4", numbered_frames(60, 64, 64))
    (tmp_path / "table.csv").write_text("path,text\na.mp4,A corner.\n")
    return str(tmp_path / "table.csv")


def test_cogvideox_crops_and_keeps_the_speed_and_starts_from_its_windows_first_frame(square):
    data = config_of("cogvideox/5b-i2v-lora", csv_path=square, train_resolution="9x32x64").data
    dataset = load_dataset(data)
    batches = first_batches(with_start_images(dataset, data), data, 4)
    for batch in batches:
        assert set(np.diff(frame_numbers(batch.pixels[0]))) == {3} and batch.fps == 8
        assert np.array_equal(batch.conditions["start_image"], batch.pixels[:, :1])
    assert len({frame_numbers(batch.pixels[0])[0] for batch in batches}) > 1
    write_video(
        Path(square).with_name("a.mp4"),
        np.tile(np.eye(4, dtype=np.uint8).repeat(16, 0).repeat(16, 1)[..., None] * 255, (60, 1, 1, 3)),
    )
    frame = first_batches(dataset, data, 1)[0].pixels[0, 0, :, :, 0] > 128
    assert frame[8].sum() == frame[:, 24].sum() == 16


def test_a_listed_image_is_paired_with_the_start_of_its_clip(square, tmp_path):
    for name in ("videos", "prompts", "starts"):
        (tmp_path / f"{name}.txt").write_text("a.mp4\n")
    lists = {"data_root": str(tmp_path), "caption_column": "prompts.txt", "image_column": "starts.txt"}
    data = config_of("cogvideox/5b-i2v-lora", train_resolution="9x32x32", **lists).data
    assert {frame_numbers(batch.pixels[0])[0] for batch in first_batches(load_dataset(data), data, 4)} == {0}


def test_upstreams_script_keeps_upstreams_way():
    for line in ("--model_path THUDM/CogVideoX-5b --train_resolution 49x480x720", "-c cogvideox/5b-sft"):
        config = read_request("scripts/train_cogvideox.py", line.split()).config
        data = config.data
        assert (data.transform_name, data.target_fps, data.short_clips) == ("stretch", None, "repeat_last")
        assert not (config.model.invert_image_scale or config.caption_dropout() or config.optimizer.ema_warmup)


@pytest.mark.parametrize("command", ["train", "cache"])
def test_a_job_stops_if_much_of_its_table_is_lost(command, tmp_path, script):
    table = write_table(tmp_path, [10] * 4)
    for number in range(2):
        (tmp_path / f"{number}.mp4").write_bytes(b"")
    line = f"-c wan/tiny-t2v --csv_path {table} --output_path {tmp_path}/out --cache_folder {tmp_path}/cache"
    said = script(command, line, status=2).err
    assert "2 of the 4 rows" in said and "'0.mp4' (the file is empty)" in said and "--max_lost_share 0.5" in said
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("stills", "changes", "stops"),
    [(2, {}, False), (3, {}, True), (3, {"max_lost_share": 0.15}, False), (19, {"short_clips": "drop"}, False)],
)
def test_clips_that_fit_no_bucket_count_as_lost_unless_they_were_to_be_dropped(stills, changes, stops):
    dataset = dataset_of_sizes([(1, 480, 832)] * stills + [(81, 480, 832)] * (20 - stills))
    items = Items(dataset, config_of("wan/2.1-i2v-14b-480p-lora", **changes).data)
    if stops:
        with pytest.raises(UserError, match=r"3 of the 20 rows.*3 are shorter than every bucket.*max_lost_share 0.15"):
            require_most_of_each_table(items)
    else:
        require_most_of_each_table(items)


def test_clips_that_fail_in_training_count_too(tmp_path):
    table = write_table(tmp_path, [5] * 12, "path,text,num_frames,height,width", ",5,48,64")
    config = DataConfig(csv_path=table, image_size=(16, 16), num_frames=5, num_parallel_workers=1)
    (tmp_path / "0.mp4").unlink()
    assert len(first_batches(load_dataset(config), config, 12)) == 12
    (tmp_path / "1.mp4").unlink()
    with pytest.raises(UserError, match=r"2 clips have failed, and max_bad_clips is 1.*--max_bad_clips"):
        first_batches(load_dataset(config), config, 12)


def test_entries_from_before_a_files_pixels_were_corrected_are_stale_and_no_others(tmp_path):
    frames = numbered_frames(5)
    write_video(tmp_path / "plain.mp4", frames)
    write_video(tmp_path / "hdr.mp4", frames, color_trc=16, color_primaries=9)
    shutil.copy(INPUTS / "interlaced/00001.MTS", tmp_path)
    (tmp_path / "t.csv").write_text("path,text\nplain.mp4,a\nhdr.mp4,b\n00001.MTS,c\n")
    now = DataConfig(csv_path=str(tmp_path / "t.csv"), image_size=(16, 16), num_frames=5, views_per_clip=1)
    before, dataset, cache = now.model_copy(update={"data_rules": 1}), load_dataset(now), Cache(tmp_path / "cache")
    fill_cache(dataset, before, cache, text=None, video=PIXELS._replace(encode=lambda clips: np.zeros(clips.shape)))
    with pytest.raises(UserError, match=r"latents of 'hdr.mp4', '00001.MTS' are missing, stale"):
        cache.check(dataset, now)
    assert fill_cache(dataset, now, cache, text=None, video=PIXELS).latents_written == 2
    with Loader(dataset, now, 0, cache) as loader:
        (batch,) = loader.load([MicroBatch(0, 0, (5, 16, 16), (0, 1, 2))])
    assert [moments.any() for moments in batch.moments] == [False, True, True]


def test_an_earlier_run_finds_the_clips_and_the_pixels_that_it_began_with(tmp_path):
    for name in ("phone", "interlaced", "captions-json"):
        shutil.copytree(INPUTS / name, tmp_path / name)
    combed = {}
    for rules, count in ((1, 2), (2, 5)):
        options = {"image_size": (48, 64), "num_frames": 4, "views_per_clip": 1, "max_lost_share": 1}
        config = DataConfig(csv_path=str(tmp_path), data_rules=rules, **options)
        dataset = load_dataset(config)
        assert len(set(dataset.names)) == count
        clip = dataset.names.index("interlaced/00001.MTS")
        with Loader(dataset, config, 0) as loader:
            (batch,) = loader.load([MicroBatch(0, 0, (4, *dataset.sizes[clip, 1:].tolist()), (clip,))])
        lit = batch.pixels[0, -1, ..., 0] > 200
        combed[rules] = bool((lit[10] != lit[11]).any())
    assert combed == {1: True, 2: False}


@pytest.mark.parametrize("name", [WAN, "cogvideox/2b-lora"])
def test_fine_texture_does_not_become_false_stripes_when_a_video_is_shrunk(name):
    """Lines of one pixel average to grey."""
    frame = np.zeros((1080, 1920, 3), np.uint8)
    frame[:, ::2] = 255
    transform = config_of(name).data.transform_name
    assert np.abs(fit_frame(frame, (480, 832), transform).astype(int) - 128).max() <= 16
    small = np.random.default_rng(0).integers(256, size=(24, 40, 3), dtype=np.uint8)
    np.testing.assert_array_equal(fit_frame(small, (48, 64), transform), fit_frame(small, (48, 64), "resize_crop"))
