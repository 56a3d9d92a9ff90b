"""How long a card waits for the host in a cached step with the EMA, on the timed virtual card.

python tools/bench_waiting.py REVISION [JOB ...]

Each job is `train` on one cached clip, with the earlier revision's code and then with this one's. The text encoder is
tiny, and all else has its full size. A kernel takes the time of its bytes, at a rate that gives a step about its
estimated length. A copy takes that of a link of 20 GB a second. The wait is a step's time less that of its kernels.
"""

import ctypes
import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from safetensors.numpy import save_file

from mindone_opensora.media.write import write_clip

ROOT = Path(__file__).resolve().parents[1]
STEPS, WARM_UP = 10, 4


class Job(NamedTuple):
    config: str
    size: tuple[int, int, int]
    rate: int  # GB a second
    settings: dict[str, Any]
    is_new: bool = False  # so that no earlier revision can run it


_WAN: dict[str, Any] = {"model_path": None}
_WAN_SIZES = {"preset": "2.1-t2v-1.3b", "transformer": {"text_dim": 64}}
_OFFLOADED = _WAN | {"offload_parameters": True, "offload_activations": True}
JOBS = {
    "wan-lora": Job("wan/2.1-t2v-1.3b-lora", (81, 480, 832), 130, _WAN),
    "wan-offloaded": Job("wan/2.1-t2v-1.3b-lora", (81, 480, 832), 130, _OFFLOADED, is_new=True),
    "720p": Job("opensora-v1-2/720x1280x51", (51, 720, 1280), 580, {"pretrained_model_path": None}),
}


def timed_training(arguments: list[str], result: Path) -> int:
    """Runs on the card, under either revision's code."""
    from mindone_opensora.cli.main import main
    from mindone_opensora.training.loop import Trainer

    busy = ctypes.CDLL("libascendcl.so").virtual_card_busy_seconds
    busy.restype = ctypes.c_double
    marks, train_once = [], Trainer.train_once

    def marked(*given: Any, **options: Any) -> Any:
        marks.append((time.perf_counter(), busy()))
        return train_once(*given, **options)

    with patch.object(Trainer, "train_once", marked), patch.object(Trainer, "save"):
        status = main(arguments)
    steps = [(end - start, end - start - (done - begun)) for (start, begun), (end, done) in pairwise(marks)]
    result.write_text(json.dumps(steps[WARM_UP:]))
    return status


def on_the_card(code: Path, rate: int, *arguments: object) -> None:
    card = [sys.executable, str(ROOT / "tools/virtual_card"), "--timed", str(rate)]
    python = ["sh", "-c", 'cd "$0" && PYTHONPATH="$0:$PYTHONPATH" exec "$@"', str(code), sys.executable]
    done = subprocess.run([*card, *python, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-4000:])


def write_zero_model(job: Job, path: Path) -> None:
    """A LoRA needs a model to adapt, and on a timed card no value matters."""
    from mindone_opensora.config.benchmarks import sizes_only
    from mindone_opensora.modeling.loading import new_weights
    from mindone_opensora.training.objectives.objective import open_objective

    config = sizes_only(job.config, **job.settings, **_WAN_SIZES)
    shapes = new_weights(open_objective(config).model.architecture, 0).shapes
    save_file({name: np.zeros(shape, np.float16) for name, shape in shapes.items()}, path)


def measure(name: str, codes: dict[str, Path], folder: Path) -> None:
    job = JOBS[name]
    write_clip(folder / "clip.mp4", np.zeros((*job.size, 3), np.uint8), 16)
    (folder / "table.csv").write_text("path,text\nclip.mp4,a kite\n")
    settings = {"csv_path": str(folder / "table.csv"), "cache_folder": str(folder / "cache"), "use_ema": True}
    settings |= {"vae_checkpoint": "random:full", "t5_model_name_or_path": "random:tiny", "fast_kernels": False}
    settings |= {"num_frames": job.size[0], "image_size": job.size[1:], "train_steps": STEPS, "compile_cache": False}
    if job.config.endswith("lora"):
        write_zero_model(job, folder / "model.safetensors")
        settings["pretrained_model_path"] = str(folder / "model.safetensors")
    (config := folder / "config.yaml").write_text(json.dumps({"base": job.config, **settings, **job.settings}))
    on_the_card(ROOT, job.rate, "-m", "mindone_opensora", "cache", "-c", config)
    for place, (title, code) in list(enumerate(codes.items()))[job.is_new :]:
        result = folder / "steps.json"
        on_the_card(
            code,
            job.rate,
            __file__,
            "--on_the_card",
            result,
            "train",
            "-c",
            config,
            "--output_path",
            folder / str(place),
        )
        step, wait = map(statistics.median, zip(*json.loads(result.read_text()), strict=True))
        print(f"{name}, {title}: the card waits {wait:.3f} s of {step:.2f}, which is {wait / step:.1%}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--on_the_card"]:
        sys.exit(timed_training(sys.argv[3:], Path(sys.argv[2])))
    if len(sys.argv) < 2 or sys.argv[1].startswith("-") or not JOBS.keys() >= set(sys.argv[2:]):
        sys.exit(f"{__doc__}\nThe jobs are {', '.join(JOBS)}.")
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", sys.argv[1]], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        for each in sys.argv[2:] or JOBS:
            with tempfile.TemporaryDirectory() as scratch:
                measure(each, {sys.argv[1]: Path(earlier), "this code": ROOT}, Path(scratch))
