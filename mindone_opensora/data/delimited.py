"""CSV as spreadsheets and people write it: any usual separator, titles above the header, blank rows."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from operator import itemgetter
from typing import NamedTuple

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.places import Place
from mindone_opensora.data.columns import Columns, MissingColumn, Row, Wanted, find_columns, mention_unread, plain_name
from mindone_opensora.data.text_files import printable, read_lines

logger = logging.getLogger(__name__)

_SEPARATORS = ",;\t|"
_HEADER_SEARCH_LINES = 100
_QUOTING = 'Put a caption that holds separators, quotes or line breaks in "quotes", and double the quotes inside it.'
_FORMULA = re.compile("'*[-+=@－＋＝＠]")  # with any apostrophes, so that adding one can always be undone


class Header(NamedTuple):
    line: int
    separator: str
    names: list[str]


def is_formula(cell: str) -> bool:
    return bool(_FORMULA.match(cell))


def as_text(cell: str) -> str:
    """The cell in a form that no spreadsheet takes for a formula."""
    return f"'{cell}" if is_formula(cell) else cell


def from_text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and is_formula(cell) else cell


def _find_header(path: Place, lines: list[str], wanted: Wanted) -> Header:
    candidates = []
    for number, line in enumerate(lines, 1):
        separator = max(_SEPARATORS, key=line.strip().count)
        names = [name.strip() for name in next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True))]
        if any(names):
            candidates.append(Header(number, separator, names))
    if not candidates:
        raise UserError(f"{path} is empty.", "Write a header such as `path,text` and a row for each clip.")
    # A line that names both columns goes before one that names only paths, which may be a title such as "Video".
    for needs_captions in (True, not wanted.paths):
        attempt = wanted._replace(captions=needs_captions, extras=())
        for header in candidates:
            with suppress(MissingColumn):
                find_columns(header.names, attempt, f"Line {header.line} of {path}")
                return header
    return max(candidates, key=lambda header: min(len(header.names), 2))


def _records(path: Place, lines: Iterator[str], separator: str, number: int) -> Iterator[tuple[int, str, list[str]]]:
    """The first line of each record, as its number and its text, and the record's cells."""
    taken: list[str] = []  # the lines of the record being read

    def further_lines() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    def parse(parts: Iterable[str]) -> Iterator[list[str]]:
        return csv.reader(parts, delimiter=separator, skipinitialspace=True, strict=True)

    records = parse(further_lines())
    while True:
        try:
            cells = next(records, None)
        except csv.Error:  # strictness catches a quote that is never closed, but also spaces after one that is
            again = (re.sub(f'" +(?=[{separator}]|$)', '"', line) for line in chain(taken[:], further_lines()))
            try:
                cells = next(parse(again))
            except csv.Error as error:
                problem = f"The row that starts in line {number + 1} of {path} is misquoted or too long ({error})."
                raise UserError(problem, _QUOTING) from None
        if cells is None:
            return
        yield number + 1, taken[0], cells
        number += len(taken)
        taken.clear()


def _is_quoted(cell: str) -> bool:
    return len(cell) > 1 and cell[0] == cell[-1] == '"'


def read_header(path: Place, wanted: Wanted, encoding: str | None) -> tuple[Header, Columns]:
    header = _find_header(path, list(islice(read_lines(path, encoding), _HEADER_SEARCH_LINES)), wanted)
    return header, find_columns(header.names, wanted, f"The header of {path} (line {header.line})")


def delimited_rows(path: Place, wanted: Wanted, encoding: str | None) -> Iterator[tuple[int, Row]]:
    """Each row with the number of its line."""
    lines = read_lines(path, encoding)
    head = list(islice(lines, _HEADER_SEARCH_LINES))
    header_line, separator, header = _find_header(path, head, wanted)
    columns = find_columns(header, wanted, f"The header of {path} (line {header_line})")
    mention_unread(columns.unread, path)
    width = max(position for position, name in enumerate(header) if name) + 1
    required = max(columns.path or 0, columns.caption or 0) + 1
    positions = (columns.path, columns.caption, *columns.sizes)
    pick = itemgetter(*(-1 if position is None else position for position in positions))
    header, warned = header[:width], False
    # In any other table than those of `prepare`, an apostrophe is the user's own.
    is_prepared = "captionsource" in map(plain_name, header)
    for number, line, cells in _records(path, chain(head[header_line:], lines), separator, header_line):
        cells = list(map(str.strip, cells))
        if not any(cells) or cells[:width] == header or (line.startswith(("# ", "```")) and not any(cells[1:])):
            continue
        if len(cells) != width:
            if len(cells) < required:
                raise UserError(f"Line {number} of {path} has only {len(cells)} of {width} cells.", _QUOTING)
            if any(cells[width:]):
                # Unquoted separators can only be told from columns when the caption comes last.
                *before, caption = (part.strip() for part in line.split(separator, width - 1))
                is_plain = before == cells[: width - 1] and not caption.startswith('"') and "\n" not in "".join(cells)
                if columns.caption != width - 1 or not is_plain:
                    raise UserError(f"Line {number} of {path} has {len(cells)} cells under {width} columns.", _QUOTING)
                if not warned:
                    logger.warning("From line %d of %s, surplus cells count as caption.", number, printable(str(path)))
                cells, warned = [*before, caption], True
            cells = (cells + [""] * width)[:width]
        if is_prepared:
            cells = list(map(from_text, cells))
        cells.append("")  # stands for each column that the table lacks
        name, text, *sizes = pick(cells)
        if _is_quoted(name):  # the cells have a second pair of quotes
            name, text = name[1:-1], text[1:-1] if _is_quoted(text) else text
        extras = {label: cells[position] for label, position in columns.extras.items()}
        yield number, Row(name, None if columns.caption is None else text, sizes, extras)
