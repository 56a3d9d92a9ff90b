"""Claims the output folder and decides where a run starts."""

import glob
import logging
import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from mindone_opensora.base import pulse
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import lock_folder
from mindone_opensora.config.load import options_with
from mindone_opensora.config.schema import OptimizerConfig, TrainConfig
from mindone_opensora.config.section import Trait
from mindone_opensora.config.stored import stored_options
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.watchdog import SharedError
from mindone_opensora.training import checkpoint, restarts, sources
from mindone_opensora.training.metrics import writing
from mindone_opensora.weights import run
from mindone_opensora.weights.run import Checkpoint

log = logging.getLogger(__name__)


@contextmanager
def claim(output: Path, exchange: Exchange) -> Iterator[None]:
    """Make and lock the folder, and remove what a killed job left unfinished in it."""
    with ExitStack() as stack:
        with exchange.fail_together():
            if exchange.group.rank == 0:
                stack.enter_context(lock_folder(output))
                checkpoint.remove_leftovers(output)
        yield


def _choose_source(resume: str | None, output: Path) -> Path | None:
    """Return a checkpoint or a run's folder; None starts afresh."""
    existing = run.list_checkpoints(output)
    if existing and restarts.is_own(output):
        return output
    if resume is None and existing:
        raise UserError(
            f"{output} holds a run already.", "Continue it with --resume auto, or choose another output_path."
        )
    if resume is None or (resume == "auto" and not existing):
        return None
    source = output if resume == "auto" else Path(resume)
    if not (source / run.RECORD).is_file() and not run.list_checkpoints(source):
        raise UserError(f"There is no checkpoint to resume at {source}.", "Check the path, or use --resume auto.")
    if existing and source.resolve() not in (output.resolve(), existing[-1].resolve()):
        raise UserError(
            f"{output} holds checkpoints already, and the newest is not {source}.",
            "Continue from that one with --resume auto, or resume into a new output_path.",
        )
    return source


def find_start(resume: str | None, output: Path, exchange: Exchange) -> Checkpoint | None:
    with exchange.fail_together():
        source = _choose_source(resume, output)
        view = str(source and [path.name for path in run.list_checkpoints(source)])
    if len(set(exchange.texts(view))) > 1:
        raise SharedError(
            f"The ranks do not see the same checkpoints in {source or output}.", "Use storage that all nodes share."
        )
    with exchange.fail_together(), writing(output):
        if exchange.group.rank == 0:
            restarts.sign(output)
    pulse.note(checkpoints=os.path.join(glob.escape(str(output.absolute() / run.FOLDER)), "step-*"))
    if source is None:
        return None
    if (source / run.RECORD).is_file():
        return checkpoint.open_verified(source, exchange)
    found, damaged = checkpoint.newest_whole(source, exchange)
    with exchange.fail_together(), writing(output):
        if source.resolve() == output.resolve() and exchange.group.rank == 0:
            for path in damaged:  # kept for inspection, and out of the way of the saves to come
                path.rename(path.with_name(f"damaged-{path.name}-{uuid.uuid4().hex[:6]}"))
    return found


def identity(config: TrainConfig, dataset: Dataset) -> dict[str, Any]:
    """Return what a checkpoint keeps, so that a later job can tell whether it has the same data and encoders."""
    options = stored_options(config.model_dump(mode="json"))
    return {
        "dataset_digest": dataset.digest,
        "portable_dataset_digest": dataset.portable_digest,
        "sources": sources.fingerprints(options),
        "encoders": sources.encoder_fingerprints(options),
    }


def check_changes(found: Checkpoint, config: TrainConfig, dataset: Dataset, batches_per_update: int) -> bool:
    """Explain what differs from the run that wrote the checkpoint. Return whether its data position still holds."""
    schema, now = type(config), stored_options(config.model_dump(mode="json"))
    # A run that names no objective had its family's default, and one that names no int8 had none.
    before = {"objective": schema.model_fields["objective"].default, "int8": False} | stored_options(
        found.record["config"]
    )
    differences = {
        key: f"{key} was {before[key]} and is {now[key]}" for key in now if before.get(key, now[key]) != now[key]
    }
    ordering, noted = options_with(schema, Trait.ORDERING), options_with(schema, Trait.NOTED)
    free = (options_with(schema, Trait.FREE) | noted) - ordering
    for key, known in found.record.get("sources", {}).items():
        if key in differences and now[key] and sources.fingerprint(now[key]) == known:
            log.info("%s has moved, and holds the same files.", key)
            free.add(key)
    changes = [text for key, text in differences.items() if key not in free]
    for key in differences.keys() & {"base_lora_path", "base_lora_path_2", "initial_lora_path"}:
        log.warning("%s, but a run keeps the LoRAs that it began with.", differences[key])
    for place, digest in sources.encoder_fingerprints(now).items():
        if found.record.get("encoders", {}).get(place, digest) != digest:
            changes.append(f"{place} holds other weights")
    same_clips = found.record["dataset_digest"] == dataset.digest
    if other_data := not (same_clips or found.record.get("portable_dataset_digest") == dataset.portable_digest):
        changes.append("the datasets differ" if config.data.datasets else "the table's clips or captions differ")
    if changes and not config.run.accept_changes:
        raise UserError(
            f"This is not the run that wrote {found.path}: {'; '.join(changes)}.",
            "Undo that, or continue anyway with --accept_changes True, "
            "or start a new run from its weights with --pretrained_model_path.",
        )
    for change in changes:
        log.warning("Resuming although %s.", change)
    if notes := [text for key, text in differences.items() if key in noted]:
        log.warning("The run may not continue bit for bit: %s.", "; ".join(notes))
    if found.record["batches_per_update"] != batches_per_update:
        log.warning(
            "Updates now take %d batches instead of %d. The data continues where it stopped, with other losses.",
            *(batches_per_update, found.record["batches_per_update"]),
        )
    if reordered := other_data or any(key in differences for key in ordering):
        log.warning("The old position in the data no longer applies, so a new epoch begins.")
    return not reordered


def explain_extent(found: Checkpoint, optimizer: OptimizerConfig, ranks: int, last_step: int) -> None:
    if found.record["ranks"] != ranks:
        log.warning("The state of %d rank(s) is divided anew among %d.", found.record["ranks"], ranks)
    if found.record["last_step"] != last_step and optimizer.scheduler != "constant" and not optimizer.decay_steps:
        log.warning(
            "The learning rate now decays until step %d instead of %d, so it jumps. decay_steps fixes the length.",
            *(last_step, found.record["last_step"]),
        )
