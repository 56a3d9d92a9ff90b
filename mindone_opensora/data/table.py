"""Reads a table of clips, in any of its forms, into columns."""

import json
import logging
import os
import re
import unicodedata
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.columns import Row, Wanted, find_columns
from mindone_opensora.data.delimited import delimited_rows
from mindone_opensora.data.text_files import MAX_CAPTION_LENGTH, filled_lines, printable, read_lines

logger = logging.getLogger(__name__)

MAX_ROWS = 50_000_000
MAX_JSON_BYTES = 1 << 30
_MEDIA_SUFFIX = re.compile(
    r"\.(mp4|m4v|mov|mkv|webm|avi|flv|wmv|mpe?g|ts|m2?ts|3gp|ogv|mxf|y4m|gif|a?png|jpe?g|webp|bmp|tiff?|avif)", re.I
)
_PROMPT_LISTS = ("prompts.txt", "prompt.txt")
_CLIP_LISTS = ("videos.txt", "images.txt")

Rows = Iterator[tuple[int, Row]]


@dataclass(frozen=True)
class Table:
    root: Path
    names: list[str]  # as written
    captions: list[str]
    sizes: np.ndarray  # int32 [rows, 3]: frames, height and width, or 0 where unknown
    has_captions: bool


def locate(root: Path, name: str) -> Path:
    """The file that a name means, which may have been written on Windows, or on macOS with decomposed accents."""
    slashed = name.replace("\\", "/")
    if slashed == name and name.isascii():
        return root / name
    spellings = (name, slashed, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed))
    # Names on disk are UTF-8 even under a locale that says otherwise.
    paths = [root / os.fsdecode(spelling.encode("utf-8", "surrogateescape")) for spelling in spellings]
    return next((path for path in paths if os.path.exists(path)), paths[1])


@lru_cache(1 << 14)  # a large table repeats the same few numbers
def _size(cell: str) -> int:
    """A plain whole number, or else 0: the file knows better what `1.080` or `n/a` stands for."""
    cell = cell.removesuffix(".0")
    return int(cell) if cell.isdecimal() and len(cell) < 10 else 0


def _record_rows(records: Iterable[tuple[int, Any]], wanted: Wanted, path: Path) -> Rows:
    layouts: dict[tuple[str, ...], list[int | None]] = {}
    for number, record in records:
        if not isinstance(record, dict):
            raise UserError(f"Row {number} of {path} is not an object.", 'Write {"path": "a.mp4", "text": "A cat."}.')
        keys, values = tuple(record), list(record.values())
        if keys not in layouts:
            layouts[keys] = find_columns(keys, wanted._replace(captions=False), f"Row {number} of {path}")
        cells = [None if position is None else values[position] for position in layouts[keys]]
        if isinstance(cells[1], list) and len(cells[1]) == 1:
            cells[1] = cells[1][0]
        if any(isinstance(cell, list | dict | bytes) for cell in cells[:2]):
            raise UserError(f"The path or caption in row {number} of {path} is not one text.", "Give each its own row.")
        name, caption, frames, height, width = ("" if cell is None else str(cell).strip() for cell in cells)
        if re.search(r"[\ud800-\udfff]", name + caption):
            raise UserError(f"Row {number} of {path} holds half of a Unicode escape pair.", "Correct the text.")
        yield number, (name, None if layouts[keys][1] is None else caption, frames, height, width)


def _parse_json(text: str, line: int, path: Path) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        where = line + getattr(error, "lineno", 1) - 1
        cause = getattr(error, "msg", "nested too deeply, or a huge number")
        raise UserError(f"Line {where} of {path} is not valid JSON ({cause}).", "Write one object per line.") from None


def _json_records(path: Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    numbered = enumerate(read_lines(path, encoding, longest=MAX_JSON_BYTES), 1)
    for number, line in numbered:
        if line.lstrip().startswith("["):
            if path.stat().st_size > MAX_JSON_BYTES:
                raise UserError(f"{path} is a JSON array of more than 1 GiB.", "Write one object per line instead.")
            yield from enumerate(_parse_json("".join(chain([line], (rest for _, rest in numbered))), number, path), 1)
        elif line.strip():
            yield number, _parse_json(line.rstrip(), number, path)


def _parquet_records(path: Path, wanted: Wanted) -> Iterator[tuple[int, Any]]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise UserError(f"Reading {path} needs pyarrow ({error}).", "Install the `parquet` extra.") from None
    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file)
            header = table.schema_arrow.names
            used = [header[position] for position in find_columns(header, wanted, str(path)) if position is not None]
            yield from enumerate((row for batch in table.iter_batches(columns=used) for row in batch.to_pylist()), 1)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path} cannot be read as Parquet ({error}).", "Restore or export it again.") from error


