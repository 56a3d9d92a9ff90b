"""Finds the columns of a table under the names that different tools give them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from mindone_opensora.base.errors import UserError, listing, suggest

Row = tuple[str, str | None, str, str, str]  # path, caption (None without such a column), frames, height, width

# Earlier groups win over later ones. Two names of one group in the same table are ambiguous.
_PATH_NAMES = (("path", "video"), ("videopath", "filepath", "filename", "file"), ("image", "imagepath"))
_CAPTION_NAMES = (("text", "caption"), ("prompt", "captions", "prompts", "description"))
_SIZE_NAMES = ("numframes", "height", "width")


class Wanted(NamedTuple):
    paths: bool = True
    captions: bool = True
    video_column: str | None = None
    caption_column: str | None = None


class MissingColumn(UserError):
    """The names that were tried as a header lack a required column."""


def _plain(name: str) -> str:
    return re.sub(r"[\s_#\"'\u200b\ufeff-]", "", name).casefold()


def _find(header: Sequence[str], groups: Sequence[Sequence[str]], option: str, where: str) -> int | None:
    for group in groups:
        found = [position for position, name in enumerate(header) if _plain(name) in group]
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
        position = _find(header, [[_plain(chosen)]] if chosen else groups, option, where)
        if position is None and required:
            names = [chosen] if chosen else groups[0]
            raise MissingColumn(
                f"{where} has no column named {' or '.join(map(repr, names))}; "
                f"it has {listing([repr(name[:40]) for name in header])}.",
                (chosen and suggest(chosen, filter(str.isprintable, header)))
                or f"Name the columns in a header row, or choose one with {option}.",
            )
        positions.append(position)
    plain = [_plain(name) for name in header]
    # A size that is given twice is probed, like one that is not given.
    return positions + [plain.index(name) if plain.count(name) == 1 else None for name in _SIZE_NAMES]
