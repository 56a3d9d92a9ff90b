"""Runs of a tiny Wan that save before a graph is compiled."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

from safetensors.numpy import load_file

from mindone_opensora.backend.graph import to_array
from mindone_opensora.commands import train as training
from mindone_opensora.config.load import Layer, resolve_training
from mindone_opensora.layers.parameter import named_parameters
from mindone_opensora.training.loop import Trainer
from mindone_opensora.training.objectives import denoising
from mindone_opensora.weights import run

TESTS = Path(__file__).parent
PIPELINE = TESTS / "inputs/pipeline"
FILE = "diffusion_pytorch_model.safetensors"
WEIGHTS = load_file(PIPELINE / "transformer" / FILE)
UNADAPTED = "proj_out.weight"


def _save_at_once(trainer):
    step = trainer.steps["denoiser"]
    if trainer.progress.step:  # so that a run's checkpoints differ
        step._own_part("ema", 0)[:] += 1
    trainer.progress.step = trainer.progress.last_step
    trainer.save(None)
    if trainer.config.lora.lora_rank:
        return to_array(named_parameters(trainer.objective.network)[UNADAPTED]).copy()


def train(output, start=None, steps=1, while_caching=lambda: None, **changes):
    """The job loads its weights as ever, and saves them as its last step. Return one of the frozen ones."""
    table = output.with_name("table.csv")
    table.write_text(f"path,text,num_frames,height,width\n{TESTS}/footage/clips/still.png,a kite,1,32,32\n")
    settings = {"family": "wan", "model_path": str(PIPELINE), "pretrained_model_path": start and str(start)}
    settings |= {"csv_path": str(table), "output_path": str(output), "cache_folder": str(output.with_name("cache"))}
    settings |= {"image_size": (32, 32), "num_frames": 1, "train_steps": steps, "resume": "auto", "ckpt_max_keep": 1}
    settings |= {"device_target": "CPU", "offload_optimizer": True, "use_ema": True, "lora_rank": 2}
    layers = [Layer("The test", settings | changes)]

    def fill(*_):
        while_caching()

    with (
        patch.object(Trainer, "run", _save_at_once),
        patch.object(denoising, "fill_before_training", fill),
        patch.object(denoising, "open_cache", lambda *_: None),
    ):
        return training.train(resolve_training(layers))


def as_the_release_stored(output):
    shutil.rmtree(output / "lora_base", ignore_errors=True)
    for path in run.list_checkpoints(output):
        record = json.loads((path / run.RECORD).read_text())
        for field in ("loras_keep_their_base", "start"):
            record.pop(field, None)
        record["objectives"]["denoiser"]["config"].pop("base_sampled_digest", None)
        (path / run.RECORD).write_text(json.dumps(run.sealed(record)))
