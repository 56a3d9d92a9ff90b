"""Reads the tables back, and finds what the user has changed, added and deleted."""

import math
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from operator import itemgetter
from pathlib import Path

from mindone_opensora.base.errors import UserError
from mindone_opensora.data.delimited import is_formula
from mindone_opensora.data.text_files import is_utf8, printable
from mindone_opensora.preparation.sources import Seen
from mindone_opensora.preparation.state import State
from mindone_opensora.preparation.tables import (
    SOURCE,
    TABLE,
    TRAIN,
    VAL,
    Row,
    code_page_of,
    cut_of,
    garbled_forms,
    is_formula_error,
    read_rows,
    row_key,
)

_PLACE = (SOURCE, "path", "start", "end")
_NO_EDITS = (*_PLACE, "caption_source")  # a row with another range is another row
_TWO_DECIMALS = 0.0051  # seconds by which a time that is saved so may be off


def read_tables(state: State, output: Path, encoding: str | None) -> dict[str, list[Row]]:
    """A table that is gone is left out, and just written again."""
    tables = {}
    for table in (output / name for name in (TRAIN, VAL) if (output / name).exists()):
        saved, its_encoding = table.read_bytes(), None
        if not is_utf8(saved):  # as every run writes it, whatever encoding is named
            its_encoding = encoding or code_page_of(saved, (cell for row in state.rows() for cell in row.values()))
        tables[table.name] = list(read_rows(table, its_encoding))
    return tables


def _span(row: Row) -> tuple[float, float]:
    start, end, _ = cut_of(row)
    return start.seconds if start else 0, end.seconds if end else math.inf


def _rounding(rows: Sequence[Row]) -> float:
    """Seconds by which the table's times may be off. Only a column's format gives every time exactly one decimal."""
    times = [row[end] for row in rows for end in ("start", "end") if row.get(end)]
    return 10 * _TWO_DECIMALS if all(re.search(r"[.,]\d$", time) for time in times) else _TWO_DECIMALS


