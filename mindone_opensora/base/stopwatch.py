"""Sorts a thread's time by what it went to, so that a slow rank can be told from those that waited for it."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

# A rank's own work; calls in which it may wait for any other rank; and the graphs of networks.
Use = Literal["work", "waiting", "graph"]


class _Account(threading.local):
    def __init__(self) -> None:
        self.seconds: dict[Use, float] = {"work": 0.0, "waiting": 0.0, "graph": 0.0}
        self.use: Use = "work"
        self.since = time.perf_counter()

    def switch(self, use: Use) -> Use:
        now, before = time.perf_counter(), self.use
        self.seconds[before] += now - self.since
        self.use, self.since = use, now
        return before


_account = _Account()


@contextmanager
def spent_on(use: Use) -> Iterator[None]:
    """The innermost block decides, except that a graph which runs as part of a wait counts as waiting."""
    before = _account.switch("waiting" if (use, _account.use) == ("graph", "waiting") else use)
    try:
        yield
    finally:
        _account.switch(before)


def seconds(use: Use) -> float:
    """This thread's total so far."""
    _account.switch(_account.use)
    return _account.seconds[use]
