"""The old entry points, run as the old port's launch scripts ran them."""

import dataclasses
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from mindone_opensora.media.video import open_clip, read_clip
from mindone_opensora.parallel.launcher import free_port
from mindone_opensora.weights.run import checkpoint_step, list_checkpoints
from mindone_opensora.weights.sources import open_weights
from tests.made_clips import write_table
from tests.old_options import ROOT
from tests.weight_samples import CHECKPOINTS, arrays_of, assert_same

pytestmark = pytest.mark.slow

TINY_FLAT = """
model_version: v1.2
preset: tiny
depth: 1
model_max_length: 16
noise_scheduler: rflow
sample_method: logit-normal
vae_type: OpenSoraVAE_V1_2
vae_checkpoint: random:tiny
t5_model_name_or_path: random:tiny
dtype: fp32
amp_level: "O2"
enable_flash_attention: True
loss_scaler_type: static
init_loss_scale: 1
scheduler: "constant"
start_learning_rate: 1.e-3
warmup_steps: 0
optim: "adamw_re"
optim_eps: 1e-15
image_size: [32, 32]
num_frames: 5
batch_size: 1
num_parallel_workers: 1
"""
T5 = "--t5_model_name_or_path random:tiny --model_max_length 16"
VAE = "--vae_checkpoint random:tiny"
START_TIME = r"\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d"


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    write_table(folder, [9, 12, 9, 10], header="video,caption")
    (folder / "tiny.yaml").write_text(TINY_FLAT)
    return folder


@pytest.fixture(autouse=True)
def inside(work, monkeypatch):
    monkeypatch.chdir(work)
    monkeypatch.setenv("XDG_CACHE_HOME", str(work / "cache"))


def save_model(architecture, folder):
    from mindone_opensora.modeling import loading
    from mindone_opensora.weights.export import write_folder

    write_folder(loading.new_weights(architecture, 1), loading.describe_architecture(architecture), folder)


@pytest.fixture(scope="module")
def models(work, graph_mode):
    from mindone_opensora.families.opensora import stdit3
    from mindone_opensora.families.opensora import vae as opensora

    denoiser = dataclasses.replace(stdit3.PRESETS["tiny"], depth=1, caption_channels=64, model_max_length=16)
    save_model(denoiser, work / "denoiser")
    save_model(opensora.PRESETS["tiny"].vae_2d, work / "vae_2d")


def logged(run, name="result.log"):
    header, *rows = (line.split("\t") for line in (run / name).read_text().splitlines())
    return [dict(zip(header, map(float, row), strict=True)) for row in rows]


def test_training_from_both_old_caches_then_resuming(script):
    script("scripts/infer_t5.py", f"--csv_path table.csv --output_path texts {T5}")
    with np.load("texts/2.npz") as stored:
        assert stored["text_emb"].shape == (16, 64) and stored["text_emb"].dtype == np.float32
        assert stored["mask"].tolist() == [1] * 3 + [0] * 13 and stored["mask"].dtype == np.uint8

    encode = f"--csv_path table.csv --output_path latents --image_size 32 {VAE} --vae_micro_batch_size 5"
    script("scripts/infer_vae.py", encode)
    with np.load("latents/1.npz") as stored:
        assert stored["latent_mean"].shape == stored["latent_std"].shape == (12, 4, 4, 4)
        assert (stored["fps"], stored["ori_size"].tolist()) == (24, [48, 64])
    assert "Kept 4 file(s)" in script("scripts/infer_vae.py", encode).err

    line = "-c tiny.yaml --csv_path table.csv --text_embed_folder texts --vae_latent_folder latents --output_path runs"
    assert "holds no run" in script("scripts/train.py", f"{line} --resume True", status=2).err
    script("scripts/train.py", f"{line} --batch_size 2 --epochs 2 --validate True --val_csv_path table.csv")
    (first,) = Path("runs").iterdir()
    assert re.fullmatch(START_TIME, first.name)
    assert [checkpoint_step(path) for path in list_checkpoints(first)] == [2, 4]  # one for each epoch
    metrics = [json.loads(entry) for entry in (first / "metrics.jsonl").read_text().splitlines()]
    expected = [{"step": entry["step"], "loss": entry["loss"], "train_time(s)": entry["step_s"]} for entry in metrics]
    assert len(expected) == 4 and logged(first) == [pytest.approx(row) for row in expected]
    assert [row["step"] for row in logged(first, "result_val.log")] == [0, 2, 4]
    saved = yaml.safe_load((first / "args.yaml").read_text())
    assert (saved["batch_size"], saved["seed"], saved["output_path"]) == (2, 3407, str(first))
    assert "Saved" in (first / "log_0.txt").read_text()

    script("scripts/train.py", f"{line} --batch_size 2 --train_steps 5 --resume True")
    (second,) = set(Path("runs").iterdir()) - {first}
    assert [row["step"] for row in logged(second)] == [5]


