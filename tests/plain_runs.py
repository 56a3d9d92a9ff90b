"""`train` with NumPy in place of the network, the loader and the scores, so that a whole run takes milliseconds."""

import json
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from mindone_opensora.commands.train import train
from mindone_opensora.config.load import Layer, resolve_training
from mindone_opensora.media.write import write_numbered
from mindone_opensora.parallel.layout import Piece
from mindone_opensora.training.metrics import FILE, VALIDATION_FILE, read_metrics
from mindone_opensora.training.objectives.objective import Trained
from mindone_opensora.training.step import Outcome
from mindone_opensora.weights import run
from tests.distributed.one_layer import OneLayer

HELD_OUT_LOSSES = {0: 9.0, 2: 5.0, 3: 4.0, 4: 6.0, 6: 3.0, 8: 7.0}  # by the number of updates


class Step:
    slots, was_skipped = ("weights", "exp_avg", "exp_avg_sq"), False

    def __init__(self, config, is_lora):
        self.config, described = config, {"architectures": ["LoRA"]} if is_lora else {}
        self.values, self.updates, self.sum = np.zeros(2, np.float32), 0, 0.0
        start = SimpleNamespace(shapes={"w": (2,)})
        self.trained = Trained(loss=None, inputs=(), network=None, start=start, config=described)

    def take_seat(self):
        pass

    def accumulate(self, batch):
        self.sum += float(batch["latents"].mean())

    def forget_gradients(self):
        self.sum = 0.0

    def update(self, rate):
        self.was_skipped = not np.isfinite(self.sum)
        if not self.was_skipped:
            self.values, self.updates = self.values / 2 + np.float32(self.sum), self.updates + 1
        loss, self.sum = self.sum, 0.0
        return Outcome([loss], np.zeros(0), loss)

    def pieces(self, slot):
        yield Piece("w", 0, 2, 0), lambda: self.values

    def record(self):
        return {"config": self.trained.config, "shapes": {"w": (2,)}, "has_ema": False, "updates": self.updates}


class Objective(OneLayer):
    has_previews = False

    def __init__(self, config, resumed):
        self.has_previews = bool(config.preview.preview_prompts)

    def write_previews(self, folder, write):
        for number in range(2 * self.has_previews):
            write_numbered(folder, number, np.zeros((1, 2, 2, 3), np.uint8), 1, "a prompt")


class Loader(nullcontext):
    def __init__(self, *_):
        super().__init__(self)

    def load(self, planned):
        return map(self.read, planned)

    def read(self, micro):
        return SimpleNamespace(micro=micro, clips=micro.clips, names=list(map(str, micro.clips)), failures=[])


class Validation:
    digest, dataset, data = "held out", None, None

    def __init__(self, *_):
        """It reads no table."""

    def captions(self):
        return []

    def run(self, objective, step, *_):
        return {"loss": HELD_OUT_LOSSES[step.updates]}


@contextmanager
def stand_ins(is_lora):
    def build_steps(config, objective, shapes, topology, found):
        step = Step(config.optimizer, is_lora)
        if found:
            step.values = found.read("denoiser", "weights", "w", 0, 2)
            step.updates = found.record["objectives"]["denoiser"]["updates"]
        return {"denoiser": step}

    parts = {"open_objective": Objective, "build_steps": build_steps, "Validation": Validation}
    with (
        patch.multiple("mindone_opensora.training.build", **parts),
        patch("mindone_opensora.training.objectives.objective.Loader", Loader),
    ):
        yield


def train_plainly(output, is_lora=False, **changes):
    """An epoch has three updates."""
    table = output.with_name("table.csv")
    table.write_text("path,text,num_frames,height,width\n" + "".join(f"{n}.png,a kite,1,32,32\n" for n in range(3)))
    settings = {"csv_path": str(table), "output_path": str(output), "device_target": "CPU", "compile_cache": False}
    settings |= {"image_size": (32, 32), "num_frames": 1, "batch_size": 1, "train_steps": 6, "resume": "auto"}
    layers = [Layer("The test", settings | changes)]
    with stand_ins(is_lora):
        return train(resolve_training(layers))


def saved_steps(output):
    return list(map(run.checkpoint_step, run.list_checkpoints(output)))


def results(output):
    """All that a run leaves, without times."""
    files = [path for path in output.rglob("*") if path.parent.name != "tensorboard"]
    best = output / "best.json"
    return {
        "files": sorted(str(path.relative_to(output)) for path in files),
        "losses": [(entry["step"], entry["loss"]) for entry in read_metrics(output / FILE)],
        "validation": read_metrics(output / VALIDATION_FILE),
        "best": best.exists() and (json.loads(best.read_text()), (output / "best").resolve().name),
        "checksums": [run.Checkpoint(path).record["files"] for path in run.list_checkpoints(output)],
    }
