"""Where each member of a tar shard lies. Only headers and small texts are read, once for each version of a shard."""

import fcntl
import io
import json
import posixpath
import tarfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

from mindone_opensora.base import remote
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import atomic_path, unreadable, user_cache_folder, value_digest
from mindone_opensora.base.places import Place
from mindone_opensora.base.waiting import doing

MAX_TEXT_BYTES = 1 << 20
_VERSION = 1
_READ_AHEAD = 1 << 13  # holds the headers and texts between two clips
_TAIL = 1 << 16
_USUAL_TEXTS = (".txt", ".json")
_PACKED = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
UNPACK = "Unpack it to a plain .tar, in which a clip can be found without reading all before it."

Members = dict[str, list[int] | str]  # the start and size of each, or the reason why it is never read


class Index(NamedTuple):
    members: Members
    texts: dict[str, str]  # their bytes, as Latin-1
    repeated: list[str]  # names that a later member has taken over


class _Ranges(io.RawIOBase):
    """One version of an object. s3fs's own files neither keep to a version nor wait for the server."""

    def __init__(self, address: str, stamp: str) -> None:
        self._address, self._stamp, self._position = address, stamp, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (self._position if whence == io.SEEK_CUR else 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = remote.read_range(self._address, self._position, len(buffer), self._stamp)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class _Headers(io.BufferedReader):
    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= 2 * MAX_TEXT_BYTES:  # tarfile would believe any length of a long name
            raise tarfile.ReadError("a header is too long")
        return super().read(size)


def unwatched() -> None:
    """For a caller that nobody times."""


def _fault(member: tarfile.TarInfo, name: str) -> str | None:
    if name.startswith(("/", "../")):
        return "its name leads out of the shard"
    if member.issym() or member.islnk():
        return "it is a link; pack the shard with `tar --dereference --hard-dereference`"
    return None if member.isreg() and not member.issparse() else "it is not a plain file"


def _read_index(file: IO[bytes], endings: tuple[str, ...], progress: Callable[[], None]) -> Index:
    index = Index({}, {}, [])
    with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as archive:
        for member in archive:
            progress()
            name = posixpath.normpath(member.name)
            if member.size < 0 or archive.offset < member.offset_data:
                raise tarfile.ReadError("a size is negative")
            if member.isdir():
                continue
            if name in index.members:
                index.repeated.append(name)
                index.texts.pop(name, None)
            index.members[name] = (fault := _fault(member, name)) or [member.offset_data, member.size]
            if not fault and name.lower().endswith(endings) and member.size <= MAX_TEXT_BYTES:
                file.seek(member.offset_data)
                index.texts[name] = file.read(member.size).decode("latin-1")
        file.seek(archive.offset)  # tarfile takes a damaged or missing header for the end
        if len(tail := file.read(_TAIL)) < tarfile.BLOCKSIZE or tail.strip(b"\0"):
            raise tarfile.ReadError(f"it breaks off, or goes on after its end, at byte {archive.offset:,}")
    return index


def _new_index(shard: Place, stamp: str, endings: tuple[str, ...], progress: Callable[[], None]) -> Index:
    try:
        raw = io.FileIO(shard) if isinstance(shard, Path) else _Ranges(str(shard), stamp)
        with _Headers(raw, _READ_AHEAD) as file:
            if file.peek().startswith(_PACKED):
                raise UserError(f"The shard {shard} is compressed.", UNPACK)
            return _read_index(file, endings, progress)
    except OSError as error:
        raise unreadable(shard, error) from error
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise UserError(f"{shard} is not a whole tar file ({error}).", "Copy it again, or leave it out.") from error


def _kept_at(shard: Place) -> Path:
    return user_cache_folder() / f"shards-v{_VERSION}" / f"{value_digest(str(shard))[:32]}.jsonl"


def _kept(shard: Place, stamp: str, endings: Iterable[str], parts: int) -> list:
    """The file has a line for the shard's stamp and one for each part of its index."""
    with suppress(OSError, ValueError, TypeError), _kept_at(shard).open("rb") as file:
        kept_stamp, kept_endings = json.loads(file.readline())
        if kept_stamp == stamp and set(endings) <= set(kept_endings):
            return [json.loads(file.readline()) for _ in range(parts)]
    return []


def index_of(shard: Place, stamp: str, endings: Iterable[str] = (), progress: Callable[[], None] = unwatched) -> Index:
    """The texts are those of the members with these endings, besides .txt and .json."""
    endings, path = (*_USUAL_TEXTS, *endings), _kept_at(shard)
    if parts := _kept(shard, stamp, endings, 3):
        return Index(*parts)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("a") as lock:
            with suppress(OSError), doing(f"Waiting for another process that is listing {shard}"):
                fcntl.flock(lock, fcntl.LOCK_EX)  # without locks, ranks only repeat each other's work
            if parts := _kept(shard, stamp, endings, 3):
                return Index(*parts)
            index = _new_index(shard, stamp, endings, progress)
            with atomic_path(path, durable=False) as temporary:
                temporary.write_text("\n".join(map(json.dumps, [[stamp, endings], *index])))
            return index
    except OSError as error:  # each decoder would list a shard again for each clip
        remedy = "Set XDG_CACHE_HOME to a folder that you can write to."
        raise UserError(f"Cannot keep the index of {shard} in {path.parent}: {error.strerror}.", remedy) from error


@lru_cache(8)
def members_of(shard: Place, stamp: str, progress: Callable[[], None] = unwatched) -> Members:
    return (_kept(shard, stamp, (), 1) or index_of(shard, stamp, (), progress))[0]
