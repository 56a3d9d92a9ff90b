"""Joins the clips, their captions and the user's edits into the rows of the three tables."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mindone_opensora.config.preparation import PrepareConfig
from mindone_opensora.preparation.captions import EDITED, fill_captions, with_trigger
from mindone_opensora.preparation.clips import Clip
from mindone_opensora.preparation.footage import PassedOver
from mindone_opensora.preparation.split import split
from mindone_opensora.preparation.state import Ranges, State, absorb_edits
from mindone_opensora.preparation.tables import (
    COLUMNS,
    DROPPED,
    DROPPED_COLUMNS,
    TABLE,
    TRAIN,
    VAL,
    Row,
    row_key,
    seconds,
    table_path,
    write_rows,
)

ORPHANED = "edit without a clip"


class Entry(NamedTuple):
    clip: Clip | None  # None for a row that the user added, and for a whole file
    row: Row


class Result(NamedTuple):
    kept: list[Entry]
    dropped: list[Entry]


def _row(clip: Clip, output: Path) -> Row:
    cells = table_path(clip.footage.path, output), seconds(clip.start), seconds(clip.end), "", str(clip.crop or ""), ""
    return dict(zip(COLUMNS, cells, strict=True))


def _dropped(clip: Clip, row: Row) -> Entry:
    score = "" if clip.score is None else f"{clip.score:g}"
    return Entry(clip, row | {"reason": clip.reason, "score": score, "detail": clip.detail})


def _apply_edits(rows: dict[str, tuple[Clip, Row]], state: State, own: list[Row]) -> Result:
    deleted, added = Ranges(list(state.deleted.values())), Ranges(own)
    own_keys = {row_key(row) for row in own} - {key for version in state.versions for key in version}
    result = Result([], [])
    for key, (clip, row) in rows.items():
        if key in own_keys:  # copied from dropped.csv, say
            continue
        is_new = not any(key in version for version in state.versions)
        # Other thresholds give other ranges, which must not bring back what the user has taken out or cut by hand.
        if not clip.reason and is_new and added.overlap(row):
            clip.drop("replaced", None, "a row of your own covers it")
        elif not clip.reason and (key in state.deleted or (is_new and deleted.overlap(row))):
            clip.drop("deleted", None, "you deleted it; to undo that, copy its path, start and end into a table")
        if clip.reason:
            result.dropped.append(_dropped(clip, row))
            continue
        edits = state.edits.get(key, {})
        row.update(edits | ({"caption_source": EDITED} if "text" in edits else {}))
        result.kept.append(Entry(clip, row))
    return result


def _place(entries: list[Entry], state: State, fraction: float) -> None:
    """Put each row into its source's table, unless the user has put it into the other."""
    earlier = state.held_out if fraction == state.val_fraction else {}
    held_out = split(Counter(row["path"] for clip, row in entries if clip), fraction, earlier)
    for clip, row in entries:
        path = row["path"]
        was_with_source = not clip and path in state.held_out and (row[TABLE] == VAL) == state.held_out[path]
        if TABLE not in row or (was_with_source and path in held_out):
            row[TABLE] = VAL if held_out[path] else TRAIN
    state.val_fraction, state.held_out = fraction, earlier | held_out


def make_rows(
    clips: Sequence[Clip], others: Sequence[PassedOver], output: Path, state: State, config: PrepareConfig
) -> Result:
    """Also brings `state` up to date, but for the rows themselves."""
    rows = {row_key(row): (clip, row) for clip in clips for row in [_row(clip, output)]}
    word = config.captions.trigger_word
    # A run without a source of captions keeps the last one's.
    for key in rows.keys() & (state.versions[-1] if state.versions else {}).keys():
        if (last := state.versions[-1][key])["caption_source"] != EDITED:
            text = with_trigger(last["text"], word, state.trigger_word)
            rows[key][1].update(text=text, caption_source=last["caption_source"])
    wanted = [
        (clip, row)
        for key, (clip, row) in rows.items()
        if not clip.reason and key not in state.deleted and "text" not in state.edits.get(key, {})
    ]
    others = [*others, *fill_captions(wanted, config.captions)]

    # The tables are read last, since the user may have gone on editing through a long run.
    own = [] if config.discard_edits else absorb_edits(state, output)
    for row in (*state.edits.values(), *own):
        if "text" in row:
            row["text"] = with_trigger(row["text"], word, state.trigger_word)
    kept, dropped = _apply_edits(rows, state, own)
    for _, row in kept:
        row["text"] = with_trigger(row["text"], word)
    state.trigger_word = word or state.trigger_word
    present = {row_key(row) for _, row in kept}
    kept += [Entry(None, row | {"caption_source": row.get("caption_source") or EDITED}) for row in own]
    _place(kept, state, config.val_fraction)

    detail = "it returns when its clip does; or copy its path, start, end and text into a table"
    present |= {row_key(row) for row in own}
    orphans = [row | {"reason": ORPHANED, "detail": detail} for key, row in state.edits.items() if key not in present]
    used = {clip.footage.caption_file for clip, _ in kept if clip}
    unused = sorted(filter(None, {clip.footage.caption_file for clip in clips} - used))
    others += [PassedOver(path, "unused caption", "all clips of its footage are dropped") for path in unused]
    files = [{"path": table_path(path, output), "reason": reason, "detail": why} for path, reason, why in others]
    return Result(kept, [*(Entry(None, row) for row in orphans + files), *dropped])


def write_tables(result: Result, output: Path, state: State) -> None:
    """The state knows the new rows before the tables hold them, so a kill in between looks like no edit."""
    state.versions.append({row_key(row): row for clip, row in result.kept if clip})
    state.save(output)
    rows = [row for _, row in result.kept]
    columns = dict.fromkeys([*COLUMNS, *(column for row in rows for column in row if column != TABLE)])
    for table in (TRAIN, VAL):
        write_rows(output / table, columns, [row for row in rows if row[TABLE] == table])
    write_rows(output / DROPPED, DROPPED_COLUMNS, [row for _, row in result.dropped])
    del state.versions[:-1]
    state.save(output)
