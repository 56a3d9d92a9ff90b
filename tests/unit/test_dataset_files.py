"""Files of datasets give the sizes and counts that their trainers give, or are refused for the field at fault."""

import numpy as np
import pytest
import yaml

from mindone_opensora import UserError
from mindone_opensora.config.load import Layer, resolve_training
from mindone_opensora.data.listed_buckets import ListedBuckets
from tests.unit.test_datasets import config_of, fill_folder, names_in

MUSUBI = "[general]\nresolution = [960, 544]\n[[datasets]]\n"
PIPE = "resolutions = [512]\nenable_ar_bucket = true\nmin_ar = 0.5\nmax_ar = 2.0\nnum_ar_buckets = 7\n"


@pytest.fixture
def data_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text, name="data.toml", encoding="utf-8"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding, newline="\r\n")
        return config_of(dataset_config=name).data

    return read


def shape_of(data, *size):
    (dataset,) = data.each_dataset()
    odds = ListedBuckets(np.array([size]), dataset.at_length(1) if dataset.target_frames == [1] else dataset).odds(0)
    return next(iter(odds)).shape if odds else None


@pytest.mark.parametrize(
    ("fields", "size", "expected"),
    [
        ("", (1000, 1000), (544, 960)),
        ("enable_bucket = true", (1080, 1920), (544, 960)),
        ("enable_bucket = true", (1000, 1000), (720, 720)),
        ("enable_bucket = true", (1600, 1200), (832, 624)),
        ("enable_bucket = true\nbucket_no_upscale = true", (300, 500), (288, 496)),
    ],
)
def test_musubis_sizes(data_of, fields, size, expected):
    assert shape_of(data_of(f"{MUSUBI}image_directory = 'a'\n{fields}"), 1, *size) == (1, *expected)


@pytest.mark.parametrize(
    ("fields", "size", "expected"),
    [
        ("", (1, 1080, 1920), (1, 400, 640)),  # nearer to 2 by its ratio, and to 1.587 by its logarithm
        ("frame_buckets = [34, 68]", (67, 512, 512), (33, 512, 512)),
        ("frame_buckets = [33]", (32, 512, 512), None),
        ("ar_buckets = [[448, 576]]\nresolutions = [[448, 576]]", (1, 100, 900), (1, 576, 448)),
        ("enable_ar_bucket = false", (1, 100, 900), (1, 512, 512)),
        ("size_buckets = [[64, 32, 33], [64, 32, 9], [32, 64, 5]]", (20, 9, 16), (9, 32, 64)),
        ("size_buckets = [[64, 32, 33], [32, 64, 5]]", (20, 9, 16), (5, 64, 32)),
    ],
)
def test_diffusion_pipes_sizes(data_of, fields, size, expected):
    assert shape_of(data_of(f"{PIPE}[[directory]]\npath = 'a'\n{fields}"), *size) == expected


def test_diffusion_pipe_counts_each_caption_and_each_shuffle(data_of, tmp_path):
    fill_folder(tmp_path / "a", [1, 1])
    fill_folder(tmp_path / "a/cache", [1])
    text = "resolutions = [32]\n[[directory]]\npath = 'a'\n"
    assert names_in(data_of(text + "num_repeats = 2.5")).total() == 5
    (tmp_path / "a/captions.json").write_text('{"0.png": ["a, b", "c, d", "e"], "1.png": ["f"]}')
    assert names_in(data_of(text + "cache_shuffle_num = 2")) == {"0.png": 6, "1.png": 2}
    assert names_in(data_of("subsample_ratio = 0.5\n" + text)).total() == 2


def test_musubi_takes_one_kind_from_a_folder_and_a_lists_paths_from_the_working_folder(data_of, tmp_path):
    fill_folder(tmp_path / "a", [1, 9])
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/a.jsonl").write_text('{"video_path": "a/1.mp4", "caption": "a"}')
    text = f"{MUSUBI}image_directory = 'a'\nnum_repeats = 2\n[[datasets]]\nvideo_jsonl_file = 'lists/a.jsonl'"
    assert names_in(data_of(text, encoding="utf-8-sig")) == {"a/0.png": 2, "a/1.mp4": 1}


def test_our_file_may_lie_beside_its_folders_and_have_options_for_all(data_of, tmp_path):
    fill_folder(tmp_path / "project/stills", [1])
    data = data_of("Num_Repeats: 3\ndatasets:\n  - stills\n  - Path: stills\n    repeats: 2", "project/data.YML")
    assert names_in(data) == {"0.png": 5}


