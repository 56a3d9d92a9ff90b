"""Finds the columns of a table under the names that different tools give them, and reads the cells of a range."""

import ast
import logging
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from mindone_opensora.base.errors import UserError, listing, suggest
from mindone_opensora.config.data import DATA_RULES
from mindone_opensora.config.datasets import MAX_REPEATS
from mindone_opensora.config.sampling import MAX_REFERENCE_IMAGES
from mindone_opensora.data.text_files import printable
from mindone_opensora.media.excerpt import Cut, Moment

log = logging.getLogger(__name__)

Extras = tuple[tuple[str, tuple[str, ...]], ...]  # labels, each with the names that it goes by
RANGES: Extras = (
    ("start", ("start", "starttime", "startsec", "startseconds", "start(s)", "start(seconds)", "begin")),
    ("end", ("end", "endtime", "endsec", "endseconds", "end(s)", "end(seconds)", "stop")),
    ("start_frame", ("startframe",)),
    ("end_frame", ("endframe",)),
    ("cut", ("cut",)),
    ("crop", ("crop",)),
)
DETAILS: Extras = (
    ("num_repeats", ("numrepeats", "repeats")),
    ("weight", ("weight", "lossweight")),
    ("loss_mask", ("lossmask", "lossmaskpath")),
)
# With the names that DiffSynth, MindSpeed-MM, VideoX-Fun and musubi-tuner give them.
DIRECTIONS: Extras = (
    (
        "control",
        ("control", "controlpath", "controlvideo", "controlvideopath", "controlfilepath", "vacevideo", "srcvideo"),
    ),
    ("mask", ("mask", "maskpath", "vacevideomask", "srcvideomask", "srcmask")),
    ("references", ("references", "referenceimages", "vacereferenceimage", "srcrefimages", "objectfilepath")),
)
REFERENCES: Extras = (
    ("reference_path", ("ref", "reference", "referencepath")),
    ("mask_strategy", ("maskstrategy",)),
)
FAULT = "fault"  # the label under which a row's extras say why its file must not be opened

# Earlier groups win over later ones. Two names of one group in the same table are ambiguous.
_PATH_NAMES = (("path", "video"), ("videopath", "filepath", "filename", "file"), ("image", "imagepath"))
_CAPTION_NAMES = (("text", "caption"), ("prompt", "captions", "prompts", "description"), ("cap",))
_SIZE_NAMES = ("numframes", "height", "width")
_OUR_NOTES = ("", "captionsource")  # `prepare` writes these for people
_BLANK = ("", "nan", "none", "null", "n/a", "na", "-", "[]")
_TIMECODE = re.compile(r"(\d{1,3}):([0-5]?\d):([0-5]?\d)([:;])(\d{1,3})")
_CLOCK = re.compile(r"(?:(\d{1,3}):(?=[0-5]?\d:))?(\d{1,5}):([0-5]?\d(?:\.\d*)?)")
_WHOLE = r"\d{1,9}(?:\.0+)?"


class Wanted(NamedTuple):
    paths: bool = True
    captions: bool = True
    video_column: str | None = None
    caption_column: str | None = None
    extras: Extras = ()
    data_rules: int = DATA_RULES
    # Of a folder:
    caption_extension: str = ".txt"
    media: str = "all"
    subfolders: bool = True
    masks: tuple[str, ...] = ()  # the real paths of files and folders that hold no clips


class Columns(NamedTuple):
    """Where a header has what is wanted. None stands for a column that it lacks."""

    path: int | None
    caption: int | None
    sizes: list[int | None]  # frames, height and width
    extras: dict[str, int]  # by label
    unread: list[str]  # the names of the others


class Row(NamedTuple):
    path: str
    caption: str | None  # None without such a column
    sizes: Sequence[str] = ("", "", "")
    extras: Mapping[str, str] = {}
    further_captions: Sequence[str] = ()


