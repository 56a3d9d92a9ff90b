"""Other trainers' files of prompts: all that a row says is followed, or the file is refused for that."""

import json
from pathlib import Path

import pytest
import yaml

from mindone_opensora import UserError
from mindone_opensora.config.load import Layer, read_layers, resolve, resolve_training
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.sampling.prompts import read_prompts, split_json
from mindone_opensora.sampling.requests import list_requests
from mindone_opensora.training.objectives.denoising import Denoising

INPUTS = Path(__file__).parents[1] / "inputs"
KITE = {"prompt": "a kite", "height": 32, "width": 48, "num_frames": 5, "seed": 7, "negative_prompt": "blurred"}
KINDS = {
    "p.json": json.dumps([KITE, KITE], indent=1),
    "p.jsonl": f"{json.dumps(KITE)}\n" * 2,
    "p.csv": "Prompt;Height;Width;Num Frames;Seed;Negative prompt\n" + "a kite;32;48.0;5.0;7;blurred\n" * 2,
    "p.toml": "[prompt]\nheight = 32\nwidth = 48\nframe_count = 5\nseed = 1\nnegative_prompt = 'blurred'\n"
    + "[[prompt.subset]]\nprompt = 'a kite'\nseed = 7\n" * 2,
}


def written(path, text):
    path.write_text(text)
    return path


def options(script, *words):
    config = yaml.safe_load(script("sample", "--print_config", *words).out)
    return config["sampling"] | config["video"]


def test_comments_are_no_prompts_and_dashes_and_hashtags_are_words(tmp_path):
    prompts = ["a kite -- red -- climbs", "a boat #sunset", "#sunset over a lake", "well--worn boots --- in snow"]
    comments = ["# first check", "#", "## more", "  # indented", "#a lake --w 48 --h 32"]
    assert read_prompts(written(tmp_path / "p.txt", "\n".join(comments + prompts))) == prompts


def test_a_line_with_settings_is_refused(script, tmp_path):
    given = INPUTS / "prompts-with-flags.txt"
    error = script("sample", "--prompt_path", given, "--ckpt_path", tmp_path, status=2).err
    assert f"Line 2 of {given} has the settings --w, --h, --f, --d, --s, --n" in error


def test_finetrainers_file(script):
    given = INPUTS / "validation.json"
    assert read_prompts(given) == ["a red kite climbs"]
    found = options(script, "--prompt_path", given)
    assert (found["image_size"], found["num_frames"], found["sampling_steps"]) == ([32, 48], "5", 2)


@pytest.mark.parametrize("name", KINDS)
def test_settings_that_all_rows_share_are_the_jobs(script, tmp_path, name):
    path = written(tmp_path / name, KINDS[name])
    assert read_prompts(path) == ["a kite"] * 2
    found = options(script, "--prompt_path", path)
    assert [found[key] for key in ("image_size", "num_frames", "seed", "negative_prompt")] == [
        [32, 48],
        "5",
        7,
        "blurred",
    ]


def test_the_file_goes_before_a_config_and_a_flag_before_the_file(script, tmp_path):
    config = written(tmp_path / "c.yaml", "resolution: 720p\nseed: 1\nnum_frames: 9")
    found = options(script, "-c", config, "--seed", 2, "--prompt_path", written(tmp_path / "p.json", KINDS["p.json"]))
    assert [found[key] for key in ("image_size", "resolution", "num_frames", "seed")] == [[32, 48], None, "5", 2]


def test_rows_that_differ_are_refused_unless_a_flag_decides(script, tmp_path):
    path = written(tmp_path / "p.csv", "text,seed\na,1\nb,1\nc,\n")
    error = script("sample", "--prompt_path", path, status=2).err
    assert "seed 1 in row 2 and none in row 4" in error and "--seed" in error
    assert options(script, "--prompt_path", path, "--seed", 3)["seed"] == 3


def test_the_sizes_of_a_tables_clips_are_no_settings(script, tmp_path):
    path = written(tmp_path / "train.csv", "path,text,num_frames,height,width\na.mp4,a,99,720,1280\nb.mp4,b,7,8,9\n")
    assert not {"image_size", "num_frames"} & options(script, "--prompt_path", path).keys()


def test_a_rows_image_is_its_reference(tmp_path):
    rows = [{"caption": "a", "image_path": "a.heic"}, {"caption": "b", "image_path": None}, "c"]
    prompts = read_prompts(written(tmp_path / "p.json", json.dumps({"data": rows})))
    image = {"reference_path": str(tmp_path / "a.heic")}
    assert list(map(split_json, prompts)) == [("a", image), ("b", {}), ("c", {})]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("p.json", '[{"caption": "a", "control_video_path": "b.mp4"}]', "Row 1 .* sets control_video_path"),
        ("p.json", '[{"caption": "a", "video_path": "b.mp4"}]', "Row 1 .* sets video_path"),
        ("p.csv", "prompt,lora_path\na,b", "Row 2 .* sets lora_path"),
        ("p.json", '[{"caption": "a", "height": 32}]', "only one of height and width"),
        ("p.json", '["a kite --w 48"]', "Row 1 .* settings --w"),
        ("p.json", '[{"caption": ["a", "b"]}]', "not one text"),
        ("p.json", '[{"words": "a"}]', "no column named"),
        ("p.toml", "[prompt\n", "not valid TOML"),
        ("p.toml", "[general]\nresolution = 1", r"\[\[prompt.subset\]\]"),
        ("p.yaml", "prompts:\n  - a", "Prompts are read from"),
        ("p.txt", "a\n" + "b" * 10_001, "Line 2 .* 10,001 characters"),
    ],
    ids=lambda value: value[:30],
)
def test_a_refusal_names_the_cause(tmp_path, name, text, cause):
    with pytest.raises(UserError, match=cause):
        read_prompts(written(tmp_path / name, text))


@pytest.mark.parametrize("flags", ["--captions", "--captions a --negative_prompt"])
def test_too_long_a_prompt_is_refused_before_any_weights_are_opened(script, tmp_path, flags):
    error = script("sample", flags, "x" * 10_001, "--ckpt_path", tmp_path / "absent", status=2).err
    assert "10,001 characters" in error


def repeats(**settings):
    config = resolve(SampleConfig, [Layer("", settings)])
    model = Denoising(resolve_training(read_layers("opensora-v1-2/tiny"))).model
    return [request.repeat for request in list_requests(config.sampling, config.conditioning, model)]


def test_a_repeated_prompt_goes_on_with_the_next_noise():
    assert repeats(captions=["a", "b", "a", "a"]) == [0, 0, 1, 2]
    assert repeats(captions=["a", "a"], num_samples=2) == [0, 1, 2, 3]
    assert repeats(captions=["a"] * 3, reference_path=["x.png", "y.png", "x.png"]) == [0, 0, 1]
