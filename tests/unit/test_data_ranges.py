"""Rows that take a part of their file, and the other forms in which people bring clips and prompts."""

import json
import logging

import numpy as np
import pytest
from PIL import Image

from mindone_opensora import UserError, read_clip
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.cache import Cache, Contents, Encoder
from mindone_opensora.data.cache.filling import fill_cache
from mindone_opensora.data.cache.store import shard_rows
from mindone_opensora.data.columns import parse_cut
from mindone_opensora.data.inspection import load_dataset
from mindone_opensora.media import container
from mindone_opensora.media.excerpt import Moment
from mindone_opensora.media.video import open_clip
from mindone_opensora.media.write import write_lossless
from mindone_opensora.sampling.prompts import read_prompts, split_json
from tests.start_images import start_images

# 48 frames at 24 fps. Red tells the frame, green the row and blue the column.
FRAMES = np.stack(np.meshgrid(np.arange(48), np.arange(16), np.arange(24), indexing="ij"), -1).astype(np.uint8)


@pytest.fixture
def table(tmp_path):
    write_lossless(tmp_path / "a", FRAMES)

    def load(text, name="t.csv", **options):
        (tmp_path / name).write_text(text, encoding="utf-8")
        config = DataConfig(csv_path=str(tmp_path / name), num_parallel_workers=1, **options)
        return load_dataset(config), config

    return load


def pixels(dataset, clip=0, fps=None):
    source = open_clip(dataset.file(clip), fps=fps)
    return np.stack(list(source.frames(range(source.num_frames))))


def test_each_way_to_write_a_range_takes_the_same_frames(table):
    ways = [
        "0.5;1.5",
        "0,5;1,5",
        "0.5 s;1.5s",
        "0:00.5;00:00:01.500",
        "00:00:00,500;0：01.5",
        "00:00:00:12;00:00:01:12",
    ]
    dataset, _ = table("Path;Start Time;END;text\n" + "".join(f"a.mkv;{way};A cat.\n" for way in ways))
    assert dataset.sizes.tolist() == [[24, 16, 24]] * len(ways)
    assert all(np.array_equal(pixels(dataset, clip), FRAMES[12:36]) for clip in range(len(ways)))
    assert pixels(dataset, fps=12)[:, 0, 0, 0].tolist() == list(range(12, 36, 2))


def test_open_ends_and_rounded_times_lose_and_double_no_frame(table):
    dataset, _ = table("path,start,end,text\na.mkv,,0.292,A.\na.mkv,0.292,NaN,B.\na.mkv,0,,C.\n")
    assert np.array_equal(np.concatenate([pixels(dataset, 0), pixels(dataset, 1)]), FRAMES)
    assert dataset.sizes[:, 0].tolist() == [7, 41, 48] and list(dataset.cuts) == [0, 1]


def test_open_sora_plans_cut_crop_and_cap(table, caplog):
    caplog.set_level(logging.INFO)
    row = {"path": "a.mkv", "cap": ["A blue wall."], "num_frames": 24, "height": 16, "width": 24, "aesthetic": 5}
    dataset, config = table(
        json.dumps([row | {"cut": [24, 48], "crop": [2, 22, 0, 10]}]), "t.json", transform_name="stretch"
    )
    assert dataset.captions == ["A blue wall."] and dataset.sizes.tolist() == [[24, 10, 20]]
    assert np.array_equal(pixels(dataset), FRAMES[24:, :10, 2:22])
    assert np.array_equal(start_images(dataset, config, (24, 10, 20))[0, 0], FRAMES[24, :10, 2:22])
    assert "are not read: 'aesthetic'" in caplog.text


def test_a_drop_frame_timecode_counts_as_editors_do():
    assert parse_cut({"start": "00:10:00;00"}).start.frame_index(np.zeros(1), 29.97) == 17982
    assert Moment(60, 2, True).frame_index(np.zeros(1), 29.97) == 1800


@pytest.mark.parametrize(
    ("header", "cells", "message"),
    [
        ("start,end", "2,1", "ends at 1 s, and starts at 2 s"),
        ("start,end", "soon,1", "start is 'soon'"),
        ("start,end", "-1,1", "start is '-1'"),
        ("start,end", "0,1:75", "end is '1:75'"),
        ("start,cut", "1,0 5", "both in time and in frames"),
        ("crop", "0 0 24 16", "empty as"),
        ("crop", "0.1 0.9 0 1", "whole numbers"),
        ("start,start_time", "1,1", "Rename one"),
        ("start,end", "30,40", "holds no frame, as the file has 48 frame"),
        ("crop", "0 25 0 16", "24 wide and 16 high"),
    ],
)
def test_a_bad_range_is_named_and_can_be_turned_off(table, header, cells, message):
    text = f"path,{header},text\na.mkv,{cells},A cat.\n"
    with pytest.raises(UserError, match=message):
        table(text)
    assert table(text, use_ranges=False)[0].sizes.tolist() == [[48, 16, 24]]