def _list_rows(clip_list: Path, encoding: str | None, prompt_list: Path | None = None) -> Rows:
    """The rows of two lists: line n of the prompts belongs to line n of the clips."""
    names = filled_lines(clip_list, encoding)
    prompt_list = prompt_list or _first_file(clip_list.parent, _PROMPT_LISTS)
    captions = filled_lines(prompt_list, encoding) if prompt_list else None
    if captions is not None and len(captions) != len(names):
        raise UserError(
            f"{clip_list} lists {len(names)} clips, but {prompt_list} has {len(captions)} prompts.",
            "Give each clip exactly one line in both files.",
        )
    if clip_list.name == "videos.txt" and clip_list.with_name("images.txt").exists():
        logger.info("Taking the clips from videos.txt; images.txt is read only if image_column names it.")
    for number, name in enumerate(names):
        yield number + 1, (name, captions[number] if captions else None, "", "", "")


def _folder_rows(folder: Path, encoding: str | None) -> Rows:
    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}.", "Check its permissions.")

    found, visited = [], set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        visited.add(os.path.realpath(parent))
        folders[:] = sorted(f for f in folders if f[0] != "." and os.path.realpath(Path(parent, f)) not in visited)
        texts = {name[:-4]: Path(parent, name) for name in files if name.lower().endswith(".txt")}
        for clip in (Path(parent, name) for name in files if name[0] != "."):
            if _MEDIA_SUFFIX.fullmatch(clip.suffix):
                found.append((clip.relative_to(folder).as_posix(), texts.get(clip.name) or texts.get(clip.stem)))
    for number, (name, text) in enumerate(sorted(found), 1):
        yield number, (name, "".join(read_lines(text, encoding)).strip() if text else None, "", "", "")


def _first_file(folder: Path, names: Iterable[str]) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _rows(path: Path, wanted: Wanted, encoding: str | None) -> Rows:
    if path.is_dir() or path.name in _PROMPT_LISTS:
        clip_list = _first_file(path if path.is_dir() else path.parent, _CLIP_LISTS)
        if clip_list:
            return _list_rows(clip_list, encoding)
    if path.is_dir():
        return _folder_rows(path, encoding)
    if path.name in _CLIP_LISTS:
        return _list_rows(path, encoding)
    if path.suffix.lower() in (".parquet", ".pq"):
        return _record_rows(_parquet_records(path, wanted), wanted, path)
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        return _record_rows(_json_records(path, encoding), wanted, path)
    return delimited_rows(path, wanted, encoding)


def read_table(config: DataConfig, need_captions: bool = True) -> Table:
    if not config.csv_path:
        raise UserError("No table of clips is given.", "Set csv_path.")
    path = Path(config.csv_path).expanduser()
    if not (os.path.isfile(path) or os.path.isdir(path)):
        raise UserError(f"The table {printable(str(path))} does not exist, or is no regular file.", "Check its path.")
    root = Path(config.video_folder or (path if path.is_dir() else path.parent)).expanduser()
    if not os.path.isdir(root):
        raise UserError(f"video_folder {printable(str(root))} is not a folder.", "Check its path.")
    wanted = Wanted(True, need_captions, config.video_column, config.caption_column)
    names: list[str] = []
    captions, sizes, has_captions = [], array("i"), False
    prompts, encoding = config.prompt_list, config.table_encoding
    rows = _list_rows(path, encoding, prompts) if prompts else _rows(path, wanted, encoding)
    for number, (name, caption, frames, height, width) in rows:
        if caption and len(caption) > MAX_CAPTION_LENGTH:
            raise UserError(
                f"The caption in row {number} of {path} has {len(caption):,} characters.",
                f"The limit is {MAX_CAPTION_LENGTH:,}. Shorten it, or look for a quote that is not closed.",
            )
        if len(names) == MAX_ROWS:
            raise UserError(f"{path} has more than {MAX_ROWS:,} rows.", "Split it.")
        has_captions = has_captions or caption is not None
        names.append(name)
        captions.append(caption or "")
        sizes.extend((_size(frames), _size(height), _size(width)))
    if need_captions and names and not has_captions:
        key = repr(config.caption_column) if config.caption_column else "`text` or `caption`"
        raise UserError(f"{path} has no captions.", f"Add a {key} key, a prompts.txt, or a .txt beside each clip.")
    return Table(root.resolve(), names, captions, np.array(sizes, np.int32).reshape(-1, 3), has_captions)
