"""Reads the cells of a table that choose a part of a file."""

import math
import re

from mindone_opensora.media.excerpt import Cut, Moment

_BLANK = ("", "nan", "none", "null", "n/a", "na", "-", "[]")
_TIMECODE = re.compile(r"(\d{1,3}):([0-5]?\d):([0-5]?\d)([:;])(\d{1,3})")
_CLOCK = re.compile(r"(?:(\d{1,3}):(?=[0-5]?\d:))?(\d{1,5}):([0-5]?\d(?:\.\d*)?)")
_WHOLE = r"\d{1,9}(?:\.0+)?"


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


def parse_cut(cells: dict[str, str]) -> Cut | None:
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
        frames = [*_numbers("cut", given["cut"], ("first frame", "frame after the last"))]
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
