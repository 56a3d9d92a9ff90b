"""Interruptions: hears a request to stop, and finishes what a job left undone when it ended after a save."""

import logging
import math
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from mindone_opensora.config.diffusion import DiffusionConfig
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.data.batching import Cursor
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.watchdog import STOP_SIGNALS
from mindone_opensora.training import best, checkpoint
from mindone_opensora.training.metrics import VALIDATION_FILE, read_metrics, writing
from mindone_opensora.training.schedule import is_due
from mindone_opensora.weights.run import Checkpoint, checkpoint_path, checkpoint_step, steps_in

log = logging.getLogger(__name__)
PREVIEWS = "previews"


@contextmanager
def collecting_stop_requests(at_a_terminal: bool) -> Iterator[list[int]]:
    """Collects the stop signals, so that the update in progress can finish and be saved. A second Ctrl-C aborts.

    Once a graph has run, MindSpore turns Ctrl-C into SIGTERM, which launchers and schedulers may also send twice.
    """
    received: list[int] = []

    def note(number: int, _frame: Any) -> None:
        is_second = (at_a_terminal and received) or (number == signal.SIGINT and number in received)
        if is_second and number != signal.SIGHUP:  # both the shell and the kernel may send that
            raise KeyboardInterrupt
        received.append(number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
            for number in STOP_SIGNALS if under_nohup else (*STOP_SIGNALS, signal.SIGHUP):
                stack.callback(signal.signal, number, signal.signal(number, note) or signal.SIG_DFL)
        yield received


def previews_path(output: Path, step: int) -> Path:
    return output / PREVIEWS / f"step-{step:08d}"


def _is_in(output: Path, found: Checkpoint) -> bool:
    return found.path.resolve() == checkpoint_path(output, found.record["step"]).resolve()


def _is_scored(output: Path, step: int) -> bool:
    """Whether the step's scores are logged, and have been compared with the best."""
    lines = [entry for entry in read_metrics(output / VALIDATION_FILE) if entry["step"] == step]
    if not lines:
        return False
    marked = best.read_best(output)
    scores = {name: math.nan if value is None else value for name, value in lines[-1].items()}
    return not best.candidate(step, scores, marked.held_out if marked else "").beats(marked)


def _lacks_validation(config: TrainConfig, found: Checkpoint, output: Path) -> bool:
    step, cursor, settings = found.record["step"], Cursor(**found.record["cursor"]), config.validation
    if not is_due(step, found.record["last_step"], cursor, settings.val_steps, settings.val_epochs):
        return False
    previews = isinstance(config, DiffusionConfig) and (config.preview.preview_prompts or config.preview.lists())
    if previews and not previews_path(output, step).is_dir():
        return True
    return bool(settings.val_csv_path) and not _is_scored(output, step)


def lacks_validation(config: TrainConfig, found: Checkpoint | None, output: Path, exchange: Exchange) -> bool:
    """Whether the job that saved this checkpoint ended before it had validated it. Rank 0 decides for all."""
    with exchange.fail_together():
        lacks = (
            exchange.group.rank == 0 and found and _is_in(output, found) and _lacks_validation(config, found, output)
        )
    return bool(exchange.numbers([bool(lacks)]).any())


def forget_previews(output: Path, first_step: int) -> None:
    """Remove the previews from that step on, as the metrics' lines are."""
    with writing(output / PREVIEWS):
        for folder in (output / PREVIEWS).glob(".partial-step-*"):
            shutil.rmtree(folder)
        for folder in steps_in(output / PREVIEWS):
            if checkpoint_step(folder) >= first_step:
                log.info("Removing %s, as the run has gone back to an earlier checkpoint.", folder)
                shutil.rmtree(folder)


def finish_marking_and_pruning(found: Checkpoint | None, output: Path, exchange: Exchange) -> None:
    """A run in its course prunes at its next save. One at its end does it here, by the settings that it had."""
    with exchange.fail_together(), writing(output):
        if exchange.group.rank == 0:
            best.renew_link(output)
            if found and _is_in(output, found) and found.record["step"] == found.record["last_step"]:
                checkpoint.prune(output, found.record["config"]["run"]["ckpt_max_keep"])
