"""Joins the clips, their captions and the user's edits into the rows of the three tables."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import value_digest
from mindone_opensora.config.preparation import PrepareConfig
from mindone_opensora.data.text_files import printable
from mindone_opensora.data.trigger import has_placeholder, with_trigger
from mindone_opensora.preparation.captions import fill_captions
from mindone_opensora.preparation.clips import Clip, drop_duplicates
from mindone_opensora.preparation.edits import Ranges, absorb_edits, edited_cells, read_tables
from mindone_opensora.preparation.footage import PassedOver
from mindone_opensora.preparation.sources import Seen, settle
from mindone_opensora.preparation.state import State
from mindone_opensora.preparation.tables import (
    COLUMNS,
    DROPPED,
    DROPPED_COLUMNS,
    EDITED,
    SOURCE,
    TABLE,
    TRAIN,
    VAL,
    Row,
    row_key,
    seconds,
    table_path,
    write_rows,
)
from mindone_opensora.preparation.team import Team

log = logging.getLogger(__name__)
ORPHANED = "edit without a clip"


def _lot(name: str) -> float:
    """From 0 to 1, and the same whatever other files there are."""
    return int(value_digest(name)[:12], 16) / 16**12


def split(clip_counts: Mapping[str, int], fraction: float, earlier: Mapping[str, bool]) -> dict[str, bool]:
    """Whether each source is held out. Those that an earlier run placed stay where they are."""
    held_out = {name: earlier.get(name, _lot(name) < fraction) for name in clip_counts}
    new = [name for name in clip_counts if name not in earlier]
    if len(held_out) == 1 or not fraction:
        return held_out | dict.fromkeys(new, False)
    if new and len(set(held_out.values())) == 1:
        # The lots left one side empty. A new file goes there, and training keeps the most clips.
        to_val = not any(held_out.values())
        sign = 1 if to_val else -1
        held_out[min(new, key=lambda name: (sign * clip_counts[name], _lot(name)))] = to_val
    return held_out


class Entry(NamedTuple):
    clip: Clip | None  # None for a row that the user added, and for a whole file
    row: Row


class Result(NamedTuple):
    kept: list[Entry]
    dropped: list[Entry]


def _rows(clips: Sequence[Clip], found: dict[str, Seen], output: Path) -> dict[str, tuple[Clip, Row]]:
    sources = {seen.path: name for name, seen in found.items()}
    rows = {}
    for clip in clips:
        path = table_path(clip.footage.path, output)
        cells = path, seconds(clip.start), seconds(clip.end), "", str(clip.crop or ""), ""
        row = dict(zip(COLUMNS, cells, strict=True)) | {SOURCE: sources[path]}
        rows[row_key(row)] = clip, row
    return rows


def _dropped(clip: Clip, row: Row) -> Entry:
    score = "" if clip.score is None else f"{clip.score:g}"
    return Entry(clip, row | {"reason": clip.reason, "score": score, "detail": clip.detail})


def _edits_of(rows: dict[str, tuple[Clip, Row]], state: State) -> Iterator[tuple[str, Row]]:
    """Each clip's key with its edits. Where footage is cut differently, an edit passes to the clips in its place."""
    recut = Ranges(edit for key, edit in state.edits.items() if key not in rows)
    for key, (_, row) in rows.items():
        yield from ((key, edit) for edit in (recut.forerunner(row), state.edits.get(key)) if edit)


def _keep_last_captions(rows: dict[str, tuple[Clip, Row]], state: State, word: str | None) -> None:
    last_rows = {key: row for key, row in state.last_rows().items() if row["caption_source"] not in ("", EDITED)}
    recut = Ranges(row for key, row in last_rows.items() if key not in rows)
    for key, (_, row) in rows.items():
        if last := last_rows.get(key) or recut.forerunner(row):
            row.update(text=with_trigger(last["text"], word, state.trigger_word), caption_source=last["caption_source"])


def _apply_edits(rows: dict[str, tuple[Clip, Row]], state: State, own: list[Row]) -> Result:
    deleted, added = Ranges(state.deleted.values()), Ranges(own)
    known = {key for version in state.versions for key in version}
    known |= {key for key, row in state.former.items() if state.sources[row[SOURCE]].is_away}
    own_keys = {row_key(row) for row in own} - known
    result = Result([], [])
    for key, (clip, row) in rows.items():
        if key in own_keys:  # copied from dropped.csv, say
            continue
        is_new = key not in known
        # Other thresholds give other ranges, which must not bring back what the user has taken out or cut by hand.
        if not clip.reason and is_new and added.overlap(row):
            clip.drop("replaced", None, "a row of your own covers it")
        elif not clip.reason and (key in state.deleted or (is_new and deleted.overlap(row))):
            clip.drop("deleted", None, "you deleted it; to undo that, copy its path, start and end into a table")
        if clip.reason:
            result.dropped.append(_dropped(clip, row))
            continue
        result.kept.append(Entry(clip, row))
    for key, edit in _edits_of({row_key(row): (clip, row) for clip, row in result.kept if clip}, state):
        rows[key][1].update(edited_cells(edit) | ({"caption_source": EDITED} if "text" in edit else {}))
    return result


