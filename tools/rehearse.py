"""Runs the walk-through on Wan 1.3B at full size, on the virtual card, and checks the host's memory at each stage.

Each stage runs first on a thin pipeline with the same layers. What the full one takes beyond that is due to its
weights. docs/virtual-card.md has the limits and the results.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[0] = str(ROOT)

import numpy as np

from mindone_opensora import read_clip, save_video
from mindone_opensora.base.host import GIB
from tests import mock_hubs
from tools.rehearsal.limits import Model, faults
from tools.rehearsal.pipeline import write_pipeline
from tools.rehearsal.watch import Usage, watched

REPOSITORY = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
FRAMES, SIDE, UPDATES = 5, 64, 2
CARD = [sys.executable, ROOT / "tools/virtual_card"]
PRODUCT = [sys.executable, "-m", "mindone_opensora"]
JOB = f"-c wan/2.1-t2v-1.3b-lora --csv_path clips --cache_folder cache --num_frames {FRAMES} --image_size {SIDE} {SIDE}"
TRAINING = f"--val_csv_path held_out --train_steps {UPDATES} --val_steps {UPDATES} --warmup_steps 0 --output_path lora"
STAGES = {
    "download": "download -c wan/2.1-t2v-1.3b-lora",
    "cache": f"cache {JOB}",
    "train": f"train {JOB} {TRAINING}",
    "sample": "sample --ckpt_path lora --prompt sks --sampling_steps 2 --output_path samples",
    "convert": "convert lora my-lora.safetensors --layout comfyui",
    "merge": f"convert {REPOSITORY} merged --lora_path my-lora.safetensors --dtype bf16",
}
ON_THE_CARD = ("cache", "train", "sample")


def write_footage(folder: Path) -> None:
    for seed, name in enumerate(("clips/a", "clips/b", "held_out/c")):
        frames = np.random.default_rng(seed).integers(0, 256, (FRAMES, SIDE, SIDE, 3), np.uint8)
        save_video(frames, folder / f"{name}.mp4", fps=16).with_suffix(".txt").write_text(f"sks noise {name[-1]}")


def run_stage(stage: str, folder: Path, endpoint: str) -> Usage:
    """Only `download` finds the hub, and none sees the user's own hub settings."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "OPENSORA_"))}
    variables |= {"PYTHONPATH": str(ROOT), "HF_HOME": str(folder / "downloads"), "HF_ENDPOINT": endpoint}
    variables |= {"HF_HUB_ETAG_TIMEOUT": "600", "HF_HUB_DOWNLOAD_TIMEOUT": "600"}  # the mock hashes a file when asked
    command = [*CARD * (stage in ON_THE_CARD), *PRODUCT, *STAGES[stage].split()]
    return watched(command, variables, folder / f"{stage}.log")


def run_stages(folder: Path) -> Iterator[tuple[str, Usage]]:
    write_footage(folder)
    with mock_hubs.serving(folder / "hub") as hub:
        yield "download", run_stage("download", folder, hub.url)
    shutil.rmtree(folder / "hub")
    for stage in list(STAGES)[1:]:
        yield stage, run_stage(stage, folder, hub.url)


def wrong_results(folder: Path) -> Iterator[str]:
    rows = [json.loads(line) for line in (folder / "lora/metrics.jsonl").read_text().splitlines()]
    norms = [row["grad_norm"] for row in rows if "grad_norm" in row]
    if len(norms) != UPDATES or not all(0 < (norm or 0) < math.inf for norm in norms):
        yield f"train: the norms of its gradients are {norms}."
    (video,) = map(read_clip, (folder / "samples").glob("*.mp4"))
    if video.shape != (FRAMES, SIDE, SIDE, 3) or video.std() < 1:
        yield f"sample: its video is blank, or has the wrong shape {video.shape}."


def rehearse(folder: Path, text_layers: int) -> list[str]:
    write_pipeline(folder / "thin/hub" / REPOSITORY, text_layers, is_thin=True)
    parts = write_pipeline(folder / "full/hub" / REPOSITORY, text_layers, is_thin=False)
    models = [Model.of(name, shapes, 4 if name == "vae" else 2) for name, shapes in parts.items()]
    print("On a card:", ", ".join(f"{model.name} {model.bytes / GIB:.2f} GiB" for model in models))
    line = ("{:<10}" + "{:>11}" * 7).format
    print(line("GiB", "host", "thin host", "held", "thin held", "files", "card", "worker"))
    found = []
    for (stage, thin), (_, full) in zip(run_stages(folder / "thin"), run_stages(folder / "full"), strict=True):
        figures = (full.host, thin.host, full.held, thin.held, full.files, full.card, full.worker)
        print(line(stage, *(f"{figure / GIB:.2f}" for figure in figures)), flush=True)
        read = [model for model in models if stage in ON_THE_CARD or model.name != "text_encoder"]
        parked = [model for model in models if (stage, model.name) == ("train", "vae")]  # between validations
        found += [f"{stage}: {fault}" for fault in faults(full, thin, read, parked)]
    return [*found, *wrong_results(folder / "full")]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text_layers", type=int, default=2, help="of UMT5, which has 24 (default: 2)")
    parser.add_argument("--folder", help="where to make the temporary folder, which takes 24 GB")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as temporary:
        try:
            problems = rehearse(Path(temporary).resolve(), options.text_layers)
        except subprocess.CalledProcessError as error:
            problems = [error.output[-8000:], str(error)]
    if problems:
        sys.exit("\n".join(problems))
    print("No stage holds a second copy of a model on the host.")
