"""The usable clips of a table, each with its caption and its true size."""

import hashlib
import json
import logging
import os
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import stamp, user_cache_folder, value_digest
from mindone_opensora.base.waiting import SLOW_BAR, doing
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.columns import MissingColumn
from mindone_opensora.data.memo import FileMemo
from mindone_opensora.data.old_caches import OldLatents, in_old_files
from mindone_opensora.data.table import Table, clip_file, labelled, locate, read_table
from mindone_opensora.data.text_files import printable
from mindone_opensora.data.trigger import has_placeholder
from mindone_opensora.data.windows import View, read_window
from mindone_opensora.data.workers import WorkerPool, in_order
from mindone_opensora.media.excerpt import ClipFile, Cut
from mindone_opensora.media.source import MAX_FRAMES, MAX_PIXELS, BadClip
from mindone_opensora.media.video import corrections_to, probe_clip, remarks_on

logger = logging.getLogger(__name__)

_NO_CAPTION = "it has no caption"
_PLACEHOLDER = "its caption has [trigger], and trigger_word is not set"
PROBE_VERSION = 3
_DIGEST_ROWS = 10_000
UNREAD_CAPTION = "its caption is not read"

CaptionFault = Callable[[str], str | None]


def _same_view(view: View) -> View:
    return view


class Companion(NamedTuple):
    """Files that are read with the clips, for a condition."""

    clips: "Dataset"  # with a row for each of them
    view_of: Callable[[View], View] = _same_view  # what to read, given the view of the clip
    is_cached: bool = True  # or else it is read in every step, even beside a cache


@dataclass(frozen=True)
class Dataset:
    root: Path
    names: list[str]
    captions: list[str]
    sizes: np.ndarray  # int32 [clips, 3]: frames, height, width
    rejected: list[tuple[str, str]] = field(default_factory=list)  # the name and reason of each row left out
    cuts: dict[int, Cut] = field(default_factory=dict)
    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))  # of the table, for each clip
    companions: dict[str, Companion] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.names)

    def name(self, clip: int) -> str:
        """Return the file's name, with its range if it has one."""
        return labelled(self.names[clip], self.cuts.get(clip))

    def caption(self, clip: int) -> str:
        return self.captions[clip]

    def path(self, clip: int) -> Path:
        return locate(self.root, self.names[clip])

    def file(self, clip: int) -> ClipFile:
        return clip_file(self.path(clip), self.cuts.get(clip))

    def read_companions(self, clip: int, view: View, pool: WorkerPool, cached: bool) -> dict[str, np.ndarray]:
        """Return the pixels of those whose encoding a cache holds, or of the others."""
        pixels = {}
        for name, (files, view_of, is_cached) in self.companions.items():
            if is_cached == cached:
                window = pool.submit(files.name(clip), read_window, files.file(clip), view_of(view)).result()
                if isinstance(window, BadClip):
                    raise BadClip(self.name(clip), f"its {name} {files.name(clip)} cannot be read: {window.reason}")
                pixels[name] = window.values
        return pixels

    @cached_property
    def digest(self) -> str:
        return self._digest_from(0)

    @cached_property
    def companion_digests(self) -> dict[str, str]:
        """Of the names of the cached ones. The others follow from options, which a resumed run compares."""
        return {name: each.clips.portable_digest for name, each in self.companions.items() if each.is_cached}

    @cached_property
    def portable_digest(self) -> str:
        """The digest without the folder with which all names begin, so that it outlasts a move of the clips."""
        folder_length = os.path.commonprefix(self.names).rfind("/") + 1  # noqa: RUF071
        return self._digest_from(folder_length) if folder_length else self.digest

    def _digest_from(self, first_character: int) -> str:
        digest = hashlib.sha256(self.sizes.astype("<i4").tobytes())
        for start in range(0, len(self), _DIGEST_ROWS):
            rows = slice(start, start + _DIGEST_ROWS)
            names = [name[first_character:] for name in self.names[rows]]
            digest.update(json.dumps([names, self.captions[rows]]).encode())
        if self.cuts:
            digest.update(json.dumps(self.cuts).encode())
        return digest.hexdigest()