def test_stored_prompts_and_latents_give_the_same_video(script, models):
    prompts = ["--captions", "A red ../box, <b>moving</b>", "海边 sea"]
    common = f"--model_version v1.2 --ckpt_path denoiser {VAE} {T5} --image_size 32 48 --num_frames 18"
    common += " --sampling_steps 2 --fps 24 --frame_interval 3"
    script("scripts/inference.py", f"{common} --output_path direct --save_latent True", *prompts)
    (direct,) = Path("direct").iterdir()
    names = ["000-a-red-box-b-moving-b", "001-海边-sea"]
    assert sorted(path.stem for path in direct.glob("*.mp4")) == names
    assert open_clip(direct / f"{names[0]}.mp4").rate(0, 17) == 8

    script("scripts/infer_t5.py", f"{T5} --output_path prompts --batch_size 1", *prompts)
    with np.load(f"prompts/{names[0]}.npz") as stored:
        assert (stored["text_emb"].shape, stored["mask"].shape, stored["tokens"].shape) == ((1, 16, 64), *[(1, 16)] * 2)
    stored_only = "--text_embed_folder prompts --use_vae_decode False --append_timestr False --output_path stored"
    script("scripts/inference.py", f"{common} {stored_only} --t5_model_name_or_path no/such/folder.ckpt")
    assert not list(Path("stored").glob("*.mp4"))
    script("scripts/infer_vae_decode.py", f"{VAE} --latent_folder stored/denoised_latents --output_path decoded")
    for name in names:
        latents = np.load(f"stored/denoised_latents/{name}.npy")
        assert latents.shape == (1, 4, 6, 4, 6)
        np.testing.assert_array_equal(latents, np.load(direct / f"denoised_latents/{name}.npy"))
        np.testing.assert_array_equal(read_clip(f"decoded/{name}.mp4"), read_clip(direct / f"{name}.mp4"))

    mismatch = script(
        "scripts/infer_vae_decode.py", "--vae_checkpoint vae_2d --latent_folder stored/denoised_latents", status=2
    )
    assert "VideoAutoencoderPipeline is needed" in mismatch.err
    too_short = script("decode", "--latent_folder stored/denoised_latents --num_frames 9", status=2)
    assert "holds 6 latent frames" in too_short.err


def test_first_vae_stage_starts_from_a_per_frame_vae(script, models):
    stage = "--pretrained_model_path vae_2d --use_z_rec_loss True --use_image_identity_loss True --preset tiny"
    mixed = "--mixed_strategy mixed_video_image --mixed_image_ratio 0.5 --num_frames 5 --frame_stride 1"
    run = "--csv_path table.csv --image_size 32 --batch_size 1 --num_parallel_workers 1 --dtype fp32 --epochs 2"
    rest = "--scheduler constant --dynamic_shapes True --output_path vae --add_datetime False"
    script("scripts/train_vae.py", f"{stage} {mixed} {run} {rest}")
    metrics = [json.loads(entry) for entry in Path("vae/metrics.jsonl").read_text().splitlines()]
    assert 0 < sum(entry["identity"] > 0 for entry in metrics) < len(metrics) == len(logged(Path("vae"))) == 8
    trained = arrays_of(open_weights("vae"))
    frozen = {name.removeprefix("spatial_vae.module."): array for name, array in trained.items() if "spatial" in name}
    assert_same(frozen, arrays_of(open_weights("vae_2d")))


