"""What each release stored still opens, and what was written against it still runs and gives the same results."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

from mindone_opensora import read_clip
from mindone_opensora.cli.commands import COMMANDS
from mindone_opensora.config.load import Layer, options_of, options_with, resolve
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.config.section import Trait
from mindone_opensora.training.metrics import read_metrics
from tests.releases import recipe
from tests.releases.recipe import HERE, continuation
from tests.unit.test_prepare import rows

RELEASES = sorted(path.parent for path in HERE.glob("*/flags.json"))
LIMIT = 5_000_000
REPLACED_BY_FAST = {"teacache_threshold": "0.1", "teacache_polynomial": "1 0", "computed_steps": "0 2"}


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def stored(request):
    return request.param


@pytest.fixture
def moved(stored, tmp_path, monkeypatch):
    """A copy in the working folder, as if a user had brought it from another machine."""
    shutil.copytree(stored, tmp_path, symlinks=True, dirs_exist_ok=True)
    shutil.copytree(recipe.FOOTAGE, tmp_path / "footage")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_fixtures_are_there_and_small():
    assert RELEASES
    assert all(sum(path.stat().st_size for path in each.rglob("*") if path.is_file()) < LIMIT for each in RELEASES)


def test_every_flag_is_still_offered_or_names_its_replacement(stored, script, capsys):
    for call, flags in json.loads((stored / "flags.json").read_text()).items():
        name, _, arguments = call.partition(" ")
        if name == "calibrate":
            assert "--fast" in script(name, "--captions a", status=2).err
            continue
        with pytest.raises(SystemExit):
            script(name, f"{arguments} {'--help-all' if name in COMMANDS else '--help'}")
        gone = set(flags) - set(recipe.flags_in(capsys.readouterr().out))
        replaced = REPLACED_BY_FAST if name in ("sample", "scripts/inference.py") else {}
        assert flags and gone == {f"--{option}" for option in replaced}, call
        for option, value in replaced.items():
            assert "--fast" in script(name, f"--{option} {value}", status=2).err


def settings_of(text):
    config = yaml.safe_load(text)
    sections = (part if isinstance(part, dict) else {name: part} for name, part in config.items())
    return {name: value for section in sections for name, value in section.items()}


def test_every_printed_config_means_what_it_did_and_its_name_still_opens(stored, script):
    paths = sorted(stored.glob("configs/*/*.yaml"))
    assert len(paths) > 30
    for path in paths:
        command, expected = "sample" if path.stem == "sample" else "train", settings_of(path.read_text())
        settings = settings_of(script(command, "--print_config -c", path).out)
        if command == "sample":  # what a model may supply is printed only if it is set
            deferred = options_with(SampleConfig, Trait.DEFERRED)
            settings = {name: options_of(SampleConfig)[name].field.default for name in deferred} | settings
            assert [expected.pop(name) for name in REPLACED_BY_FAST] == [None, [], []]
        assert {name: settings[name] for name in expected} == expected, path
        named = settings_of(script(command, f"--print_config -c {path.parent.name}/{path.stem}").out)
        assert named.get("family") == expected.get("family")


def test_the_config_in_a_samples_record_still_opens(stored):
    (record,) = (json.loads(path.read_text()) for path in stored.glob("samples/*.json"))
    config = resolve(SampleConfig, [Layer("The sample", record["config"])])
    assert "reuse" in record["config"] and config.sampling.seed == record["config"]["sampling"]["seed"]


def stored_runs():
    return [
        pytest.param(release, name, id=f"{release.name}-{name}")
        for release in RELEASES
        for name in json.loads((release / "continued.json").read_text())
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("stored", "name"), stored_runs())
def test_a_run_goes_on_as_it_would_have(moved, name, script):
    """Those that have a cache read the stored one, and add nothing to it."""
    cached = sorted(moved.glob("*cache/*/*/*.safetensors"))
    script("train", "", *continuation(name, "continued"))
    assert cached == sorted(moved.glob("*cache/*/*/*.safetensors")) and not list(moved.glob("*cache/shards/*"))
    if name == recipe.EVALUATED:
        last = next(moved.glob(f"continued/checkpoints/*{recipe.LAST_STEP}/ema-00000.safetensors"))
        now, before = load_file(last), load_file(moved / "continued-ema.safetensors")
        assert now.keys() == before.keys()
        for key, values in before.items():
            np.testing.assert_allclose(now[key], values, atol=1e-6, err_msg=key)
    entries = read_metrics(moved / "continued/metrics.jsonl")
    expected = json.loads((moved / "continued.json").read_text())
    assert len(entries) == recipe.LAST_STEP - recipe.SAVED_STEP
    for entry, figures in zip(entries, expected[name], strict=True):
        for key, value in figures.items():
            assert entry[key] == (pytest.approx(value, rel=1e-3, abs=1e-6) if isinstance(value, float) else value), key


def frames_in(folder):
    return np.concatenate([read_clip(path) for path in sorted(folder.glob("*.png"))]).astype(int)


@pytest.mark.slow
def test_a_samples_settings_and_latents_decode_and_its_seed_gives_it_again(moved, script):
    script("decode", "--latent_folder samples/denoised_latents --output_path decoded --save_format png")
    script("sample", "--ckpt_path runs/opensora-v1-2 --output_path again", *recipe.SAMPLE)
    expected = frames_in(moved / "samples")
    assert len(expected) == 5
    for folder in ("decoded", "again"):
        assert np.abs(frames_in(moved / folder) - expected).max() <= 1, folder
    (before,), (now,) = ([json.loads(p.read_text()) for p in (moved / f).glob("*.json")] for f in ("samples", "again"))
    assert before.keys() <= now.keys() and now["format_version"] >= before["format_version"]


@pytest.mark.slow
def test_a_program_for_the_python_api_gives_the_same_results(moved):
    subprocess.run([sys.executable, "program.py", "runs/opensora-v1-2", recipe.CLIP, "now.npz"], check=True)
    now, before = np.load("now.npz"), np.load("program.npz")
    assert now["refused"] and before["prediction"].any()
    np.testing.assert_allclose(now["prediction"], before["prediction"], atol=1e-4 * np.abs(before["prediction"]).max())
    for name in ("video", "videos", "clip"):
        assert now[name].dtype == np.uint8 and now[name].shape == before[name].shape
        assert np.abs(now[name].astype(int) - before[name]).max() <= 1, name


@pytest.mark.parametrize("stored", [each for each in RELEASES if (each / "prepared").is_dir()], ids=lambda p: p.name)
def test_an_edited_folder_of_prepare_keeps_its_rows_and_sides(moved, script):
    def tables():
        keys = ("path", "start", "end", "text")
        return [[[row[key] for key in keys] for row in rows(moved / f"prepared/{n}.csv")] for n in ("train", "val")]

    edited = tables()
    assert sum(map(len, edited)) == 8 and edited[0][0][-1] == "sks In my own words."
    for _ in range(2):
        script("prepare", "", *recipe.PREPARE)
        assert list(map(sorted, tables())) == list(map(sorted, edited))


@pytest.mark.slow
@pytest.mark.parametrize("stored", [each for each in RELEASES if (each / "wan-cache").is_dir()], ids=lambda p: p.name)
def test_a_stored_lora_is_evaluated_as_it_was(moved, script):
    run = moved / "runs" / recipe.EVALUATED
    before = json.loads((run / "evaluation/evaluation.json").read_text())["results"]
    script("evaluate", "--output_path again", run, *recipe.EVALUATE)
    now = json.loads((moved / "again/evaluation.json").read_text())["results"]
    for key in ("step", "loss", "is_marked_best"):
        assert [each[key] for each in now] == pytest.approx([each[key] for each in before], rel=1e-4), key


@pytest.mark.slow
@pytest.mark.parametrize("stored", RELEASES[:1], ids=lambda path: path.name)
def test_a_new_run_adds_what_it_needs_to_a_stored_cache(moved, script):
    before = set(moved.glob("cache/*/*/*.safetensors"))
    script("train", "--train_steps 1 --output_path new --compile_cache False", *recipe.run_options("opensora-v1-2"))
    assert before == set(moved.glob("cache/*/*/*.safetensors")) and list(moved.glob("cache/shards/*.data"))
