"""Controls, masks and references in tables: how they are named, how they follow their clips, and what is refused."""

import json

import numpy as np
import pytest
from PIL import Image

from mindone_opensora import UserError
from mindone_opensora.config.load import Layer, read_layers, resolve_training
from mindone_opensora.data.cache import Cache, Encoder
from mindone_opensora.data.cache.filling import fill_cache
from mindone_opensora.data.columns import Directions
from mindone_opensora.data.inspection import load_dataset
from mindone_opensora.data.table import read_table
from mindone_opensora.training.objectives.denoising import Denoising
from tests.directed_clips import ROWS, write_directed
from tests.made_clips import frame_numbers, numbered_frames, write_video
from tests.unit.test_data_cache import compress
from tests.unit.test_datasets import fill_folder
from tests.unit.test_loss_masks import batch_of

EXPECTED = {0: Directions("c.mp4", "m.mp4", ("a b.png", "猫,1.png"))}


def config_of(name="wan/tiny-vace", **settings):
    return resolve_training([*read_layers(name), Layer("The test", settings)])


def opened(name="wan/tiny-vace", **settings):
    config = config_of(name, **settings)
    objective = Denoising(config)
    return objective, objective.with_companions(load_dataset(config.data), config.data), config.data


@pytest.mark.parametrize(
    ("header", "references"),
    [
        ("path,text,control,mask,references", "a b.png; 猫,1.png;"),
        ("video,prompt,vace_video,vace_video_mask,vace_reference_image", "a b.png；猫,1.png"),
        ("video,cap,src_video,src_video_mask,src_ref_images", "['a b.png', '猫,1.png']"),
        ("file_path,text,control_file_path,Mask,object_file_path", '[""a b.png"", ""猫,1.png""]'),
        ("VIDEO_PATH,Caption,Control Path,mask-path,Reference Images", "a b.png;猫,1.png"),
    ],
)
def test_the_peers_names_give_the_same_rows_in_csv_and_json(tmp_path, header, references):
    (tmp_path / "t.csv").write_text(f'{header}\nv.mp4,a,c.mp4,m.mp4,"{references}"\nw.mp4,b,nan,,[]')
    cells = (["v.mp4", "a", "c.mp4", "m.mp4", ["a b.png", "猫,1.png"]], ["w.mp4", "b", None, "", []])
    (tmp_path / "t.json").write_text(json.dumps([dict(zip(header.split(","), row, strict=True)) for row in cells]))
    for name in ("t.csv", "t.json"):
        assert read_table(config_of(csv_path=str(tmp_path / name)).data).directions == EXPECTED


@pytest.mark.parametrize("cell", ["[1, 2]", "[open('x')]", "[" * 500 + "]" * 500, ";".join("a" * 17)])
def test_references_that_are_no_short_list_of_names_are_refused_by_their_row(tmp_path, cell):
    (tmp_path / "t.csv").write_text(f'path,text,references\nv.mp4,a,"{cell}"')
    with pytest.raises(UserError, match=r"Row 2 of .*t\.csv cannot be used: .*references"):
        read_table(config_of(csv_path=str(tmp_path / "t.csv")).data)


UNEVEN = [round(index + index * index / 40) for index in range(60)]


@pytest.mark.parametrize(
    ("clip", "control", "step"),
    [
        ({"rate": 32}, {"rate": 32}, 1),
        ({"rate": 32}, {"rate": 25}, 1),  # as many frames, at a tool's own rate
        ({"rate": 64, "times": UNEVEN}, {"rate": 30}, 1),
        ({"rate": 32}, {"rate": 16}, 2),  # as long, with half of the frames
    ],
)
def test_a_control_takes_its_clips_range_rate_window_and_crop(tmp_path, clip, control, step):
    write_video(tmp_path / "clip.mp4", numbered_frames(60), **clip)
    write_video(tmp_path / "control.mp4", numbered_frames(60)[::step], **control)
    row = 'clip.mp4,a,control.mp4,control.mp4,0.25,"[16, 64, 8, 40]"'
    (tmp_path / "t.csv").write_text(f"path,text,control,mask,start,crop\n{row}")
    _, dataset, data = opened(csv_path=str(tmp_path / "t.csv"))
    starts = set()
    for index in range(4):
        batch = batch_of(dataset, data, (9, 32, 32), index=index)
        starts.add(frame_numbers(batch.pixels[0])[0])
        for name in ("control", "mask"):
            assert frame_numbers(batch.conditions[name][0]) == frame_numbers(batch.pixels[0])
            assert np.abs(batch.conditions[name].astype(int) - batch.pixels).mean() < 1
    assert len(starts) > 1 and min(starts) >= 8


