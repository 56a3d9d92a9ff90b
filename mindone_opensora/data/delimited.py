"""CSV as spreadsheets and people write it: any usual separator, titles above the header, blank rows."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path

from mindone_opensora.base.errors import UserError
from mindone_opensora.data.columns import MissingColumn, Row, Wanted, find_columns
from mindone_opensora.data.text_files import printable, read_lines

logger = logging.getLogger(__name__)

_SEPARATORS = ",;\t|"
_HEADER_SEARCH_LINES = 100
_QUOTING = 'Put a caption that holds separators, quotes or line breaks in "quotes", and double the quotes inside it.'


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


def _quoted_record(first: str, lines: Iterator[str], separator: str) -> tuple[list[str], int]:
    """The cells of a record that may run on over further lines, and how many lines it took."""
    taken = [first]

    def record_lines() -> Iterator[str]:
        yield from list(taken)
        for line in lines:
            taken.append(line)
            yield line

    def parse(parts: Iterable[str]) -> list[str]:
        return next(csv.reader(parts, delimiter=separator, skipinitialspace=True, strict=True))

    try:
        cells = parse(record_lines())
    except csv.Error:  # strictness catches a quote that is never closed, but also harmless spaces after one that is
        cells = parse(re.sub(f'" +(?=[{separator}]|$)', '"', line) for line in record_lines())
    return cells, len(taken)


def _records(path: Path, lines: Iterator[str], separator: str, number: int) -> Iterator[tuple[int, str, list[str]]]:
    """The first line of each record, as its number and its text, and the record's cells."""
    for line in lines:
        try:
            cells, length = _quoted_record(line, lines, separator) if '"' in line else (line.split(separator), 1)
        except csv.Error as error:
            problem = f"The quotes that open in line {number + 1} of {path} do not match ({error})."
            raise UserError(problem, _QUOTING) from None
        yield number + 1, line, cells
        number += length


def delimited_rows(path: Path, wanted: Wanted, encoding: str | None) -> Iterator[tuple[int, Row]]:
    """Each row with the number of its line."""
    lines = read_lines(path, encoding)
    head = list(islice(lines, _HEADER_SEARCH_LINES))
    header_line, separator, header, positions = _find_header(path, head, wanted)
    width = max(position for position, name in enumerate(header) if name) + 1
    required = max(position for position in positions[:2] if position is not None) + 1
    pick = itemgetter(*(-1 if position is None else position for position in positions))
    warned = False
    for number, line, cells in _records(path, chain(head[header_line:], lines), separator, header_line):
        cells = [cell.strip() for cell in cells]
        is_remark = line.startswith(("# ", "```")) and not any(cells[1:])
        if not any(cells) or is_remark or cells[:width] == header[:width]:
            continue
        if any(cells[width:]):
            # Unquoted separators can only be told from columns when the caption comes last.
            if positions[1] != width - 1 or any(
                cell.lstrip().startswith('"') for cell in line.split(separator)[:width]
            ):
                raise UserError(f"Line {number} of {path} has {len(cells)} cells under {width} columns.", _QUOTING)
            cells[width - 1] = line.split(separator, width - 1)[-1].strip()
            if not warned:
                logger.warning("From line %d of %s, surplus cells count as caption.", number, printable(str(path)))
            warned = True
        elif len(cells) < required:
            raise UserError(f"Line {number} of {path} has only {len(cells)} of {width} cells.", _QUOTING)
        cells += [""] * (width + 1 - len(cells))
        name, caption, frames, height, breadth = pick([*cells[:width], ""])
        yield number, (name, None if positions[1] is None else caption, frames, height, breadth)
