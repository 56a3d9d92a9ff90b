"""Measures all files on all cores. Each piece's scores are stored as it ends, so a killed run loses little."""

import os
import re
import shutil
import zipfile
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import read_json, value_digest, write_json
from mindone_opensora.config.preparation import PrepareConfig
from mindone_opensora.data.workers import WorkerPool, in_order
from mindone_opensora.media.source import BadClip
from mindone_opensora.preparation import pieces
from mindone_opensora.preparation.footage import Footage, size_of
from mindone_opensora.preparation.measure import measure, piece_file

STORE = "analysis"
SCORES_VERSION = 2  # part of each folder's name, so scores of another version are made anew
_FACTS = "file.json"
_KEY_LENGTH = 24


class Analysis(NamedTuple):
    folder: Path
    height: int
    width: int
    is_still: bool
    lag: int
    rate: float
    frames: np.ndarray
    samples: np.ndarray

    def look(self, first: int, stop: int) -> int:
        """The perceptual hashes of three frames of the range."""
        hashes = self.frames["hash"][[first + (stop - first) * quarter // 4 for quarter in (1, 2, 3)]]
        return int.from_bytes(hashes.tobytes(), "little")


class Part(NamedTuple):
    """Of a file's pieces, those whose number leaves one of these remainders when it is divided by `of`."""

    remainders: frozenset[int] = frozenset([0])
    of: int = 1


class _Job(NamedTuple):
    footage: Footage
    part: Part
    folder: Path
    size: int  # bytes of the file, by which progress is shown


def reply_file(store: Path, footage: Footage, question: str) -> Path:
    """Where a model's caption is kept. Unlike the scores, it outlasts its footage's absence."""
    return store / "captions" / f"{footage.content}-{question[:_KEY_LENGTH]}.txt"


def scores_folder(footage: Footage, store: Path, border_level: int) -> Path:
    return store / value_digest([SCORES_VERSION, footage.content, border_level])[:_KEY_LENGTH]


def refresh(store: Path) -> None:
    """See the folders that other hosts have made. NFS remembers that a name was missing until its folder is opened."""
    with suppress(FileNotFoundError):
        os.close(os.open(store, os.O_RDONLY))


def finished(value: Any) -> Future:
    future: Future = Future()
    future.set_result(value)
    return future


def _pieces_to_do(path: Path, part: Part, folder: Path, piece_frames: int) -> tuple[list[pieces.Piece], int]:
    """Those without stored scores, and how many there are in all."""
    found = pieces.survey(path, piece_frames)
    facts = {"height": found.height, "width": found.width, "is_still": found.is_still, "lag": found.pieces[0].lag}
    write_json(folder / _FACTS, facts | {"rate": found.rate, "pieces": [piece.first for piece in found.pieces]})
    own = [piece for number, piece in enumerate(found.pieces) if number % part.of in part.remainders]
    return [piece for piece in own if not piece_file(folder, piece.first).exists()], len(found.pieces)


def share_left(folder: Path) -> float:
    """The share of a file's pieces that have no stored scores."""
    if not (folder / _FACTS).exists():
        return 1
    firsts = read_json(folder / _FACTS)["pieces"]
    return sum(not piece_file(folder, first).exists() for first in firsts) / len(firsts)


def load(folder: Path) -> Analysis:
    facts, frames, samples = read_json(folder / _FACTS), [], []
    try:
        for first in facts.pop("pieces"):
            with np.load(piece_file(folder, first)) as stored:
                frames.append(stored["frames"])
                samples.append(stored["samples"])
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"The scores in {folder} are damaged ({error}).", "Delete that folder.") from error
    return Analysis(folder, **facts, frames=np.concatenate(frames), samples=np.concatenate(samples))


def prune(store: Path, files: Sequence[Footage], border_level: int) -> None:
    """Remove the scores of files that have changed or gone."""
    used = {scores_folder(footage, store, border_level) for footage in files}
    for folder in store.glob("*"):
        if folder not in used and re.fullmatch(f"[0-9a-f]{{{_KEY_LENGTH}}}", folder.name):
            shutil.rmtree(folder)


def decode(
    files: Sequence[tuple[Footage, Part]], store: Path, config: PrepareConfig, workers: int
) -> Generator[Path | BadClip, None, None]:
    """The folder with each file's scores, in order, while later files are being decoded."""
    refresh(store)
    level = config.scenes.border_level
    jobs = [_Job(each, part, scores_folder(each, store, level), size_of(each.path)) for each, part in files]
    pool = WorkerPool(workers, config.decode_timeout)
    bar = tqdm(desc="Decoding", total=sum(job.size for job in jobs), unit="B", unit_scale=True, disable=None)

    def start_survey(job: _Job) -> Future:
        footage, part, folder, _ = job
        if part.of == 1 and not share_left(folder):  # another host may be replacing a divided file's facts
            return finished(([], 1))
        return pool.submit(footage.name, _pieces_to_do, footage.path, part, folder, pieces.PIECE_FRAMES)

    def steps() -> Iterator[tuple[_Job, pieces.Piece | BadClip | None, int]]:
        """What is left to do for each file, with its share of the file's bytes."""
        for job, found in in_order(jobs, start_survey, 2 * pool.size):
            to_do, count = ([], 1) if isinstance(found, BadClip) else found
            yield job, found if isinstance(found, BadClip) else None, job.size - job.size // count * len(to_do)
            yield from ((job, piece, job.size // count) for piece in to_do)

    def start_step(step: tuple[_Job, pieces.Piece | BadClip | None, int]) -> Future:
        job, piece, _ = step
        if isinstance(piece, pieces.Piece):
            return pool.submit(job.footage.name, measure, piece, job.folder, level)
        return finished(piece)

    with pool, bar:
        for job, results in groupby(in_order(steps(), start_step, 16 * pool.size), lambda done: done[0][0]):
            failure = None
            for (_, _, size), result in results:
                failure = failure or result
                bar.update(size)
            yield failure or job.folder
