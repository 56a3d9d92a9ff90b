"""Estimates what each file costs to decode, so that ranks get equal work. No estimate changes a result."""

import math
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from mindone_opensora.config.preparation import PrepareConfig
from mindone_opensora.data.workers import WorkerPool, in_order
from mindone_opensora.media.headers import begins_interlaced, read_header
from mindone_opensora.media.source import BadClip
from mindone_opensora.preparation.analysis import finished, scores_folder, share_left
from mindone_opensora.preparation.footage import Footage, size_of

# Costs are in the time that one pixel takes to decode.
_FRAME = 200_000  # its scores
_STILL = 10  # for each pixel of an image, which is also converted and sampled
_BYTE = 50  # of a file that does not say how long it is
_CUTTING = 2_000_000  # for a file whose scores are stored
_PARTS_OF_A_SHARE = 8


class Workload(NamedTuple):
    cost: float = 0
    pieces: int = 1  # that can be decoded side by side

    @property
    def weight(self) -> float:
        return self.cost + _CUTTING

    def divided(self, count: int) -> list[float]:
        """The costs of parts that take the pieces in turn."""
        return [self.cost * len(range(first, self.pieces, count)) / self.pieces for first in range(count)]


def _from_header(path: Path, left: float, piece_frames: int) -> Workload:
    if not path.is_file():
        return Workload()
    pixels, frames = read_header(path)
    if frames < 2:
        return Workload(left * (_STILL * pixels if frames else _BYTE * size_of(path)))
    is_divisible = frames >= 2 * piece_frames and not begins_interlaced(path)
    return Workload(left * frames * (pixels + _FRAME), frames // piece_frames if is_divisible else 1)


def workloads(
    store: Path, config: PrepareConfig, piece_frames: int, files: Sequence[Footage], workers: int
) -> Generator[Workload, None, None]:
    """What is left to decode of each file."""

    def start(footage: Footage) -> Future:
        if left := share_left(scores_folder(footage, store, config.scenes.border_level)):
            return pool.submit(footage.name, _from_header, footage.path, left, piece_frames)
        return finished(Workload())

    with WorkerPool(workers, config.decode_timeout) as pool:
        for footage, found in in_order(files, start, 2 * workers):
            yield Workload(_BYTE * size_of(footage.path)) if isinstance(found, BadClip) else found


def part_counts(loads: Sequence[Workload], ranks: int) -> list[int]:
    """Into how many parts to divide each file. Each part reads its file's index, so only long ones are divided."""
    most = sum(load.cost for load in loads) / ranks / _PARTS_OF_A_SHARE
    long = [load.cost if load.cost > most and load.pieces > 1 else 0 for load in loads]
    part = sum(long) / ranks / _PARTS_OF_A_SHARE
    return [min(math.ceil(cost / part), load.pieces) if cost else 1 for cost, load in zip(long, loads, strict=True)]