def test_reconstruction_scores_what_it_shows(script, models):
    line = "--csv_path table.csv --image_size 56 --num_frames 10"
    printed = script("scripts/inference_vae.py", f"{line} --ckpt_path random:tiny --output_path whole").out
    scores = json.loads(Path("whole/scores.json").read_text())
    assert f"{scores['psnr']:.2f} dB" in printed and [clip["frames"] for clip in scores["clips"]] == [9, 10, 9, 10]
    given, restored = np.split(read_clip("whole/000-0.mp4").astype(float), 2, axis=2)
    shown = np.mean(10 * np.log10(255**2 / np.square(given - restored).mean((1, 2, 3))))
    assert scores["clips"][0]["psnr"] == pytest.approx(shown, abs=1.5)  # the file is lossy

    script("scripts/inference_vae.py", f"{line} --ckpt_path vae_2d --use_temporal_vae False --save_vis False")
    assert [path.name for path in Path("samples/vae_recons").iterdir()] == ["scores.json"]


def test_converters(script, models):
    source = CHECKPOINTS / "hf_folder/model.safetensors"
    script("tools/convert_pt2ms.py", "--src", source)
    assert_same(arrays_of(open_weights("models/stdit.ckpt")), arrays_of(open_weights(source)))
    shards = sorted(CHECKPOINTS.glob("sharded/*.bin"))
    script("tools/convert_t5.py", "--target joined --config", CHECKPOINTS / "hf_folder/config.json", "--src", *shards)
    assert_same(arrays_of(open_weights("joined/model.ckpt")), arrays_of(open_weights(source)))
    script("tools/convert_vae.py", "--src vae_2d --target flat.ckpt")
    script("tools/convert_vae_3d.py", "--src vae_2d --target half.ckpt --from_vae2d")
    for name, prefixed in (("flat.ckpt", False), ("half.ckpt", True)):
        assert (b"spatial_vae.module.encoder.down.0" in Path(name).read_bytes()) == prefixed
        assert_same(arrays_of(open_weights(name)), arrays_of(open_weights("vae_2d")))


@pytest.mark.long
def test_the_stage_2_launch_line_trains_on_two_ranks():
    Path("wide").mkdir()
    for clip, rows in enumerate(np.random.default_rng(0).standard_normal((4, 300, 4096), np.float32)):
        np.savez(f"wide/{clip}.npz", text_emb=rows, mask=(np.arange(300) < 5 + clip).astype(np.uint8))
    command = f"""
        msrun --worker_num=2 --local_worker_num=2 --master_addr=127.0.0.1 --master_port={free_port()} --join=True
        --log_dir=logs python TRAIN --mode=0 --jit_level O1 --max_device_memory 55GB --config tiny.yaml
        --csv_path table.csv --video_folder . --text_embed_folder wide --dataset_sink_mode=False --use_ema=True
        --use_recompute=True --use_parallel=True --output_path parallel --epochs 1
    """
    words = [str(ROOT / "scripts/train.py") if word == "TRAIN" else word for word in command.split()]
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with subprocess.Popen(words, env=variables, start_new_session=True) as job:
        try:
            job.wait(900)
        except BaseException:
            os.killpg(job.pid, signal.SIGKILL)
            raise
    assert job.returncode == 0, Path("logs/worker_0.log").read_text()
    (run,) = Path("parallel").iterdir()
    assert re.fullmatch(START_TIME, run.name) and (run / "log_1.txt").exists()
    assert [row["step"] for row in logged(run) if 0 < row["loss"] < 100] == [1, 2]  # four clips, two in each update
    assert open_weights(run).ema
