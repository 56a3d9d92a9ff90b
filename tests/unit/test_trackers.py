"""SwanLab and Weights & Biases, in their offline modes."""

import struct
import subprocess
import sys
from types import SimpleNamespace

import pytest

from mindone_opensora import UserError
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.training import swanlab_follower, trackers
from mindone_opensora.training.metrics import FILE, VALIDATION_FILE, Metrics, read_metrics
from mindone_opensora.training.trackers import PYTHON_VARIABLE, REQUIREMENT
from tests import environments

OF_RANKS = {"time": "2026-01-01T00:00:00.000+08:00", "utilisation": None, "slowest_rank": 3, "slowest_delay_s": 0.5}
PROGRAM = """
import sys
from pathlib import Path
from tests.unit.test_trackers import log_two_steps
log_two_steps(Path(sys.argv[1]), sys.argv[2])
"""


def log_two_steps(output, name):
    metrics, config = Metrics(output, 0, 2), TrainConfig(run={"trackers": [name], "tracker_project": "balls"})
    if name == "swanlab":
        trackers.require_trackers(config.run)
    with trackers.tracking(config, output):
        for step in (1, 2):
            metrics.log({"step": step, "odd_measure": step / 7, "bucket": "1x8x8", **OF_RANKS})
        # SwanLab's follower reads one file after the other, so its steps can go back.
        metrics.log({"step": 1 if name == "swanlab" else 2, "val_measure": 0.123}, VALIDATION_FILE)
    metrics.close()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "pattern"), [("wandb", "*.wandb"), ("swanlab", "*.swanlab")])
def test_it_gets_the_metrics(tmp_path, monkeypatch, name, pattern):
    if name == "wandb":
        pytest.importorskip(name)
    else:
        monkeypatch.setenv(PYTHON_VARIABLE, str(environments.separate(REQUIREMENT)))
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "SWANLAB_MODE": "offline", "HOME": tmp_path}
    for variable, value in offline.items():
        monkeypatch.setenv(variable, str(value))
    done = subprocess.run([sys.executable, "-c", PROGRAM, tmp_path, name], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "goes on without" not in done.stderr, done.stderr
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob(pattern) if path.is_file())
    assert stored.count(b"odd_measure") >= 2 and b"val_measure" in stored and b"balls" in stored
    assert b"slowest_rank" in stored and b"slowest_delay_s" in stored and b"utilisation" not in stored
    assert name == "wandb" or all(struct.pack("<d", value) in stored for value in (1 / 7, 2 / 7, 0.123))


def test_the_follower_sends_each_line_once_and_only_when_it_is_whole(tmp_path, monkeypatch):
    file, writes = tmp_path / FILE, [b"", b'{"step": 1}\n{"st', b'ep": 2}\n', b'{"step": 3}\n{"step"']

    def write_more(*_):
        with file.open("ab") as stream:
            stream.write(writes.pop(0))
        return [not writes] * (not writes), [], []

    monkeypatch.setattr(swanlab_follower, "select", SimpleNamespace(select=write_more))
    assert [entry["step"] for entry in swanlab_follower.follow([file, tmp_path / "absent"])] == [1, 2, 3]


def fake_python(tmp_path, monkeypatch, program):
    (tmp_path / "python").write_text(f"#!/bin/sh\n{program}\n")
    (tmp_path / "python").chmod(0o755)
    monkeypatch.setenv(PYTHON_VARIABLE, str(tmp_path / "python"))


def test_a_client_that_ends_early_does_not_stop_the_run(tmp_path, monkeypatch, caplog):
    fake_python(tmp_path, monkeypatch, 'case "$2" in -c) echo 0.10.7 ;; *) read line; exit 3 ;; esac')
    log_two_steps(tmp_path, "swanlab")
    assert len(read_metrics(tmp_path / FILE)) == 2 and caplog.text.count("ended with status 3") == 1


@pytest.mark.parametrize(
    ("program", "fault"), [("echo 0.6.4", "the old SwanLab 0.6.4"), ("exit 1", "no SwanLab"), (None, "be started")]
)
def test_without_a_current_client_the_steps_to_get_one_are_named(tmp_path, monkeypatch, program, fault):
    fake_python(tmp_path, monkeypatch, program)
    if not program:
        (tmp_path / "python").unlink()
    with pytest.raises(UserError, match=f"{fault}.*python -m venv.*{REQUIREMENT}.*export {PYTHON_VARIABLE}="):
        trackers.require_trackers(TrainConfig(run={"trackers": ["swanlab"]}).run)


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
    with pytest.raises(UserError, match="the `wandb` extra"):
        trackers.require_trackers(TrainConfig(run={"trackers": ["wandb"]}).run)
