"""Starts real CPU ranks on loopback, and reads what they leave behind."""

import json
import math
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from mindone_opensora.config.load import flatten, options_of, read_layers
from mindone_opensora.families.cogvideox.options import CogVideoXTrainConfig
from mindone_opensora.families.opensora.options import OpenSoraConfig, OpenSoraV11Config
from mindone_opensora.parallel.launcher import free_port
from mindone_opensora.training.metrics import FILE, read_metrics
from mindone_opensora.weights import run

ROOT = Path(__file__).parents[2]
LAUNCH = str(ROOT / "scripts/launch.sh")
TINY = ROOT / "configs/opensora-v1-2/tiny.yaml"
TABLE = ROOT / "tests/footage/all.csv"
TOLERANCE = 1e-5
HANG_SECONDS = 3000  # only so that a deadlock ends
STEPS, MIDWAY = 5, 3  # an epoch has 4 updates of 2 batches
TRAINING = {
    **flatten(read_layers(TINY)[-1], options_of(OpenSoraConfig)),
    **{"csv_path": str(TABLE), "depth": 1, "device_target": "CPU", "train_steps": STEPS, "ckpt_save_steps": MIDWAY},
    **{"max_grad_norm": 0.1, "weight_decay": 0.01, "warmup_steps": 2},
    # Some gradients, such as those of the keys' biases, are rounding noise, which a smaller epsilon makes whole steps.
    "optim_eps": 1e-6,
}
STAGE_3_OF_1_1 = {
    name: value
    for layer in read_layers(ROOT / "configs/opensora-v1-1/stage3.yaml")
    for name, value in flatten(layer, options_of(OpenSoraV11Config)).items()
} | {
    **{name: value for name, value in TRAINING.items() if name not in ("family", "mask_ratios")},
    **{"pretrained_model_path": None, "t5_dtype": "fp32", "epochs": None},
    "bucket_config": {"32": {1: (1.0, 2), 4: (1.0, 2), 8: (0.5, 1)}},
}
COGVIDEOX = {
    **flatten(read_layers(ROOT / "configs/cogvideox/tiny-t2v.yaml")[-1], options_of(CogVideoXTrainConfig)),
    **{name: TRAINING[name] for name in ("csv_path", "device_target", "train_steps", "optim_eps", "max_grad_norm")},
    **{"use_ema": True, "train_resolution": "17x16x16", "use_recompute": True},
}
# 3 heads and 3 video tokens, neither of which 2 ranks can share evenly. The second block reads what the text became.
COGVIDEOX["transformer"] |= {"num_layers": 2, "num_attention_heads": 3}
CAUSAL_VAE = {
    **{name: TRAINING[name] for name in ("csv_path", "device_target", "train_steps")},
    **{"family": "causalvae", "model_config_path": ROOT / "tests/smallest_causal_vae.json", "loss_type": "l2"},
    **{"image_size": (16, 16), "num_frames": 3, "disc_start": 2, "disc_channels": 8},
    "optim_eps": 1e-3,  # its loss is a sum over the clip, and the rounding noise is as much larger
}


def environment(**variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("MS_", "OMPI_", "SLURM_", "MA_", "VC_"))}
    return inherited | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "OMP_NUM_THREADS": "1",
        "MS_WORKER_IP": "127.0.0.1",
        "OMPI_MCA_oob_tcp_if_include": "lo",
        **variables,
    }


def _without_preemption():
    # On a busy machine MindSpore's connecting thread otherwise loses a race with its event loop, and retries.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@contextmanager
def started(commands, folder):
    """Each command is its arguments and its extra variables. All write to `folder/output.log`."""
    with (folder / "output.log").open("a") as log:
        streams = {"stdout": log, "stderr": log, "stdin": subprocess.DEVNULL}
        options = {"cwd": folder, "start_new_session": True, "preexec_fn": _without_preemption, **streams}
        processes = [subprocess.Popen(words, env=environment(**extra), **options) for words, extra in commands]
    try:
        yield processes
    finally:
        for process in processes:
            process.terminate()  # launch.sh takes its ranks along
        for process in processes:
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()


def wait_until(condition, processes, folder):
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        assert time.monotonic() < deadline and all(p.poll() is None for p in processes), output_of(folder)
        time.sleep(0.05)


def output_of(folder):
    return (folder / "output.log").read_text(errors="replace")[-8000:]


def alone(command):
    return [(command, {})]


