"""Marks the checkpoint with the best validation, in best.json and by the link `best`."""

import logging
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import atomic_path, read_json, write_json
from mindone_opensora.weights import run

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
FILE, LINK = "best.json", "best"
_SIGNS = {"val_ema_psnr": -1, "val_psnr": -1, "val_loss": 1}  # the first that a validation has counts


class Best(NamedTuple):
    step: int
    measure: str
    value: float
    held_out: str  # the digest of what was scored

    def beats(self, other: "Best | None") -> bool:
        if not math.isfinite(self.value):
            return False
        if other is None or (other.measure, other.held_out) != (self.measure, self.held_out):
            return True
        return _SIGNS[self.measure] * self.value < _SIGNS[self.measure] * other.value


def candidate(step: int, results: Mapping[str, Any], held_out: str) -> Best:
    measure = next(name for name in _SIGNS if name in results)
    return Best(step, measure, results[measure], held_out)


def read_best(output: Path) -> Best | None:
    """Return None unless the marked checkpoint is there."""
    if not (output / FILE).exists():
        return None
    record = read_json(output / FILE)
    if record.pop("format_version", None) != FORMAT_VERSION or record.keys() != set(Best._fields):
        raise UserError(
            f"{output / FILE} is not of version {FORMAT_VERSION}.", "Upgrade mindone-opensora, or remove it."
        )
    best = Best(**record)
    return best if run.checkpoint_path(output, best.step).is_dir() else None


def mark(output: Path, best: Best) -> None:
    write_json(output / FILE, {"format_version": FORMAT_VERSION, **best._asdict()})
    _link(output, best)


def renew_link(output: Path) -> None:
    """Make the link agree with the file, and remove both if their checkpoint is gone: its step may be saved anew."""
    link = output / LINK
    if not (best := read_best(output)):
        if link.is_symlink() and not link.exists():
            link.unlink()
        (output / FILE).unlink(missing_ok=True)
    elif link.resolve() != run.checkpoint_path(output, best.step).resolve():
        _link(output, best)


def _link(output: Path, best: Best) -> None:
    try:
        with atomic_path(output / LINK, durable=False) as temporary:
            os.symlink(run.checkpoint_path(Path(), best.step), temporary)
    except OSError as error:  # object storage has no links
        log.warning("Cannot link %s (%s). %s names the best checkpoint.", output / LINK, error.strerror, FILE)
