"""Reads a table of clips, in any of its forms, into columns."""

import logging
import os
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import chain, islice, product
from pathlib import Path
from typing import Any

import numpy as np

from mindone_opensora.base.addresses import is_address, without_credentials
from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.base.places import Place, Stored, as_place, is_file, is_folder, names_in, real_path, relative_name
from mindone_opensora.base.stored_files import local_copy
from mindone_opensora.config import dataset_files
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.columns import (
    DETAILS,
    DIRECTIONS,
    FAULT,
    RANGES,
    UNDIRECTED,
    USUAL,
    Details,
    Directions,
    MissingColumn,
    Row,
    Wanted,
    find_columns,
    has_paths,
    mention_unread,
    parse_cut,
    parse_details,
    parse_directions,
)
from mindone_opensora.data.delimited import delimited_rows
from mindone_opensora.data.folders import MEDIA_SUFFIX, find_clips, is_of_kind, read_captions
from mindone_opensora.data.json_records import JSON_SUFFIXES, json_records
from mindone_opensora.data.locations import Bounds
from mindone_opensora.data.locations import locate as locate
from mindone_opensora.data.records import Rows, record_rows, renamed_files
from mindone_opensora.data.shards import Shards, named_shards, names_shards, shard_rows
from mindone_opensora.data.text_files import MAX_CAPTION_LENGTH, filled_lines, printable, read_caption
from mindone_opensora.data.variants import caption_variants
from mindone_opensora.media.excerpt import ClipFile, Cut, Excerpt

logger = logging.getLogger(__name__)

MAX_ROWS = 50_000_000
_PROMPT_LISTS = ("prompts.txt", "prompt.txt")
_CLIP_LISTS = ("videos.txt", "images.txt")


@dataclass(frozen=True)
class Table:
    root: Place
    names: list[str]  # as written
    captions: list[str]
    sizes: np.ndarray  # int32 [rows, 3]: frames, height and width, or 0 where unknown
    has_captions: bool
    cuts: dict[int, Cut] = field(default_factory=dict)  # of the rows that take a part of their file
    details: dict[int, Details] = field(default_factory=dict)
    directions: dict[int, Directions] = field(default_factory=dict)
    faults: dict[int, str] = field(default_factory=dict)  # of the rows whose files must not be opened

    def all_captions(self) -> Iterator[tuple[int, str]]:
        """Yield each with its row."""
        yield from enumerate(self.captions)
        yield from ((row, text) for row, each in self.details.items() for text in each.further_captions)

    def label(self, row: int) -> str:
        return labelled(self.names[row], self.cuts.get(row))


def labelled(name: str, cut: Cut | None) -> str:
    return f"{name} [{cut}]" if cut else name


def clip_file(path: Stored, cut: Cut | None) -> ClipFile:
    return Excerpt(path, cut) if cut else path


@lru_cache(1 << 14)  # a large table repeats the same few numbers
def _size(cell: str) -> int:
    """A plain whole number, or else 0: the file knows better what `1.080` or `n/a` stands for."""
    cell = cell.removesuffix(".0")
    return int(cell) if cell.isdecimal() and len(cell) < 10 else 0


def _mapped_records(mapping: dict[str, Any], folder: Place, wanted: Wanted) -> list[dict[str, Any]] | None:
    """A row for each caption of an object from files' names to captions. None for any other object."""
    files = {key: [key] for key in mapping if MEDIA_SUFFIX.fullmatch(Path(key).suffix)}
    if not files and not has_paths(list(mapping), wanted):  # sd-scripts may leave out the suffixes
        for name in sorted(names_in(folder)):
            if MEDIA_SUFFIX.fullmatch(Path(name).suffix) and Path(name).stem in mapping:
                files.setdefault(Path(name).stem, []).append(name)
    if not files:
        return None
    records = []
    for key, value in mapping.items():
        for name, entry in product(files.get(key, [key]), (value or [""]) if isinstance(value, list) else [value]):
            cells = entry if isinstance(entry, dict) else {wanted.caption_column or "caption": entry}
            records.append(cells | {wanted.video_column or "path": name})
    return records


def _json_rows(path: Place, wanted: Wanted, encoding: str | None) -> Rows:
    records = json_records(path, encoding)
    head = list(islice(records, 2))
    if len(head) == 1 and isinstance(head[0][1], dict) and (mapped := _mapped_records(head[0][1], path.parent, wanted)):
        head = list(enumerate(mapped, 1))
    yield from record_rows(chain(head, records), wanted, path)


def _parquet_records(path: Place, wanted: Wanted) -> Iterator[tuple[int, Any]]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise UserError(f"Reading {path} needs pyarrow ({error}).", "Install the `parquet` extra.") from None
    try:
        with local_copy(path) as copy, copy.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file)
            header = table.schema_arrow.names
            columns = find_columns(header, wanted, str(path))
            mention_unread(columns.unread, path)
            positions = (columns.path, columns.caption, *columns.sizes, *columns.extras.values())
            used = [header[position] for position in positions if position is not None]
            yield from enumerate((row for batch in table.iter_batches(columns=used) for row in batch.to_pylist()), 1)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path} cannot be read as Parquet ({error}).", "Restore or export it again.") from error


