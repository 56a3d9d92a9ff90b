"""What a run remembers, so that the next one can tell the user's changes to the tables from its own rows."""

import math
from collections import defaultdict
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import read_json, write_text
from mindone_opensora.preparation.footage import STATE_FILE
from mindone_opensora.preparation.tables import DROPPED, TABLE, TRAIN, VAL, Row, cut_of, read_rows, row_key

STATE_VERSION = 1
_NO_EDITS = ("path", "start", "end", "caption_source")  # a row with another range is another row


class State(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format_version: int = STATE_VERSION
    val_fraction: float = 0
    held_out: dict[str, bool] = {}  # by path
    trigger_word: str | None = None
    # Our rows by their keys. While the tables are being replaced, each may be of the old version or of the new.
    versions: list[dict[str, Row]] = []
    edits: dict[str, Row] = {}  # changed cells, with the row's path and range; kept even while no clip has them
    deleted: dict[str, Row] = {}

    def save(self, output: Path) -> None:
        write_text(output / STATE_FILE, self.model_dump_json() + "\n")


def load_state(output: Path) -> State:
    path = output / STATE_FILE
    if not path.exists():
        for table in (output / name for name in (TRAIN, VAL, DROPPED) if (output / name).exists()):
            raise UserError(f"{table} has no {STATE_FILE} beside it.", "Move it away, or choose another output_path.")
        return State()
    stored = read_json(path)
    if stored.get("format_version") != STATE_VERSION:
        raise UserError(f"{path} has format_version {stored.get('format_version')!r}.", "Upgrade mindone-opensora.")
    try:
        return State.model_validate(stored)
    except ValidationError:
        raise UserError(f"{path} is damaged.", "Restore it, or choose another output_path.") from None


def _changed_cells(row: Row, written: list[Row]) -> Row:
    def is_ours(column: str) -> bool:  # editors change line breaks
        return any(row[column].split() == ours.get(column, "").split() for ours in written)

    return {column: row[column] for column in row if column not in _NO_EDITS and not is_ours(column)}


def absorb_edits(state: State, output: Path) -> list[Row]:
    """Note what the user has changed and deleted, and return the rows that are the user's own."""
    tables = [name for name in (TRAIN, VAL) if (output / name).exists()]  # one that is gone is just written again
    own: list[Row] = []
    seen: dict[str, str] = {}
    for row in (row for name in tables for row in read_rows(output / name)):
        key = row_key(row)
        written = [version[key] for version in state.versions if key in version]
        if key in seen and seen[key] != row[TABLE] and len({ours[TABLE] for ours in written}) > 1:
            continue  # it was on its way from one table to the other
        if key in seen or not written:
            own.append(row)
        elif changed := _changed_cells(row, written):
            place = {column: written[0][column] for column in ("path", "start", "end")}
            state.edits[key] = state.edits.get(key, {}) | changed | place
        seen.setdefault(key, row[TABLE])
        state.deleted.pop(key, None)
    for key, row in (state.versions[-1] if state.versions else {}).items():
        was_there = all(version.get(key, {}).get(TABLE) == row[TABLE] for version in state.versions)
        if was_there and row[TABLE] in tables and key not in seen:
            state.deleted[key] = row
            state.edits.pop(key, None)
    return own


class Ranges:
    """Tells whether a row shares frames with any of these."""

    def __init__(self, rows: list[Row]) -> None:
        self._spans: dict[str, list[tuple[float, float]]] = defaultdict(list)
        for row in rows:
            self._spans[row["path"]].append(self._span(row))

    @staticmethod
    def _span(row: Row) -> tuple[float, float]:
        start, end, _ = cut_of(row)
        return start.seconds if start else 0, end.seconds if end else math.inf

    def overlap(self, row: Row) -> bool:
        if row["path"] not in self._spans:
            return False
        start, end = self._span(row)
        return any(start < other_end and other_start < end for other_start, other_end in self._spans[row["path"]])
