"""The commands as users run them, on tiny.yaml and awkward footage."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from mindspore.common import api

import mindone_opensora
from mindone_opensora.cli.main import main
from mindone_opensora.modeling.encoders import FrozenEncoder
from mindone_opensora.training.metrics import read_metrics
from mindone_opensora.training.objectives.denoising import Denoising
from tests.flags import overridden

REPOSITORY = Path(__file__).parents[2]
FOOTAGE = REPOSITORY / "tests" / "footage"
TINY = ["-c", REPOSITORY / "configs/opensora-v1-2/tiny.yaml", "--csv_path", FOOTAGE / "all.csv", "--depth", 1]
STEPS = 16


def run(*arguments):
    return main(overridden(arguments))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run's folder, and the step at which each of its graphs was compiled."""
    output, compiled_at = tmp_path_factory.mktemp("run"), []
    compile_graph = api._CellGraphExecutor.compile

    def counting(*arguments, **options):
        phase, is_new = compile_graph(*arguments, **options)
        if is_new:
            compiled_at.append(len(read_metrics(output / "metrics.jsonl")) + 1)
        return phase, is_new

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(api._CellGraphExecutor, "compile", counting)
        assert run("train", *TINY, "--video_folder", FOOTAGE, "--output_path", output, "--train_steps", STEPS) == 0
    return output, compiled_at


def test_every_update_is_recorded(trained):
    entries = read_metrics(trained[0] / "metrics.jsonl")
    assert [entry["step"] for entry in entries] == list(range(1, STEPS + 1))
    assert all(entry["loss"] > 0 and entry["grad_norm"] > 0 for entry in entries)
    assert np.mean([entry["loss"] for entry in entries[-4:]]) < np.mean([entry["loss"] for entry in entries[:4]])
    assert b"grad_norm" in next((trained[0] / "tensorboard").iterdir()).read_bytes()


def test_the_report_names_the_buckets_and_the_clips_that_were_left_out(trained, tmp_path):
    assert run("report", trained[0], "--output_path", tmp_path / "page.html") == 0
    page = (tmp_path / "page.html").read_text()
    assert all(f"<td>{entry['bucket']}</td>" in page for entry in read_metrics(trained[0] / "metrics.jsonl")[1:])
    assert page.count("<td>left out</td>") == 4 and "clips/error_page.mp4" in page


def test_graphs_are_compiled_in_the_first_step_only(trained):
    output, compiled_at = trained
    shapes = {(entry["bucket"], entry["samples"]) for entry in read_metrics(output / "metrics.jsonl")}
    assert len(shapes) >= 4
    assert compiled_at and set(compiled_at) == {1}


def test_a_run_loads_as_a_model(trained):
    averaged, plain = (mindone_opensora.load_model(trained[0], ema=ema) for ema in (True, False))
    assert type(averaged).__name__ == "STDiT3" and not averaged.training
    weights = [model.parameters_dict()["spatial_blocks.0.attn.qkv.weight"].asnumpy() for model in (averaged, plain)]
    assert 0 < np.abs(weights[0] - weights[1]).max() < 0.02


@pytest.mark.slow
def test_sampling_needs_only_the_run_and_overwrites_nothing(trained, tmp_path, capsys):
    prompts = ["../../a <b>fox</b>; $(runs)", "a " + "猫" * 200]
    arguments = ["sample", "--ckpt_path", trained[0], "--output_path", tmp_path / "out", "--sampling_steps", 2]
    assert run(*arguments, "--captions", "A fox", "一只猫", "--aes", 6.5) == 2 and not list(tmp_path.glob("out/0*"))
    assert "T5 reads no Chinese" in capsys.readouterr().err
    assert run(*arguments, "--captions", *prompts) == 0
    assert "Using the EMA weights" in capsys.readouterr().err
    first = {path: path.read_bytes() for path in tmp_path.glob("out/0*")}
    videos = sorted(tmp_path.glob("out/*.mp4"))
    assert videos[0].name == "000-a-b-fox-b-runs.mp4" and list(tmp_path.iterdir()) == [tmp_path / "out"]
    assert [mindone_opensora.read_clip(path).shape for path in videos] == [(17, 24, 40, 3)] * 2
    assert [json.loads(path.with_suffix(".json").read_text())["prompt"] for path in videos] == prompts

    assert run(*arguments, "--captions", prompts[0], "--save_format", "gif", "--num_frames", 6, "--use_ema", False) == 0
    assert "not EMA" in capsys.readouterr().err
    assert mindone_opensora.read_clip(tmp_path / "out/000-a-b-fox-b-runs-2.gif").shape == (6, 24, 40, 3)
    assert all(path.read_bytes() == content for path, content in first.items())


@pytest.mark.slow
def test_a_prompt_and_seed_give_one_image_whatever_the_batch(trained, tmp_path):
    arguments = ["sample", "--ckpt_path", trained[0], "--num_frames", 1, "--image_size", 32, 48, "--sampling_steps", 3]
    assert run(*arguments, "--output_path", tmp_path / "a", "--captions", "a dog", "a cat", "--batch_size", 2) == 0
    assert run(*arguments, "--output_path", tmp_path / "b", "--captions", "a cat") == 0
    dog, cat, alone = (mindone_opensora.read_clip(path).astype(int) for path in sorted(tmp_path.glob("*/*.png")))
    assert cat.shape == (1, 32, 48, 3)
    assert np.abs(cat - alone).max() <= 1 < np.abs(cat - dog).max()


