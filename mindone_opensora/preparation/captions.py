"""Gives each row its caption: the file's, or else the option's or the model's."""

import logging
import os
from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.preparation import CaptionsConfig
from mindone_opensora.data.columns import MissingColumn
from mindone_opensora.data.table import locate, read_table
from mindone_opensora.data.text_files import MAX_CAPTION_LENGTH, UnknownEncoding, is_utf8, printable, read_lines
from mindone_opensora.media.excerpt import Cut, Moment
from mindone_opensora.preparation.analysis import refresh
from mindone_opensora.preparation.clips import Clip
from mindone_opensora.preparation.footage import Footage, PassedOver
from mindone_opensora.preparation.shares import per_host
from mindone_opensora.preparation.tables import FROM_MODEL, Row
from mindone_opensora.preparation.team import Team

log = logging.getLogger(__name__)

_LONGEST = MAX_CAPTION_LENGTH - 201  # leaves room for any trigger word
_NAMED = 10


def _encoding(path: Path, given: str | None) -> str | None:
    """One folder may hold files in UTF-8 beside those in the given encoding."""
    return given if given and os.access(path, os.R_OK) and not is_utf8(path.read_bytes()) else None


def _read_caption(path: Path, encoding: str | None) -> str:
    if not path.is_file() or path.stat().st_size > 4 * _LONGEST:
        raise UserError(f"it is no regular file, or has more than {_LONGEST:,} characters")
    text = "".join(read_lines(path, _encoding(path, encoding))).strip()
    if not 0 < len(text) <= _LONGEST:
        raise UserError(f"it has more than {_LONGEST:,} characters" if text else "it is empty")
    return text


def with_listed_captions(
    files: Sequence[Footage], tables: Sequence[Path], encoding: str | None
) -> tuple[list[Footage], list[PassedOver]]:
    """Give the files the captions of tables such as captions.json, and return those that are of no use."""
    listed: dict[Path, dict[Cut, str]] = {footage.path: {} for footage in files}
    problems = []
    for path in tables:
        try:
            table = read_table(
                DataConfig(csv_path=str(path), table_encoding=_encoding(path, encoding)),
                need_captions=False,
                with_details=False,
            )
        except MissingColumn as error:  # it is a table of something else
            problems.append(PassedOver(path, "passed over", error.message.rstrip(".")))
            continue
        for row, text in ((row, text) for row, text in enumerate(table.captions) if text):
            file = Path(os.path.normpath(locate(path.parent, table.names[row])))
            if file not in listed:
                problems.append(PassedOver(file, "unused caption", f"{path.name} lists it, and it is not footage"))
            elif len(text) > _LONGEST:
                problems.append(PassedOver(file, "unreadable caption", f"it has more than {_LONGEST:,} characters"))
            elif listed[file].setdefault(table.cuts.get(row, Cut()), text) != text:
                problems.append(PassedOver(file, "unused caption", f"a clip takes one, and {path.name} adds: {text}"))
    return [footage._replace(listed=tuple(listed[footage.path].items())) for footage in files], problems


def _listed_caption(clip: Clip) -> str:
    """The first whose range holds the middle of the clip."""

    def time_of(moment: Moment) -> float:
        return moment.seconds + (moment.frames or 0) / clip.rate

    middle = ((clip.start or 0) + (clip.end or 0)) / 2
    for (start, end, _), text in clip.footage.listed:
        if (not start or time_of(start) <= middle) and (not end or middle < time_of(end)):
            return text
    return ""


def _replies(
    config: CaptionsConfig, clips: Sequence[Clip], requests: int
) -> Generator[str | Exception | None, None, None]:
    """Each clip's caption, or why it has none, or None if it was not sent."""
    from mindone_opensora.preparation.captioner import Captioner  # the client takes a second to import

    if clips:
        refresh(clips[0].folder.parent)
    with closing(Captioner(config.model_copy(update={"caption_requests": requests})).captions(clips)) as replies:
        yield from islice(chain(replies, repeat(None)), len(clips))


def _ask_model(rows: Sequence[tuple[Clip, Row]], config: CaptionsConfig, team: Team) -> None:
    requests = per_host(team.places, config.caption_requests)
    replies = team.map("Captioning", partial(_replies, config), [clip for clip, _ in rows], workers=requests)
    answered = failed = 0
    for reply, (clip, row) in zip(replies, rows, strict=True):
        if reply is None:
            continue
        answered += 1
        if isinstance(reply, str):
            row.update(text=reply, caption_source=f"{FROM_MODEL}{config.caption_model}")
        elif (failed := failed + 1) <= _NAMED:
            log.warning("The model gave no caption for %s: %s.", printable(clip.label), reply)
    if answered < len(rows):
        log.warning("%s keeps failing, so %d more clips were not sent.", config.caption_url, len(rows) - answered)
    if missing := failed + len(rows) - answered:
        log.warning(
            "The model gave no caption for %d of %d clips. The next run asks only for those.", missing, len(rows)
        )


def _from_file(encoding: str | None, path: Path) -> str | PassedOver:
    try:
        return _read_caption(path, encoding)
    except UnknownEncoding:
        raise  # the caption is there, and no other should take its place
    except UserError as error:
        return PassedOver(path, "unreadable caption", error.message.rstrip("."))


def fill_captions(
    rows: Sequence[tuple[Clip, Row]], config: CaptionsConfig, encoding: str | None, team: Team
) -> list[PassedOver]:
    """Fill the rows, and return the caption files that are of no use."""
    files = list(dict.fromkeys(clip.footage.caption_file for clip, _ in rows if clip.footage.caption_file))
    read = team.each("Reading the captions", partial(_from_file, encoding), files)
    texts: dict[Path | None, str] = {
        path: text for path, text in zip(files, read, strict=True) if isinstance(text, str)
    }
    for_model = []
    for clip, row in rows:
        if text := texts.get(clip.footage.caption_file) or _listed_caption(clip):
            row.update(text=text, caption_source="file")
        elif config.caption:
            row.update(text=config.caption, caption_source="option")
        elif config.caption_url:
            for_model.append((clip, row))
    if for_model:
        _ask_model(for_model, config, team)
    return [problem for problem in read if isinstance(problem, PassedOver)]
