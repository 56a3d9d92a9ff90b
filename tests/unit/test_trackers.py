"""SwanLab and Weights & Biases, in their offline modes."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from mindone_opensora import UserError
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.training import trackers
from mindone_opensora.training.metrics import FILE, Metrics, read_metrics

PROGRAM = """
import sys
from pathlib import Path
from tests.unit.test_trackers import log_two_steps
log_two_steps(Path(sys.argv[1]), sys.argv[2])
"""


def log_two_steps(output, name):
    metrics = Metrics(output, 0, 2)
    with trackers.tracking(TrainConfig(run={"trackers": [name], "tracker_project": "balls"}), output):
        for step in (1, 2):
            metrics.log({"step": step, "odd_measure": step / 4, "bucket": "1x8x8"})
    metrics.close()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "pattern"), [("wandb", "*.wandb"), ("swanlab", "*.swanlab")])
def test_it_gets_the_metrics(tmp_path, monkeypatch, name, pattern):
    pytest.importorskip(name)
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "SWANLAB_MODE": "offline", "HOME": tmp_path}
    for variable, value in offline.items():
        monkeypatch.setenv(variable, str(value))
    done = subprocess.run([sys.executable, "-c", PROGRAM, tmp_path, name], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "goes on without" not in done.stderr, done.stderr
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob(pattern) if path.is_file())
    assert stored.count(b"odd_measure") >= 2 and b"balls" in stored


@pytest.mark.parametrize("stage", ["start", "log", "finish"])
def test_its_failure_does_not_stop_the_run(tmp_path, monkeypatch, caplog, stage):
    def at(name, result=None):
        def call(*_, **__):
            if name == stage:
                raise ConnectionError("no route")
            return result

        return call

    monkeypatch.setattr(trackers, "_start", at("start", SimpleNamespace(log=at("log"), finish=at("finish"))))
    log_two_steps(tmp_path, "wandb")
    assert len(read_metrics(tmp_path / FILE)) == 2 and caplog.text.count("goes on without wandb") == 1


def test_one_that_is_not_installed_is_found_at_the_start(monkeypatch):
    monkeypatch.setattr(trackers, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="the `swanlab` extra"):
        trackers.require_trackers(TrainConfig(run={"trackers": ["swanlab"]}).run)
