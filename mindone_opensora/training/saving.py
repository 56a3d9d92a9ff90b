"""Saves a run's checkpoints beside its training, one at a time.

The main thread copies the rank's share to the host, and another thread writes it. That thread calls neither MindSpore
nor a collective: rank 0's sees in the folder when all shares are there, and completes the checkpoint without waiting
for an update to end. The main threads tell each other of failures.
"""

import logging
import math
import shutil
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from enum import IntEnum
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.host import GIB
from mindone_opensora.base.waiting import doing
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.watchdog import SharedError
from mindone_opensora.training import best, checkpoint, snapshot
from mindone_opensora.training.agreement import failing_together
from mindone_opensora.training.metrics import writing
from mindone_opensora.training.schedule import Progress
from mindone_opensora.training.step import TrainStep
from mindone_opensora.weights import run
from mindone_opensora.weights.lora.of_runs import write_lora_files

log = logging.getLogger(__name__)

_BLOCK = 1 << 24  # elements
_LOOK_SECONDS = 0.1
_PATIENCE_SECONDS = 60  # of a rank that has failed alone, for the others' shares
_SHARE_OF_FREE_MEMORY = 0.5  # that the copies may take; the job's other needs vary


class State(IntEnum):
    """A rank's. That of the job is the highest."""

    IDLE = 0
    COMPLETING = 1
    WRITING = 2
    FAILED = 3


