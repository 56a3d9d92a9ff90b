"""Turns loaded batches into a step's inputs. If that needs no card, a thread does it while the card takes a step."""

import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from mindone_opensora.backend.graph import Batch
from mindone_opensora.base.rng import generator
from mindone_opensora.data.loader import LoadedBatch
from mindone_opensora.training.objectives.objective import Objective
from mindone_opensora.training.trial import naming_the_bucket


class Prepared(NamedTuple):
    batch: LoadedBatch
    inputs: Batch
    waited: float  # seconds, for the loader


class Lookahead:
    """A failure is returned when its batch's turn comes, so that the ranks can tell each other of it."""

    def __init__(
        self, objective: Objective, batches: Iterator[LoadedBatch], seed: int, shares_samples: bool = False
    ) -> None:
        self._objective, self._batches, self._seed, self._shares_samples = objective, batches, seed, shares_samples
        self._thread = ThreadPoolExecutor(1, "prepare") if objective.prepares_on_the_host else None
        self._ahead: tuple[LoadedBatch, Future[Batch]] | Exception | None = None

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown(cancel_futures=True)

    def _prepare(self, batch: LoadedBatch) -> Batch:
        with naming_the_bucket(batch):
            return self._objective.prepare(
                batch, generator(self._seed, "training", batch.micro.epoch, batch.micro.index)
            )

    def _load(self) -> LoadedBatch | Exception:
        """It may run collectives, so it stays with the main thread. After the last batch it gives StopIteration."""
        try:
            return next(self._batches)
        except Exception as error:
            return error

    def _start(self, thread: ThreadPoolExecutor) -> tuple[LoadedBatch, Future[Batch]] | Exception:
        batch = self._load()
        return batch if isinstance(batch, Exception) else (batch, thread.submit(self._prepare, batch))

    def take(self) -> Prepared | Exception:
        asked = time.perf_counter()
        if self._thread is None:
            return self._prepared_now(self._load(), time.perf_counter() - asked)
        due = self._ahead or self._start(self._thread)
        if isinstance(due, Exception):
            return due
        self._ahead = self._start(self._thread)
        waited = time.perf_counter() - asked
        try:
            return Prepared(due[0], due[1].result(), waited)
        except Exception as error:
            return error

    def _prepared_now(self, batch: LoadedBatch | Exception, waited: float) -> Prepared | Exception:
        try:
            return batch if isinstance(batch, Exception) else Prepared(batch, self._prepare(batch), waited)
        except Exception as error:
            if self._shares_samples:  # the others may wait in the VAE's collectives
                raise
            return error
