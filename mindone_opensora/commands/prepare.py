"""`prepare`: turns a folder of raw videos and images into tables of captioned clips."""

import logging
import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.base.files import value_digest
from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.preparation import PrepareConfig
from mindone_opensora.config.schema import ParallelConfig, RuntimeConfig
from mindone_opensora.data.table import locate
from mindone_opensora.data.text_files import printable
from mindone_opensora.parallel import launcher
from mindone_opensora.preparation import review
from mindone_opensora.preparation.analysis import STORE
from mindone_opensora.preparation.captions import with_listed_captions
from mindone_opensora.preparation.contents import with_contents
from mindone_opensora.preparation.cutting import find_clips
from mindone_opensora.preparation.edits import read_tables
from mindone_opensora.preparation.footage import find_footage, fits_a_table, relative_name
from mindone_opensora.preparation.lease import holding
from mindone_opensora.preparation.messages import remove_mailboxes
from mindone_opensora.preparation.rows import ORPHANED, Result, make_rows, write_tables
from mindone_opensora.preparation.sources import adopt_first_format, recognise
from mindone_opensora.preparation.state import load_state
from mindone_opensora.preparation.tables import DROPPED, TABLE, TRAIN, VAL
from mindone_opensora.preparation.target import Target
from mindone_opensora.preparation.team import Team

log = logging.getLogger(__name__)

_NAMED = 20
_PATIENCE_SECONDS = 86_400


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
    elif (config.val_fraction and train and not val) or (val and not train):
        empty = VAL if train else TRAIN
        log.warning("%s has no rows, as files keep their side. Add footage, or move a file's rows there.", empty)
    if missing := sum(not row["text"] for _, row in result.kept):
        log.warning(
            "%d of %d clips have no caption, and training leaves those out. Run this again with --caption TEXT, with "
            "--caption_url and --caption_model, or with a.txt beside each a.mp4; or fill in the `text` column.",
            missing,
            len(result.kept),
        )


def _prepare(folder: Path, config: PrepareConfig, training: DataConfig | None, team: Team) -> None:
    target = Target(training, config.scenes) if training else None
    shown = Path(str(config.output_path))
    if not os.path.isdir(folder.expanduser()):
        raise UserError(f"{printable(str(folder))} is not a folder.", "Name the folder that holds the footage.")
    folder, output = folder.expanduser().resolve(), shown.resolve()
    if output == folder or folder.is_relative_to(output / STORE):
        raise UserError(f"Writing to {shown} would change the footage's folder.", "Choose another output_path.")
    if not fits_a_table(relative_name(folder, output)):
        raise UserError(f"A table cannot hold the name {printable(str(folder))}.", "Rename it in plain UTF-8.")
    files, tables, others = find_footage(folder, output)
    if not files:
        raise UserError(f"{printable(str(folder))} holds no videos or images.", "Check the path.")
    files, unlisted = with_listed_captions(files, tables, config.table_encoding)
    with holding(output) as check_hold:
        remove_mailboxes(output)
        review.check_page_is_ours(output)
        state = load_state(output)
        if not config.discard_edits:
            read_tables(state, output, config.table_encoding)  # a bad one should stop the run now, and not in an hour
        log.info("Looking at %d file(s) in %s.", len(files), printable(str(folder)))
        if not state.versions:
            state.save(output)  # marks the folder, so that its pictures are never taken for footage
        files = with_contents(files, output, team)
        adopt_first_format(state, files, output, config.scenes.border_level)
        if config.discard_edits:
            state.edits, state.deleted = {}, {}
        clips, readable, unreadable = find_clips(files, output, config, target, team)
        found = recognise(state, readable)
        result = make_rows(clips, found, unreadable + others + unlisted, output, state, config, team)
        check_hold()
        write_tables(result, found, output, state)
        review.write_review(result, readable, output)
    _warn(result, output, config)
    print(*review.summary(result), f"Look them over in {review.page_file(shown)}.", sep="\n")
    if not result.kept:
        raise UserError("No clip is left to train on.", f"{shown / DROPPED} gives the reasons and the thresholds.")
    if any(row["text"] and row[TABLE] == TRAIN for _, row in result.kept):
        has_val = any(row[TABLE] == VAL for _, row in result.kept)
        flags = ["--csv_path", str(shown / TRAIN), *(["--val_csv_path", str(shown / VAL)] if has_val else [])]
        print(f"Train with {shlex.join(flags)}")


def prepare_as_rank(
    folder: Path, config: PrepareConfig, training: DataConfig | None, rank: int, gather: Callable[[Any], list[Any]]
) -> None:
    """All ranks end together, and with the same error. `gather` returns a value of each."""
    output = Path(str(config.output_path)).resolve()
    settings = config.model_dump_json(exclude={"output_path"}), training and training.model_dump_json()
    digests = gather(value_digest([str(folder.expanduser().resolve()), str(output), settings])[:16])
    if others := [str(rank) for rank, digest in enumerate(digests) if digest != digests[0]]:
        raise UserError(
            f"The folders or options of rank {listing(others)} are not those of the first rank.",
            "Run the same command on every host, with paths that are the same on all of them.",
        )
    team = Team(output, rank, gather)
    if rank:
        team.follow()
        return
    with team.leading():
        _prepare(folder, config, training, team)


def prepare(folder: Path, config: PrepareConfig, training: DataConfig | None = None) -> None:
    """With `training`, the clips are made to suit its buckets. The ranks of a launcher divide the work."""
    if not launcher.detect():
        return _prepare(folder, config, training, Team(Path(str(config.output_path))))
    from mindone_opensora.backend import device
    from mindone_opensora.parallel.exchange import Exchange
    from mindone_opensora.parallel.topology import join
    from mindone_opensora.parallel.watchdog import SharedError, failure_ends_the_job

    # The others wait in a collective for as long as the first rank works alone.
    os.environ.setdefault("MS_CPU_COMM_OP_TIMEOUT", str(_PATIENCE_SECONDS))
    with failure_ends_the_job():
        device.start(RuntimeConfig(device_target="CPU", cpu_threads=1))  # the ranks only talk, and leave the cards free
        world = join(ParallelConfig()).world
        try:
            prepare_as_rank(folder, config, training, world.rank, Exchange(world).gather)
        except UserError as error:
            raise SharedError(error.message, error.remedy) from error
