"""Says what a long pause is for, and keeps compilation out of the time that is said to remain."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from mindone_opensora.base import pulse

log = logging.getLogger(__name__)

_PATIENCE = 4.0  # seconds
# Options of a bar that appears only after a while, and is redrawn seldom enough for a log file.
SLOW_BAR: dict[str, Any] = {"delay": _PATIENCE, "mininterval": 2}
_compilations = 0


@contextmanager
def doing(work: str) -> Iterator[None]:
    """Name the block's work once it has taken a few seconds. See `pulse.working` for how long it may take."""
    timer = threading.Timer(_PATIENCE, log.info, ("%s...", work))
    timer.daemon = True
    timer.start()
    try:
        with pulse.working(work):
            yield
    finally:
        timer.cancel()


def note_compilation(work: str | None) -> None:
    """MindSpore holds Python's lock while it compiles, so no timer could speak, and this is said beforehand."""
    global _compilations
    _compilations += 1
    if work:
        log.info("Compiling %s...", work)


class ProgressBar(tqdm):
    """Does not count the time of an iteration in which a graph was compiled."""

    def __init__(self, **options: Any) -> None:
        self._seen = _compilations
        super().__init__(**options)

    def update(self, n: float | None = 1) -> bool | None:
        pulse.note()
        if self._seen == _compilations or self.disable:
            return super().update(n)
        self._seen = _compilations
        self.unpause()
        self.n += n
        self.last_print_n = self.n
        self.initial += n
        return self.refresh()
