"""`prepare`: turns a folder of raw videos and images into tables of captioned clips."""

import logging
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.base.files import lock_folder
from mindone_opensora.config.preparation import PrepareConfig
from mindone_opensora.data.table import locate
from mindone_opensora.data.text_files import printable
from mindone_opensora.media.source import BadClip
from mindone_opensora.preparation import review
from mindone_opensora.preparation.analysis import analyse
from mindone_opensora.preparation.clips import MAX_CLIPS, Clip, clips_of, drop_duplicates
from mindone_opensora.preparation.footage import Footage, PassedOver, find_footage, fits_a_table, relative_name
from mindone_opensora.preparation.rows import ORPHANED, Result, make_rows, write_tables
from mindone_opensora.preparation.state import absorb_edits, load_state
from mindone_opensora.preparation.tables import DROPPED, TABLE, TRAIN, VAL

log = logging.getLogger(__name__)

_STORE = "analysis"
_NAMED = 20


def _find_clips(files: Sequence[Footage], output: Path, config: PrepareConfig) -> tuple[list[Clip], list[PassedOver]]:
    clips: list[Clip] = []
    unreadable = []
    for footage, analysis in analyse(files, output / _STORE, config):
        if isinstance(analysis, BadClip):
            caption = f"; {footage.caption_file.name} is its caption" if footage.caption_file else ""
            unreadable.append(PassedOver(footage.path, "unreadable", analysis.reason + caption))
        else:
            clips += clips_of(footage, analysis, config)
        if len(clips) > MAX_CLIPS:
            raise UserError(f"The footage gives more than {MAX_CLIPS:,} clips.", "Prepare it in parts.")
    drop_duplicates(clips, config.filters)
    return clips, unreadable


def _warn(result: Result, output: Path, config: PrepareConfig) -> None:
    files = [row for clip, row in result.dropped if not clip and row["reason"] != ORPHANED]
    for row in files[:_NAMED]:
        log.warning("%s", printable(f"{row['path']}: {row['reason']}: {row['detail']}."))
    if len(files) > _NAMED:
        log.warning("%s names %d more files that were not used.", DROPPED, len(files) - _NAMED)
    if orphans := sum(row["reason"] == ORPHANED for _, row in result.dropped):
        log.warning("%d edited row(s) are no longer among the clips. %s has their captions.", orphans, DROPPED)
    own = {row["path"] for clip, row in result.kept if not clip}
    if absent := sorted(repr(name) for name in own if not (name and os.path.exists(locate(output, name)))):
        log.warning("Rows of your own name files that do not exist: %s.", listing(absent))
    train, val = ({row["path"] for _, row in result.kept if row[TABLE] == table} for table in (TRAIN, VAL))
    if train & val:
        log.warning("Both tables have rows of %s, so scenes may leak.", printable(listing(sorted(train & val))))
    if config.val_fraction and len(train) == 1 and not val:
        log.warning("All clips come from a single file, and only whole files are held out, so %s has no rows.", VAL)
    if missing := sum(not row["text"] for _, row in result.kept):
        log.warning(
            "%d of %d clips have no caption, and training leaves those out. Run this again with --caption TEXT, with "
            "--caption_url and --caption_model, or with a.txt beside each a.mp4; or fill in the `text` column.",
            missing,
            len(result.kept),
        )


def prepare(folder: Path, config: PrepareConfig) -> None:
    shown = Path(str(config.output_path))
    if not os.path.isdir(folder.expanduser()):
        raise UserError(f"{printable(str(folder))} is not a folder.", "Name the folder that holds the footage.")
    folder, output = folder.expanduser().resolve(), shown.resolve()
    if output == folder or folder.is_relative_to(output / _STORE):
        raise UserError(f"Writing to {shown} would change the footage's folder.", "Choose another output_path.")
    if not fits_a_table(relative_name(folder, output)):
        raise UserError(f"A table cannot hold the name {printable(str(folder))}.", "Rename it in plain UTF-8.")
    files, others = find_footage(folder, output)
    if not files:
        raise UserError(f"{printable(str(folder))} holds no videos or images.", "Check the path.")
    with lock_folder(output):
        review.check_page_is_ours(output)
        state = load_state(output)
        if config.discard_edits:
            state.edits, state.deleted = {}, {}
        else:
            absorb_edits(state, output)  # a table that cannot be read should stop the run now, and not in an hour
        if not state.versions:
            state.save(output)  # marks the folder, so that its pictures are never taken for footage
        log.info("Looking at %d file(s) in %s.", len(files), printable(str(folder)))
        clips, unreadable = _find_clips(files, output, config)
        result = make_rows(clips, unreadable + others, output, state, config)
        write_tables(result, output, state)
        review.write_review(result, output)
    _warn(result, output, config)
    print(*review.summary(result), f"Look them over in {review.page_file(shown)}.", sep="\n")
    if not result.kept:
        raise UserError("No clip is left to train on.", f"{shown / DROPPED} gives the reasons and the thresholds.")
    if any(row["text"] for _, row in result.kept):
        has_val = any(row[TABLE] == VAL for _, row in result.kept)
        flags = ["--csv_path", str(shown / TRAIN), *(["--val_csv_path", str(shown / VAL)] if has_val else [])]
        print(f"Train with {shlex.join(flags)}")