def _list_rows(clip_list: Place, encoding: str | None, prompt_list: Place | None = None) -> Rows:
    """The rows of two lists: line n of the prompts belongs to line n of the clips."""
    names = filled_lines(clip_list, encoding)
    prompt_list = prompt_list or _first_file(clip_list.parent, _PROMPT_LISTS)
    captions = filled_lines(prompt_list, encoding) if prompt_list else None
    if captions is not None and len(captions) != len(names):
        raise UserError(
            f"{clip_list} lists {len(names)} clips, but {prompt_list} has {len(captions)} prompts.",
            "Give each clip exactly one line in both files.",
        )
    if clip_list.name == "videos.txt" and (clip_list.parent / "images.txt").exists():
        logger.info("Taking the clips from videos.txt; images.txt is read only if image_column names it.")
    for number, name in enumerate(names):
        yield number + 1, Row(name, captions[number] if captions else None)


def _folder_rows(folder: Place, wanted: Wanted, encoding: str | None) -> Rows:
    """Yield the rows of the folder's tables, and then the clips that none of them lists. A .txt goes before a table."""
    folder = folder if isinstance(folder, Path) else folder.listed()
    found, tables, shards = find_clips(folder, wanted)
    if shards and not (found or tables):
        yield from shard_rows(Shards(folder.resolve(), shards), wanted, encoding)
        return
    if shards:
        logger.warning("%s has clips or a table, so its tar files are not read as shards.", printable(str(folder)))
    own = read_captions(folder, found, encoding)
    number, listed, details, beside_clips = 0, set(), {}, set[str]()
    for table in (table for table in tables if _lists_clips(table, wanted, encoding)):
        logger.info("Taking the captions from %s", printable(str(table)))
        overruled: dict[str, None] = {}
        asked, within = wanted._replace(captions=wanted.captions and not own), partial(_within, folder, table)
        for number, row in _rows(table, asked, encoding):
            name, (extras, files) = within(row.path), renamed_files(row.extras, within, f"Row {number} of {table}")
            beside_clips |= files
            if "/" in name and not wanted.subfolders:
                continue
            if not own.get(name):
                listed.add(name)
                yield number, row._replace(path=name, extras=extras)
                continue
            details[name] = {label: extras[label] for label, _ in (*DETAILS, *DIRECTIONS) if label in extras}
            if row.caption and row.caption != own[name]:
                overruled[printable(name)] = None
        if overruled:
            names = listing(list(overruled))
            logger.warning("%s has other captions for %s; their .txt files are used.", printable(str(table)), names)
    for later, name in enumerate(sorted(found.keys() - listed - (beside_clips - own.keys())), number + 1):
        yield later, Row(name, own.get(name), extras=details.get(name, {}))


def _within(folder: Place, table: Place, name: str) -> str:
    """Turn a path that starts from a table into one that starts from the folder."""
    if not name or is_address(name):
        return name.removeprefix(f"{folder}/")
    return os.path.normpath(os.path.join(relative_name(table.parent, folder), name.replace("\\", "/")))


def _lists_clips(table: Place, wanted: Wanted, encoding: str | None) -> bool:
    try:
        return bool(next(_rows(table, wanted._replace(captions=False), encoding), None))
    except MissingColumn as error:
        logger.warning("%s So it is not read.", error.message)
        return False


def _first_file(folder: Place, names: Iterable[str]) -> Place | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _rows(path: Place, wanted: Wanted, encoding: str | None) -> Rows:
    is_dir = path.is_dir()
    if is_dir or path.name in _PROMPT_LISTS:
        clip_list = _first_file(path if is_dir else path.parent, _CLIP_LISTS)
        if clip_list:
            return _list_rows(clip_list, encoding)
    if is_dir:
        return (each for each in _folder_rows(path, wanted, encoding) if is_of_kind(each[1].path, wanted.media))
    if MEDIA_SUFFIX.fullmatch(path.suffix):
        text = _first_file(path.parent, (name + wanted.caption_extension for name in (path.name, path.stem)))
        return iter([(1, Row(path.name, read_caption(text, encoding) if text else None))])
    if path.name in _CLIP_LISTS:
        return _list_rows(path, encoding)
    if path.suffix.lower() in (".parquet", ".pq"):
        return record_rows(_parquet_records(path, wanted), wanted, path)
    if path.suffix.lower() in dataset_files.SUFFIXES:
        raise UserError(f"{path} is no table of clips.", "If it lists datasets, give it as --dataset_config.")
    if path.suffix.lower() in JSON_SUFFIXES:
        return _json_rows(path, wanted, encoding)
    return delimited_rows(path, wanted, encoding)


