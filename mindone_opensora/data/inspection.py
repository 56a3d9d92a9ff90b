"""Looks at the files of a run's tables, and keeps the clips that can be used."""

import logging
import os
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from tqdm import tqdm

from mindone_opensora.base.addresses import is_remote
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import user_cache_folder, value_digest
from mindone_opensora.base.places import Place
from mindone_opensora.base.stored_files import stamps_of
from mindone_opensora.base.waiting import SLOW_BAR, doing
from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.datasets import PLACES
from mindone_opensora.data.columns import MissingColumn
from mindone_opensora.data.dataset import Companion, Dataset, Part
from mindone_opensora.data.locations import stored_file
from mindone_opensora.data.memo import FileMemo
from mindone_opensora.data.old_caches import OldLatents, in_old_files
from mindone_opensora.data.table import Table, clip_file, read_table
from mindone_opensora.data.text_files import printable
from mindone_opensora.data.trigger import has_placeholder
from mindone_opensora.data.workers import WorkerPool, in_order
from mindone_opensora.media.excerpt import ClipFile
from mindone_opensora.media.source import MAX_FRAMES, MAX_PIXELS, BadClip
from mindone_opensora.media.video import corrections_to, probe_clip, remarks_on

logger = logging.getLogger(__name__)

_NO_CAPTION = "it has no caption"
_PLACEHOLDER = "its caption has [trigger], and trigger_word is not set"
PROBE_VERSION = 3
UNREAD_CAPTION = "its caption is not read"

CaptionFault = Callable[[str], str | None]
_Cell = TypeVar("_Cell")


def look_at_files(
    table: Table, rows: list[int], config: DataConfig, state_folder: Path | None, look: Callable, *arguments: Any
) -> Iterator[tuple[int, Any]]:
    """Yield the list that `look` gives for each row's file, or the reason why it gives none."""
    subject = value_digest([str(table.root), look.__name__, *arguments])[:16]
    journal = (state_folder or user_cache_folder()) / f"probes-v{PROBE_VERSION}-{subject}.jsonl"
    names = [table.names[row] for row in rows]
    with FileMemo(journal, names) as memo, WorkerPool(config.num_parallel_workers, config.decode_timeout) as pool:
        unknown: dict[tuple[ClipFile, str | None], list[int]] = {}
        paths = [stored_file(table.root, name) for name in names]
        for row, path, when in zip(rows, paths, stamps_of(paths), strict=True):
            file = clip_file(path, table.cuts.get(row))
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
    found = look_at_files(table, rows, config, None, remarks_on)
    return {row: remarks for row, remarks in found if remarks and isinstance(remarks, list)}


def file_corrections(dataset: Dataset, clips: list[int], config: DataConfig, folder: Path) -> dict[int, list[str]]:
    """Return what is done to the pixels of those clips whose files need more than decoding."""
    whole_files = Table(dataset.root, dataset.names, dataset.captions, dataset.sizes, has_captions=True)
    found = look_at_files(whole_files, clips, config, folder, corrections_to)
    return {clip: corrections for clip, corrections in found if corrections and isinstance(corrections, list)}


def _probe_old_latents(table: Table, rows: list[int], config: DataConfig) -> Iterator[tuple[int, list[int] | str]]:
    latents = OldLatents(table.names, config)
    for row in rows:
        try:
            yield row, latents.size(row)
        except BadClip as error:
            yield row, error.reason


def rates_of(config: DataConfig) -> tuple[float | None, ...]:
    """The last arguments of `probe_clip`. They name its remembered results, so one that is unset is left out."""
    return (config.target_fps, config.source_fps) if config.source_fps else (config.target_fps,)


def inspect_table(
    table: Table, config: DataConfig, need_captions: bool, state_folder: Path | None = None, every_frame: bool = False
) -> tuple[np.ndarray, dict[int, str]]:
    """The size of every row, and the reason against each row that cannot be used."""
    sizes = table.sizes.copy()
    reasons = {row: "the row has no path" for row, name in enumerate(table.names) if not name} | table.faults
    pixels = sizes[:, 1].astype(np.int64) * sizes[:, 2]
    doubtful = (sizes == 0).any(axis=1) | (pixels > MAX_PIXELS) | (sizes[:, 0] > MAX_FRAMES)
    doubtful[list(table.cuts)] = True  # their sizes may be those of the whole file
    if every_frame or config.filter_data or in_old_files(config, "latent") or config.target_fps or config.source_fps:
        doubtful[:] = True
    rows = [row for row in np.flatnonzero(doubtful).tolist() if row not in reasons]
    if rows:
        if in_old_files(config, "latent"):
            facts = _probe_old_latents(table, rows, config)
        else:
            # Training plans from what PyAV finds; only a scan also tries the chosen decoder.
            how = (every_frame, config.video_backend if every_frame else "av", *rates_of(config))
            facts = look_at_files(table, rows, config, state_folder, probe_clip, *how)
        for row, fact in facts:
            if isinstance(fact, str):
                reasons[row], sizes[row] = fact, 0
            else:
                sizes[row] = fact
    if need_captions and not config.keep_uncaptioned:
        reasons = {row: _NO_CAPTION for row, text in enumerate(table.captions) if not text} | reasons
    if need_captions and config.data_rules > 1:
        reasons = {row: _PLACEHOLDER for row, text in table.all_captions() if has_placeholder(text)} | reasons
    return sizes, dict(sorted(reasons.items()))


