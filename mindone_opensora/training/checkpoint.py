"""Writes, prunes and finds checkpoints. Their format is described in weights/run.py."""

import logging
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import flush_to_disk, read_json, write_json
from mindone_opensora.base.tensorfile import write_tensors
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.watchdog import SharedError
from mindone_opensora.training.best import read_best
from mindone_opensora.training.snapshot import Share, Vector
from mindone_opensora.training.step import TrainStep
from mindone_opensora.weights import run
from mindone_opensora.weights.lora import of_runs
from mindone_opensora.weights.run import Checkpoint

log = logging.getLogger(__name__)

_BASES_ARE_KEPT = "loras_keep_their_base"  # absent from the records of releases whose LoRAs did not


def _finite(vectors: Mapping[str, Vector], check_in: Callable[[], None], key: str) -> np.ndarray:
    check_in()
    values = vectors[key].read()
    if not np.isfinite(values).all():
        raise UserError(
            f"The run's state is no longer finite ({key}), so it was not saved.",
            "Earlier checkpoints are intact. Resume with a lower learning rate.",
        )
    return values


def _receipt(rank: int) -> str:
    """Name the file by which a rank tells rank 0 that its share is on the disk. It holds their checksums."""
    return f"rank-{rank:05d}.json"


def write_share(staging: Path, share: Share, rank: int, check_in: Callable[[], None]) -> None:
    """Write a rank's files and then its receipt, emptying `share` on the way. `check_in` may raise to end this."""
    checksums = {}
    for name in list(share):
        specs = {key: ((vector.length,), np.dtype(np.float32)) for key, vector in share[name].items()}
        checksums[name] = write_tensors(staging / name, specs, partial(_finite, share.pop(name), check_in))
    write_json(staging / _receipt(rank), checksums)


def missing_ranks(staging: Path, ranks: int) -> list[int]:
    # Listing the folder, unlike a look-up by name, refreshes a network file system's view of it.
    names = {path.name for path in staging.iterdir()}
    return [rank for rank in range(ranks) if _receipt(rank) not in names]


def commit(staging: Path, target: Path, record: dict[str, Any], ranks: int) -> None:
    """Give the folder its record and its name. No rank's share may be missing."""
    files: dict[str, str] = {}
    for receipt in (staging / _receipt(rank) for rank in range(ranks)):
        files |= read_json(receipt)
        receipt.unlink()
    write_json(staging / run.RECORD, run.sealed({**record, _BASES_ARE_KEPT: True, "files": files}))
    flush_to_disk(staging)
    staging.rename(target)
    flush_to_disk(target.parent)


def _files_that_a_lora_may_need(path: Path) -> list[str]:
    with suppress(UserError):  # nothing can rest on a damaged one
        found = Checkpoint(path)
        if found.main_network == "denoiser" and _BASES_ARE_KEPT not in found.record:
            return found.files("ema") or found.files("weights")
    return []


def _retire(path: Path, needed: list[str]) -> None:
    retired = path.rename(run.retired_path(path))
    for file in retired.glob("*.safetensors"):
        if file.name not in needed:
            file.unlink()
    log.info("Removed %s but for its weights, on which an older LoRA may rest. If none does, delete %s.", path, retired)


def prune(output: Path, keep: int) -> None:
    """Keep the newest ones and the best whole. Of a LoRA's other checkpoints only the optimizer state goes."""
    best, paths = read_best(output), run.list_checkpoints(output)
    older = [path for path in paths[:-keep] if not best or run.checkpoint_step(path) != best.step]
    is_lora = bool(older) and (paths[-1] / run.RECORD).is_file() and Checkpoint(paths[-1]).is_lora
    for old in older:
        if not is_lora and (needed := _files_that_a_lora_may_need(old)):
            _retire(old, needed)
        elif not is_lora:
            old.rename(run.unfinished_path(output, old.name))
            log.info("Removed %s, as ckpt_max_keep is %d.", old, keep)
        elif files := list(old.glob("optimizer-*.safetensors")):
            (old / run.PRUNED).touch()  # first, so that a missing file is never taken for damage
            flush_to_disk(old)
            for file in files:
                file.unlink()
            log.info("Removed the optimizer state of %s, as ckpt_max_keep is %d. Its LoRA stays.", old, keep)
    remove_unfinished(output)


def remove_unfinished(output: Path) -> None:
    for path in (output / run.FOLDER).glob(run.unfinished_path(output, "*").name):
        shutil.rmtree(path, ignore_errors=True)


def remove_leftovers(output: Path) -> None:
    """Remove what a killed job was writing. The folder must be locked."""
    remove_unfinished(output)
    for folder in (of_runs.FOLDER, run.START_LORAS):
        for path in (output / folder).glob(".partial-*"):
            path.unlink(missing_ok=True)
    for path in output.glob(".partial-*"):
        if path.suffix in ("", ".json", ".jsonl", ".yaml"):  # `report` may be writing its page
            path.unlink(missing_ok=True)


def open_verified(path: Path, exchange: Exchange) -> Checkpoint:
    """Open a checkpoint and verify its checksums. The ranks share the reading."""
    with exchange.fail_together():
        checkpoint = Checkpoint(path)
        checkpoint.require_optimizer_state()
        checkpoint.verify(checkpoint.files()[exchange.group.rank :: exchange.group.size])
    return checkpoint


def newest_whole(folder: Path, exchange: Exchange) -> tuple[Checkpoint, list[Path]]:
    """The newest checkpoint that is whole, and the newer ones that were passed over as damaged."""
    damaged: list[Path] = []
    for path in reversed(run.list_checkpoints(folder)):
        try:
            return open_verified(path, exchange), damaged
        except UserError as error:
            with exchange.fail_together():
                if isinstance(error.__cause__, run.UnusableError):
                    raise error.__cause__ from None
            log.warning("Passing over %s: %s", path.name, error.message)
            damaged.append(path)
    raise SharedError(f"No checkpoint in {folder} is whole.", "Restore one, or train into another output_path.")


def load(checkpoint: Checkpoint, steps: Mapping[str, TrainStep]) -> None:
    for network, step in steps.items():
        entry = checkpoint.record["objectives"].get(network, {})
        shapes = {name: tuple(shape) for name, shape in entry.get("shapes", {}).items()}
        if shapes != step.trained.start.shapes:
            raise UserError(
                f"{checkpoint.path} holds another model.", "Resume with the config that the run began with."
            )
        slots = [slot for slot in run.FILE_OF_SLOT if slot != "ema" or entry["has_ema"]]
        step.load({slot: partial(checkpoint.read, network, slot) for slot in slots})
        step.restore(entry)
