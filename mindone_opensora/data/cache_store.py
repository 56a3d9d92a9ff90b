"""Cache entries on disk: one safetensors file each, named after everything that it was made from."""

import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import atomic_path, value_digest

CACHE_VERSION = 1  # raise it whenever the layout changes, or the pixels of an ordinary clip's view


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
    extras = {name: np.ascontiguousarray(array, np.float32) for name, array in (entry.extras or {}).items()}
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


def all_entries(folder: Path) -> list[Path]:
    name = "[0-9a-f]" * 64
    return [path for kind in ("text", "latent") for path in folder.glob(f"{kind}/??/{name}.safetensors")]
