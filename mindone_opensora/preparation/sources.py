"""Knows footage by its content, so that its captions, edits and side of the split follow it under any name."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

from mindone_opensora.base.errors import listing
from mindone_opensora.base.files import value_digest
from mindone_opensora.data.text_files import printable
from mindone_opensora.preparation.analysis import STORE, Analysis, reply_file
from mindone_opensora.preparation.duplicates import HASH_BITS
from mindone_opensora.preparation.footage import Footage
from mindone_opensora.preparation.state import Source, State
from mindone_opensora.preparation.tables import table_path

log = logging.getLogger(__name__)

_ALIKE_BITS = 10
_ALIKE_SECONDS = 0.1


class Seen(NamedTuple):
    """A file that this run has decoded."""

    path: str  # as the tables name it
    content: str
    look: int
    seconds: float
    rate: float
    height: int
    width: int

    @classmethod
    def of(cls, footage: Footage, analysis: Analysis, output: Path) -> "Seen":
        look, seconds = analysis.look(0, len(analysis.frames)), float(analysis.frames["end"][-1])
        path = table_path(footage.path, output)
        return cls(path, footage.content, look, seconds, analysis.rate, analysis.height, analysis.width)


def _looks_alike(source: Source, seen: Seen) -> bool:
    """As a file does that was encoded again or given other tags. Flat pictures all have one hash, and prove nothing."""
    is_telling = seen.look.bit_count() > HASH_BITS // 4
    is_as_long = abs(source.seconds - seen.seconds) <= _ALIKE_SECONDS
    return is_telling and is_as_long and (source.look ^ seen.look).bit_count() <= _ALIKE_BITS


def _pair(state: State, files: Sequence[Seen]) -> dict[str, Seen]:
    """The file of each known source that is there."""
    found: dict[str, Seen] = {}
    free = {seen.path: seen for seen in files}

    def claim(names: list[str], key: Callable[[Source | Seen], Hashable], fits: Callable[[Source, Seen], bool]) -> None:
        waiting: dict[Hashable, list[Seen]] = defaultdict(list)
        for seen in reversed(free.values()):
            waiting[key(seen)].append(seen)
        for name in (name for name in names if name not in found):
            source = state.sources[name]
            candidates = waiting.get(key(source), [])
            for place in reversed(range(len(candidates))):
                if fits(source, candidates[place]):
                    found[name] = free.pop(candidates.pop(place).path)
                    break

    # Sources with rows choose first, so that a copy that was dropped as a duplicate can stand in for its original.
    used = state.used_sources()
    ordered = sorted(state.sources, key=lambda name: (state.sources[name].is_away, state.sources[name].path))
    for names in ([name for name in ordered if name in used], [name for name in ordered if name not in used]):
        claim(names, lambda each: each.path, lambda source, seen: source.content in (seen.content, None))
        claim(names, lambda each: each.content, lambda source, seen: True)
        claim(names, lambda each: os.path.splitext(each.path)[0], _looks_alike)
    return found


def _mention(message: str, paths: list[str]) -> None:
    if paths:
        log.warning(message, printable(listing(sorted(paths))))


def recognise(state: State, files: Sequence[Seen]) -> dict[str, Seen]:
    """Each file under the name of its source. Footage that is new becomes a source."""
    found, used = _pair(state, files), state.used_sources()
    gone = {each.path: name for name, each in state.sources.items() if not (name in found or each.is_away)}
    altered = {name for name, seen in found.items() if state.sources[name].content not in (seen.content, None)}
    paths = {seen.path for seen in files}
    _mention(
        "Other footage has taken the place of %s. The model's captions and your edits stay with the earlier footage.",
        [path for path in gone if path in paths and gone[path] in used],
    )
    _mention(
        "%s changed, and still looks the same. Your edits are kept, and a model's captions are dropped.",
        [found[name].path for name in altered & used],
    )
    _mention(
        "The rows of %s are left out until that footage is back. Its captions and its side of the split are kept.",
        [path for path in gone if path not in paths and gone[path] in used],
    )
    state.drop_model_captions(altered)
    paths -= {seen.path for seen in found.values()}
    for seen in (seen for seen in files if seen.path in paths):
        name = seen.path
        while name in state.sources:
            name += f"#{seen.content[:8]}"
        found[name], state.sources[name] = seen, Source(path=seen.path, is_away=True)
        if gone.get(seen.path) in state.held_out:  # it may well be another edit of the same scenes
            state.held_out[name] = state.held_out[gone[seen.path]]
    for name, seen in found.items():
        source = state.sources[name]
        source.content, source.look, source.seconds = seen.content, seen.look, seen.seconds
    return found


def settle(state: State, found: dict[str, Seen]) -> None:
    """Note the names under which the tables now know the sources."""
    used = state.used_sources()
    state.sources = {name: source for name, source in state.sources.items() if name in found or name in used}
    for name, source in state.sources.items():
        source.path, source.is_away = found[name].path if name in found else source.path, name not in found


def _first_format_scores(footage: Footage, output: Path, border_level: int) -> Path:
    status = footage.path.stat()
    return output / STORE / value_digest([1, footage.name, status.st_size, status.st_mtime_ns, border_level])[:24]


def adopt_first_format(state: State, files: Sequence[Footage], output: Path, border_level: int) -> None:
    """Take over the footage and the model's captions of a folder in format 1, which knew files by name, size and time.

    Scores that were stored for a file prove that it is the same, even if the footage's folder has been renamed.
    """
    unknown = [source for source in state.sources.values() if source.content is None]
    if not unknown:
        return
    paths = {table_path(footage.path, output) for footage in files}
    moved: dict[str, Source] = {}  # by each ending of the path; the shortest path wins
    for source in sorted((each for each in unknown if each.path not in paths), key=lambda each: -len(each.path)):
        parts = source.path.split("/")
        moved.update({"/".join(parts[first:]): source for first in range(len(parts))})
    for footage in (footage for footage in files if footage.path.is_file()):
        folder = _first_format_scores(footage, output, border_level)
        if footage.name in moved and folder.is_dir():
            moved[footage.name].content = footage.content
        for reply in folder.glob("*.txt"):
            target = reply_file(output / STORE, footage, reply.stem)
            target.parent.mkdir(exist_ok=True)
            reply.replace(target)
    state.save(output)  # before the old scores are removed
