"""Finds the columns of a table under the names that different tools give them."""

import logging
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from mindone_opensora.base.errors import UserError, listing, suggest
from mindone_opensora.config.data import DATA_RULES

log = logging.getLogger(__name__)

# Path, caption (None without such a column), frames, height, width, and the cells of `Wanted.extras` by their labels.
Row = tuple[str, str | None, str, str, str, dict[str, str]]
Extras = tuple[tuple[str, tuple[str, ...]], ...]  # labels, each with the names that it goes by
RANGES: Extras = (
    ("start", ("start", "starttime", "startsec", "startseconds", "start(s)", "start(seconds)", "begin")),
    ("end", ("end", "endtime", "endsec", "endseconds", "end(s)", "end(seconds)", "stop")),
    ("start_frame", ("startframe",)),
    ("end_frame", ("endframe",)),
    ("cut", ("cut",)),
    ("crop", ("crop",)),
)
REFERENCES: Extras = (
    ("reference_path", ("ref", "reference", "referencepath")),
    ("mask_strategy", ("maskstrategy",)),
)

# Earlier groups win over later ones. Two names of one group in the same table are ambiguous.
_PATH_NAMES = (("path", "video"), ("videopath", "filepath", "filename", "file"), ("image", "imagepath"))
_CAPTION_NAMES = (("text", "caption"), ("prompt", "captions", "prompts", "description"), ("cap",))
_SIZE_NAMES = ("numframes", "height", "width")
_OUR_NOTES = ("", "captionsource")  # `prepare` writes these for people


class Wanted(NamedTuple):
    paths: bool = True
    captions: bool = True
    video_column: str | None = None
    caption_column: str | None = None
    extras: Extras = ()
    data_rules: int = DATA_RULES


class MissingColumn(UserError):
    """The names that were tried as a header lack a required column."""


def plain_name(name: str) -> str:
    return re.sub(r"[\s_#\"'\u200b\ufeff-]", "", name).casefold()


def _find(header: Sequence[str], groups: Sequence[Sequence[str]], option: str, where: str) -> int | None:
    for group in groups:
        found = [position for position, name in enumerate(header) if plain_name(name) in group]
        if len(found) > 1:
            names = " and ".join(repr(header[position]) for position in found)
            raise UserError(f"{where} has the columns {names}.", f"Rename one, or choose one with {option}.")
        if found:
            return found[0]
    return None


def find_columns(header: Sequence[str], wanted: Wanted, where: str) -> list[int | None]:
    """The position of each field of a `Row`."""
    positions: list[int | None] = []
    for required, chosen, groups, option in (
        (wanted.paths, wanted.video_column, _PATH_NAMES if wanted.paths else ((),), "video_column"),
        (wanted.captions, wanted.caption_column, _CAPTION_NAMES, "caption_column"),
    ):
        position = _find(header, [[plain_name(chosen)]] if chosen else groups, option, where)
        if position is None and required:
            names = [chosen] if chosen else groups[0]
            raise MissingColumn(
                f"{where} has no column named {' or '.join(map(repr, names))}; "
                f"it has {listing([repr(name[:40]) for name in header])}.",
                (chosen and suggest(chosen, filter(str.isprintable, header)))
                or f"Name the columns in a header row, or choose one with {option}.",
            )
        positions.append(position)
    plain = [plain_name(name) for name in header]
    # A size that is given twice is probed, like one that is not given.
    return positions + [plain.index(name) if plain.count(name) == 1 else None for name in _SIZE_NAMES]


def has_paths(header: Sequence[str], wanted: Wanted) -> bool:
    names = [plain_name(wanted.video_column)] if wanted.video_column else [*chain(*_PATH_NAMES)]
    return any(plain_name(name) in names for name in header)


def find_extras(header: Sequence[str], wanted: Wanted, where: str) -> dict[str, int]:
    extras = {}
    for label, names in wanted.extras:
        found = [position for position, name in enumerate(header) if plain_name(name) in names]
        if len(found) > 1:
            raise UserError(f"{where} has the columns {header[found[0]]!r} and {header[found[1]]!r}.", "Rename one.")
        if found:
            extras[label] = found[0]
    return extras


def unread_columns(header: Sequence[str], positions: Iterable[int | None]) -> list[str]:
    read = set(positions)
    return [name for place, name in enumerate(header) if place not in read and plain_name(name) not in _OUR_NOTES]


def mention_unread(names: Sequence[str], path: object) -> None:
    if names:
        log.info("These columns of %s are not read: %s.", path, listing([repr(name[:40]) for name in names], 30))
