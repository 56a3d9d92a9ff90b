"""Passes a run's metrics on to SwanLab or Weights & Biases. A tracker that fails is dropped, and the run goes on."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.waiting import doing
from mindone_opensora.config.schema import RunConfig, TrainConfig
from mindone_opensora.training import metrics
from mindone_opensora.training.swanlab_process import SwanLabProcess, require_client

log = logging.getLogger(__name__)


def require_trackers(run: RunConfig) -> None:
    if "wandb" in run.trackers and find_spec("wandb") is None:
        raise UserError("trackers names wandb, which is not installed.", "Install the `wandb` extra.")
    if "swanlab" in run.trackers:
        require_client()


def _send(run: Any, entry: dict[str, Any]) -> None:
    run.log({key: value for key, value in entry.items() if isinstance(value, float)}, step=entry["step"])


def _start(name: str, config: TrainConfig, output: Path) -> Any:
    """Each job is a new run there, in a group that is named after the folder. It gets the earlier steps too."""
    title = output.resolve().name
    shared = {"project": config.run.tracker_project, "group": title, "config": config.model_dump(mode="json")}
    if name == "wandb":
        run = import_module(name).init(name=title, dir=str(output), **shared)
        files = (output / metrics.FILE, output / metrics.VALIDATION_FILE)
        for entry in sorted(chain(*map(metrics.read_metrics, files)), key=itemgetter("step")):  # it cannot go back
            _send(run, entry)
        return run
    return SwanLabProcess(output, name=title, log_dir=str(output / "swanlog"), **shared)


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
        for name, run in list(runs.items()) if entry else ():
            with guarded(name):
                assert entry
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