def saves_on_the_way(config: TrainConfig, progress: Progress, validates: bool) -> bool:
    """Whether a save may still come before the last step, and so need a copy. A validation may bring one."""
    intervals, others = [config.run.ckpt_save_steps], [config.run.ckpt_save_epochs, config.run.ckpt_save_minutes]
    if validates:
        intervals, others = [*intervals, config.validation.val_steps], [*others, config.validation.val_epochs]
    step, last = progress.step, progress.last_step
    return step < last and (any(others) or any(each and (last - 1) // each * each >= step for each in intervals))


class Saver:
    """Every rank makes the same calls, from its main thread. Leaving the context waits for the thread."""

    def __init__(self, output: Path, exchange: Exchange) -> None:
        self._output, self._exchange, self._group = output, exchange, exchange.group
        self._thread = ThreadPoolExecutor(1, "save")
        self._target: Path | None = None  # until all ranks know how its save has ended
        self._writing: list[Future[None]] = []  # this rank's share
        self._completing: list[Future[None]] = []  # what rank 0 does after that
        self._all_have_written, self._given_up = threading.Event(), threading.Event()
        self._deadline = math.inf
        self._room: Future[np.ndarray | None] | None = None
        self.has_failed = False

    def reserve(self, steps: Mapping[str, TrainStep]) -> None:
        """Set aside the memory that every copy will use, unless that is done."""
        if self._room:
            return
        free = snapshot.free_memory()  # before the collective, after which the host's other ranks take theirs
        neighbours = self._exchange.texts(socket.gethostname()).count(socket.gethostname())
        length = snapshot.length_of(snapshot.share_of(steps, self._group.rank))
        self._room = self._thread.submit(self._allocate, length, free / neighbours)

    def save(
        self,
        record: dict[str, Any],
        steps: Mapping[str, TrainStep],
        keep: int | None,
        waits: bool = False,
        first: Callable[[], None] | None = None,
    ) -> None:
        """Prune too, unless `keep` is None. Rank 0 calls `first` before the checkpoint gets its name.

        A save that `waits` takes no copy, and is whole on return.
        """
        self.finish()  # which may still be reading the copy
        if not waits:
            self.reserve(steps)
        self._target = target = run.checkpoint_path(self._output, record["step"])
        self._all_have_written.clear()
        with self._ending_on_failure(), failing_together(self._exchange), writing(target):
            record = {**record, "objectives": {name: step.record() for name, step in steps.items()}}
            share = snapshot.share_of(steps, self._group.rank)
            if waits or not self._room or (room := self._room.result()) is None:
                self._write(target, share)
            else:
                self._writing.append(self._thread.submit(self._write, target, snapshot.copied(share, room)))
        self._on_rank_zero(partial(self._complete, target, record, keep, first))
        if waits:
            self.finish()

    def mark(self, latest: best.Best, keep: int) -> None:
        """Make the checkpoint of the latest save the best one, once it is whole."""
        self._target = run.checkpoint_path(self._output, latest.step)
        self._on_rank_zero(partial(self._mark, latest, keep))

    @property
    def state(self) -> State:
        unfinished = [task for task in self._writing + self._completing if not task.done()]
        if any(task.exception() for task in self._writing + self._completing if task not in unfinished):
            return State.FAILED
        if unfinished:
            return State.WRITING if unfinished[0] in self._writing else State.COMPLETING
        return State.IDLE

    def hear(self, highest: State) -> None:
        """Take the state of the job, which the loop exchanges with its other news. Raise if a save has failed."""
        if highest == State.FAILED:
            self.finish()
        elif highest == State.COMPLETING:
            self._all_have_written.set()
        elif highest == State.IDLE:
            self._forget()

    def finish(self) -> None:
        """Wait for the save that is under way. If it has failed on any rank, all raise."""
        if not self._target:
            return
        with self._ending_on_failure():
            for tasks in (self._writing, self._completing):
                with failing_together(self._exchange):
                    for task in tasks:
                        task.result()
                self._all_have_written.set()
        self._forget()

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        """After an error the save under way may still end well, but no collective can be counted on."""
        try:
            if isinstance(error, Exception) and self._target:
                with doing("Saving a checkpoint"):
                    self._finish_alone(self._target)
        finally:
            self._given_up.set()
            self._thread.shutdown(cancel_futures=True)
            self._room = None

    def _finish_alone(self, target: Path) -> None:
        """A launcher kills the other ranks when this one ends, so it stays until they have done their part."""
        wait(self._writing)
        self._deadline = time.monotonic() + _PATIENCE_SECONDS
        if error := next(filter(None, (task.exception() for task in self._writing + self._completing)), None):
            if not isinstance(error, CancelledError):
                log.warning("The save of %s failed too: %s", target, error)
            return
        while self._staging(target).exists() and time.monotonic() < self._deadline:
            time.sleep(_LOOK_SECONDS)

    def _forget(self) -> None:
        self._target, self._writing, self._completing = None, [], []

    @contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        """All ranks give the save up together, and each clears the folder when its thread has ended."""
        try:
            yield
        except Exception as error:
            if self._target and (self._group.size == 1 or isinstance(error, SharedError)):
                self.has_failed = True
                self._given_up.set()
                wait(self._writing + self._completing)
                shutil.rmtree(self._staging(self._target), ignore_errors=True)
                self._forget()
            raise

    def _allocate(self, length: int, free: float) -> np.ndarray | None:
        """The first write to a page takes several times as long as a copy, so it is done here, beside training."""
        with suppress(MemoryError):
            if 4 * length <= _SHARE_OF_FREE_MEMORY * free:
                room = np.empty(length, np.float32)
                for start in range(0, length, _BLOCK):
                    self._check_in()
                    room[start : start + _BLOCK] = 0
                return room
        log.warning(
            "Training will wait while checkpoints are written. A copy of rank %d's share would take %.1f GiB, "
            "and the host has %.1f GiB free for each of its ranks.",
            *(self._group.rank, 4 * length / GIB, free / GIB),
        )
        return None

    def _on_rank_zero(self, work: Callable[[], None]) -> None:
        earlier = self._writing + self._completing

        def unless_one_has_failed() -> None:
            for task in earlier:
                task.result()
            work()

        if self._group.rank == 0:
            self._completing.append(self._thread.submit(unless_one_has_failed))

    def _staging(self, target: Path) -> Path:
        return run.unfinished_path(self._output, target.name)

    def _check_in(self) -> None:
        if self._given_up.is_set() or time.monotonic() > self._deadline:
            raise CancelledError

    def _write(self, target: Path, share: snapshot.Share) -> None:
        with writing(target):
            checkpoint.write_share(self._staging(target), share, self._group.rank, self._check_in)

    def _wait_for_shares(self, staging: Path) -> None:
        while True:
            is_last_look = self._all_have_written.is_set()
            if not (missing := checkpoint.missing_ranks(staging, self._group.size)):
                return
            if is_last_look:
                raise UserError(
                    f"Rank 0 cannot see the files of rank {missing[0]} in {staging}.",
                    "Put output_path on storage that all nodes share.",
                )
            self._check_in()
            self._all_have_written.wait(_LOOK_SECONDS)

    def _complete(
        self, target: Path, record: dict[str, Any], keep: int | None, first: Callable[[], None] | None
    ) -> None:
        with writing(target):
            if first:
                first()
            self._wait_for_shares(self._staging(target))
            checkpoint.commit(self._staging(target), target, record, self._group.size)
        log.info("Saved %s", target)
        with writing(self._output):
            if keep:  # first, to make room
                checkpoint.prune(self._output, keep)
            for file in write_lora_files(target, self._output):
                log.info("Wrote %s", file)

    def _mark(self, latest: best.Best, keep: int) -> None:
        with writing(self._output / best.FILE):
            best.mark(self._output, latest)
            checkpoint.prune(self._output, keep)
