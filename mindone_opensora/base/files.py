"""Atomic writes, locks, JSON files and content digests."""

import fcntl
import hashlib
import json
import logging
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.waiting import doing

log = logging.getLogger(__name__)


def unreadable(path: object, error: OSError) -> UserError:
    return UserError(f"Cannot read {path}: {error.strerror or error}.", "Check the path and its permissions.")


def unwritable(output: Path, error: OSError) -> UserError:
    return UserError(f"Cannot write to {output}: {error.strerror}.", "Choose another output_path.")


@contextmanager
def lock_folder(output: Path) -> Iterator[None]:
    """Keep other jobs out. The lock dies with its process, so a killed job never blocks the next one."""
    try:
        output.mkdir(parents=True, exist_ok=True)
        file = (output / ".lock").open("a")
    except OSError as error:
        raise unwritable(output, error) from error
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise UserError(f"Another job is writing to {output}.", "Stop it, or choose another output_path.") from None
        except OSError as error:
            log.warning("The file system of %s has no locks (%s); start only one job there.", output, error.strerror)
        yield


@contextmanager
def atomic_path(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary name, with the same suffix, that replaces `path` if the block succeeds.

    `durable` also flushes the file to the disk, which files that can be rebuilt may skip.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".partial-{uuid.uuid4().hex}{path.suffix}")
    try:
        yield temporary
        if durable:
            flush_to_disk(temporary)
        os.replace(temporary, path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary)):
            error.filename, error.filename2 = str(path), None
        raise
    finally:
        temporary.unlink(missing_ok=True)


def require_folder(path: Path, option: str) -> None:
    """Refuse a path that cannot be a folder. It need not exist yet."""
    for place in (path, *path.parents):
        if os.path.exists(place) and not os.path.isdir(place):
            raise UserError(f"{place} is a file, and {option} needs a folder.", f"Give --{option} a folder's name.")


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    """Bytes of a file name that are not UTF-8 are spelt out."""
    with atomic_path(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise unreadable(path, error) from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}).", "Restore or correct the file.") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} does not hold a JSON object.", "Restore or correct the file.")
    return value


def read_config_bytes(path: Path, limit: int) -> bytes:
    """The bytes of a config. Reading stops at the limit, so a weight file given by mistake is refused at once."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UserError(f"Cannot read the config {path}: {error.strerror}.", "Check the path.") from error
    if len(data) > limit:
        raise UserError(f"{path} is larger than {limit // 1024} KiB.", "Check that it is a config.")
    return data


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file, doing(f"Hashing {path}") if path.stat().st_size > 1 << 28 else nullcontext():
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def value_digest(value: Any) -> str:
    """SHA-256 of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def user_cache_folder() -> Path:
    configured = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (configured if configured.is_absolute() else Path.home() / ".cache") / "mindone_opensora"


def stamp(path: Path) -> str | None:
    """A text that changes with the file, or with a folder's files, even if a copy keeps its size and time."""
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            return value_digest([(file.name, stamp(file)) for file in sorted(path.iterdir()) if file.is_file()])
    except (OSError, ValueError):
        return None
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