def table_exists(csv_path: str) -> bool:
    path = as_place(csv_path)
    if names_shards(path):
        root, names = named_shards(path)
        return bool(names) and is_file(root / names[0])
    return is_file(path) or is_folder(path)


def _root(path: Place, config: DataConfig) -> Place:
    if not (is_file(path) or is_folder(path)):
        raise UserError(f"The table {printable(str(path))} does not exist, or is no regular file.", "Check its path.")
    if not config.video_folder:
        return (path if path.is_dir() else path.parent).resolve()
    if not is_folder(root := as_place(config.video_folder)):
        raise UserError(f"video_folder {printable(str(root))} is not a folder.", "Check its path.")
    return root.resolve()


def read_table(config: DataConfig, need_captions: bool = True, with_details: bool = True) -> Table:
    """The details are what only training reads: repeats, weights, loss masks and controls."""
    if not config.csv_path:
        raise UserError("No table of clips is given.", "Set csv_path.")
    path = as_place(config.csv_path)
    shards = named_shards(path) if names_shards(path) else None
    if shards and config.video_folder:
        raise UserError(f"The shards {path} hold their clips, and video_folder names another place.", "Unset it.")
    root = shards.root if shards else _root(path, config)
    details_read = (*DETAILS, *(DIRECTIONS if config.use_controls else ())) if config.data_rules > 2 else ()
    beside_clips = (config.loss_mask_folder, config.loss_mask_path, config.control_folder)
    wanted = Wanted(
        captions=need_captions and not config.keep_uncaptioned,
        video_column=config.video_column,
        caption_column=config.caption_column,
        extras=(*(RANGES if config.use_ranges else ()), *(details_read if with_details else ())),
        data_rules=config.data_rules,
        caption_extension=config.caption_extension,
        media=config.media,
        subfolders=config.subfolders,
        masks=tuple(real_path(as_place(each)) for each in beside_clips if each),
    )
    names: list[str] = []
    cuts: dict[int, Cut] = {}
    details: dict[int, Details] = {}
    directions: dict[int, Directions] = {}
    captions, sizes, has_captions = [], array("i"), config.keep_uncaptioned
    prompts, encoding = config.prompt_list, config.table_encoding
    if shards:
        rows = shard_rows(shards, wanted, encoding)
    else:
        rows = _list_rows(path, encoding, prompts) if prompts else _rows(path, wanted, encoding)
    bounds, faults = Bounds(root, path), {}
    for number, (name, caption, size, extras, further) in rows:
        if (length := max(map(len, [caption or "", *further]))) > MAX_CAPTION_LENGTH:
            raise UserError(
                f"The caption in row {number} of {path} has {length:,} characters.",
                f"The limit is {MAX_CAPTION_LENGTH:,}. Shorten it, or look for a quote that is not closed.",
            )
        if len(names) == MAX_ROWS:
            raise UserError(f"{path} has more than {MAX_ROWS:,} rows.", "Split it.")
        try:
            if extras and (cut := parse_cut(extras)):
                cuts[len(names)] = cut
        except ValueError as error:
            remedy = "Correct it, or set use_ranges to False to take whole files."
            raise UserError(f"Row {number} of {path} cannot be used: {error}.", remedy) from None
        try:
            first, *further = caption_variants([caption or "", *further], config)
            if (extras or further) and (own := parse_details(extras, further)) != USUAL:
                details[len(names)] = own
            if extras and (files := parse_directions(extras)) != UNDIRECTED:
                directions[len(names)] = files
        except ValueError as error:
            raise UserError(
                f"Row {number} of {path} cannot be used: {error}.",
                "Correct it, or rename a column that means something else.",
            ) from None
        has_captions = has_captions or caption is not None
        row = len(names)
        if fault := extras.get(FAULT) or bounds.fault(name, details.get(row), directions.get(row)):
            faults[row], name = fault, without_credentials(name)
            details.pop(row, None)
            directions.pop(row, None)
        names.append(name)
        captions.append(first)
        sizes.extend(map(_size, size))
    if need_captions and names and not has_captions:
        key = repr(config.caption_column) if config.caption_column else "`text` or `caption`"
        remedy = f"Add a {key} key, a prompts.txt, or a .txt beside each clip, or name their key in caption_column."
        raise UserError(f"{path} has no captions.", remedy)
    if cuts and (config.text_embed_folder or config.vae_latent_folder):
        raise UserError(
            f"{path} gives parts of files, and the old port's .npz files are of whole ones.",
            "Use cache_folder, or set use_ranges to False.",
        )
    if (config.text_embed_folder and any(each.further_captions for each in details.values())) or (
        config.vae_latent_folder and any(each.mask for each in details.values())
    ):
        raise UserError(
            f"{path} has loss masks or several captions, which the old port's .npz files lack.", "Use cache_folder."
        )
    by_row = np.array(sizes, np.int32).reshape(-1, 3)
    return Table(root, names, captions, by_row, has_captions, cuts, details, directions, faults)
