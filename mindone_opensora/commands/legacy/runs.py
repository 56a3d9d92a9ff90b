"""Training and sampling with the old port's folders and logs."""

import logging
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from mindone_opensora.backend import device
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import atomic_path, unwritable, write_text
from mindone_opensora.commands import sample as sampling
from mindone_opensora.commands import train as training
from mindone_opensora.commands.diagnosis import kernel_trial
from mindone_opensora.config.load import Config, dump
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.topology import join
from mindone_opensora.parallel.watchdog import failure_ends_the_job
from mindone_opensora.training import metrics, restarts
from mindone_opensora.weights.run import list_checkpoints

_START_TIME = "%Y-%m-%dT%H-%M-%S"
# The old log of each file of metrics, with its columns.
_LOGS = {
    metrics.FILE: ("result.log", {"step": "step", "loss": "loss", "train_time(s)": "step_s"}),
    metrics.VALIDATION_FILE: ("result_val.log", {"step": "step", "loss": "val_loss"}),
}


def _updated(config: Config, section: str, **values: Any) -> Config:
    return config.model_copy(update={section: getattr(config, section).model_copy(update=values)})


def _new_folder(parent: Path) -> str:
    name = stamp = datetime.now().strftime(_START_TIME)
    attempt = 1
    try:
        parent.mkdir(parents=True, exist_ok=True)
        while True:
            with suppress(FileExistsError):
                (parent / name).mkdir()
                return name
            attempt += 1
            name = f"{stamp}-{attempt}"
    except OSError as error:
        raise unwritable(parent, error) from error


@contextmanager
def _start_time_folder(parent: Path, exchange: Exchange) -> Iterator[Path]:
    """Rank 0 names it, as the ranks start at different times. It goes again if the job put nothing into it."""
    with exchange.fail_together():
        own = (path.name for path in parent.glob("*") if restarts.is_own(path))  # of an earlier attempt
        name = (next(own, None) or _new_folder(parent)) if exchange.group.rank == 0 else ""
    folder = parent / exchange.texts(name)[0]
    try:
        yield folder
    finally:
        if name and not any(folder.iterdir()):
            folder.rmdir()


def newest_run(output: Path) -> Path | None:
    """`output` itself or one of its start-time folders: the one that saved last."""
    dated = [path for path in output.glob("*") if re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d(-\d+)?", path.name)]
    saved = [(found[-1].stat().st_mtime_ns, run) for run in (output, *dated) if (found := list_checkpoints(run))]
    return max(saved)[1] if saved else None


def _row(entry: dict[str, Any], keys: Iterable[str]) -> str:
    values = (math.nan if entry[key] is None else entry[key] for key in keys)
    return "\t".join(str(value) if isinstance(value, int) else f"{value:.7g}" for value in values) + "\n"


def keep_old_log(config: TrainConfig, source: Path, entry: dict[str, Any] | None) -> None:
    """Listens to the metrics, so the log is there while the run goes, and holds each step once after a resume."""
    name, columns = _LOGS[source.name]
    path = source.with_name(name)
    if entry is None and source.name == metrics.FILE:
        write_text(source.with_name("args.yaml"), dump(config, flat=True))
    if entry is None or not path.exists():
        with atomic_path(path) as temporary, temporary.open("w", encoding="utf-8") as stream:
            stream.write("\t".join(columns) + "\n")
            stream.writelines(_row(each, columns.values()) for each in metrics.each_entry(source))
    else:
        with metrics.writing(path), path.open("a", encoding="utf-8") as stream:
            stream.write(_row(entry, columns.values()))


def _train_in(folder: Path, config: TrainConfig, rank: int) -> int:
    config = _updated(config, "run", output_path=str(folder))
    folder.mkdir(parents=True, exist_ok=True)
    package_log, listener = logging.getLogger("mindone_opensora"), partial(keep_old_log, config)
    with closing(logging.FileHandler(folder / f"log_{rank}.txt", encoding="utf-8", errors="replace")) as handler:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        package_log.addHandler(handler)
        metrics.listeners.append(listener)
        try:
            return training.train(config)
        finally:
            metrics.listeners.remove(listener)
            package_log.removeHandler(handler)


@failure_ends_the_job()
def train(config: TrainConfig, add_datetime: bool = False, must_resume: bool = False) -> int:
    output = Path(str(config.run.output_path))
    if config.run.resume == "auto":
        newest = output if not add_datetime and list_checkpoints(output) else newest_run(output)
        if newest is None and must_resume:
            raise UserError(
                f"resume is True, and {output} holds no run with a checkpoint.",
                "Check output_path, or pass --resume auto to start afresh in that case.",
            )
        if newest and (add_datetime or newest != output):
            config = _updated(config, "run", resume=str(newest))
    device.start(config.runtime)
    kernel_trial.for_training(config)  # while the card is free; `train` finds the verdict
    world = join(config.parallel).world
    if not add_datetime:
        return _train_in(output, config, world.rank)
    with _start_time_folder(output, Exchange(world)) as folder:
        return _train_in(folder, config, world.rank)


def sample(config: SampleConfig, add_datetime: bool = False) -> None:
    if not add_datetime:
        sampling.sample(config)
        return
    device.start(config.runtime)
    kernel_trial.for_sampling(config)  # while the card is free; `sample` finds the verdict
    with _start_time_folder(Path(config.sampling.output_path), Exchange(join(config.parallel).world)) as folder:
        sampling.sample(_updated(config, "sampling", output_path=str(folder)))