@pytest.mark.slow
def test_cached_training_has_the_same_losses_and_loads_no_encoder_and_saves_before_previews(
    trained, tmp_path, capsys, monkeypatch
):
    cached = [*TINY, "--cache_folder", tmp_path / "cache", "--cache_dtype", "fp32"]
    assert run("cache", *cached, "--decode", 2) == 0
    assert mindone_opensora.read_clip(tmp_path / "cache/decoded/000.mp4").shape == (17, 24, 40, 3)
    assert "a red corner on grey, clip 0" in (tmp_path / "cache/decoded/000.txt").read_text()
    capsys.readouterr()

    monkeypatch.setattr(FrozenEncoder, "load", lambda *_: pytest.fail("an encoder was loaded"))
    assert run("cache", *cached) == 0
    assert len(re.findall(" 0 written", capsys.readouterr().err)) == 2
    sizes = iter([1, 2**60])  # the previews before the first update still fit

    def write_previews(_objective, folder, _writes):
        folder.mkdir(parents=True)
        np.empty(next(sizes), np.uint8)

    monkeypatch.setattr(Denoising, "has_previews", True)
    monkeypatch.setattr(Denoising, "write_previews", write_previews)
    assert run("train", *cached, "--output_path", tmp_path / "run", "--train_steps", STEPS, "--batch_size", 8) == 2
    log = capsys.readouterr().err
    assert "Out of memory" in log and (tmp_path / "run/checkpoints/step-00000016").is_dir(), "a preview cost the run"
    assert "batch_size has no effect" in log
    assert [log.count(f"clips/{name}.mp4") for name in ("cut_off", "empty", "error_page", "missing")] == [1] * 4
    losses = [
        [entry["loss"] for entry in read_metrics(out / "metrics.jsonl")] for out in (tmp_path / "run", trained[0])
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)

    for change in (["--model_max_length", 16], ["--vae_checkpoint", "random:full"], ["--frame_stride", 2]):
        assert run("train", *cached, *change, "--output_path", tmp_path / "stale") == 2
        assert "Run `cache`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--csv_path", "absent.csv"], "absent.csv"),
        (["--vae_checkpoint", "./absent"], "absent"),
        (["--vae_checkpoint", REPOSITORY / "tests/reference/checkpoints/hf_folder"], "holds a STDiT3"),
        (["--t5_model_name_or_path", "random:huge"], "random:xxl or random:tiny"),
        (["--pretrained_model_path", REPOSITORY / "tests/reference/checkpoints/hf_folder"], "x_embedder.proj.weight"),
        (["--hidden_size", 50], "multiple of 4"),
        (["--dtype", "bf16"], "fp32 only"),
        (["--image_size", 4, 4], "4"),
        (["--resume", "absent"], "no checkpoint to resume"),
        (["--output_path", FOOTAGE / "all.csv"], "needs a folder"),
    ],
    ids=lambda value: str(value[0]) if isinstance(value, list) else "",
)
def test_a_mistake_in_training_gives_status_2(change, message, tmp_path, capsys):
    assert run("train", *TINY, "--output_path", tmp_path, *change) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ([], "no prompt"),
        (["--captions", "a", "--ckpt_path", "./absent"], "absent"),
        (["--captions", "a", "--num_frames", "3s"], "3s"),
        (["--captions", "a", "--resolution", "721p"], "721p"),
        (["--captions", "a", "--image_size", 0, 8], "0"),
        (["--captions", "a", "--t5_model_name_or_path", "random:xxl"], "gives 4096 channels"),
    ],
)
def test_a_mistake_in_sampling_gives_status_2(change, message, trained, tmp_path, capsys):
    assert run("sample", "--ckpt_path", trained[0], "--output_path", tmp_path, *change) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("variable", ["MS_SIMULATION_LEVEL", "MS_DEV_PRECOMPILE_ONLY", "LD_LIBRARY_PATH"])
def test_training_and_sampling_refuse_the_dry_run(variable, trained, tmp_path, capsys, monkeypatch):
    (tmp_path / "EMPTY_STAND_INS").touch()
    monkeypatch.setenv(variable, str(tmp_path) if variable == "LD_LIBRARY_PATH" else "1")
    assert run("train", *TINY, "--output_path", tmp_path / "out") == 2
    assert run("sample", "--ckpt_path", trained[0], "--captions", "a", "--output_path", tmp_path / "out") == 2
    assert capsys.readouterr().err.count(variable) == 2
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.skipif(any(Path("/dev").glob("davinci*")), reason="this machine has a card")
def test_a_missing_card_is_an_error_without_traceback_or_stray_files(tmp_path):
    command = ["-m", "mindone_opensora", "train", *TINY, "--output_path", "out", "--device_target", "Ascend"]
    done = subprocess.run([sys.executable, *map(str, command)], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and "cannot use the device Ascend" in done.stderr and "Traceback" not in done.stderr
    assert os.listdir(tmp_path) == []
