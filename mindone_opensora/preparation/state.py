"""What a run remembers, so that the next one can tell the user's changes to the tables from its own rows."""

from collections.abc import Collection, Iterator
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import read_json, write_text
from mindone_opensora.preparation.footage import STATE_FILE
from mindone_opensora.preparation.replies import objection
from mindone_opensora.preparation.tables import DROPPED, FROM_MODEL, SOURCE, TRAIN, VAL, Row, is_formula_error

STATE_VERSION = 2


class Source(BaseModel):
    """The footage of one file. Its name is the path at which it was first seen, and never changes."""

    model_config = ConfigDict(extra="forbid")

    path: str  # in the tables that were written last
    is_away: bool = False  # from those tables
    content: str | None = None  # a digest of the file; None until footage from format 1 has been seen again
    look: int = 0  # perceptual hashes of three frames
    seconds: float = 0


class State(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format_version: int = STATE_VERSION
    val_fraction: float = 0
    sources: dict[str, Source] = {}
    held_out: dict[str, bool] = {}  # by source
    trigger_word: str | None = None
    # Our rows by their keys. While the tables are being replaced, each may be of the old version or of the new.
    versions: list[dict[str, Row]] = []
    former: dict[str, Row] = {}  # our rows that have left the tables, as their footage is away or is cut differently
    edits: dict[str, Row] = {}  # changed cells, with the row's source and range; kept even while no clip has them
    deleted: dict[str, Row] = {}

    def save(self, output: Path) -> None:
        write_text(output / STATE_FILE, self.model_dump_json() + "\n")

    def rows(self) -> Iterator[Row]:
        for rows in (*self.versions, self.former, self.edits, self.deleted):
            yield from rows.values()

    def used_sources(self) -> set[str]:
        """Those that have had a row."""
        return {*self.held_out, *(row[SOURCE] for row in self.rows())}

    def last_rows(self) -> dict[str, Row]:
        return self.former | (self.versions[-1] if self.versions else {})

    def drop_model_captions(self, sources: Collection[str]) -> None:
        for row in self.last_rows().values():
            if row[SOURCE] in sources and row["caption_source"].startswith(FROM_MODEL):
                row["caption_source"] = ""  # the text stays, or the one in the table would pass for an edit


def _from_format_1(state: State) -> None:
    """That format knew footage by its path, took any reply for a caption, and let spreadsheets evaluate captions."""
    for row in state.rows():
        row[SOURCE] = row["path"]
    state.sources = {path: Source(path=path) for path in sorted(state.used_sources())}
    for row in state.last_rows().values():
        if row["caption_source"].startswith(FROM_MODEL) and objection(row["text"], may_be_json=True):
            row["caption_source"] = ""
    for edit in state.edits.values():
        if is_formula_error(edit.get("text", "").removeprefix(f"{state.trigger_word} ")):
            del edit["text"]
    state.format_version = STATE_VERSION


def load_state(output: Path) -> State:
    path = output / STATE_FILE
    if not path.exists():
        for table in (output / name for name in (TRAIN, VAL, DROPPED) if (output / name).exists()):
            raise UserError(f"{table} has no {STATE_FILE} beside it.", "Move it away, or choose another output_path.")
        return State()
    stored = read_json(path)
    if stored.get("format_version") not in (1, STATE_VERSION):
        raise UserError(f"{path} has format_version {stored.get('format_version')!r}.", "Upgrade mindone-opensora.")
    try:
        state = State.model_validate(stored)
        if state.format_version == 1:
            _from_format_1(state)
        if state.used_sources() <= state.sources.keys():
            return state
    except (ValidationError, KeyError):
        pass
    raise UserError(f"{path} is damaged.", "Restore it, or choose another output_path.")