def _look_at_files(
    table: Table, rows: list[int], config: DataConfig, state_folder: Path | None, look: Callable, *arguments: Any
) -> Iterator[tuple[int, Any]]:
    """Yield the list that `look` gives for each row's file, or the reason why it gives none."""
    subject = value_digest([str(table.root), look.__name__, *arguments])[:16]
    journal = (state_folder or user_cache_folder()) / f"probes-v{PROBE_VERSION}-{subject}.jsonl"
    names = [table.names[row] for row in rows]
    with FileMemo(journal, names) as memo, WorkerPool(config.num_parallel_workers, config.decode_timeout) as pool:
        unknown: dict[tuple[ClipFile, str | None], list[int]] = {}
        for row in rows:
            path = locate(table.root, table.names[row])
            file, when = clip_file(path, table.cuts.get(row)), stamp(path)
            if (remembered := memo.get(file, when)) is not None:
                yield row, remembered
            else:
                unknown.setdefault((file, when), []).append(row)
        results = in_order(
            unknown, lambda key: pool.submit(table.label(unknown[key][0]), look, key[0], *arguments), 16 * pool.size
        )
        for key, result in tqdm(results, "Checking files", len(unknown), unit="file", **SLOW_BAR):
            fact = result.reason if isinstance(result, BadClip) else list(result)
            if not isinstance(result, BadClip) or result.lasting:
                memo.put(key[0], key[1], fact)
            yield from ((row, fact) for row in unknown[key])


def file_remarks(table: Table, rows: list[int], config: DataConfig) -> dict[int, list[str]]:
    """Return what there is to say about how each of these rows is decoded."""
    found = _look_at_files(table, rows, config, None, remarks_on)
    return {row: remarks for row, remarks in found if remarks and isinstance(remarks, list)}


def file_corrections(dataset: Dataset, clips: list[int], config: DataConfig, folder: Path) -> dict[int, list[str]]:
    """Return what is done to the pixels of those clips whose files need more than decoding."""
    whole_files = Table(dataset.root, dataset.names, dataset.captions, dataset.sizes, has_captions=True)
    found = _look_at_files(whole_files, clips, config, folder, corrections_to)
    return {clip: corrections for clip, corrections in found if corrections and isinstance(corrections, list)}


def _probe_old_latents(table: Table, rows: list[int], config: DataConfig) -> Iterator[tuple[int, list[int] | str]]:
    latents = OldLatents(table.names, config)
    for row in rows:
        try:
            yield row, latents.size(row)
        except BadClip as error:
            yield row, error.reason


def inspect_table(
    table: Table, config: DataConfig, need_captions: bool, state_folder: Path | None = None, every_frame: bool = False
) -> tuple[np.ndarray, dict[int, str]]:
    """The size of every row, and the reason against each row that cannot be used."""
    sizes = table.sizes.copy()
    reasons = {row: "the row has no path" for row, name in enumerate(table.names) if not name}
    pixels = sizes[:, 1].astype(np.int64) * sizes[:, 2]
    doubtful = (sizes == 0).any(axis=1) | (pixels > MAX_PIXELS) | (sizes[:, 0] > MAX_FRAMES)
    doubtful[list(table.cuts)] = True  # their sizes may be those of the whole file
    if every_frame or config.filter_data or in_old_files(config, "latent") or config.target_fps:
        doubtful[:] = True
    rows = [row for row in np.flatnonzero(doubtful).tolist() if row not in reasons]
    if rows:
        if in_old_files(config, "latent"):
            facts = _probe_old_latents(table, rows, config)
        else:
            # Training plans from what PyAV finds; only a scan also tries the chosen decoder.
            how = (every_frame, config.video_backend if every_frame else "av", config.target_fps)
            facts = _look_at_files(table, rows, config, state_folder, probe_clip, *how)
        for row, fact in facts:
            if isinstance(fact, str):
                reasons[row], sizes[row] = fact, 0
            else:
                sizes[row] = fact
    if need_captions:
        reasons = {row: _NO_CAPTION for row, text in enumerate(table.captions) if not text} | reasons
    if need_captions and config.data_rules > 1:
        reasons = {row: _PLACEHOLDER for row, text in enumerate(table.captions) if has_placeholder(text)} | reasons
    return sizes, dict(sorted(reasons.items()))


