"""Writes the tables, and reads them back in whatever form an editor has saved them."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import ftfy.bad_codecs  # noqa: F401  # registers Windows-1252 as Windows reads it, with all 256 bytes

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import write_text
from mindone_opensora.data.columns import RANGES, Wanted, parse_cut, plain_name
from mindone_opensora.data.delimited import as_text, delimited_rows, from_text, read_header
from mindone_opensora.data.table import locate
from mindone_opensora.media.excerpt import Cut, Moment
from mindone_opensora.preparation.footage import relative_name

_CODE_PAGES = (
    "gb18030",
    "gbk",
    "cp950",
    "cp932",
    "cp949",
    "cp874",
    "mac-roman",
    *(f"cp{n}" for n in range(1250, 1259)),
)
_FORMULA_ERROR = re.compile(r"#¿?[^\W\d]{2,12}[?!]|#DIV/0!|Err:\d{3}")
_WORD = re.compile(r'[^\s,;|"]+')
TRAIN, VAL, DROPPED = "train.csv", "val.csv", "dropped.csv"
COLUMNS = ("path", "start", "end", "text", "crop", "caption_source")
DROPPED_COLUMNS = ("path", "start", "end", "reason", "score", "detail", "text")
TABLE = ""  # the key under which a row notes its table; no column has this name
SOURCE = " source"  # likewise for the name of its footage in the state
EDITED, FROM_MODEL = "edited", "model:"  # in caption_source
Row = dict[str, str]


def is_formula_error(cell: str) -> bool:
    """As in #NAME?, in any language."""
    return bool(_FORMULA_ERROR.fullmatch(cell))


def garbled_forms(text: str) -> set[str]:
    """The text as it is saved in a code page that lacks some of its characters, or after it was opened in one."""
    if text.isascii():
        return set()
    lacking = {text.encode(page, "replace").decode(page) for page in _CODE_PAGES}
    return lacking | {text.encode().decode(page, "replace") for page in ("sloppy-windows-1252", *_CODE_PAGES)}


def _words_beyond_ascii(text: str) -> set[str]:
    return {word for word in _WORD.findall(text) if not word.isascii()}


def code_page_of(saved: bytes, written: Iterable[str]) -> str | None:
    """The one in which most words of the cells that were written come back, if they tell."""
    words = {word for cell in written for word in _words_beyond_ascii(cell)}
    telling = b"\n".join(line for line in saved.splitlines() if not line.isascii())
    readings = {telling.decode(page, "replace"): page for page in reversed(_CODE_PAGES)}
    scores = {page: len(words & _words_beyond_ascii(text)) for text, page in readings.items() if "\ufffd" not in text}
    best = [page for page, score in scores.items() if score == max(scores.values()) > 0]
    return best[0] if len(best) == 1 else None


def table_path(file: Path, output: Path) -> str:
    """Relative, so that footage and tables can move together. No spreadsheet takes it for a formula."""
    name = relative_name(file, output)
    return name if name[0].isalnum() or name[0] == "." else f"./{name}"


def seconds(time: float | None) -> str:
    return "" if time is None else f"{time:.4f}"


def cut_of(row: Row) -> Cut:
    return parse_cut({label: row[label] for label, _ in RANGES if label in row}) or Cut()


def row_key(row: Row) -> str:
    """The same for a row however its times are spelt."""

    def spelt(moment: Moment | None) -> str:
        return seconds(moment.seconds) if moment and moment.frames is None else str(moment or "")

    cut = cut_of(row)
    return f"{row[SOURCE]}|{spelt(cut.start)}|{spelt(cut.end)}"


def read_rows(table: Path, encoding: str | None) -> Iterator[Row]:
    """With every column, the user's own among them."""
    wanted = Wanted(extras=(*RANGES, ("caption_source", ("captionsource",))))
    header, columns = read_header(table, wanted, encoding)
    known = {columns.path, columns.caption, *columns.extras.values()}
    others = tuple(
        (name, (plain_name(name),)) for at, name in enumerate(header.names) if at not in known and plain_name(name)
    )
    wanted = wanted._replace(extras=wanted.extras + others)
    for line, (name, text, _, cells, _) in delimited_rows(table, wanted, encoding):
        if "caption_source" not in cells:  # by which the reader knows our tables
            text, cells = from_text(text or ""), {column: from_text(cell) for column, cell in cells.items()}
        path = name and table_path(locate(table.parent, name), table.parent)
        row = {**cells, "path": path, "text": text or "", TABLE: table.name}
        try:
            crop = cut_of(row).crop
        except ValueError as error:
            raise UserError(f"Line {line} of {table} cannot be read: {error}.", "Correct or delete it.") from None
        yield row | ({"crop": str(list(crop)) if crop else ""} if "crop" in row else {})


def _cell(column: str, value: str) -> str:
    is_number = column != "text" and re.fullmatch(r"-\d+([.,]\d+)?", value)  # in a column of the user's
    return value if is_number else as_text(value)


def write_rows(table: Path, columns: Iterable[str], rows: Sequence[Row]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(columns), extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows({column: _cell(column, value) for column, value in row.items()} for row in rows)
    write_text(table, text.getvalue())