class Details(NamedTuple):
    """What few rows have."""

    further_captions: tuple[str, ...] = ()
    repeats: float = 1
    weight: float = 1
    mask: str = ""


class Directions(NamedTuple):
    """The files that direct a row's video."""

    control: str = ""
    mask: str = ""
    references: tuple[str, ...] = ()

    def renamed(self, rename: Callable[[str], str]) -> "Directions":
        return Directions(rename(self.control), rename(self.mask), tuple(map(rename, self.references)))


USUAL, UNDIRECTED = Details(), Directions()


class MissingColumn(UserError):
    """The names that were tried as a header lack a required column."""


def plain_name(name: str) -> str:
    return re.sub(r"[\s_#\"'\u200b\ufeff-]", "", name).casefold()


def _find(header: Sequence[str], groups: Sequence[Sequence[str]], where: str, remedy: str) -> int | None:
    for group in groups:
        found = [position for position, name in enumerate(header) if plain_name(name) in group]
        if len(found) > 1:
            names = " and ".join(repr(header[position]) for position in found)
            raise UserError(f"{where} has the columns {names}.", remedy)
        if found:
            return found[0]
    return None


def find_columns(header: Sequence[str], wanted: Wanted, where: str) -> Columns:
    def choose(option: str, chosen: str | None, usual: Sequence[Sequence[str]], is_required: bool) -> int | None:
        groups = [[plain_name(chosen)]] if chosen else usual
        position = _find(header, groups, where, f"Rename one, or choose one with {option}.")
        if position is None and is_required:
            names = [chosen] if chosen else usual[0]
            raise MissingColumn(
                f"{where} has no column named {' or '.join(map(repr, names))}; "
                f"it has {listing([repr(name[:40]) for name in header])}.",
                (chosen and suggest(chosen, filter(str.isprintable, header)))
                or f"Name the columns in a header row, or choose one with {option}.",
            )
        return position

    path = choose("video_column", wanted.video_column, _PATH_NAMES, is_required=True) if wanted.paths else None
    caption = choose("caption_column", wanted.caption_column, _CAPTION_NAMES, is_required=wanted.captions)
    plain = [plain_name(name) for name in header]
    # A size that is given twice is probed, like one that is not given. Beside a prompt it means nothing.
    sizes = [plain.index(name) if wanted.paths and plain.count(name) == 1 else None for name in _SIZE_NAMES]
    found = {label: _find(header, [names], where, "Rename one.") for label, names in wanted.extras}
    extras = {label: position for label, position in found.items() if position is not None}
    read = {path, caption, *sizes, *extras.values()}
    unread = [name for place, name in enumerate(header) if place not in read and plain[place] not in _OUR_NOTES]
    return Columns(path, caption, sizes, extras, unread)


def has_paths(header: Sequence[str], wanted: Wanted) -> bool:
    names = [plain_name(wanted.video_column)] if wanted.video_column else [*chain(*_PATH_NAMES)]
    return any(plain_name(name) in names for name in header)


@lru_cache(1 << 10)  # each sample of a shard has the same keys
def names_a_caption(name: str) -> bool:
    return plain_name(name) in chain(*_CAPTION_NAMES)


def mention_unread(names: Iterable[str], path: object) -> None:
    if quoted := [repr(name[:40]) for name in names]:
        log.info("These columns of %s are not read: %s.", printable(str(path)), listing(quoted, 30))


def _time(label: str, cell: str) -> Moment:
    text = cell.replace("：", ":").replace(",", ".")
    if code := _TIMECODE.fullmatch(text):
        hours, minutes, seconds, frames = map(int, code.group(1, 2, 3, 5))
        return Moment(float(3600 * hours + 60 * minutes + seconds), frames, code[4] == ";")
    if clock := _CLOCK.fullmatch(text):
        return Moment(round(3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3]), 9))
    try:
        if 0 <= (value := float(re.sub(r"\s*(s|secs?|seconds?|秒)$", "", text, flags=re.I))) < math.inf:
            return Moment(value)
    except ValueError:
        pass
    raise ValueError(f"{label} is {cell[:40]!r}, and not seconds or a time such as 1:02.5 or 00:01:02:12")