def _place(entries: list[Entry], state: State, fraction: float) -> None:
    """Put each row into its source's table, unless the user has put it into the other."""
    earlier = state.held_out if fraction == state.val_fraction else {}
    counts = Counter(row[SOURCE] for clip, row in entries if clip)
    # A new file joins the rows that the user has written for it.
    own = {row[SOURCE]: row[TABLE] == VAL for clip, row in entries if not clip and row[SOURCE] not in state.held_out}
    held_out = split(counts, fraction, own | earlier)
    for clip, row in entries:
        source = row[SOURCE]
        was_with_source = not clip and source in state.held_out and (row[TABLE] == VAL) == state.held_out[source]
        if TABLE not in row or (was_with_source and source in held_out):
            row[TABLE] = VAL if held_out[source] else TRAIN
    state.val_fraction, state.held_out = fraction, earlier | held_out


def _drop_duplicates(rows: dict[str, tuple[Clip, Row]], state: State, config: PrepareConfig) -> None:
    def files_of(sources: set[str]) -> set[str]:
        return {clip.footage.name for clip, row in rows.values() if row[SOURCE] in sources}

    edited = {row[SOURCE] for row in (*state.edits.values(), *state.deleted.values())}
    clips = [clip for clip, _ in rows.values()]
    drop_duplicates(clips, config.filters, files_of(edited), files_of(state.used_sources()))


def _trigger_word(state: State, config: PrepareConfig) -> str | None:
    """The last run's holds until another one, or None, is given."""
    if "trigger_word" in config.captions.model_fields_set or config.discard_edits:
        return config.captions.trigger_word
    if state.trigger_word:
        log.info("Keeping the trigger word %s. `--trigger_word None` removes it.", printable(state.trigger_word))
    return state.trigger_word


def _refuse_placeholders(kept: list[Entry]) -> None:
    for row in (row for _, row in kept if has_placeholder(row["text"])):
        raise UserError(
            f"The caption of {printable(row['path'])} has [trigger], which marks the place of a trigger word.",
            "Run this again with --trigger_word WORD; the analysis is kept.",
        )


def make_rows(
    clips: Sequence[Clip],
    found: dict[str, Seen],
    others: Sequence[PassedOver],
    output: Path,
    state: State,
    config: PrepareConfig,
    team: Team,
) -> Result:
    """Also brings `state` up to date, but for the rows themselves."""
    rows = _rows(clips, found, output)

    def read_edits() -> list[Row]:
        if config.discard_edits:
            return []
        tables = read_tables(state, output, config.table_encoding)
        return absorb_edits(state, tables, found, {key: row for key, (_, row) in rows.items()})

    read_edits()
    _drop_duplicates(rows, state, config)
    word = _trigger_word(state, config)
    _keep_last_captions(rows, state, word)  # for a run that is given no source of captions
    edited = {key for key, edit in _edits_of(rows, state) if "text" in edit}
    wanted = [
        (clip, row)
        for key, (clip, row) in rows.items()
        if not clip.reason and key not in state.deleted and key not in edited
    ]
    others = [*others, *fill_captions(wanted, config.captions, config.table_encoding, team)]

    own = read_edits()  # again, since the user may have gone on editing while a model wrote captions
    for row in (*state.edits.values(), *state.former.values(), *own):
        if "text" in row:
            row["text"] = with_trigger(row["text"], word, state.trigger_word)
    kept, dropped = _apply_edits(rows, state, own)
    for _, row in kept:
        row["text"] = with_trigger(row["text"], word)
    present = {row_key(row) for _, row in kept}
    for key, row in (state.versions[-1] if state.versions else {}).items():
        if key not in present and key not in state.deleted:
            state.former[key] = row | {"text": with_trigger(row["text"], word, state.trigger_word)}
    state.trigger_word = word
    kept += [Entry(None, row | {"caption_source": row.get("caption_source") or EDITED}) for row in own]
    _refuse_placeholders(kept)
    _place(kept, state, config.val_fraction)

    detail = "it returns when its clip does; or copy its path, start, end and text into a table"
    in_use = {row_key(row): (clip, row) for clip, row in kept if clip}
    present |= {row_key(row) for row in own} | {row_key(edit) for _, edit in _edits_of(in_use, state)}
    orphans = [
        row
        | {"path": (found.get(row[SOURCE]) or state.sources[row[SOURCE]]).path, "reason": ORPHANED, "detail": detail}
        for key, row in state.edits.items()
        if key not in present and edited_cells(row)
    ]
    used = {clip.footage.caption_file for clip, _ in kept if clip}
    unused = sorted(filter(None, {clip.footage.caption_file for clip in clips} - used))
    others += [PassedOver(path, "unused caption", "all clips of its footage are dropped") for path in unused]
    files = [{"path": table_path(path, output), "reason": reason, "detail": why} for path, reason, why in others]
    return Result(kept, [*(Entry(None, row) for row in orphans + files), *dropped])


def write_tables(result: Result, found: dict[str, Seen], output: Path, state: State) -> None:
    """The state knows the new rows before the tables hold them, so a kill in between looks like no edit."""
    state.versions.append({row_key(row): row for clip, row in result.kept if clip})
    state.save(output)
    rows = [row for _, row in result.kept]
    columns = dict.fromkeys([*COLUMNS, *(column for row in rows for column in row if column not in (TABLE, SOURCE))])
    for table in (TRAIN, VAL):
        write_rows(output / table, columns, [row for row in rows if row[TABLE] == table])
    write_rows(output / DROPPED, DROPPED_COLUMNS, [row for _, row in result.dropped])
    del state.versions[:-1]
    state.former = {key: row for key, row in state.former.items() if key not in state.versions[0]}
    settle(state, found)
    state.save(output)