def with_caption_faults(table: Table, reasons: dict[int, str], fault_of: CaptionFault | None) -> dict[int, str]:
    if fault_of is None:
        return reasons
    faults = {row: f"{UNREAD_CAPTION}: {why}" for row, text in enumerate(table.captions) if (why := fault_of(text))}
    return dict(sorted((faults | reasons).items()))


def usable_clips(table: Table, sizes: np.ndarray, reasons: dict[int, str]) -> Dataset:
    names, captions = table.names, table.captions
    if reasons:
        names, captions = ([cell for row, cell in enumerate(c) if row not in reasons] for c in (names, captions))
        sizes = np.delete(sizes, list(reasons), axis=0)
    left_out = sorted(reasons)
    cuts = {row - bisect_left(left_out, row): cut for row, cut in table.cuts.items() if row not in reasons}
    rejected, rows = (
        [(table.label(row), why) for row, why in reasons.items()],
        np.delete(np.arange(len(table.names)), left_out),
    )
    return Dataset(table.root, names, captions, sizes, rejected, cuts, rows.astype(np.int32))


def companion_in_column(dataset: Dataset, config: DataConfig, column: str) -> Companion:
    """Return the files that a column of the table names. They take the ranges and the windows of their clips."""
    try:
        cells = read_table(config.model_copy(update={"video_column": column}), need_captions=False).names
    except MissingColumn as error:
        raise UserError(error.message, f"This model needs a file for each clip in the column {column}.") from None
    files = replace(dataset, names=[cells[row] for row in dataset.rows])
    for clip, name in enumerate(files.names):
        if not name or not files.path(clip).exists():
            raise UserError(
                f"In {config.csv_path}, the {column} of {printable(dataset.name(clip))} is {name!r}, which is no file.",
                "Correct it, or remove the row.",
            )
    return Companion(files)


def load_dataset(
    config: DataConfig,
    *,
    state_folder: Path | None = None,
    need_captions: bool = True,
    caption_fault: CaptionFault | None = None,
) -> Dataset:
    """Read the table and probe the sizes that it lacks. They are remembered in `state_folder` or the user's cache."""
    need_captions = need_captions and not in_old_files(config, "text")
    with doing(f"Reading {config.csv_path}"):
        table = read_table(config, need_captions)
    if not table.names:
        raise UserError(f"{config.csv_path} lists no clips.", "Add a row for each clip.")
    sizes, reasons = inspect_table(table, config, need_captions, state_folder)
    for row in (row for row, reason in reasons.items() if reason == _PLACEHOLDER):
        raise UserError(
            f"The caption of {printable(table.label(row))} has [trigger], which marks the place of a trigger word.",
            "Name the word with --trigger_word.",
        )
    dataset = usable_clips(table, sizes, with_caption_faults(table, reasons, caption_fault))
    if not len(dataset):
        name, reason = dataset.rejected[0]
        if reason == _NO_CAPTION:
            remedy = "Give every clip a caption, or name the column that holds them with caption_column."
        elif reason.startswith(UNREAD_CAPTION):
            remedy = "Write the captions in English, or train a family whose text encoder is multilingual."
        else:
            remedy = f"Paths start from {table.root}, which video_folder changes."
        raise UserError(
            f"None of the {len(table.names)} clips in {config.csv_path} can be used; the first is {name!r}: {reason}.",
            f"{remedy} `scan` gives the reason for every row.",
        )
    for name, reason in dict.fromkeys(dataset.rejected):
        logger.warning("Leaving out %s: %s.", printable(name) or "a row", printable(reason))
    return dataset
