"""Writes the tables, and reads them back in whatever form an editor has saved them."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import write_text
from mindone_opensora.data.columns import RANGES, Wanted, find_extras, plain_name
from mindone_opensora.data.delimited import as_text, delimited_rows, from_text, read_header
from mindone_opensora.data.ranges import parse_cut
from mindone_opensora.data.table import locate
from mindone_opensora.media.excerpt import Cut, Moment
from mindone_opensora.preparation.footage import relative_name

TRAIN, VAL, DROPPED = "train.csv", "val.csv", "dropped.csv"
COLUMNS = ("path", "start", "end", "text", "crop", "caption_source")
DROPPED_COLUMNS = ("path", "start", "end", "reason", "score", "detail", "text")
TABLE = ""  # the key under which a row notes its table; no column has this name
SOURCE = " source"  # likewise for the name of its footage in the state
EDITED, FROM_MODEL = "edited", "model:"  # in caption_source

Row = dict[str, str]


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
    header, positions = read_header(table, wanted, encoding)
    known = {*positions[:2], *find_extras(header, wanted, str(table)).values()}
    others = tuple(
        (name, (plain_name(name),)) for at, name in enumerate(header) if at not in known and plain_name(name)
    )
    wanted = wanted._replace(extras=wanted.extras + others)
    for line, (name, text, *_, cells) in delimited_rows(table, wanted, encoding):
        if "caption_source" not in cells:  # by which the reader knows our tables
            text, cells = from_text(text or ""), {column: from_text(cell) for column, cell in cells.items()}
        path = name and table_path(locate(table.parent, name), table.parent)
        row = cells | {"path": path, "text": text or "", TABLE: table.name}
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
    write_text(table, text.getvalue().encode(errors="backslashreplace").decode())
