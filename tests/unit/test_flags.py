"""Flags that are repeated, and flags that other tools have."""

import pytest
import yaml

from mindone_opensora.cli.main import main


def printed(capsys, line):
    assert main([*line.split(), "--print_config"]) == 0
    return yaml.safe_load(capsys.readouterr().out)


def refused(capsys, line):
    assert main(line.split()) == 2
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("train --csv_path a.csv --csv_path=b.csv", "--csv_path is given twice, as 'a.csv' and as 'b.csv'"),
        ("train -c wan/tiny-t2v --config cogvideox/tiny-t2v", "--config is given twice"),
        ("train --lr 1e-4 --start_learning_rate 1e-5", "--lr and --start_learning_rate are one option"),
        ("train --image_size 32 32 --image_size 64 64", "--image_size is given twice"),
        ("train --use_ema --use_ema False", "--use_ema is given twice"),
        ("sample --prompt_path a.txt --prompt_path b.txt", "--prompt_path is given twice"),
        ("train --betas 0.8 0.9 --betas 0.7 0.9", "--betas is given twice"),
        ("prepare in --trigger_word a --trigger_word b", "--trigger_word is given twice"),
        ("convert a b --dtype bf16 --dtype fp16", "--dtype is given twice"),
    ],
)
def test_a_second_value_is_refused(capsys, line, named):
    assert named in refused(capsys, line)


def test_a_repeated_list_grows_and_a_repeated_value_is_harmless(capsys):
    config = printed(capsys, "sample --captions a b --seed 1 --captions c --prompt d --seed 1")["sampling"]
    assert (config["captions"], config["seed"]) == (["a", "b", "c", "d"], 1)


def test_an_old_script_takes_the_last_value_and_says_so(script):
    done = script("scripts/train.py", "--model_version v1.2 --csv_path a.csv --csv_path b.csv --print_config")
    assert yaml.safe_load(done.out)["data"]["csv_path"] == "b.csv"
    assert "--csv_path is given twice, as 'a.csv' and as 'b.csv'. The last one counts" in done.err


@pytest.mark.parametrize(
    "text",
    [
        "csv_path: a\ncsv_path: b",
        "data:\n  csv_path: a\ndata:\n  seed: 1",
        "csv_path: a\ndata:\n  csv_path: b",
        "lr: 1\nlearning_rate: 2",
        "height: 32\nwidth: 32\nimage_size: [64, 64]",
    ],
)
def test_a_key_that_is_given_twice_is_refused(capsys, tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    assert " twice" in refused(capsys, f"train -c {tmp_path}/c.yaml")


@pytest.mark.parametrize(("command", "section"), [("sample", "video"), ("train -c wan/2.1-t2v-1.3b-lora", "data")])
def test_height_and_width_are_image_size(capsys, command, section):
    config = printed(capsys, f"{command} --height 480 --width 832")
    assert config[section]["image_size"] == [480, 832]
    assert config == printed(capsys, f"{command} --image_size 480 832")
    assert "image_size HEIGHT WIDTH" in refused(capsys, f"{command} --height 240")


@pytest.mark.parametrize(
    ("command", "flag", "meant"),
    [
        ("sample", "omegas", None),
        ("train", "num_vectors", None),
        ("train", "weight", None),
        ("train", "vae_steps", None),
        ("sample", "eps", None),
        ("sample", "speed", None),
        ("sample", "lora_path_3", None),
        ("prepare in", "min_frames", None),
        ("prepare in", "height", None),
        ("sample", "model", "model_path"),
        ("train", "ema", "use_ema"),
        ("train", "warmup-steps", "warmup_steps"),
        ("train", "wieght_decay", "weight_decay"),
        ("train", "dataloader_num_workers", "num_parallel_workers"),
        ("sample", "frame_num", "num_frames"),
        ("sample", "prompt_file", "prompt_path"),
        ("sample", "sample_steps", "sampling_steps"),
        ("sample", "sample_dir", "output_path"),
    ],
)
def test_a_suggestion_means_the_same(capsys, tmp_path, command, flag, meant):
    command += " --family wan" * (command == "train")
    (tmp_path / "c.yaml").write_text(f"{flag}: 1")
    for given, dashes in ((f"--{flag} 1", "--"), (f"-c {tmp_path}/c.yaml", "")):
        error = refused(capsys, f"{command} {given}")
        assert "is unknown" in error
        assert f"Did you mean '{dashes}{meant}'?" in error if meant else "Did you mean" not in error
