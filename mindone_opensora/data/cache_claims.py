"""Which jobs use which entries of a cache, so that pruning spares them all.

A claim is a text file: a line of JSON that names the table, and then the name of one entry on each line.
"""

import json
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import value_digest, write_text
from mindone_opensora.data.cache_store import all_entries
from mindone_opensora.data.text_files import printable

log = logging.getLogger(__name__)

CLAIM_VERSION = 1
_CLAIMS, _UNCLAIMED = "claims", "unclaimed.txt"


def _write(path: Path, table: Path | None, entries: Iterable[str]) -> None:
    header = json.dumps({"version": CLAIM_VERSION, "table": table and str(table)})
    write_text(path, "\n".join([header, *entries, ""]))


def _read(path: Path) -> tuple[Path | None, list[str]]:
    try:
        first, *entries = path.read_text(encoding="utf-8").splitlines()
        header = json.loads(first)
        if header["version"] == CLAIM_VERSION:
            return header["table"] and Path(header["table"]), entries
    except (ValueError, KeyError, TypeError):
        pass
    raise UserError(
        f"{path} is not a claim of version {CLAIM_VERSION}, so it is unknown which entries are in use.",
        "Delete it, and run `cache` for that job again. Nothing was deleted.",
    )


def predates_claims(folder: Path) -> bool:
    """Whether a release that kept no claims has filled this cache."""
    is_filled = any((folder / f"{kind}.json").exists() for kind in ("text", "latent"))
    return (folder / _UNCLAIMED).exists() or (is_filled and not (folder / _CLAIMS).exists())


def claim(folder: Path, table: Path, settings: Any, entries: Iterable[str]) -> Path:
    """Record that this table uses these entries, in place of those that it used with the same settings before."""
    if predates_claims(folder) and not (folder / _UNCLAIMED).exists():
        _write(folder / _UNCLAIMED, None, (path.stem for path in all_entries(folder)))
    names, job = sorted(set(entries)), value_digest([str(table), settings])[:16]
    path = folder / _CLAIMS / f"{job}-{value_digest(names)[:16]}.txt"
    if not path.exists():
        _write(path, table, names)
    for outdated in set(path.parent.glob(f"{job}-*.txt")) - {path}:
        outdated.unlink(missing_ok=True)
    return path


def delete_unclaimed(folder: Path, own_claim: Path) -> tuple[int, int]:
    """Delete the entries that no table uses. Return their number and their bytes."""
    stored = all_entries(folder)  # before the claims are read, as a job claims an entry and then writes it
    own, others = set(_read(own_claim)[1]), set()
    for path in sorted({*folder.glob(f"{_CLAIMS}/*.txt"), *folder.glob(_UNCLAIMED)} - {own_claim}):
        table, entries = _read(path)
        # A table whose whole folder is away may lie on another machine.
        if table and table.parent.exists() and not table.exists():
            log.info("%s is gone, so its entries are no longer kept.", printable(str(table)))
            path.unlink()
        elif further := set(entries) - own:
            user = f"a job on {printable(str(table))}" if table else "the unknown jobs of an earlier release"
            log.info("Keeping %d entries for %s. Delete %s if they may go.", len(further), user, path)
            others |= further
    sizes = []
    for path in stored:
        if path.stem not in own and path.stem not in others:
            sizes.append(path.stat().st_size)
            path.unlink()
    return len(sizes), sum(sizes)