def test_rows_keep_their_ranges_when_one_before_them_is_left_out(table):
    dataset, _ = table("path,start,end,text\na.mkv,9,10,A.\na.mkv,,,B.\na.mkv,1,2,C.\n")
    assert [dataset.name(clip) for clip in range(2)] == ["a.mkv", "a.mkv [1 s to 2 s]"]
    assert dataset.rejected[0][0] == "a.mkv [9 s to 10 s]" and np.array_equal(pixels(dataset, 1), FRAMES[24:])


def test_a_long_file_is_indexed_once_for_all_its_rows(table, monkeypatch, tmp_path):
    dataset, _ = table("path,start,end,text\na.mkv,0,1,A.\na.mkv,1,2,B.\n")
    calls, index_packets = [], container.index_packets
    monkeypatch.setattr(container, "index_packets", lambda *given: calls.append(1) or index_packets(*given))
    assert np.array_equal(pixels(dataset, 1), FRAMES[24:]) and not calls
    write_lossless(tmp_path / "a", FRAMES[:30])
    assert np.array_equal(pixels(dataset, 1), FRAMES[24:30]) and len(calls) == 1


def test_the_cache_tells_ranges_apart_keeps_other_keys_and_is_pruned(table, tmp_path):
    size, cache = {"image_size": (16, 24), "num_frames": 24, "views_per_clip": 1}, Cache(tmp_path / "cache")
    encoders = {"text": Encoder("t", {}, lambda texts: np.ones((len(texts), 1, 2)))}
    encoders["video"] = Encoder("v", {}, lambda clips: clips[..., 0].astype(np.float32))
    plain = table("path,text\na.mkv,C.\n", **size)
    ranged = table("path,start,end,text\na.mkv,0,1,A.\na.mkv,1,2,B.\na.mkv,,,C.\n", **size)
    assert fill_cache(*plain, cache, **encoders).latents_written == 1
    summary = fill_cache(*ranged, cache, **encoders)
    assert (summary.latents_written, summary.latents_kept) == (2, 1)
    assert [view.moments[0, 0, 0] for view in cache.entries(*ranged)][:2] == [0, 24]
    assert len(next(Contents(cache, *plain).keys.views())[2].view) == 5, "the key of a whole file has changed"

    (tmp_path / "cache/shards/notes.data").write_text("mine")
    assert cache.prune(*ranged)[0] == 0 and cache.prune(*plain)[0] == 4
    cache.check(*plain)
    (tmp_path / "a.mkv").unlink()
    with pytest.raises(UserError, match="Nothing was deleted"):
        cache.prune(*plain)
    assert sum(map(len, shard_rows(cache.files).values())) == 2 and (tmp_path / "cache/shards/notes.data").exists()


def test_a_table_with_other_ranges_is_other_data(table):
    first, second = (table(f"path,start,end,text\na.mkv,{span},A.\n")[0] for span in ("0,1", "1,2"))
    assert first.digest != second.digest


def test_a_folder_of_frames_is_one_clip_in_numeric_order(table, script, tmp_path):
    (folder := tmp_path / "footage/wall").mkdir(parents=True)
    for number, frame in enumerate(FRAMES[:12], 1):
        Image.fromarray(frame).save(folder / f"frame_{number}.png")
    assert len(json.loads(script("scan", "--json", folder.parent).out)["clips"]) == 12
    (tmp_path / "footage/wall.txt").write_text("A wall.")
    (clip,) = json.loads(script("scan", "--json", folder.parent).out)["clips"]
    assert (clip["path"], clip["num_frames"], clip["caption"]) == ("wall", 12, "A wall.")
    assert np.array_equal(read_clip(folder), FRAMES[:12])
    assert np.array_equal(pixels(table("path,text,cut\nfootage/wall,A.,2 5\n")[0]), FRAMES[2:5])
    (folder / "frame_12.png").unlink()
    assert table("path,text\nfootage/wall,A.\n")[0].sizes[0, 0] == 11


def test_a_folder_with_metadata_has_captions_and_hides_no_clip(script, tmp_path):
    (tmp_path / "train").mkdir()
    for name in ("a", "b"):
        write_lossless(tmp_path / "train" / name, FRAMES)
    (tmp_path / "train/metadata.jsonl").write_text('{"file_name": "a.mkv", "text": "A red wall."}\n')
    clips = json.loads(script("scan", "--json", tmp_path).out)["clips"]
    found = [(clip["path"], clip["caption"], clip["reason"]) for clip in clips]
    assert found == [("train/a.mkv", "A red wall.", None), ("train/b.mkv", "", "it has no caption")]
    assert "1 of 1 clips" in script("scan", "", tmp_path / "train/b.mkv").out


def test_cells_in_a_second_pair_of_quotes(table):
    dataset, _ = table('text,video\n"""A wall, red.""","""a.mkv"""\n"""Stop"" and ""go""",a.mkv\n')
    assert dataset.names == ["a.mkv"] * 2 and dataset.captions == ["A wall, red.", '"Stop" and "go"']


def test_a_prompt_table_gives_references_and_names_the_columns_that_it_does_not_read(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    (path := tmp_path / "p.csv").write_text("text,Ref,rating\nA box turns.,box.png,1\nA lake.,,2\n")
    found = list(map(split_json, read_prompts(path)))
    assert found == [("A box turns.", {"reference_path": str(tmp_path / "box.png")}), ("A lake.", {})]
    assert "'rating'" in caplog.text
