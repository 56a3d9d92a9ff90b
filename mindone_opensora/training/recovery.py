"""Finishes what a job left undone when it ended after a save."""

import logging
import math
import shutil
from pathlib import Path

from mindone_opensora.config.diffusion import DiffusionConfig
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.data.batching import Cursor
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.training import best, checkpoint
from mindone_opensora.training.metrics import VALIDATION_FILE, read_metrics, writing
from mindone_opensora.training.schedule import is_due
from mindone_opensora.weights.lora.of_runs import write_lora_files
from mindone_opensora.weights.run import Checkpoint, checkpoint_path, checkpoint_step, steps_in

log = logging.getLogger(__name__)
PREVIEWS = "previews"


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
    previews = isinstance(config, DiffusionConfig) and config.preview.has_prompts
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
            if found and _is_in(output, found):
                write_lora_files(found.path, output, replaces=False)
            if found and _is_in(output, found) and found.record["step"] == found.record["last_step"]:
                checkpoint.prune(output, found.record["config"]["run"]["ckpt_max_keep"])
