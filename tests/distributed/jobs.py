"""Starts real CPU ranks on loopback, and reads what they leave behind."""

import json
import math
import os
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from mindone_opensora.config.load import flatten, options_of, read_layers
from mindone_opensora.families.opensora.options import OpenSoraConfig
from mindone_opensora.parallel.launcher import free_port
from mindone_opensora.training.metrics import FILE, read_metrics
from mindone_opensora.weights import run

ROOT = Path(__file__).parents[2]
LAUNCH = str(ROOT / "scripts/launch.sh")
TINY = ROOT / "configs/opensora-v1-2/tiny.yaml"
PLUGIN = ROOT / "tests/conformance/plugin"
TABLE = ROOT / "tests/footage/all.csv"
TOLERANCE = 1e-5
HANG_SECONDS = 3000  # only so that a deadlock ends
DELAY_SECONDS = 1.0  # of a rank that is slowed on purpose
STEPS, MIDWAY = 5, 3  # an epoch has 4 updates of 2 batches
TRAINING = {
    **flatten(read_layers(TINY)[-1], options_of(OpenSoraConfig)),
    **{"csv_path": str(TABLE), "depth": 1, "device_target": "CPU", "train_steps": STEPS, "ckpt_save_steps": MIDWAY},
    **{"max_grad_norm": 0.1, "weight_decay": 0.01, "warmup_steps": 2},
    # Some gradients, such as those of the keys' biases, are rounding noise, which a smaller epsilon makes whole steps.
    "optim_eps": 1e-6,
}


def environment(**variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("MS_", "OMPI_", "SLURM_", "MA_", "VC_"))}
    return inherited | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": f"{ROOT}{os.pathsep}{PLUGIN}",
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

    def __init__(self, folder, patches=()):
        self.folder, self.patches, self._scenarios, self.statuses = folder, patches, [], []

    def add(self, name, command, settings, fault=None, patches=()):
        settings, patches = {"output_path": str(self.folder / name), **settings}, [*self.patches, *patches]
        self._scenarios.append(
            {"name": name, "command": command, "settings": settings, "fault": fault, "patches": patches}
        )

    def train(self, name, fault=None, one_layer=False, **settings):
        self.add(name, "train", TRAINING | settings, fault, ["one_layer"] * one_layer)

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


def tensors_of(folder, step):
    """For each slot, the trained tensors of every objective, flattened, by objective and name."""
    checkpoint = run.Checkpoint(run.checkpoint_path(folder, step))
    checkpoint.verify(checkpoint.files())
    keys = {key.partition("@")[0] for name in checkpoint.files("exp_avg") for key in load_file(checkpoint.path / name)}
    slots = defaultdict(dict)
    for objective, entry in checkpoint.record["objectives"].items():
        trained = {name: shape for name, shape in entry["shapes"].items() if f"{objective}/exp_avg/{name}" in keys}
        for slot in run.FILE_OF_SLOT:
            if slot != "ema" or entry["has_ema"]:
                for name, shape in trained.items():
                    slots[slot][objective, name] = checkpoint.read(objective, slot, name, 0, math.prod(shape))
    return slots


def state_of(folder, step):
    """One vector for each slot."""
    return {slot: np.concatenate(list(parts.values())) for slot, parts in tensors_of(folder, step).items()}


def logged(folder, key):
    return [entry.get(key) for entry in read_metrics(folder / FILE)]


def assert_same_state(state, expected):
    for slot, values in expected.items():
        ours = state[slot]
        if slot == "exp_avg_sq":  # squares of rounding noise can be subnormal, which only some threads flush to zero
            ours, values = (np.where(each < 1e-30, 0, each) for each in (ours, values))
        assert ours.tobytes() == values.tobytes(), slot


def figures(folder):
    """The names of every objective's loss and norm."""
    norms = {key for entry in read_metrics(folder / FILE) for key in entry if key.endswith("grad_norm")}
    return sorted(norms | {key.replace("grad_norm", "loss") for key in norms})


def assert_identical(folder, expected, first=1):
    assert logged(folder, "step") == list(range(first, STEPS + 1))
    for key in (*figures(expected), "lr", "bucket", "samples"):
        assert logged(folder, key) == logged(expected, key)[first - 1 :], key
    assert_same_state(state_of(folder, STEPS), state_of(expected, STEPS))


def assert_equivalent(folder, expected, first=1):
    """Adam hides a wrongly scaled gradient, so its norm and the moments are compared as well as the weights."""
    assert logged(folder, "step") == list(range(first, STEPS + 1))
    assert logged(folder, "samples") == logged(expected, "samples")[first - 1 :]
    for key in figures(expected):  # NaN where an objective rested
        values, wanted = (np.array(logged(each, key), float) for each in (folder, expected))
        np.testing.assert_allclose(values, wanted[first - 1 :], rtol=TOLERANCE, err_msg=key)
    state = state_of(folder, STEPS)
    for slot, values in state_of(expected, STEPS).items():
        scale = min(1, np.abs(values).max())
        np.testing.assert_allclose(state[slot], values, rtol=0, atol=TOLERANCE * scale, err_msg=slot)
