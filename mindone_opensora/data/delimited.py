"""CSV as spreadsheets and people write it: any usual separator, titles above the header, blank rows."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path

from mindone_opensora.base.errors import UserError
from mindone_opensora.data.columns import (
    MissingColumn,
    Row,
    Wanted,
    find_columns,
    find_extras,
    mention_unread,
    plain_name,
    unread_columns,
)
from mindone_opensora.data.text_files import printable, read_lines

logger = logging.getLogger(__name__)

_SEPARATORS = ",;\t|"
_HEADER_SEARCH_LINES = 100
_QUOTING = 'Put a caption that holds separators, quotes or line breaks in "quotes", and double the quotes inside it.'
_FORMULA = re.compile("'*[-+=@－＋＝＠]")  # with any apostrophes, so that adding one can always be undone


def is_formula(cell: str) -> bool:
    return bool(_FORMULA.match(cell))


def as_text(cell: str) -> str:
    """The cell in a form that no spreadsheet takes for a formula."""
    return f"'{cell}" if is_formula(cell) else cell


def from_text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and is_formula(cell) else cell


def _find_header(path: Path, lines: list[str], wanted: Wanted) -> tuple[int, str, list[str], list[int | None]]:
    """The number of the header line, its separator, its names and the positions of the wanted ones."""
    candidates = []
    for number, line in enumerate(lines, 1):
        separator = max(_SEPARATORS, key=line.strip().count)
        names = [name.strip() for name in next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True))]
        if any(names):
            candidates.append((number, separator, names))
    if not candidates:
        raise UserError(f"{path} is empty.", "Write a header such as `path,text` and a row for each clip.")
    # A line that names both columns goes before one that names only paths, which may be a title such as "Video".
    for attempt in (wanted._replace(captions=True), wanted._replace(captions=not wanted.paths)):
        for number, separator, names in candidates:
            try:
                find_columns(names, attempt, f"Line {number} of {path}")
            except MissingColumn:
                continue
            return number, separator, names, find_columns(names, wanted, f"The header of {path} (line {number})")
    number, separator, names = max(candidates, key=lambda candidate: min(len(candidate[2]), 2))
    return number, separator, names, find_columns(names, wanted, f"The header of {path} (line {number})")


def _records(path: Path, lines: Iterator[str], separator: str, number: int) -> Iterator[tuple[int, str, list[str]]]:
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


def read_header(path: Path, wanted: Wanted, encoding: str | None) -> tuple[list[str], list[int | None]]:
    """Return the columns' names, and the position of each field of a `Row`."""
    return _find_header(path, list(islice(read_lines(path, encoding), _HEADER_SEARCH_LINES)), wanted)[2:]


def _is_quoted(cell: str) -> bool:
    return len(cell) > 1 and cell[0] == cell[-1] == '"'


def delimited_rows(path: Path, wanted: Wanted, encoding: str | None) -> Iterator[tuple[int, Row]]:
    """Each row with the number of its line."""
    lines = read_lines(path, encoding)
    head = list(islice(lines, _HEADER_SEARCH_LINES))
    header_line, separator, header, positions = _find_header(path, head, wanted)
    extras = find_extras(header, wanted, f"The header of {path} (line {header_line})")
    read = positions if wanted.paths else positions[:2]  # sizes mean nothing beside a prompt
    mention_unread(unread_columns(header, [*read, *extras.values()]), printable(str(path)))
    width = max(position for position, name in enumerate(header) if name) + 1
    required = max(position for position in positions[:2] if position is not None) + 1
    pick = itemgetter(*(-1 if position is None else position for position in positions))
    header, has_captions, warned = header[:width], positions[1] is not None, False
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
                if positions[1] != width - 1 or not is_plain:
                    raise UserError(f"Line {number} of {path} has {len(cells)} cells under {width} columns.", _QUOTING)
                if not warned:
                    logger.warning("From line %d of %s, surplus cells count as caption.", number, printable(str(path)))
                cells, warned = [*before, caption], True
            cells = (cells + [""] * width)[:width]
        if is_prepared:
            cells = list(map(from_text, cells))
        cells.append("")  # stands for each column that the table lacks
        name, text, frames, height, breadth = pick(cells)
        if _is_quoted(name):  # the cells have a second pair of quotes
            name, text = name[1:-1], text[1:-1] if _is_quoted(text) else text
        more = {label: cells[position] for label, position in extras.items()}
        yield number, (name, text if has_captions else None, frames, height, breadth, more)
