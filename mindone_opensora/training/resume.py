"""Claims the output folder and decides where a run starts."""

import errno
import fcntl
import logging
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.training import checkpoint
from mindone_opensora.weights import run
from mindone_opensora.weights.run import Checkpoint

log = logging.getLogger(__name__)

# These say where things are, how fast or for how long the run goes, and what it reports; not what it learns.
_FREE_SECTIONS = ("runtime", "parallel", "validation", "preview")
_FREE_OPTIONS = (
    *("output_path", "train_steps", "epochs", "use_recompute", "log_interval", "resume", "accept_changes"),
    *("ckpt_save_steps", "ckpt_save_minutes", "ckpt_max_keep", "max_skipped_updates", "gradient_accumulation_steps"),
    *("csv_path", "video_folder", "cache_folder", "num_parallel_workers", "prefetch_size", "decode_timeout"),
    *("pretrained_model_path", "vae_micro_batch_size"),
)


@contextmanager
def claim(output: Path, exchange: Exchange) -> Iterator[None]:
    """The lock dies with its process, so a killed job never blocks the next one."""
    with ExitStack() as stack:
        with exchange.together():
            if exchange.group.rank == 0:
                _lock(output, stack)
                checkpoint.remove_unfinished(output)
        yield


def _lock(output: Path, stack: ExitStack) -> None:
    try:
        output.mkdir(parents=True, exist_ok=True)
        file = stack.enter_context((output / ".lock").open("a"))
    except OSError as error:
        raise UserError(f"Cannot write to {output}: {error.strerror}.", "Choose another output_path.") from error
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            raise UserError(f"Another job is writing to {output}.", "Stop it, or choose another output_path.") from None
        log.warning("The file system of %s has no locks (%s); start only one job there.", output, error.strerror)


def find_start(resume: str | None, output: Path, exchange: Exchange) -> Checkpoint | None:
    existing = run.list_checkpoints(output)
    if resume is None and existing:
        raise UserError(
            f"{output} holds a run already.", "Continue it with --resume auto, or choose another output_path."
        )
    if resume is None or (resume == "auto" and not existing):
        return None
    source = output if resume == "auto" else Path(resume)
    if (source / run.RECORD).is_file():
        if existing and existing[-1].resolve() != source.resolve():
            raise UserError(f"{output} holds other checkpoints than {source}.", "Resume it into a new output_path.")
        return checkpoint.open_verified(source, exchange)
    if not run.list_checkpoints(source):
        raise UserError(f"There is no checkpoint to resume at {source}.", "Check the path, or use --resume auto.")
    in_place = source.resolve() == output.resolve()
    if existing and not in_place:
        raise UserError(f"{output} holds another run.", "Resume into a new output_path.")
    found, damaged = checkpoint.newest_whole(source, exchange)
    if in_place and exchange.group.rank == 0:
        for path in damaged:  # kept for inspection, and out of the way of the saves to come
            path.rename(path.with_name(f"damaged-{path.name}-{uuid.uuid4().hex[:6]}"))
    return found


def _steering(config: dict[str, Any]) -> dict[str, Any]:
    sections = {name: options for name, options in config.items() if isinstance(options, dict)}
    options = {
        key: value for name, part in sections.items() if name not in _FREE_SECTIONS for key, value in part.items()
    }
    return {"family": config["family"], **{key: value for key, value in options.items() if key not in _FREE_OPTIONS}}


def check_changes(found: Checkpoint, config: TrainConfig, dataset_digest: str, batches_per_update: int) -> bool:
    """Explain what differs from the run that wrote the checkpoint. Return whether its data position still holds."""
    before, now = _steering(found.record["config"]), _steering(config.model_dump(mode="json"))
    changed = [key for key in now if key in before and before[key] != now[key]]
    changes = [f"{key} was {before[key]} and is {now[key]}" for key in changed]
    if found.record["dataset_digest"] != dataset_digest:
        changes.append("the table's clips or captions differ")
    if changes and not config.run.accept_changes:
        raise UserError(
            f"This is not the run that wrote {found.path}: {'; '.join(changes)}.",
            "Undo that, or continue anyway with --accept_changes True, "
            "or start a new run from its weights with --pretrained_model_path.",
        )
    for change in changes:
        log.warning("Resuming although %s.", change)
    if found.record["batches_per_update"] != batches_per_update:
        log.warning(
            "Updates now take %d batches instead of %d. The data continues where it stopped, with other losses.",
            *(batches_per_update, found.record["batches_per_update"]),
        )
    reordered = found.record["dataset_digest"] != dataset_digest or {"seed", *type(config.data).model_fields} & {
        *changed
    }
    if reordered:
        log.warning("The old position in the data no longer applies, so a new epoch begins.")
    return not reordered
