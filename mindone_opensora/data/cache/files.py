"""A cache's folder, on a disk or in object storage."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mindone_opensora.base import remote
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import atomic_path, unreadable, user_cache_folder, value_digest


class CacheFiles:
    """Files are named from the folder on. Reading one that is missing gives None."""

    def __init__(self, folder: Path | str) -> None:
        self.is_remote = remote.is_remote(str(folder))
        self.address = str(folder).rstrip("/") if self.is_remote else str(Path(folder).expanduser())
        # For the journals, and for shards while they grow, since an object cannot be appended to.
        beside = user_cache_folder() / "remote-caches" / value_digest(self.address)[:32]
        self.on_disk = beside if self.is_remote else Path(self.address)

    def __str__(self) -> str:
        return self.address

    def __truediv__(self, name: str) -> str:
        return f"{self.address}/{name}"

    def sizes(self, subfolder: str) -> dict[str, int]:
        """Return the size of each file in it, by its name from there on."""
        if self.is_remote:
            return remote.list_files(self / subfolder)
        found = {}
        for path in (self.on_disk / subfolder).glob("[!.]*"):
            try:
                found[path.name] = path.stat().st_size
            except FileNotFoundError:  # another job has pruned it
                continue
        return found

    def names_below(self, subfolder: str) -> list[str]:
        """Name the files at any depth, without looking at each."""
        if self.is_remote:
            return [f"{subfolder}/{name}" for name in remote.list_files(self / subfolder)]
        walk = ((os.path.relpath(parent, self.address), names) for parent, _, names in os.walk(self / subfolder))
        return [f"{parent}/{name}" for parent, names in walk for name in names]

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes | None:
        try:
            if self.is_remote:
                return remote.read_range(self / name, start, length) if length else remote.read_bytes(self / name)
            with open(self / name, "rb") as file:
                file.seek(start)
                return file.read(length)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise unreadable(Path(self / name), error) from error

    @contextmanager
    def changing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"Cannot write to the cache {self.on_disk}: {error.strerror}.",
                "Check its path, make room, and run `cache` again to continue.",
            ) from error

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a path to write to. The file appears whole or not at all."""
        with self.changing():
            with atomic_path(self.on_disk / name) as temporary:
                yield temporary
                if self.is_remote:
                    remote.upload(temporary, self / name)
            if self.is_remote:
                (self.on_disk / name).unlink(missing_ok=True)

    def delete(self, name: str) -> None:
        if self.is_remote:
            remote.delete(self / name)
        else:
            with self.changing():
                (self.on_disk / name).unlink(missing_ok=True)
