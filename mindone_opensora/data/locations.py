"""Which file a name in a table means, and which of them may be opened."""

import os
import posixpath
import re
import unicodedata
from pathlib import Path

from mindone_opensora.base.addresses import SCHEME, is_remote, without_credentials
from mindone_opensora.base.places import Member, Place, RemotePath, Stored, is_file
from mindone_opensora.data.columns import Details, Directions

_SHARD_END = re.compile(r"\.tar(?=/.)", re.I)


def locate(root: Path, name: str) -> Path:
    """The file that a name means, which may have been written on Windows, or on macOS with decomposed accents."""
    slashed = name.replace("\\", "/")
    if slashed == name and name.isascii():
        return root / name
    spellings = (name, slashed, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed))
    # Names on disk are UTF-8 even under a locale that says otherwise.
    paths = [root / os.fsdecode(spelling.encode("utf-8", "surrogateescape")) for spelling in spellings]
    return next((path for path in paths if os.path.exists(path)), paths[1])


def _place(root: Place, name: str) -> Place:
    if is_remote(name):
        return RemotePath(posixpath.normpath(name.removeprefix(SCHEME).replace("\\", "/")))
    if isinstance(root, Path):
        return locate(root, name)
    return locate(Path("/"), name) if name.startswith("/") else root / name.replace("\\", "/")


def stored_file(root: Place, name: str) -> Stored:
    """Like `locate`, for a name that `Bounds` has passed or that the user gave. It may lead into a shard or bucket."""
    place = _place(root, name)
    if isinstance(place, RemotePath):
        bucket = place.path.partition("/")[0]
        end = _SHARD_END.search(place.path, max(len(bucket), len(place.path) - len(name)))
        return Member(RemotePath(place.path[: end.end()]), place.path[end.end() + 1 :]) if end else place
    for end in _SHARD_END.finditer(name):
        if is_file(shard := _place(root, name[: end.end()])):
            return Member(shard, posixpath.normpath(name[end.end() + 1 :]))
    return place


class Bounds:
    """A table in object storage, or of clips there, names only what lies under its root. No other names an address."""

    def __init__(self, root: Place, table: Place) -> None:
        self._root, self._is_local = root, isinstance(root, Path) and isinstance(table, Path)

    def _allows(self, name: str) -> bool:
        if "://" not in name:
            if self._is_local or not (name.startswith(("/", "\\")) or ".." in name):
                return True
        elif without_credentials(name) != name:
            return False
        elif not is_remote(name):
            return self._is_local  # where it is a path, which does not exist
        place = _place(self._root, name)
        whole = os.path.normpath(place) if isinstance(place, Path) else str(place)
        return type(place) is type(self._root) and whole.startswith(f"{self._root}".rstrip("/") + "/")

    def fault(self, name: str, details: Details | None, directions: Directions | None) -> str | None:
        """Return why a row's files must not be opened."""
        others = [details.mask] if details else []
        others += [directions.control, directions.mask, *directions.references] if directions else []
        for each in (each for each in (name, *others) if not self._allows(each)):
            subject = "it" if each is name else f"its file {without_credentials(each)}"
            if without_credentials(each) != each:
                return f"{subject} is an address with credentials"
            return f"{subject} lies outside {self._root}, which video_folder changes"
        return None
