"""Passes a run's metrics on to SwanLab or Weights & Biases. A tracker that fails is dropped, and the run goes on."""

import json
import logging
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from heapq import merge
from importlib import import_module
from importlib.util import find_spec
from operator import itemgetter
from pathlib import Path
from typing import Any

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.waiting import doing
from mindone_opensora.config.schema import RunConfig, TrainConfig
from mindone_opensora.training import metrics

log = logging.getLogger(__name__)

PYTHON_VARIABLE, REQUIREMENT = "OPENSORA_SWANLAB_PYTHON", "swanlab>=0.10,<0.11"
_OLDEST = (0, 10)
_PRINT_VERSION = "from importlib.metadata import version; print(version('swanlab'))"


def _python() -> list[str]:
    return [os.path.expanduser(os.environ.get(PYTHON_VARIABLE) or sys.executable), "-I"]  # without our PYTHONPATH


def _require_swanlab() -> None:
    try:
        version = subprocess.run([*_python(), "-c", _PRINT_VERSION], capture_output=True, text=True).stdout.strip()
        if version and tuple(map(int, version.split(".")[:2])) >= _OLDEST:
            return
        fault = f"has the old SwanLab {version}" if version else "has no SwanLab"
    except OSError as error:
        fault = f"cannot be started ({error.strerror})"
    raise UserError(
        f"trackers names swanlab, and {_python()[0]} {fault}.",
        "SwanLab cannot be installed beside MindSpore. Run `python -m venv ~/swanlab && ~/swanlab/bin/pip install "
        f"'{REQUIREMENT}' && export {PYTHON_VARIABLE}=~/swanlab/bin/python`, then `~/swanlab/bin/swanlab login`.",
    )


class _SwanLabProcess:
    """Stands in for a tracker's run. A slow server cannot hold up the training, as nothing waits for the client."""

    def __init__(self, output: Path, **settings: Any) -> None:
        script = Path(__file__).with_name("swanlab_follower.py")
        self._process = subprocess.Popen(
            [*_python(), script, output / metrics.FILE, output / metrics.VALIDATION_FILE],
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,  # so that Ctrl-C leaves it to send the last steps
            env={name: value for name, value in os.environ.items() if name != "MS_ROLE"},  # which marks a rank
        )
        assert self._process.stdin
        self._process.stdin.write(json.dumps(settings).encode() + b"\n")

    def log(self, values: dict[str, float], step: int) -> None:
        """The client reads the values from the files, so this only finds out whether it has ended."""
        if self._process.poll() is not None:
            self.finish()

    def finish(self) -> None:
        self._process.communicate()
        if self._process.returncode:
            raise ChildProcessError(f"its client ended with status {self._process.returncode}")


def require_trackers(run: RunConfig) -> None:
    if "wandb" in run.trackers and find_spec("wandb") is None:
        raise UserError("trackers names wandb, which is not installed.", "Install the `wandb` extra.")
    if "swanlab" in run.trackers:
        _require_swanlab()


def _send(run: Any, entry: dict[str, Any]) -> None:
    run.log(metrics.curves_of(entry), step=entry["step"])


def _start(name: str, config: TrainConfig, output: Path) -> Any:
    """Each job is a new run there, in a group that is named after the folder. It gets the earlier steps too."""
    title = output.resolve().name
    shared = {"project": config.run.tracker_project, "group": title, "config": config.model_dump(mode="json")}
    if name == "wandb":
        run = import_module(name).init(name=title, dir=str(output), **shared)
        files = (output / metrics.FILE, output / metrics.VALIDATION_FILE)
        for entry in merge(*map(metrics.each_entry, files), key=itemgetter("step")):  # it cannot go back
            _send(run, entry)
        return run
    return _SwanLabProcess(output, name=title, log_dir=str(output / "swanlog"), **shared)


@contextmanager
def tracking(config: TrainConfig, output: Path) -> Iterator[None]:
    runs: dict[str, Any] = {}

    @contextmanager
    def guarded(name: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            runs.pop(name, None)
            log.warning(
                "The run goes on without %s, which failed: %.300r. %s has every value.", name, error, metrics.FILE
            )

    def pass_on(_file: Path, entry: dict[str, Any] | None) -> None:
        if entry is None:
            return
        for name, run in list(runs.items()):
            with guarded(name):
                _send(run, entry)

    for name in dict.fromkeys(map(str, config.run.trackers)):
        with guarded(name), doing(f"Connecting to {name}"):
            runs[name] = _start(name, config, output)
    metrics.listeners.append(pass_on)
    try:
        yield
    finally:
        metrics.listeners.remove(pass_on)
        for name, run in list(runs.items()):
            with guarded(name), doing(f"Waiting for {name} to finish"):
                run.finish()
