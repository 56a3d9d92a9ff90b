"""A cache's files: its entries, and the claims that tell which of them are in use.

A claim is a text file: a line of JSON that names the table, and then the name of one entry on each line.
"""

import json
import logging
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import atomic_path, value_digest, write_text
from mindone_opensora.data.text_files import printable

log = logging.getLogger(__name__)


CACHE_VERSION = 1  # raise it whenever the layout changes, or the pixels of an ordinary clip's view
CLAIM_VERSION = 1
_CLAIMS, _UNCLAIMED = "claims", "unclaimed.txt"


class CacheKey(NamedTuple):
    kind: str  # "text" or "latent"
    source: str  # the caption, or the digest of the clip's file
    encoder: str
    view: tuple = ()
    version: int = CACHE_VERSION

    @property
    def digest(self) -> str:
        return value_digest(self)

    def path(self, folder: Path) -> Path:
        digest = self.digest
        return folder / self.kind / digest[:2] / f"{digest}.safetensors"


class Entry(NamedTuple):
    values: np.ndarray
    facts: dict[str, Any]
    extras: dict[str, np.ndarray] | None = None


def _checksum(key: CacheKey, values: np.ndarray, facts: str, extras: dict[str, np.ndarray]) -> str:
    """A CRC that covers the key too, so that a file under the wrong name counts as damaged."""
    crc = zlib.crc32(values.tobytes(), zlib.crc32(f"{key.digest}{values.dtype}{values.shape}{facts}".encode()))
    for name in sorted(extras):
        crc = zlib.crc32(extras[name].tobytes(), zlib.crc32(f"{name}{extras[name].shape}".encode(), crc))
    return str(crc)


def write_entry(folder: Path, key: CacheKey, entry: Entry) -> None:
    values, facts = np.ascontiguousarray(entry.values, np.float32), json.dumps(entry.facts)
    extras = {
        name: np.ascontiguousarray(array, np.uint8 if array.dtype == np.uint8 else np.float32)
        for name, array in (entry.extras or {}).items()
    }
    metadata = {"version": str(key.version), "facts": facts, "crc32": _checksum(key, values, facts, extras)}
    try:
        with atomic_path(key.path(folder), durable=False) as temporary:
            temporary.write_bytes(save({"values": values, **extras}, metadata))
    except OSError as error:
        raise UserError(
            f"Cannot write to the cache {folder}: {error.strerror}.", "Make room, and run `cache` again to continue."
        ) from error


def read_entry(folder: Path, key: CacheKey) -> Entry | None:
    """The entry, or None if it is missing or damaged."""
    try:
        with safe_open(key.path(folder), "numpy") as file:
            values, metadata = file.get_tensor("values"), file.metadata() or {}
            extras = {name: file.get_tensor(name) for name in file.offset_keys() if name != "values"}
    except (OSError, SafetensorError, TypeError):
        return None
    facts = metadata.get("facts", "")
    if metadata.get("crc32") != _checksum(key, values, facts, extras):
        return None
    return Entry(values, json.loads(facts), extras or None)


def has_entry(folder: Path, key: CacheKey) -> bool:
    """Whether the entry exists. Only its header is read, which tells a cut file but not a changed value."""
    try:
        with safe_open(key.path(folder), "numpy"):
            return True
    except (OSError, SafetensorError):
        return False


def _all_entries(folder: Path) -> list[Path]:
    name = "[0-9a-f]" * 64
    return [path for kind in ("text", "latent") for path in folder.glob(f"{kind}/??/{name}.safetensors")]


def _write_claim(path: Path, table: Path | None, entries: Iterable[str]) -> None:
    header = json.dumps({"version": CLAIM_VERSION, "table": table and str(table)})
    write_text(path, "\n".join([header, *entries, ""]))


def _read_claim(path: Path) -> tuple[Path | None, list[str]]:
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
        _write_claim(folder / _UNCLAIMED, None, (path.stem for path in _all_entries(folder)))
    names, job = sorted(set(entries)), value_digest([str(table), settings])[:16]
    path = folder / _CLAIMS / f"{job}-{value_digest(names)[:16]}.txt"
    if not path.exists():
        _write_claim(path, table, names)
    for outdated in set(path.parent.glob(f"{job}-*.txt")) - {path}:
        outdated.unlink(missing_ok=True)
    return path


def delete_unclaimed(folder: Path, own_claim: Path) -> tuple[int, int]:
    """Delete the entries that no table uses. Return their number and their bytes."""
    stored = _all_entries(folder)  # before the claims are read, as a job claims an entry and then writes it
    own, others = set(_read_claim(own_claim)[1]), set()
    for path in sorted({*folder.glob(f"{_CLAIMS}/*.txt"), *folder.glob(_UNCLAIMED)} - {own_claim}):
        table, entries = _read_claim(path)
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
