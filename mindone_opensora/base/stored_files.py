"""Stamps and local copies of files, wherever they lie."""

import errno
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from mindone_opensora.base import remote
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import stamp, value_digest
from mindone_opensora.base.local_cache import kept_copy
from mindone_opensora.base.places import Member, Place, RemotePath, Stored, is_file
from mindone_opensora.base.tar_index import Members, members_of, unwatched

_BLOCK = 16 << 20
_LISTED_FOR_ONE = 200  # names that a server lists in about the time of a request for one
_WORTH_LISTING = 8


class Unreadable(Exception):
    """It carries an OSError of the original past the handlers for those of the copy."""


class _Extent(NamedTuple):
    file: Place
    version: str  # the file's stamp
    start: int
    size: int


def file_stamp(place: Place) -> str | None:
    """None unless it is a file."""
    if isinstance(place, Path):
        return stamp(place) if is_file(place) else None
    return status.stamp if (status := place.status()) else None


def _extents_in(member: Member, version: str, members: Members) -> dict[str, _Extent]:
    span = members.get(member.inner)
    return {"": _Extent(member.shard, version, span[0], span[1])} if isinstance(span, list) else {}


def _extents(file: RemotePath | Member, progress: Callable[[], None] = unwatched) -> dict[str, _Extent]:
    """Return a file's under the name "", or those of a folder's files. It is empty for what does not exist."""
    if isinstance(file, Member):
        if version := file_stamp(file.shard):
            return _extents_in(file, version, members_of(file.shard, version, progress))
        if isinstance(file.shard, Path):
            return {}
        file = file.shard / file.inner  # a folder may be named like a shard
    if status := file.status():
        return {"": _Extent(file, status.stamp, 0, status.size)}
    return {
        name: _Extent(file / name, each.stamp, 0, each.size)
        for name, each in file.entries().items()
        if each and name[0] != "." and "/" not in name
    }


def _stamp_from(extents: dict[str, _Extent]) -> str | None:
    if "" in extents:
        return f"{extents[''].version} {extents[''].start}"
    return value_digest({name: each.version for name, each in extents.items()}) if extents else None


def stamp_of(file: Stored) -> str | None:
    """Return a text that changes with the file, or with a folder's files. None if there is none."""
    return stamp(file) if isinstance(file, Path) else _stamp_from(_extents(file))


def _stamps_in(home: Place, files: Sequence[RemotePath | Member]) -> dict[Stored, str | None]:
    """Return those that one look at their shard or folder tells."""
    if (packed := [file for file in files if isinstance(file, Member)]) and (version := file_stamp(home)):
        members = members_of(home, version)
        return {file: _stamp_from(_extents_in(file, version, members)) for file in packed}
    if packed or len(files) < _WORTH_LISTING:
        return {}
    listed = dict(islice(remote.listed(str(home), recursive=False), _LISTED_FOR_ONE * len(files)))
    statuses = ((file, listed.get(file.name)) for file in files if isinstance(file, RemotePath))
    return {file: _stamp_from({"": _Extent(file, each.stamp, 0, each.size)}) for file, each in statuses if each}


def stamps_of(files: Sequence[Stored]) -> list[str | None]:
    """Like `stamp_of` for each, with few requests."""
    homes: dict[Place, list[RemotePath | Member]] = {}
    for file in dict.fromkeys(file for file in files if not isinstance(file, Path)):
        homes.setdefault(file.shard if isinstance(file, Member) else file.parent, []).append(file)
    found: dict[Stored, str | None] = {}
    for some in remote.in_threads(lambda home: _stamps_in(home, homes[home]), homes):
        found |= some
    others = [file for own in homes.values() for file in own if file not in found]
    found.update(zip(others, remote.in_threads(stamp_of, others), strict=True))
    return [stamp(file) if isinstance(file, Path) else found[file] for file in files]


def _read(extent: _Extent, start: int, size: int) -> bytes:
    try:
        if isinstance(extent.file, RemotePath):
            return remote.read_range(str(extent.file), start, size, extent.version)
        with extent.file.open("rb") as file:
            file.seek(start)
            data = file.read(size)
    except OSError as error:
        raise Unreadable from error
    return data if stamp(extent.file) == extent.version else b""


def _write(extents: dict[str, _Extent], progress: Callable[[], None], copy: Path) -> None:
    if "" not in extents:
        copy.mkdir(exist_ok=True)
    for name, extent in extents.items():
        with (copy / name).open("wb") as file:
            for done in range(0, extent.size, _BLOCK):
                size = min(_BLOCK, extent.size - done)
                if file.write(_read(extent, extent.start + done, size)) != size:
                    raise UserError(f"{extent.file} was changed while it was being read.", "Run the command again.")
                progress()


@contextmanager
def local_copy(file: Stored, progress: Callable[[], None] = unwatched) -> Iterator[Path]:
    """Yield a path with the file's bytes, or a folder's files. An OSError is the original's, and never the server's."""
    if isinstance(file, Path):
        yield file
        return
    if not (extents := _extents(file, progress)):
        raise FileNotFoundError(errno.ENOENT, "No such file", str(file))
    key, size = value_digest([str(file), _stamp_from(extents)]), sum(each.size for each in extents.values())
    suffix = re.search(r"(\.[A-Za-z0-9]{1,8})?\Z", file.name)  # FFmpeg knows some bare streams by it
    try:
        with kept_copy(str(file), key, size, suffix[0] if suffix else "", partial(_write, extents, progress)) as copy:
            yield copy
    except Unreadable as error:
        raise error.__cause__ or error from None
