"""Reads each file for its digest, unless it is as an earlier run has seen it."""

import os
import socket
import uuid
from collections.abc import Generator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from tqdm import tqdm

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import file_digest, stamp, value_digest
from mindone_opensora.base.waiting import SLOW_BAR
from mindone_opensora.data.memo import FileMemo
from mindone_opensora.data.text_files import printable
from mindone_opensora.preparation.footage import Footage, size_of
from mindone_opensora.preparation.team import Team

_DIGESTS = "digests.jsonl"
_DIGEST_LENGTH = 24
_OPENING_BYTES = 1 << 18  # take about as long to read as a file does to open
_SAMPLE = 100
_SAME_FOOTAGE = "Give every host the footage under the same path."


def _is_readable(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK)


def _require_readable(paths: Sequence[Path]) -> None:
    for path in (path for path in paths if not _is_readable(path)):
        raise UserError(f"The host {socket.gethostname()} cannot read {printable(str(path))}.", _SAME_FOOTAGE)


def _status(path: Path) -> tuple[str | None, int]:
    return stamp(path), size_of(path)


def _digest(path: Path) -> str | None:
    with suppress(OSError):  # the decoder says what is wrong
        return file_digest(path)[:_DIGEST_LENGTH] if os.path.isfile(path) else None
    return None


def _digests(output: Path, files: Sequence[tuple[Footage, str | None]], _: int) -> Generator[str | None, None, None]:
    """Each rank has a journal of its own, since appends from several hosts to one file overwrite each other."""
    with FileMemo(output / f".digests-{uuid.uuid4().hex}.jsonl", ()) as memo:
        for footage, when in tqdm(files, "Reading", unit="file", **SLOW_BAR):
            if content := _digest(footage.path):
                memo.put(footage.name, when, content)
            yield content


def _merge_journals(output: Path) -> None:
    for own in sorted(output.glob(f".digests-{'[0-9a-f]' * 32}.jsonl")):
        with (output / _DIGESTS).open("ab") as journal:
            journal.write(own.read_bytes())
        own.unlink()


def with_contents(files: Sequence[Footage], output: Path, team: Team) -> list[Footage]:
    paths = [footage.path for footage in files]
    if team.size > 1:  # a host without the footage would pass its whole share over as unreadable
        sample = list(filter(_is_readable, paths[:: len(paths) // _SAMPLE + 1]))
        team.each("Looking for the footage", _require_readable, [sample] * team.size)
    stamps, sizes = zip(*team.each("Looking for changes", _status, paths), strict=True)
    _merge_journals(output)  # of a job that was killed
    with FileMemo(output / _DIGESTS, ()) as memo:
        contents = [memo.get(footage.name, when) for footage, when in zip(files, stamps, strict=True)]
    new = [number for number, content in enumerate(contents) if not content]
    unread, weights = [(files[n], stamps[n]) for n in new], [sizes[n] + _OPENING_BYTES for n in new]
    for number, content in zip(new, team.map("Reading", partial(_digests, output), unread, weights), strict=True):
        if team.size > 1 and not content and _digest(paths[number]):
            raise UserError(f"Another host cannot read {printable(str(paths[number]))}.", _SAME_FOOTAGE)
        contents[number] = content or value_digest(files[number].name)[:_DIGEST_LENGTH]
    _merge_journals(output)
    return [footage._replace(content=content) for footage, content in zip(files, contents, strict=True)]
