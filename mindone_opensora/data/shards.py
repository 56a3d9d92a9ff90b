"""The rows of WebDataset's tar shards, in which the members `KEY.FIELD` make one sample."""

import fnmatch
import json
import logging
import math
import os
import posixpath
import re
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from braceexpand import braceexpand
from tqdm import tqdm

from mindone_opensora.base import remote
from mindone_opensora.base.addresses import without_credentials
from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.base.places import Place, as_place, is_folder, names_in, relative_name
from mindone_opensora.base.stored_files import file_stamp
from mindone_opensora.base.tar_index import UNPACK, Index, index_of
from mindone_opensora.base.waiting import SLOW_BAR
from mindone_opensora.data.columns import DETAILS, DIRECTIONS, FAULT, MissingColumn, Wanted, names_a_caption, plain_name
from mindone_opensora.data.folders import MEDIA_SUFFIX, is_of_kind
from mindone_opensora.data.records import Rows, record_rows, renamed_files
from mindone_opensora.data.text_files import InMemory, printable, read_caption

log = logging.getLogger(__name__)

MAX_SHARDS = 100_000
_PACKED = re.compile(r"\.(tgz|tar\.(gz|bz2|xz|zst))$", re.I)
_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)")
_BESIDE_A_CLIP = {name for _, names in (*DETAILS, *DIRECTIONS) for name in names}
_MEDIA_MEMBER = re.compile(rf"(?:^|/)[^./][^/]*(?:{MEDIA_SUFFIX.pattern})\Z", re.I)
_MOST_DOTS = 16
_CLIP = "the clip's member"  # a key that no sample's JSON has


class Shards(NamedTuple):
    root: Place
    names: list[str]


def names_shards(path: Place) -> bool:
    if _PACKED.search(path.name):
        raise UserError(f"{printable(str(path))} is compressed.", UNPACK)
    return bool(re.search(r"\.tar\}*$", path.name, re.I)) and not is_folder(path)


def _expanded(pattern: str) -> list[str]:
    try:
        # braceexpand lists the ranges before it yields anything, so these are counted first.
        counts = [[abs(int(b) - int(a)) + 1 for a, b in _RANGE.findall(part)] for part in pattern.split(",")]
        is_sane = all(math.prod(own) <= MAX_SHARDS for own in counts)
        names = list(islice(braceexpand(pattern, escape=False), MAX_SHARDS + 1)) if is_sane else []
    except ValueError:
        raise UserError(f"The braces of {printable(pattern)} do not match.", "Write part-{000..099}.tar.") from None
    if not 0 < len(names) <= MAX_SHARDS:
        raise UserError(f"{printable(pattern)} stands for more than {MAX_SHARDS:,} shards.", "Check its braces.")
    return names


def named_shards(pattern: Place) -> Shards:
    """Braces are expanded as in a shell, and so is a `*` in the last name."""
    shards: list[Place] = []
    is_literal = isinstance(pattern, Path) and os.path.isfile(pattern)
    for place in [pattern] if is_literal else map(as_place, _expanded(str(pattern))):
        place = place.parent.resolve() / place.name if isinstance(place, Path) and not is_literal else place
        if "*" in place.name and is_folder(place.parent):
            names = fnmatch.filter(names_in(place.parent), place.name)
            shards += [place.parent / name for name in sorted(names) if name[0] != "."] or [place]
        else:
            shards.append(place.absolute() if isinstance(place, Path) else place)
    root = shards[0].parent
    while root != root.parent and not all(str(shard).startswith(f"{root}/") for shard in shards):
        root = root.parent
    return Shards(root.resolve(), [relative_name(shard, root) for shard in shards])


def _captioned_key(name: str, index: Index, endings: tuple[str, ...]) -> str | None:
    for _ in range(_MOST_DOTS):
        for ending in endings:
            if name + ending in index.members:
                return name
        name, dot, field = name.rpartition(".")
        if not dot or "/" in field:
            break
    return None


def _samples(index: Index, endings: tuple[str, ...]) -> dict[str, dict[str, str]]:
    """Return each key's images and videos, by their fields. A key may have dots, if a text of that name shows it."""
    samples: dict[str, dict[str, str]] = {}
    for name in sorted(index.members):
        if not _MEDIA_MEMBER.search(name):
            continue
        stem, _, suffix = name.rpartition(".")
        key = _captioned_key(name, index, endings)
        if key is None:
            first, last = posixpath.splitext(stem)
            key = first if plain_name(last[1:]) in _BESIDE_A_CLIP else stem
        samples.setdefault(key, {})[name[len(key) + 1 :] or suffix] = name
    return samples