def _numbers(label: str, cell: str, meaning: tuple[str, ...]) -> list[int]:
    parts = re.split(r"[\s,;，]+", cell.strip("[]() "))
    if len(parts) != len(meaning) or not all(re.fullmatch(_WHOLE, part) for part in parts):
        raise ValueError(f"{label} is {cell[:40]!r}, and not [{', '.join(meaning)}] in whole numbers")
    return [int(float(part)) for part in parts]


def _factor(label: str, cell: str) -> float:
    plain = unicodedata.normalize("NFKC", cell)  # as typed with a Chinese keyboard
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", plain):
        raise ValueError(f"{label} is {cell!r}, in which the comma may mark decimals or thousands")
    with suppress(ValueError):
        if 0 <= (value := float(plain.replace(",", "."))) <= MAX_REPEATS:
            return value
    raise ValueError(f"{label} is {cell[:40]!r}, and not a number from 0 to {MAX_REPEATS:,}")


def parse_details(cells: Mapping[str, str], further_captions: Sequence[str]) -> Details:
    """Raise ValueError with the cause."""
    given = {label: cell for label, cell in cells.items() if cell.casefold() not in _BLANK}
    repeats, weight = (_factor(label, given[label]) if label in given else 1 for label in ("num_repeats", "weight"))
    return Details(tuple(further_captions), repeats, weight, given.get("loss_mask", ""))


def _listed_names(label: str, cell: str) -> tuple[str, ...]:
    """They are joined by `;`, or written as a list of JSON's or of Python's, as pandas saves one."""
    names: object = re.split("[;；]", cell)
    if cell.startswith("[") and cell.endswith("]"):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            names = None
            names = ast.literal_eval(cell)
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{label} is {cell[:40]!r}, and not paths joined by ; or a list of them in quotes")
    if len(names) > MAX_REFERENCE_IMAGES:
        raise ValueError(f"it has {len(names)} {label}, and the limit is {MAX_REFERENCE_IMAGES}")
    return tuple(name.strip() for name in names if name.strip())


def parse_directions(cells: Mapping[str, str]) -> Directions:
    """Raise ValueError with the cause."""
    control, mask, references = (
        "" if (cell := cells.get(label, "")).casefold() in _BLANK else cell for label, _ in DIRECTIONS
    )
    return Directions(control, mask, _listed_names("references", references))


def parse_cut(cells: Mapping[str, str]) -> Cut | None:
    """Raise ValueError with the cause. Return None for a row that takes its whole file."""
    given = {label: cell for label, cell in cells.items() if cell.casefold() not in _BLANK}
    times = [_time(label, given[label]) if label in given else None for label in ("start", "end")]
    frames = [
        _numbers(label, given[label], ("frame",))[0] if label in given else None
        for label in ("start_frame", "end_frame")
    ]
    if "cut" in given:
        if frames != [None, None]:
            raise ValueError("it has both cut and start_frame or end_frame")
        frames = [*_numbers("cut", given["cut"], ("start frame", "frame after the last"))]
    if any(times) and frames != [None, None]:
        raise ValueError("it has a range both in time and in frames")
    start, end = (time if frame is None else Moment(0.0, frame) for time, frame in zip(times, frames, strict=True))
    if start and end and (start.frames is None) == (end.frames is None) and end <= start:
        raise ValueError(f"its range ends at {end}, and starts at {start}")
    crop = None
    if "crop" in given:
        left, right, top, bottom = crop = _numbers("crop", given["crop"], ("left", "right", "top", "bottom"))
        if left >= right or top >= bottom:
            raise ValueError(f"crop is {crop}, which is empty as [left, right, top, bottom]")
    if start and not (start.seconds or start.frames):
        start = None
    return Cut(start, end, (left, right, top, bottom) if crop else None) if start or end or crop else None
