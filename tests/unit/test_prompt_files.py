"""Other trainers' files of prompts: all that a row says is followed, or the file is refused for that."""

import json
from pathlib import Path

import pytest
import yaml

from mindone_opensora import UserError
from mindone_opensora.config.load import Layer, read_layers, resolve, resolve_training
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.sampling.generator import open_generator
from mindone_opensora.sampling.job import job_of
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


def job_from(script, *words):
    config = resolve(SampleConfig, [Layer("", yaml.safe_load(script("sample", "--print_config", *words).out))])
    return job_of(open_generator(config), config)


def test_each_line_has_its_own_settings_unless_a_flag_decides(script):
    given = ["--prompt_path", INPUTS / "prompts-with-flags.txt", "--ckpt_path", INPUTS / "pipeline"]

    def settings(*more):
        job = job_from(script, *given, *more)
        own = [(request.prompt, job.generation_of(request)) for request in job.requests]
        return [
            (prompt, each.settings.shape, each.config.sampling.seed, each.negative == "blurred") for prompt, each in own
        ]

    assert settings() == [("a red kite climbs", (5, 32, 48), 7, True), ("a blue boat drifts", (1, 48, 32), 8, False)]
    assert [row[1:3] for row in settings("--seed", 1, "--image_size", 16, 16)] == [((5, 16, 16), 1), ((1, 16, 16), 1)]


def test_rows_keep_their_order_and_get_the_noise_that_they_would_get_alone(script, tmp_path):
    path = written(tmp_path / "p.csv", "text,seed,num_samples\na,1,\na,2,2\na,1,\nb,,\n")
    job = job_from(script, "--prompt_path", path, "--ckpt_path", INPUTS / "pipeline", "--batch_size", 4)
    found = [(each.number, job.generation_of(each).config.sampling.seed, each.repeat) for each in job.requests]
    assert found == [(0, 1, 0), (1, 2, 0), (2, 2, 1), (3, 1, 1), (4, 42, 0)]
    assert [[each.number for each in batch] for batch in job.batches(job.requests)] == [[0, 3], [1, 2], [4]]


@pytest.mark.parametrize(("cell", "cause"), [("6", "4N \\+ 1"), ("many", "not a length")])
def test_a_rows_bad_setting_is_refused_with_its_row(script, tmp_path, cell, cause):
    path = written(tmp_path / "p.csv", f"text,frames\na,5\nb,{cell}\n")
    with pytest.raises(UserError, match=f"Row 3 of .*{cause}"):
        job_from(script, "--prompt_path", path, "--ckpt_path", INPUTS / "pipeline")


def test_musubis_cfg_scale_goes_before_its_embedded_guidance(script, tmp_path):
    for name, text in (
        ("p.txt", "a --g 1.0 --l 4"),
        ("p.txt", "a --g 4"),
        ("p.csv", "prompt;cfg\na;4,0"),
        ("p.json", '[{"prompt": "a", "guidance_scale": 1, "cfg_scale": 4}]'),
    ):
        assert options(script, "--prompt_path", written(tmp_path / name, text))["guidance_scale"] == 4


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
        ("p.json", '[{"caption": "a", "control_image_path": "b.png"}]', "Row 1 .* sets control_image_path"),
        ("p.json", '[{"caption": "a", "video_path": "b.mp4", "control": "c.mp4"}]', "Row 1 .* has both a control"),
        ("p.csv", "prompt,lora_path\na,b", "Row 2 .* sets lora_path"),
        ("p.json", '[{"caption": "a", "height": 32}]', "only one of height and width"),
        ("p.json", '["a kite --w 48"]', "Row 1 .* settings --w"),
        ("p.txt", "a --w 48 --h 32 --ci b.png", "Line 1 .* sets control_image_path"),
        ("p.txt", "a --d 1 --x 2", "unknown setting --x"),
        ("p.txt", "a --x 2 --d 1", "unknown setting --x"),
        ("p.txt", "a --d 1 --seed 2", "sets seed twice"),
        ("p.txt", "a\n--d 1", "Line 2 .* no prompt"),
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
