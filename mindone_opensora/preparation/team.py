"""The ranks of one `prepare`. The first runs the command, and shares each costly stage with the others.

The first rank alone reads and writes the tables, from results in the order of their items. So the tables do not depend
on the number of ranks.
"""

import logging
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.base.waiting import doing
from mindone_opensora.preparation import messages, shares

log = logging.getLogger(__name__)

_MEETING_SECONDS = 1.0
_PROGRESS_SECONDS = 60.0
T = TypeVar("T")
R = TypeVar("R")
# Given a rank's items and its number of workers, it yields one result for each item. It must be importable.
Task = Callable[[Sequence[T], int], Generator[R, None, None]]


class Limit(NamedTuple):
    """Ends a stage as soon as its results, on all ranks together, count for more than `most`."""

    size_of: Callable[[Any], int]
    most: int
    error: UserError


class _Share(NamedTuple):
    task: Task
    items: Sequence[Any]
    workers: int
    limit: Limit | None

    def results(self) -> Generator[tuple[Any, int], None, None]:
        """Each with the size of all so far."""
        size = 0
        with closing(self.task(self.items, self.workers)) as results:
            for result in results:
                size += self.limit.size_of(result) if self.limit else 0
                if self.limit and size > self.limit.most:
                    raise self.limit.error
                yield result, size


class _Report(NamedTuple):
    """What a rank tells the others at each meeting."""

    done: int = 0
    size: int = 0
    digest: str | None = None  # of its results, once it has them all
    error: list[Any] | None = None


def _encoded(error: Exception) -> list[Any] | None:
    """An error that the command line prints without a traceback. Any other ends the job as a crash does."""
    if isinstance(error, UserError):
        return [error.message, error.remedy]
    if isinstance(error, OSError) and error.errno is not None:
        return [error.errno, error.strerror, error.filename and str(error.filename)]
    return None


def _decoded(fields: list[Any]) -> UserError | OSError:
    return UserError(*fields) if len(fields) == 2 else OSError(*fields)


class _Worker(threading.Thread):
    """Works through a rank's share, so that the main thread is free to meet the other ranks."""

    def __init__(self, fetch: Callable[[], _Share], deliver: Callable[[list[Any]], str]) -> None:
        super().__init__(name="share", daemon=True)
        self._fetch, self._deliver = fetch, deliver
        self.results: list[Any] = []
        self.report = _Report()
        self.crash: Exception | None = None
        self.is_called_off = False

    def run(self) -> None:
        try:
            with closing(self._fetch().results()) as results:
                for result, size in results:
                    if self.is_called_off:
                        return
                    self.results.append(result)
                    self.report = _Report(len(self.results), size)
            self.report = self.report._replace(digest=self._deliver(self.results))
        except Exception as error:
            if fields := _encoded(error):
                self.report = _Report(error=fields)
            else:
                self.crash = error


def _apply(function: Callable[[T], R], items: Sequence[T], _: int) -> Generator[R, None, None]:
    yield from map(function, items)


class Team:
    """`gather` returns every rank's value, as JSON keeps it. Without it, this process is the whole team."""

    def __init__(self, output: Path, rank: int = 0, gather: Callable[[Any], list[Any]] = lambda own: [own]) -> None:
        self._output, self.rank, self._gather = output, rank, gather
        self.places = [shares.Place(*place) for place in gather(shares.Place.here())]
        self.size = len(self.places)

    def map(
        self,
        stage: str,
        task: Task[T, R],
        items: Sequence[T],
        weights: Sequence[float] | None = None,
        workers: Sequence[int] | None = None,
        limit: Limit | None = None,
    ) -> list[R]:
        """The result for each item. Each rank gets weight in proportion to its `workers`."""
        workers = workers or [1] * self.size
        if not items:
            return []
        if self.size == 1:
            return [result for result, _ in _Share(task, items, workers[0], limit).results()]
        divided = shares.divide(weights or [1] * len(items), workers)
        own, *others = (
            _Share(task, [items[number] for number in numbers], count, limit)
            for numbers, count in zip(divided, workers, strict=True)
        )
        with messages.mailbox(self._output) as folder, doing(stage):
            digests = [messages.post(folder / f"to-{rank}", share) for rank, share in enumerate(others, 1)]
            most = limit.most if limit else None
            self._gather({"stage": stage, "mailbox": folder.name, "digests": digests, "most": most})
            worker = _Worker(lambda: own, lambda _: "")
            reports = self._work(worker, stage, len(items), most)
            self._raise_failure(reports, limit)
            ordered: list[Any] = [None] * len(items)
            for rank, numbers in enumerate(divided):
                digest = str(reports[rank].digest)
                results = messages.collect(folder / f"from-{rank}", digest) if rank else worker.results
                for number, result in zip(numbers, results, strict=True):
                    ordered[number] = result
        return ordered

    def decoders(self, per_host: int | None) -> list[int]:
        """How many decoding processes each rank starts."""
        return shares.per_host(self.places, per_host) if per_host else shares.cores_of(self.places)

    def each(self, stage: str, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """As `map`, for a function of one item."""
        return self.map(stage, partial(_apply, function), items)

    def _work(self, worker: _Worker, stage: str, total: int, most: int | None) -> list[_Report]:
        """Meet the others until all are done or one has failed, so that none works on in vain or outwaits a timeout."""
        worker.start()
        spoke = time.monotonic()
        try:
            while True:
                worker.join(_MEETING_SECONDS)
                if worker.crash:
                    raise worker.crash
                reports = [_Report(*report) for report in self._gather(worker.report)]
                busy = [str(rank) for rank, report in enumerate(reports) if report.digest is None]
                is_over_the_limit = most is not None and sum(report.size for report in reports) > most
                if not busy or is_over_the_limit or any(report.error for report in reports):
                    return reports
                if self.rank == 0 and time.monotonic() - spoke > _PROGRESS_SECONDS:
                    done, spoke = sum(report.done for report in reports), time.monotonic()
                    log.info("%s: %s of %s. At work: rank %s.", stage, f"{done:,}", f"{total:,}", listing(busy))
        finally:
            worker.is_called_off = True

    def _raise_failure(self, reports: Sequence[_Report], limit: Limit | None) -> None:
        for rank, report in enumerate(reports):
            if report.error:
                log.info("Rank %d, on %s, has failed.", rank, self.places[rank].host)
                raise _decoded(report.error)
        if limit and sum(report.size for report in reports) > limit.most:
            raise limit.error

    @contextmanager
    def leading(self) -> Iterator[None]:
        """The first rank's block. The other ranks end as it does."""
        try:
            yield
        except Exception as error:
            if fields := _encoded(error):
                self._gather({"error": fields})
            raise
        self._gather({"error": None})

    def follow(self) -> None:
        """Do this rank's share of each stage, until the first rank is done."""
        while True:
            with doing("Waiting for the first rank"):
                order = self._gather(None)[0]
            if "error" in order:
                break
            folder = self._output / order["mailbox"]
            fetch = partial(messages.collect, folder / f"to-{self.rank}", order["digests"][self.rank - 1])
            with doing(order["stage"]):
                worker = _Worker(fetch, partial(messages.post, folder / f"from-{self.rank}"))
                self._work(worker, order["stage"], 0, order["most"])
        if order["error"]:
            raise _decoded(order["error"])
