"""What this process is doing, kept in a file for a watcher outside it.

No thread could answer for the process, since MindSpore holds Python's lock for minutes. So each piece of work is noted
before it begins. Without a watcher nothing is written.
"""

import json
import os
import threading
import time
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median_low
from typing import Literal, TypeVar

Item = TypeVar("Item")
Outcome = Literal["", "exited", "stopped", "refused", "failed", "abandoned"]

FOLDER_VARIABLE = "MINDONE_OPENSORA_PULSE"  # a rank's own processes, such as its decoders, inherit it
_LONGEST_TEXT = 300


@dataclass
class Pulse:
    signs: int = 0  # of life
    work: str = ""  # that may take any time
    meetings: int = 0  # exchanges among all ranks that it has entered
    launches: int = 0  # of graphs, since the last of those
    is_meeting: bool = False
    usual_seconds: float | None = None  # of a step; None before the second and after the last
    expected_seconds: float | None = None  # of this step; None if it runs a shape that has not been timed
    checkpoints: str = ""  # a pattern for their paths
    was_asked_to_stop: bool = False
    outcome: Outcome = ""
    error: str = ""


@dataclass
class _Step:
    shapes: set[Hashable] = field(default_factory=set)
    excused_seconds: float = 0
    has_compiled: bool = False
    is_excused: bool = False


_pulse = Pulse()
_lock = threading.RLock()
_files: dict[tuple[str, int], int] = {}
_works: list[str] = []
_step: _Step | None = None
_seconds_of_shape: dict[Hashable, float] = {}


def note(**changes: object) -> None:
    """Give a sign of life, and change these fields."""
    with _lock:
        vars(_pulse).update(changes, signs=_pulse.signs + 1)
        if folder := os.environ.get(FOLDER_VARIABLE):
            key = folder, os.getpid()
            with suppress(FileNotFoundError):  # the watcher has left, and this process has outlived its rank
                if key not in _files:
                    _files[key] = os.open(Path(folder, str(os.getpid())), os.O_WRONLY | os.O_CREAT, 0o600)
                os.pwrite(_files[key], json.dumps(vars(_pulse)).encode() + b"\n", 0)


def read(path: Path) -> Pulse | None:
    """None if the file is being written."""
    try:
        return Pulse(**json.loads(path.read_bytes().partition(b"\n")[0]))
    except (OSError, ValueError, TypeError):
        return None


def note_outcome(outcome: Outcome, error: str = "") -> None:
    note(outcome=outcome, error=error[:_LONGEST_TEXT])


def has_outcome() -> bool:
    return bool(_pulse.outcome)


def is_a_wait(work: str) -> bool:
    return work.startswith("Waiting")


def foremost(works: Sequence[str]) -> str:
    """A wait, since that excuses the most, or else the latest."""
    return max(reversed(works), key=is_a_wait, default="")


@contextmanager
def working(work: str, compiles: bool = False) -> Iterator[None]:
    """The block may take any time while it computes or uses the disk. Work named "Waiting ..." need do neither."""
    work, started = work[:_LONGEST_TEXT], time.monotonic()
    step = _step if _step and threading.current_thread() is threading.main_thread() else _Step()
    was_excused, step.is_excused = step.is_excused, True
    step.has_compiled |= compiles and not was_excused
    with _lock:
        _works.append(work)
        note(work=foremost(_works))
    try:
        yield
    finally:
        with _lock:
            _works.remove(work)
            note(work=foremost(_works))
        step.is_excused = was_excused
        step.excused_seconds += 0 if was_excused else time.monotonic() - started


@contextmanager
def meeting(of_all_ranks: bool) -> Iterator[None]:
    """The block waits for other ranks."""
    place = {"meetings": _pulse.meetings + 1, "launches": 0} if of_all_ranks else {}
    note(is_meeting=True, **place)
    try:
        yield
    finally:
        note(is_meeting=False)


def note_launch(shape: Hashable = None) -> None:
    """Work goes to the device. Launches with an equal `shape` take about as long."""
    expected = _pulse.expected_seconds
    if _step and not _step.is_excused and shape is not None:
        _step.shapes.add(shape)
        known = _seconds_of_shape.get(shape)
        expected = None if expected is None or known is None else max(expected, known)
    note(launches=_pulse.launches + 1, expected_seconds=expected)


def steps(items: Iterable[Item]) -> Iterator[Item]:
    """Time the turns of a loop that keeps a steady pace, so that one which takes far longer is known to be stuck."""
    global _step
    recent: deque[float] = deque(maxlen=25)
    try:
        for item in items:
            _step, started = _Step(), time.monotonic()
            yield item
            recent.append(time.monotonic() - started - _step.excused_seconds)
            if not _step.has_compiled:  # or the graph's own time has been excused too
                _seconds_of_shape.update(dict.fromkeys(_step.shapes, recent[-1]))
            note(usual_seconds=median_low(recent), expected_seconds=median_low(recent))
    finally:
        _step = None
        _seconds_of_shape.clear()
        note(usual_seconds=None, expected_seconds=None)
