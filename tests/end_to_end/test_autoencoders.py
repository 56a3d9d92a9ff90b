"""A two-level CausalVAE through `train`, `reconstruct` and `convert`."""

import json
from pathlib import Path

import numpy as np
import pytest

from mindone_opensora import read_clip
from mindone_opensora.families.causal_vae.objective import open_discriminator
from mindone_opensora.training.metrics import read_metrics
from mindone_opensora.weights.run import Checkpoint, checkpoint_path
from tests.end_to_end.test_tiny import REPOSITORY, run
from tests.made_clips import write_table

pytestmark = pytest.mark.slow
SMALLEST = REPOSITORY / "tests/smallest_causal_vae.json"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the run `whole`."""
    folder = tmp_path_factory.mktemp("causal")
    table = write_table(folder, [6, 9, 12])
    train = ["train", "-c", REPOSITORY / "configs/causalvae/tiny.yaml", "--csv_path", table, "--preset", "None"]
    train += ["--model_config_path", SMALLEST, "--image_size", 16, 16, "--num_frames", 3, "--batch_size", 1]
    train += ["--disc_start", 3, "--train_steps", 8, "--ckpt_save_steps", 4, "--ema_decay", 0.5, "--warmup_steps", 0]
    watch = ["--val_csv_path", table, "--val_steps", 6, "--val_num_frames", 4, "--val_batch_size", 2]
    watch += ["--eval_lpips", "--vgg_checkpoint", "random:vgg"]
    assert run(*train, *watch, "--output_path", folder / "whole") == 0
    return folder


def test_the_two_networks_take_turns(folder):
    entries = read_metrics(folder / "whole/metrics.jsonl")
    assert [entry["step"] for entry in entries if "discriminator_loss" in entry] == [3, 5, 7]
    assert {entry["step"]: entry["d_weight"] > 0 for entry in entries if "loss" in entry} == {
        **{1: False, 2: False},
        **{4: True, 6: True, 8: True},
    }
    objectives = Checkpoint(checkpoint_path(folder / "whole", 8)).record["objectives"]
    assert [(entry["updates"], entry["has_ema"]) for entry in objectives.values()] == [(5, True), (3, False)]
    assert open_discriminator(str(folder / "whole")).read("main.0.weight").shape == (8, 3, 3, 3, 3)


def test_validation_scores_plain_and_averaged_weights(folder):
    *_, last = read_metrics(folder / "whole/validation.jsonl")
    for score in ("psnr", "ssim", "lpips"):
        assert np.isfinite(last[f"val_{score}"]) and last[f"val_{score}"] != last[f"val_ema_{score}"]
    videos = sorted((folder / "whole/previews/step-00000008").rglob("*.mp4"))
    assert [read_clip(video).shape for video in videos] == [(4, 16, 32, 3)] * 4


def test_an_exported_run_reconstructs_any_length_in_tiles(folder, script):
    script("convert", "", folder / "whole", folder / "exported")
    line = (
        "--image_size 17 24 --num_frames 10 --enable_tiling --tile_size 16 --tile_frames 5 --tile_overlap_factor 0.25"
    )
    paths = [
        "--csv_path",
        folder / "table.csv",
        "--vae_checkpoint",
        folder / "exported",
        "--output_path",
        folder / "out",
    ]
    printed = script("reconstruct", line, *paths).out
    assert [read_clip(video).shape for video in sorted(Path(folder / "out").glob("*.mp4"))] == [
        (frames, 16, 48, 3) for frames in (6, 9, 10)
    ]
    assert f"PSNR {json.loads((folder / 'out/scores.json').read_text())['psnr']:.2f} dB" in printed
