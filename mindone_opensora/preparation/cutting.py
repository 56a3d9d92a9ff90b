"""Decodes and cuts all files, on all ranks."""

from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial
from itertools import groupby, repeat
from pathlib import Path
from typing import NamedTuple

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.preparation import PrepareConfig
from mindone_opensora.media.source import BadClip
from mindone_opensora.preparation import pieces
from mindone_opensora.preparation.analysis import STORE, Part, decode, load, prune
from mindone_opensora.preparation.clips import MAX_CLIPS, Clip, clips_of, drop_unsuited
from mindone_opensora.preparation.footage import Footage, PassedOver
from mindone_opensora.preparation.sources import Seen
from mindone_opensora.preparation.target import Target
from mindone_opensora.preparation.team import Limit, Team
from mindone_opensora.preparation.workload import Workload, part_counts, workloads


class _Outcome(NamedTuple):
    file: Seen | PassedOver
    clips: list[Clip]

    def clip_count(self) -> int:
        return len(self.clips)


def _cut(
    output: Path, config: PrepareConfig, target: Target | None, files: Sequence[Footage], workers: int
) -> Generator[_Outcome, None, None]:
    with closing(decode([(footage, Part()) for footage in files], output / STORE, config, workers)) as decoded:
        for footage, scores in zip(files, decoded, strict=True):
            if isinstance(scores, BadClip):
                caption = f"; {footage.caption_file.name} is its caption" if footage.caption_file else ""
                yield _Outcome(PassedOver(footage.path, "unreadable", scores.reason + caption), [])
            else:
                analysis = load(scores)
                yield _Outcome(Seen.of(footage, analysis, output), list(clips_of(footage, analysis, config, target)))


def _decode_parts(
    store: Path, config: PrepareConfig, parts: Sequence[tuple[Footage, int, int]], workers: int
) -> Generator[None, None, None]:
    """A part that fails is tried again by the rank that cuts its file, which then finds what one process would."""
    files = [
        (footage, Part(frozenset(number for _, _, number in own), count))
        for (footage, count), own in groupby(parts, lambda part: part[:2])
    ]
    with closing(decode(files, store, config, workers)) as decoded:
        for (_, part), _ in zip(files, decoded, strict=True):
            yield from repeat(None, len(part.remainders))


def _decode_long_files(files: Sequence[Footage], store: Path, config: PrepareConfig, team: Team) -> list[float]:
    """Several ranks decode each of them. Returns the work that is then left for each file."""
    workers = team.decoders(config.num_parallel_workers)
    loads = team.map(
        "Sizing up the files", partial(workloads, store, config, pieces.PIECE_FRAMES), files, None, workers
    )
    parts, costs = [], []
    for number, count in enumerate(part_counts(loads, team.size)):
        if count > 1:
            parts += [(files[number], count, remainder) for remainder in range(count)]
            costs += loads[number].divided(count)
            loads[number] = Workload()
    team.map("Decoding the long files", partial(_decode_parts, store, config), parts, costs, workers)
    return [each.weight for each in loads]


def find_clips(
    files: Sequence[Footage], output: Path, config: PrepareConfig, target: Target | None, team: Team
) -> tuple[list[Clip], list[Seen], list[PassedOver]]:
    """The clips, the files that they come from, and those that cannot be read."""
    store = output / STORE
    store.mkdir(exist_ok=True)
    weights = _decode_long_files(files, store, config, team) if team.size > 1 else None
    too_many = UserError(f"The footage gives more than {MAX_CLIPS:,} clips.", "Prepare it in parts.")
    task, limit = partial(_cut, output, config, target), Limit(_Outcome.clip_count, MAX_CLIPS, too_many)
    outcomes = team.map("Decoding", task, files, weights, team.decoders(config.num_parallel_workers), limit)
    prune(store, files, config.scenes.border_level)
    clips = [clip for outcome in outcomes for clip in outcome.clips]
    if target:
        drop_unsuited(clips, target)
    readable = [file for file, _ in outcomes if isinstance(file, Seen)]
    return clips, readable, [file for file, _ in outcomes if isinstance(file, PassedOver)]