def test_what_our_file_says_of_all_datasets_yields_to_each_ones_kind_and_sizes(data_of):
    text = "trigger_word: sks\nimage_size: [16, 16]\ndatasets:\n  - {path: a, is_reg: no}\n"
    subject, other = data_of(
        text + "  - {path: b, is_reg: yes, bucket_config: {64: {1: [1, 1]}}}", "d.yaml"
    ).each_dataset()
    assert (subject.trigger_word, subject.image_size, other.trigger_word, other.image_size) == (
        "sks",
        (16, 16),
        None,
        None,
    )


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        (
            "d.toml",
            MUSUBI + "video_directory = 'a'\nfp_latent_window_size = 9",
            r"\]\] 1: fp_latent_window_size .*FramePack",
        ),
        ("d.toml", MUSUBI + "image_directory = 'a'\ncontrol_resolution = 512", "control_resolution cannot be honoured"),
        ("d.toml", MUSUBI + "image_directory = 'a'\nmultiple_target = true", "multiple_target cannot be honoured"),
        ("d.toml", MUSUBI + "image_jsonl_file = 'controls.jsonl'", "control_path_0 in controls.jsonl cannot"),
        (
            "d.toml",
            MUSUBI + "image_directory = 'a'\nnum_repeat = 2",
            "'num_repeat' is unknown. Did you mean 'num_repeats'",
        ),
        ("d.toml", MUSUBI + "image_directory = 'a'\nnum_repeats = 0", "num_repeats = 0 is not valid"),
        ("d.toml", MUSUBI + "image_directory = 'a'\ntarget_frames = [5]", "target_frames is for videos"),
        ("d.toml", MUSUBI + "image_directory = 'a'\nvideo_directory = 'a'", "image_directory and video_directory"),
        ("d.toml", MUSUBI + "[[datasets.subsets]]\nimage_dir = 'a'", "subsets .* sd-scripts"),
        ("d.toml", "[datasets]\nimage_directory = 'a'", "double brackets"),
        ("d.toml", 'resolutions = [32]\n[[directory]]\npath = "C:\\Users"', "not valid TOML.*single quotes"),
        ("d.toml", PIPE + "[[directory]]\npath = 'a'\ncontrol_path = 'b'", "control_path cannot be honoured"),
        ("d.toml", PIPE + "online_captions = true\n[[directory]]\npath = 'a'", "online_captions cannot be honoured"),
        ("d.toml", "[[directory]]\npath = 'a'", "has no sizes"),
        ("d.toml", "dataset = 'examples/dataset.toml'\n[model]\ntype = 'wan'", "whole run.*examples/dataset.toml"),
        ("d.yaml", "datasets:\n  - num_repeats: 2", "d.yaml: .*dataset 1 has no path"),
        (
            "d.yaml",
            "datasets:\n  - path: a\n    cache_folder: b",
            "no option 'cache_folder'. It holds for the whole run",
        ),
        ("d.yaml", "datasets:\n  - a\n  - {path: b, num_repeats: -1}", "d.yaml: .*number 2, b: num_repeats"),
        ("d.yaml", "datasets:\n  - {path: a, frame_extraction: slide, frame_stride: 10}", "slide needs window_step"),
        ("d.yaml", "datasets:\n  - {path: a, image_size: [32, 32], num_frames: 8}", "4N"),
        ("d.csv", "path,text", "as csv_path"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_refusal_names_the_cause(data_of, tmp_path, name, text, cause):
    (tmp_path / "controls.jsonl").write_text('{"image_path": "a", "control_path_0": "b", "caption": "c"}')
    with pytest.raises(UserError, match=cause):
        data_of(text, name)


def test_a_table_and_a_file_of_datasets_are_not_mixed_up(script, tmp_path):
    (path := tmp_path / "d.yaml").write_text("datasets: [a]")
    shared = f"-c wan/tiny-t2v --output_path {tmp_path / 'run'} --csv_path"
    assert "both dataset_config and csv_path" in script("train", f"{shared} a --dataset_config", path, status=2).err
    assert "give it as --dataset_config" in script("train", shared, path, status=2).err


def datasets_under_flags(script, path, text, flags):
    path.write_text(text)
    printed = script("train", f"--print_config -c wan/tiny-t2v {flags} --dataset_config", path)
    return resolve_training([Layer("Printed", yaml.safe_load(printed.out))]).data.each_dataset(), printed.err


def test_a_flag_overrides_what_a_file_does_not_say_of_one_dataset(script, tmp_path):
    text = "num_repeats: 2\nbucket_area: 4096\ndatasets: [a, {path: b, num_repeats: 5}]"
    found, _ = datasets_under_flags(script, tmp_path / "d.yaml", text, "--num_repeats 3 --image_size 32 32")
    assert [(each.num_repeats, each.image_size) for each in found] == [(3, (32, 32)), (5, (32, 32))]

    text = f"{MUSUBI}video_directory = 'a'\nnum_repeats = 2"
    (found,), said = datasets_under_flags(script, tmp_path / "d.toml", text, "--target_fps 8 --num_repeats 3")
    assert (found.target_fps, found.num_repeats) == (8, 2)
    assert "--num_repeats has no effect" in said and "--target_fps" not in said


def test_a_path_that_leads_to_two_folders_is_refused(data_of, tmp_path):
    for name in ("clips", "project/clips"):
        fill_folder(tmp_path / name, [1])
    with pytest.raises(UserError, match=r"'clips' may mean .* or project/clips"):
        data_of("datasets: [clips]", "project/d.yaml")


def test_diffusion_pipe_keeps_the_files_that_its_captions_lack_if_asked(data_of, tmp_path):
    fill_folder(tmp_path / "a", [1, 1])
    (tmp_path / "a/captions.json").write_text('{"0.png": ["a"]}')
    for path in (tmp_path / "a").glob("*.txt"):
        path.unlink()
    for skips, expected in (("true", {"0.png"}), ("false", {"0.png", "1.png"})):
        data = data_of(f"resolutions = [32]\nskip_empty_caption = {skips}\n[[directory]]\npath = 'a'")
        assert set(names_in(data)) == expected