def msrun_nodes(nodes):
    def launch(command):
        shared = [
            "--nodes",
            str(nodes),
            "--ranks_per_node=1",
            "--master_addr=127.0.0.1",
            f"--master_port={free_port()}",
        ]
        return [([LAUNCH, *shared, f"--node_rank={n}", f"--log_dir=logs{n}", *command], {}) for n in range(nodes)]

    return launch


def mpirun(ranks):
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", str(ranks)]
    return lambda command: [(["mpirun", *options, *command], {})]


def bare_variables(ranks):
    """The scheduler comes last."""

    def launch(command):
        shared = {"MS_WORKER_NUM": str(ranks), "MS_SCHED_HOST": "127.0.0.1", "MS_SCHED_PORT": str(free_port())}
        roles = [{"MS_ROLE": "MS_WORKER", "MS_NODE_ID": str(rank)} for rank in range(ranks)] + [{"MS_ROLE": "MS_SCHED"}]
        return [(command, shared | role) for role in roles]

    return launch


class Job:
    """Scenarios for driver.py. Each writes to the folder of its name, unless its settings say otherwise."""

    def __init__(self, folder):
        self.folder, self._scenarios, self.statuses = folder, [], []

    def add(self, name, command, settings, fault=None, one_layer=False):
        settings = {"output_path": str(self.folder / name), **settings}
        self._scenarios.append(
            {"name": name, "command": command, "settings": settings, "fault": fault, "one_layer": one_layer}
        )

    def train(self, name, fault=None, one_layer=False, **settings):
        self.add(name, "train", TRAINING | settings, fault, one_layer)

    def run(self, launch, ends_well=True):
        script = self.folder / "scenarios.json"
        script.write_text(json.dumps(self._scenarios, default=str))
        command = [sys.executable, str(Path(__file__).with_name("driver.py")), str(script)]
        with started(launch(command), self.folder) as processes:
            self.statuses = [process.wait(HANG_SECONDS) for process in processes]
        assert not ends_well or not any(self.statuses), output_of(self.folder)
        return self

    def report(self, name, rank=0):
        path = self.folder / f"{name}.{rank}.json"
        assert path.exists(), output_of(self.folder)
        return json.loads(path.read_text())

    def said(self, name, rank=0):
        return "\n".join(self.report(name, rank)["log"])

    def __truediv__(self, name):
        """The folder of a scenario that ended well."""
        assert self.report(name)["error"] is None
        return self.folder / name


def saved_steps(folder):
    return [run.checkpoint_step(path) for path in run.list_checkpoints(folder)]


def state_of(folder, step):
    """Every slot's tensors, joined into one vector for each slot."""
    checkpoint = run.Checkpoint(run.checkpoint_path(folder, step))
    checkpoint.verify(checkpoint.files())
    shapes = checkpoint.record["objectives"]["denoiser"]["shapes"]
    frozen = ("rope.freqs", "y_embedder.y_embedding")
    sizes = {name: math.prod(shape) for name, shape in shapes.items() if name not in frozen}
    return {
        slot: np.concatenate([checkpoint.read("denoiser", slot, name, 0, size) for name, size in sizes.items()])
        for slot in run.FILE_OF_SLOT
    }


def logged(folder, key):
    return [entry.get(key) for entry in read_metrics(folder / FILE)]


def assert_same_state(state, expected):
    for slot, values in expected.items():
        assert state[slot].tobytes() == values.tobytes(), slot


def assert_identical(folder, expected):
    assert logged(folder, "step") == list(range(1, STEPS + 1))
    for key in ("loss", "grad_norm", "lr", "bucket", "samples"):
        assert logged(folder, key) == logged(expected, key), key
    assert_same_state(state_of(folder, STEPS), state_of(expected, STEPS))


def assert_equivalent(folder, expected, first=1):
    """Adam hides a wrongly scaled gradient, so its norm and the moments are compared as well as the weights."""
    assert logged(folder, "step") == list(range(first, STEPS + 1))
    assert logged(folder, "samples") == logged(expected, "samples")[first - 1 :]
    for key in ("loss", "grad_norm"):
        np.testing.assert_allclose(logged(folder, key), logged(expected, key)[first - 1 :], rtol=TOLERANCE, err_msg=key)
    state = state_of(folder, STEPS)
    for slot, values in state_of(expected, STEPS).items():
        scale = min(1, np.abs(values).max())
        np.testing.assert_allclose(state[slot], values, rtol=0, atol=TOLERANCE * scale, err_msg=slot)