class _Reader:
    def __init__(self, root: Place, wanted: Wanted, encoding: str | None) -> None:
        self.root, self.wanted, self.encoding = root, wanted, encoding
        chosen = f".{wanted.caption_column}" if wanted.caption_column else None
        self.caption_ending = chosen or wanted.caption_extension
        self.endings = (self.caption_ending, ".txt", ".json")

    def index(self, name: str) -> Index:
        if not (stamp := file_stamp(shard := self.root / name)):
            raise UserError(f"The shard {printable(str(shard))} does not exist.", "Check the numbers in csv_path.")
        return index_of(shard, stamp, [self.caption_ending.lower()])

    def _text(self, shard: str, index: Index, name: str) -> InMemory | None:
        """Raise ValueError with the cause."""
        if name in index.members and name not in index.texts:
            why = index.members[name]
            raise ValueError(f"its {name} cannot be read: {why if isinstance(why, str) else 'it is over 1 MiB'}")
        text = index.texts.get(name)
        return None if text is None else InMemory(f"{self.root}/{shard}/{name}", text.encode("latin-1"))

    def _record(self, shard: str, index: Index, key: str) -> dict[str, Any]:
        """Return the sample's JSON, and the caption of its text file in place of that one's."""
        text, facts = (self._text(shard, index, key + ending) for ending in (self.caption_ending, ".json"))
        try:
            record = json.loads(facts.data) if facts else {}
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise ValueError(f"its {key}.json is not a JSON object")
        if text and (caption := read_caption(text, self.encoding)):
            record = {name: value for name, value in record.items() if not names_a_caption(name)}
            record[self.wanted.caption_column or "text"] = caption
        return record

    def _clip(self, fields: dict[str, str]) -> str:
        if column := self.wanted.video_column:
            return next((name for field, name in fields.items() if column in (field, field.rpartition(".")[0])), "")
        own = [name for field, name in fields.items() if plain_name(field.rpartition(".")[0]) not in _BESIDE_A_CLIP]
        own = [name for name in own if is_of_kind(name, self.wanted.media)]
        return (
            own[0] if len(own) == 1 else min(own, key=lambda name: (is_of_kind(name, "images"), len(name)), default="")
        )

    def records(self, shard: str, index: Index) -> Iterator[tuple[str, dict[str, Any], str | None]]:
        """Yield each sample's key and cells, and the reason against it."""
        if index.repeated:
            twice = listing([repr(name) for name in index.repeated], 3)
            log.warning("%s has %s more than once, and the last is used.", printable(shard), twice)
        for key, fields in _samples(index, self.endings).items():
            if not any(is_of_kind(name, self.wanted.media) for name in fields.values()):
                continue
            clip = self._clip(fields)
            fault = span if isinstance(span := index.members.get(clip), str) else None
            try:
                record = self._record(shard, index, key)
            except ValueError as error:
                record, fault = {}, fault or str(error)
            others = {field.rpartition(".")[0] or field: name for field, name in fields.items() if name != clip}
            yield key, record | others | {_CLIP: clip}, fault


def _within(shard: str, name: str) -> str:
    return name and f"{shard}/{name}"


def shard_rows(shards: Shards, wanted: Wanted, encoding: str | None) -> Rows:
    """A shard's samples come in the order of their names, as a folder's clips do."""
    reader, sources = _Reader(shards.root, wanted, encoding), deque[tuple[str, Index, str | None]]()

    def records() -> Iterator[tuple[str, dict[str, Any]]]:
        indexes = tqdm(remote.in_threads(reader.index, shards.names), "Listing shards", len(shards.names), **SLOW_BAR)
        for shard, index in zip(shards.names, indexes, strict=True):
            for key, record, fault in reader.records(shard, index):
                sources.append((shard, index, fault))
                yield printable(f"{shard}/{key}"), record

    has_clips = None
    for label, row in record_rows(records(), wanted._replace(video_column=_CLIP), shards.root):
        shard, index, fault = sources.popleft()
        extras, files = renamed_files(row.extras, partial(_within, shard), label) if row.extras else ({}, set())
        for name in sorted(file[len(shard) + 1 :] for file in files if file):
            if not isinstance(index.members.get(name), list):
                fault = fault or f"it names {without_credentials(name)}, which is no plain file of its shard"
        has_clips = has_clips or bool(row.path)
        yield label, row._replace(path=_within(shard, row.path), extras=extras | ({FAULT: fault} if fault else {}))
    if has_clips is False and wanted.video_column:
        raise MissingColumn(
            f"No sample in the shards of {shards.root} has a member KEY.{wanted.video_column}.",
            "In video_column, give what follows the key, as in mp4.",
        )
