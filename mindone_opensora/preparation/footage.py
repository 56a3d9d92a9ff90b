"""Lists a folder's footage with its caption files, and accounts for everything else in it."""

import os
from pathlib import Path
from typing import NamedTuple

from mindone_opensora.base.errors import UserError
from mindone_opensora.data.folders import CAPTION_TABLES
from mindone_opensora.data.text_files import printable
from mindone_opensora.media.excerpt import Cut

MAX_FILES = 1_000_000
STATE_FILE = "prepared.json"
_LISTS = ("videos.txt", "prompts.txt")  # line by line


class Footage(NamedTuple):
    path: Path
    name: str  # from the footage's folder
    caption_file: Path | None
    listed: tuple[tuple[Cut, str], ...] = ()  # the captions that a table gives it, each for a range or for all of it
    content: str = ""  # a digest of the file, once it has been read


class PassedOver(NamedTuple):
    path: Path
    reason: str
    detail: str


def relative_name(path: Path, start: Path) -> str:
    """Names on disk are UTF-8 even under a locale that says otherwise."""
    return os.fsencode(os.path.relpath(path, start)).decode(errors="surrogateescape")


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # the decoder says what is wrong
        return 0


def fits_a_table(name: str) -> bool:
    return not any(c < " " or "\ud800" <= c <= "\udfff" for c in name)


def _folder_problem(folder: Path, output: Path, visited: set[Path]) -> str | None:
    if folder.resolve() == output or os.path.isfile(folder / STATE_FILE):
        return "it holds what `prepare` wrote"
    if folder.name.startswith("."):
        return "it is hidden"
    return "it leads to a folder that is read already" if folder.resolve() in visited else None


def _name_problem(name: str) -> str | None:
    if Path(name).name.startswith("."):
        return "it is hidden"
    if not fits_a_table(name):
        return "a table cannot hold its name, which is not UTF-8 or has a control character; rename it"
    return None


def find_footage(folder: Path, output: Path) -> tuple[list[Footage], list[Path], list[PassedOver]]:
    """The footage, the tables of captions among it, and the rest. Both paths are resolved already.

    Every file that holds no captions may be footage, since its content decides.
    """
    found: list[Footage] = []
    others: list[PassedOver] = []
    tables: list[Path] = []
    visited = {folder}

    def note(error: OSError) -> None:
        others.append(PassedOver(Path(error.filename), "unreadable", f"it cannot be listed ({error.strerror})"))

    for parent, folders, names in os.walk(folder, onerror=note, followlinks=True):
        inner, folders[:] = sorted(folders), []
        for path in (Path(parent, name) for name in inner):
            if not (problem := _folder_problem(path, output, visited)):
                visited.add(path.resolve())
                folders.append(path.name)
            elif path != output:
                others.append(PassedOver(path, "passed over", problem))
        lists = _LISTS if set(_LISTS) <= set(names) else ()
        tables += [Path(parent, name) for name in (*CAPTION_TABLES, *lists[:1]) if name in names]
        paths = [Path(parent, name) for name in sorted(names) if name not in (*CAPTION_TABLES, *lists)]
        texts = {path.stem: path for path in paths if path.suffix.lower() == ".txt"}
        unused = {path for path in paths if path.suffix.lower() == ".txt"}
        for path in [path for path in paths if path not in unused]:
            name = relative_name(path, folder)
            if problem := _name_problem(name):
                others.append(PassedOver(path, "passed over", problem))
                continue
            found.append(Footage(path, name, texts.get(path.name) or texts.get(path.stem)))
            unused -= {found[-1].caption_file}
        others += [PassedOver(path, "unused caption", "no footage takes its caption from it") for path in unused]
        if len(found) + len(others) > MAX_FILES:
            raise UserError(f"{printable(str(folder))} holds more than {MAX_FILES:,} files.", "Prepare it in parts.")
    return sorted(found, key=lambda footage: footage.name), tables, sorted(others)