class _Finder:
    """Gives a row that was read its source, and the exact times of the clip whose frames it means."""

    def __init__(self, state: State, found: Mapping[str, Seen], clip_rows: Mapping[str, Row]) -> None:
        self._state, self._found, self._known = state, found, [*state.versions, clip_rows]
        self._meant: dict[tuple[str, str], str] = {}  # by table and path, the source of the last row that had a choice
        # A path means what it meant when the tables were written, and otherwise what is there today.
        self._sources: dict[str, list[str]] = defaultdict(list)
        for name, path in (
            *((name, source.path) for name, source in state.sources.items() if not source.is_away),
            *((name, seen.path) for name, seen in found.items()),
            *((name, source.path) for name, source in state.sources.items()),
        ):
            if name not in self._sources[path]:
                self._sources[path].append(name)

    @cached_property
    def _garbled_paths(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for path in self._sources:
            for form in garbled_forms(path):
                paths[form].append(path)
        return paths

    @cached_property
    def _spans(self) -> dict[str, list[tuple[float, float, str, str]]]:
        spans = defaultdict(set)
        for row in (row for rows in self._known for row in rows.values() if row["end"]):
            spans[row[SOURCE]].add((*_span(row), row["start"], row["end"]))
        return {name: sorted(each) for name, each in spans.items()}

    def _path(self, row: Row) -> str:
        if row["path"] in self._sources or row["path"] not in self._garbled_paths:
            return row["path"]
        path, *others = self._garbled_paths[row["path"]]
        if others:
            raise UserError(
                f"{row[TABLE]} was saved in an encoding that lacks the letters of {printable(path)}, "
                f"so its row {printable(row['path'])} could mean several files.",
                "Correct those paths and save it as UTF-8, or delete the table to have it written again.",
            )
        return path

    def _with_exact_times(self, row: Row, rounding: float) -> Row:
        key, cut = row_key(row), cut_of(row)
        if any(key in rows for rows in self._known) or any(
            end and end.frames is not None for end in (cut.start, cut.end)
        ):
            return row
        start, end = _span(row)
        spans = self._spans.get(row[SOURCE], [])
        slack = max(rounding, 0.5 / self._found[row[SOURCE]].rate if row[SOURCE] in self._found else 0)
        near = spans[bisect_left(spans, (start - slack,)) : bisect_left(spans, (start + slack,))]
        errors = [(abs(low - start) + abs(high - end), cells) for low, high, *cells in near if abs(high - end) < slack]
        if not errors:
            return row
        _, (exact_start, exact_end) = min(errors)
        return row | {"start": exact_start, "end": exact_end}

    def identify(self, row: Row, rounding: float) -> Row:
        path = self._path(row)
        readings = [self._with_exact_times(row | {SOURCE: name}, rounding) for name in self._sources.get(path, [path])]

        def is_as_written(reading: Row) -> bool:  # a kill may have left a table of either version
            written = (version.get(row_key(reading), {}) for version in self._state.versions)
            return any((ours.get("path"), ours.get("text")) == (path, row["text"]) for ours in written)

        if len(readings) > 1:
            place = row[TABLE], path
            readings.sort(key=lambda reading: (not is_as_written(reading), reading[SOURCE] != self._meant.get(place)))
            self._meant[place] = readings[0][SOURCE]
        row = readings[0]
        return row | {"path": self._found[row[SOURCE]].path if row[SOURCE] in self._found else path}


def _is_unchanged(cell: str, ours: str) -> bool:
    if cell.split() == ours.split():  # editors change line breaks
        return True
    return cell in garbled_forms(ours) or (is_formula(ours) and is_formula_error(cell))


def _changed_cells(row: Row, written: list[Row]) -> Row:
    def is_ours(column: str) -> bool:
        return any(_is_unchanged(row[column], ours.get(column, "")) for ours in written)

    return {column: row[column] for column in row if column not in _NO_EDITS and not is_ours(column)}


def absorb_edits(
    state: State, tables: Mapping[str, list[Row]], found: Mapping[str, Seen], clip_rows: Mapping[str, Row]
) -> list[Row]:
    """Note what the user has changed and deleted, and return the rows that are the user's own."""
    finder, roundings = _Finder(state, found, clip_rows), {name: _rounding(rows) for name, rows in tables.items()}
    own: list[Row] = []
    seen: dict[str, str] = {}
    for row in (finder.identify(row, roundings[name]) for name, rows in tables.items() for row in rows):
        key = row_key(row)
        written = [version[key] for version in state.versions if key in version]
        if key in seen and seen[key] != row[TABLE] and len({ours[TABLE] for ours in written}) > 1:
            continue  # it was on its way from one table to the other
        if key in seen or not written:
            own.append(row)
        elif changed := _changed_cells(row, written):
            state.edits[key] = state.edits.get(key, {}) | changed | {column: written[0][column] for column in _PLACE}
        seen.setdefault(key, row[TABLE])
        state.deleted.pop(key, None)
    for key, row in (state.versions[-1] if state.versions else {}).items():
        was_there = all(version.get(key, {}).get(TABLE) == row[TABLE] for version in state.versions)
        if was_there and row[TABLE] in tables and key not in seen:
            state.deleted[key] = row
            state.edits.pop(key, None)
    return own


def edited_cells(edit: Row) -> Row:
    return {column: cell for column, cell in edit.items() if column not in _PLACE}


class Ranges:
    """Finds the rows that share frames with another."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._spans: dict[str, list[tuple[float, float, Row]]] = defaultdict(list)
        for row in sorted(rows, key=_span):
            self._spans[row[SOURCE]].append((*_span(row), row))
        self._reach = {name: list(accumulate((end for _, end, _ in each), max)) for name, each in self._spans.items()}

    def _overlapping(self, row: Row) -> list[tuple[float, float, Row]]:
        if row[SOURCE] not in self._spans:
            return []
        spans, (start, end) = self._spans[row[SOURCE]], _span(row)
        near = spans[bisect_right(self._reach[row[SOURCE]], start) : bisect_left(spans, end, key=itemgetter(0))]
        return [span for span in near if span[1] > start]

    def overlap(self, row: Row) -> bool:
        return bool(self._overlapping(row))

    def forerunner(self, row: Row) -> Row | None:
        """The row that shares most with this one, if that is over half of either."""
        best, most = None, 0.0
        for other_start, other_end, other in self._overlapping(row):
            start, end = _span(row)
            shared = min(end, other_end) - max(start, other_start)
            if shared > max(most, min(end - start, other_end - other_start) / 2):
                best, most = other, shared
        return best