def with_caption_faults(table: Table, reasons: dict[int, str], fault_of: CaptionFault | None) -> dict[int, str]:
    if fault_of is None:
        return reasons
    faults = {row: f"{UNREAD_CAPTION}: {why}" for row, text in table.all_captions() if (why := fault_of(text))}
    return dict(sorted((faults | reasons).items()))


def usable_clips(table: Table, sizes: np.ndarray, reasons: dict[int, str]) -> Dataset:
    names, captions = table.names, table.captions
    if reasons:
        names, captions = ([cell for row, cell in enumerate(c) if row not in reasons] for c in (names, captions))
        sizes = np.delete(sizes, list(reasons), axis=0)
    left_out = sorted(reasons)

    def by_clip(by_row: dict[int, _Cell]) -> dict[int, _Cell]:
        return {row - bisect_left(left_out, row): each for row, each in by_row.items() if row not in reasons}

    cuts, details, directions = by_clip(table.cuts), by_clip(table.details), by_clip(table.directions)
    rejected = [(table.label(row), why) for row, why in reasons.items()]
    rows = np.delete(np.arange(len(table.names), dtype=np.int32), left_out)
    return Dataset(table.root, names, captions, sizes, rejected, cuts, rows, details=details, directions=directions)


def _from_root(name: str, own_root: Place, root: Place) -> str:
    """The name by which a dataset's file is found from the root that all datasets share."""
    if not name or is_remote(name):
        return name
    if isinstance(own_root, Path) and isinstance(root, Path):
        return os.path.join(own_root.relative_to(root), name).removeprefix("./")
    return name if own_root == root else os.path.join(str(own_root), name)


def part_settings(options: DataConfig, entry: dict[str, Any]) -> str:
    return value_digest(options.model_dump(mode="json", include=entry.keys() - PLACES))


def joined(datasets: Sequence[Dataset], config: DataConfig) -> Dataset:
    """Make one of a run's datasets. They are in the order of `each_dataset`."""
    if not config.datasets:
        return datasets[0]
    buckets = [each.root for each in datasets if not isinstance(each.root, Path)]
    root = buckets[0] if buckets else Path(os.path.commonpath([str(each.root) for each in datasets]))
    whole = Dataset(root, [], [], np.concatenate([each.sizes for each in datasets]))
    parts = []
    for own, options, entry in zip(datasets, config.each_dataset(), config.datasets, strict=True):
        first, rename = len(whole), partial(_from_root, own_root=own.root, root=root)
        whole.names.extend(map(rename, own.names))
        whole.captions.extend(own.captions)
        whole.cuts.update({first + clip: cut for clip, cut in own.cuts.items()})
        whole.details.update(
            {first + clip: each._replace(mask=rename(each.mask)) for clip, each in own.details.items()}
        )
        whole.directions.update({first + clip: each.renamed(rename) for clip, each in own.directions.items()})
        rejected = [(rename(name), reason) for name, reason in own.rejected]
        whole.rejected.extend(rejected)
        parts.append(Part(options, range(first, len(whole)), rejected, part_settings(options, entry)))
    return replace(whole, rows=np.concatenate([each.rows for each in datasets]), parts=tuple(parts))


def companion_in_column(dataset: Dataset, config: DataConfig, column: str) -> Companion:
    """Return the files that a column of the table names. They take the ranges and the windows of their clips."""
    names: list[str] = []
    for own, clips, *_ in dataset.parts_under(config):
        try:
            table = read_table(own.model_copy(update={"video_column": column}), need_captions=False)
        except MissingColumn as error:
            raise UserError(error.message, f"This model needs a file for each clip in the column {column}.") from None
        for row in (row for row in dataset.rows[clips.start : clips.stop].tolist() if row in table.faults):
            raise UserError(
                f"In {own.csv_path}, the {column} {table.names[row]!r} cannot be used: {table.faults[row]}.",
                "Correct it, or remove the row.",
            )
        names += [_from_root(table.names[dataset.rows[clip]], table.root, dataset.root) for clip in clips]
    files = replace(dataset, names=names)
    for clip, (name, when) in enumerate(zip(names, files.stamps(range(len(names))), strict=True)):
        if not (name and when):
            raise UserError(
                f"In {dataset.options_of(clip, config).csv_path}, the {column} of {printable(dataset.name(clip))} "
                f"is {name!r}, which is no file.",
                "Correct it, or remove the row.",
            )
    return Companion(files)


def _hidden_files(config: DataConfig) -> str:
    limits = [f"only {config.media}"] * (config.media != "all") + ["no subfolders"] * (not config.subfolders)
    return f" This dataset takes {' and '.join(limits)}." if limits else ""


def load_dataset(
    config: DataConfig,
    *,
    state_folder: Path | None = None,
    need_captions: bool = True,
    caption_fault: CaptionFault | None = None,
) -> Dataset:
    """Read the tables and probe the sizes that they lack. `state_folder` or the user's cache remembers those."""
    need_captions = need_captions and not in_old_files(config, "text")
    return joined(
        [_load_table(each, state_folder, need_captions, caption_fault) for each in config.each_dataset()], config
    )


def _load_table(
    config: DataConfig, state_folder: Path | None, need_captions: bool, caption_fault: CaptionFault | None
) -> Dataset:
    with doing(f"Reading {config.csv_path}"):
        table = read_table(config, need_captions)
    if not table.names:
        raise UserError(f"{config.csv_path} lists no clips.", "Add a row for each clip." + _hidden_files(config))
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
            remedy = "Give every clip a caption, name their column with caption_column, or set keep_uncaptioned."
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
