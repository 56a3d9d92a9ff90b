"""A bounded folder of copies that all of a user's processes on one host share. Those used longest ago make room.

Each copy has a folder, named by its key and its size. A shared lock on that keeps it, and dies with its process.
"""

import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from mindone_opensora.base.environment import positive_number
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import flush_to_disk
from mindone_opensora.base.host import GIB

FOLDER, LIMIT = "OPENSORA_LOCAL_CACHE", "OPENSORA_LOCAL_CACHE_GIB"
_ENTRY = re.compile(r"[0-9a-f]{32}-(\d+)")
_LEAST_CHARGE = 1 << 14  # for a copy's folder and its last block
_KEPT_SHARE = 0.8  # of the limit, after making room; so the folder is seldom listed
_LEFT_FREE = GIB  # on the disk


def folder() -> Path:
    """It is not in the user's cache folder, which on a cluster is seldom on the host's own disk."""
    parent = Path(os.environ.get(FOLDER) or tempfile.gettempdir()).expanduser()
    if not parent.is_absolute():
        raise UserError(f"{FOLDER} is not an absolute path.", "Name a folder on each host's own disk.")
    return parent / f"mindone_opensora-copies-v1-{os.getuid()}"


def unusable(error: OSError) -> UserError:
    return UserError(
        f"Cannot keep copies of clips in {folder()}: {error.strerror}.",
        f"Name a folder on the host's own disk in {FOLDER}, or make room there.",
    )


@contextmanager
def _locked(path: Path, how: int, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o600)
    try:
        fcntl.flock(descriptor, how)
        yield descriptor
    finally:
        os.close(descriptor)


def _make_room(root: Path, most: float) -> int:
    """Return the bytes that remain. Copies that are being read stay, whatever the limit."""
    found = ((entry, _ENTRY.fullmatch(entry.name)) for entry in os.scandir(root))
    entries = sorted((entry.stat().st_mtime_ns, entry.name, int(named[1])) for entry, named in found if named)
    used = sum(size for *_, size in entries)
    for _, name, size in entries:
        if used <= most:
            break
        with suppress(BlockingIOError), _locked(root / name, fcntl.LOCK_EX | fcntl.LOCK_NB):
            shutil.rmtree(root / name)
            used -= size
    return used


def _reserve(key: str, size: int, limit: float, held: ExitStack) -> Path:
    root = folder()
    root.mkdir(0o700, parents=True, exist_ok=True)
    if root.lstat().st_uid != os.getuid():
        raise UserError(f"{root} belongs to another user.", f"Name a folder of your own in {FOLDER}.")
    entry = root / f"{key[:32]}-{size}"
    with _locked(root / "used", fcntl.LOCK_EX, os.O_RDWR | os.O_CREAT) as account:
        if not entry.exists():
            used = int.from_bytes(os.pread(account, 8, 0), "big")
            limit = min(limit, used + shutil.disk_usage(root).free - _LEFT_FREE)
            if used + size > limit or not used:
                used = _make_room(root, _KEPT_SHARE * limit - size)
            os.pwrite(account, (used + size).to_bytes(8, "big"), 0)
            entry.mkdir()
        held.enter_context(_locked(entry, fcntl.LOCK_SH))
        os.utime(entry)
    return entry


@contextmanager
def kept_copy(subject: str, key: str, size: int, suffix: str, write: Callable[[Path], None]) -> Iterator[Path]:
    """Yield the file or folder that `write` makes. Of the processes that want the same, one calls it."""
    limit = positive_number(LIMIT, 20) * GIB
    if size > limit:
        raise UserError(f"{subject} has {size / GIB:.3g} GiB, more than the local cache holds.", f"Raise {LIMIT}.")
    with ExitStack() as held:
        try:
            entry = _reserve(key, size + _LEAST_CHARGE, limit, held)
            copy, partial = entry / f"copy{suffix}", entry / "partial"
            with _locked(entry / "lock", fcntl.LOCK_EX, os.O_RDWR | os.O_CREAT):
                if not copy.exists():
                    write(partial)  # over what a killed process has left
                    for file in partial.iterdir() if partial.is_dir() else [partial]:
                        flush_to_disk(file)
                    partial.rename(copy)
        except OSError as error:
            raise unusable(error) from error
        yield copy