def test_a_folders_table_and_a_control_folder_name_files_that_are_no_clips(tmp_path):
    write_directed(tmp_path / "in")
    (tmp_path / "in/table.csv").rename(tmp_path / "in/metadata.csv")
    _, dataset, _ = opened(csv_path=str(tmp_path))
    assert dataset.names == [f"in/{number}.mp4" for number in range(5)] and not dataset.rejected
    assert dataset.companions["reference 2"].clips.names == ["", "in/wide.png", "", "", ""]

    fill_folder(tmp_path / "other", [9, 9])
    (frames := tmp_path / "other/poses/1").mkdir(parents=True)
    write_video(tmp_path / "other/poses/0.MKV", numbered_frames(9), rate=16)
    for number, frame in enumerate(numbered_frames(9)):
        Image.fromarray(frame).save(frames / f"{number}.png")
    toml = f"[[datasets]]\nvideo_directory = '{tmp_path}/other'\ncontrol_directory = '{tmp_path}/other/poses'"
    (tmp_path / "d.toml").write_text(toml)
    _, dataset, _ = opened(dataset_config=str(tmp_path / "d.toml"))
    assert dataset.companions["control"].clips.names == ["poses/0.MKV", "poses/1"]


def test_each_file_is_part_of_the_key_of_its_clips_entry_alone(tmp_path):
    table = write_directed(tmp_path)

    def written():
        _, dataset, data = opened(csv_path=table, image_size=(32, 32), num_frames=9, views_per_clip=1)
        video = Encoder("vae", {}, compress)
        return fill_cache(dataset, data, Cache(tmp_path / "cache"), text=None, video=video).latents_written

    assert [written(), written()] == [5, 0]
    Image.new("RGB", (9, 9)).save(tmp_path / "wide.png")
    assert written() == 2
    write_video(tmp_path / "moving.mp4", numbered_frames(11), rate=16)
    assert written() == 1


MISFITS = {
    "short.mp4,,": "its control short.mp4 cannot be used: it has 6 frames, and the clip 11",
    "still.png,,": "its control still.png cannot be used: it has 1 frames",
    "gone.mp4,,": "its control gone.mp4 cannot be used: the file does not exist",
    ",tall.png,": "its mask tall.png cannot be used: it is 40x17, which has other proportions",
    ",layer.png,": "its mask layer.png cannot be used: it has transparent pixels",
    ",,tall.png;pose.mp4": "its reference pose.mp4 cannot be used: it is a video",
}


def test_scan_names_every_pair_that_does_not_fit_and_training_stops_at_the_first(tmp_path, script):
    table = write_directed(tmp_path, [*ROWS[:2], *(f"1.mp4,a,{cells}" for cells in MISFITS)])
    write_video(tmp_path / "short.mp4", numbered_frames(6), rate=16)
    Image.new("RGBA", (64, 48)).save(tmp_path / "layer.png")
    report = json.loads(script("scan", "--json -c wan/tiny-vace --max_lost_share 1", table).out)
    good, *bad = report["clips"]
    assert good["usable"] and (good["control"], good["references"]) == ("pose.mp4", ["tall.png"])
    assert all(row["reason"].startswith(cause) for row, cause in zip(bad, MISFITS.values(), strict=True))
    assert "do not fit" in report["plan"]["refusal"]
    with pytest.raises(UserError, match=r"1\.mp4: its control short\.mp4 .* 5 more"):
        opened(csv_path=table)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("wan/tiny-t2v", {}, r"gives 0\.mp4 its control, and this Wan model takes none.*use_controls False"),
        ("cogvideox/tiny-t2v", {}, "CogVideoX model takes none"),
        ("wan/tiny-t2v", {"use_controls": False, "control_folder": "."}, "takes no control"),
        ("wan/tiny-vace", {"made_controls": []}, r"2\.mp4 has no control, mask or references"),
        ("wan/tiny-vace", {"image_size": (32, 32), "num_frames": 9, "batch_size": 2}, "cannot share a batch"),
    ],
)
def test_what_a_model_would_ignore_or_lacks_is_refused(tmp_path, name, changes, message):
    with pytest.raises(UserError, match=message):
        opened(name, csv_path=write_directed(tmp_path), **changes)


def test_a_plain_model_can_pass_over_the_columns(tmp_path):
    _, dataset, _ = opened("wan/tiny-t2v", csv_path=write_directed(tmp_path), use_controls=False)
    assert len(dataset) == 5 and not dataset.companions


def test_plan_counts_a_tables_references_and_made_controls(tmp_path, script):
    def planned(rows):
        flags = "--json --cards 1 -c wan/2.1-vace-1.3b-lora --image_size 480 832 --num_frames 9 --csv_path"
        report = json.loads(
            script("plan", flags, write_directed(tmp_path, ["path,text,control,references", *rows])).out
        )
        return report["buckets"][0]["peak_gib"], report["job"]["estimated_cache_bytes"]

    given, made, with_three = map(
        planned, (["0.mp4,a,pose.mp4,"], ["0.mp4,a,,"], ["0.mp4,a,pose.mp4," + "tall.png;" * 3])
    )
    windows, latents = 2, 3 * 60 * 104
    assert made[0] == given[0] < with_three[0] - 1
    assert made[1] - given[1] == windows * 4 * latents * (32 * 2 + 64)
