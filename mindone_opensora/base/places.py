"""Paths of files that lie on a disk, in object storage, or in a tar shard."""

import logging
import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from mindone_opensora.base import remote
from mindone_opensora.base.addresses import SCHEME, check_address, is_remote
from mindone_opensora.base.errors import listing

log = logging.getLogger(__name__)

Entries = dict[str, remote.Status | None]  # of a folder, where a subfolder has no status


@dataclass(frozen=True)
class RemotePath:
    """What tables need of `Path`, for an object or a folder of them. It asks the server, unless it is `listed`."""

    path: str  # the bucket and the key
    folders: dict[str, Entries] = field(default_factory=dict, compare=False, repr=False)

    def __str__(self) -> str:
        return SCHEME + self.path

    def __truediv__(self, name: str) -> "RemotePath":
        return RemotePath(posixpath.normpath(f"{self.path}/{name}"), self.folders)

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(self.path.rpartition("/")[0] or self.path, self.folders)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def resolve(self) -> "RemotePath":
        return RemotePath(self.path)

    def status(self) -> remote.Status | None:
        """None if there is no such object."""
        if "/" not in self.path:
            return None
        if self.parent.path in self.folders:
            return self.folders[self.parent.path].get(self.name)
        try:
            return remote.status(str(self))
        except FileNotFoundError:
            return None

    def is_file(self) -> bool:
        return self.status() is not None

    def is_dir(self) -> bool:
        if self.path in self.folders or self.parent.path in self.folders:
            return self.path in self.folders
        return any(remote.listed(str(self), recursive=False, most=2))

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def entries(self) -> Entries:
        return self.folders[self.path] if self.path in self.folders else dict(remote.listed(str(self), recursive=False))

    def listed(self) -> "RemotePath":
        """Return the same folder, which answers for all that lies below it from one listing."""
        folders: dict[str, Entries] = {self.path: {}}
        odd = []
        for name, status in remote.listed(str(self)):
            *parents, last = parts = name.split("/")
            if {"", ".", ".."}.intersection(parts):
                odd.append(repr(name))
                continue
            folder = self.path
            for parent in parents:
                folders[folder].setdefault(parent, None)
                folders.setdefault(folder := f"{folder}/{parent}", {})
            folders[folder][last] = status
        if odd:
            log.warning("These objects of %s are not read, as their names are no plain paths: %s.", self, listing(odd))
        return RemotePath(self.path, folders)

    def walk(self) -> Iterator[tuple["RemotePath", list[str], list[str]]]:
        """As `os.walk` does, so the caller may remove subfolders."""
        entries = self.entries()
        folders = [name for name, status in entries.items() if not status]
        yield self, folders, [name for name, status in entries.items() if status]
        for name in folders:
            yield from (self / name).walk()


Place = Path | RemotePath


class Member(NamedTuple):
    """A file in a tar shard."""

    shard: Place
    inner: str

    def __str__(self) -> str:
        return f"{self.shard}/{self.inner}"

    @property
    def name(self) -> str:
        return PurePosixPath(self.inner).name

    @property
    def stem(self) -> str:
        return PurePosixPath(self.inner).stem


Stored = Path | RemotePath | Member


def as_place(text: str) -> Place:
    """For what the user has named."""
    check_address(text)
    return RemotePath(posixpath.normpath(text.removeprefix(SCHEME))) if is_remote(text) else Path(text).expanduser()


def real_path(place: Place) -> str:
    return os.path.realpath(place) if isinstance(place, Path) else str(place)


def names_in(folder: Place) -> list[str]:
    return os.listdir(folder) if isinstance(folder, Path) else list(folder.entries())


def relative_name(place: Place, folder: Place) -> str:
    """The place must lie in the folder."""
    if isinstance(place, Path) and isinstance(folder, Path):
        return place.relative_to(folder).as_posix()
    return str(place)[len(str(folder)) + 1 :] or "."


def is_folder(place: Place) -> bool:
    """Unlike `Path.is_dir`, this takes a name that is too long, or that may not be looked up, for none."""
    return os.path.isdir(place) if isinstance(place, Path) else place.is_dir()


def is_file(place: Place) -> bool:
    return os.path.isfile(place) if isinstance(place, Path) else place.is_file()
