"""The usable clips of a run's tables, each with its caption and its true size."""

import hashlib
import json
import os
import shutil
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mindone_opensora.base.files import atomic_path, file_digest, value_digest
from mindone_opensora.base.places import Place, Stored
from mindone_opensora.base.stored_files import local_copy, stamp_of, stamps_of
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.columns import USUAL, Details, Directions
from mindone_opensora.data.locations import stored_file
from mindone_opensora.data.table import clip_file, labelled
from mindone_opensora.data.trigger import as_class
from mindone_opensora.data.windows import View, read_window
from mindone_opensora.data.workers import WorkerPool
from mindone_opensora.media.excerpt import ClipFile, Cut, Excerpt
from mindone_opensora.media.frame_folder import frame_files
from mindone_opensora.media.source import BadClip

_DIGEST_ROWS = 10_000


def _same_view(view: View) -> View:
    return view


class Companion(NamedTuple):
    """Files that are read with the clips, for a condition."""

    clips: "Dataset"  # with a row for each of them; one without a name stands for a white picture
    view_of: Callable[[View], View] = _same_view  # what to read, given the view of the clip
    is_cached: bool = True  # or else it is read in every step, even beside a cache
    is_optional: bool = False  # so that the condition is also told which rows have a file


def presence_of(companion: str) -> str:
    return f"has_{companion}"


def stacked(rows: Sequence[np.ndarray]) -> np.ndarray:
    """Join the rows of a batch. Those of different shapes become an array of arrays."""
    if len({row.shape for row in rows}) == 1:
        return np.stack(rows)
    return np.fromiter(rows, object, len(rows))


class Part(NamedTuple):
    """One of a run's datasets."""

    config: DataConfig
    clips: range
    rejected: list[tuple[str, str]]
    settings: str = ""  # a digest of its own options, other than its places


@dataclass(frozen=True)
class Dataset:
    root: Place
    names: list[str]  # from the root, or whole paths or addresses; `a.tar/b.mp4` is a member of a shard
    captions: list[str]
    sizes: np.ndarray  # int32 [clips, 3]: frames, height, width
    rejected: list[tuple[str, str]] = field(default_factory=list)  # the name and reason of each row left out
    cuts: dict[int, Cut] = field(default_factory=dict)
    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))  # of the table, for each clip
    companions: dict[str, Companion] = field(default_factory=dict)
    details: dict[int, Details] = field(default_factory=dict)
    parts: tuple[Part, ...] = ()  # if the config lists `datasets`
    directions: dict[int, Directions] = field(default_factory=dict)
    leaders: dict[int, str] = field(
        default_factory=dict
    )  # in a companion: the clips whose frames' times its files take

    def __len__(self) -> int:
        return len(self.names)

    def name(self, clip: int) -> str:
        """Return the file's name, with its range if it has one."""
        return labelled(self.names[clip], self.cuts.get(clip))

    def caption(self, clip: int) -> str:
        return self.captions[clip]

    def captions_of(self, clip: int) -> tuple[str, ...]:
        return self.captions[clip], *self.details.get(clip, USUAL).further_captions

    def parts_under(self, config: DataConfig) -> Sequence[Part]:
        return self.parts or [Part(config, range(len(self)), self.rejected)]

    def part_number(self, clip: int) -> int:
        return bisect_right(self.parts, clip, key=lambda part: part.clips.stop)

    def options_of(self, clip: int, config: DataConfig) -> DataConfig:
        return self.parts[self.part_number(clip)].config if self.parts else config

    def class_caption(self, clip: int, caption: str, config: DataConfig) -> str | None:
        """Return the caption under which a LoRA is held to its model, if it is for this clip."""
        own = self.options_of(clip, config)
        return (
            as_class(caption, own.trigger_word, own.class_word)
            if own.preservation_weight and own.trigger_word
            else None
        )

    def path(self, clip: int) -> Stored:
        return stored_file(self.root, self.names[clip])

    def local_path(self, name: str, folder: Path) -> Path:
        """Return a file for `sample`, which reads only plain ones. Any other is copied into the folder."""
        if isinstance(file := stored_file(self.root, name), Path):
            return file
        path = folder / "given" / f"{value_digest(name)[:16]}{Path(file.name).suffix}"
        with local_copy(file) as copy:
            if copy.is_dir():
                return Path(shutil.copytree(copy, path, dirs_exist_ok=True))
            with atomic_path(path) as temporary:
                shutil.copyfile(copy, temporary)
        return path

    def address(self, clip: int) -> str:
        return str(self.path(clip))

    def stamp(self, clip: int) -> str | None:
        """Return a text that changes with the bytes of the clip's file, or None if that is missing."""
        return stamp_of(self.path(clip))

    def stamps(self, clips: Sequence[int]) -> list[str | None]:
        """Return the stamps of many clips, with few requests to a server."""
        return stamps_of([self.path(clip) for clip in clips])

    def content_digest(self, clip: int) -> str | None:
        """Return the SHA-256 of the clip's file wherever it lies, or None if that cannot be read."""
        try:
            with local_copy(self.path(clip)) as path:
                if os.path.isdir(path):
                    return value_digest([file_digest(frame) for frame in frame_files(path)])
                return file_digest(path) if os.path.isfile(path) else None
        except OSError:
            return None

    def file(self, clip: int) -> ClipFile:
        if clip in self.leaders:
            return Excerpt(self.path(clip), self.cuts.get(clip, Cut()), stored_file(self.root, self.leaders[clip]))
        return clip_file(self.path(clip), self.cuts.get(clip))

    def read_companions(self, clip: int, view: View, pool: WorkerPool | None, cached: bool) -> dict[str, np.ndarray]:
        """Return the pixels of those whose encoding a cache holds, or of the others. Without a pool, read them here."""
        pixels = {}
        for name, (files, view_of, is_cached, is_optional) in self.companions.items():
            if is_cached != cached:
                continue
            if is_optional:
                pixels[presence_of(name)] = np.array(bool(files.names[clip]))
            if not files.names[clip]:
                pixels[name] = np.full((*view_of(view).shape, 3), 255, np.uint8)
                continue
            wanted = (files.file(clip), view_of(view))
            window = pool.submit(files.name(clip), read_window, *wanted).result() if pool else read_window(*wanted)
            if isinstance(window, BadClip):
                raise BadClip(self.name(clip), f"its {name} {files.name(clip)} cannot be read: {window.reason}")
            pixels[name] = window.values
        return pixels

    @cached_property
    def digest(self) -> str:
        return self._digest(is_portable=False)

    @cached_property
    def companion_digests(self) -> dict[str, str]:
        """Of the names of the cached ones. The others follow from options, which a resumed run compares."""
        return {name: each.clips.portable_digest for name, each in self.companions.items() if each.is_cached}

    @cached_property
    def portable_digest(self) -> str:
        """The digest without the folder with which all names begin, so that it outlasts a move of the clips."""
        return self._digest(is_portable=True)

    def _digest(self, is_portable: bool) -> str:
        digest = hashlib.sha256(self.sizes.astype("<i4").tobytes())
        for clips in [part.clips for part in self.parts] or [range(len(self))]:
            named = [name for name in self.names[clips.start : clips.stop] if name] if is_portable else []
            first_character = os.path.commonprefix(named).rfind("/") + 1  # noqa: RUF071
            for start in clips[::_DIGEST_ROWS]:
                rows = slice(start, min(start + _DIGEST_ROWS, clips.stop))
                names = [name[first_character:] for name in self.names[rows]]
                digest.update(json.dumps([names, self.captions[rows]]).encode())
        if self.details or self.parts:  # the masks count as companions
            details = {clip: each._replace(mask="") for clip, each in self.details.items()}
            digest.update(json.dumps([details, [part.settings for part in self.parts]]).encode())
        if self.cuts:
            digest.update(json.dumps(self.cuts).encode())
        return digest.hexdigest()
