"""Hears a request to stop training."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from mindone_opensora.parallel.watchdog import STOP_SIGNALS


@contextmanager
def collecting_stop_requests(at_a_terminal: bool) -> Iterator[list[int]]:
    """Collects the stop signals, so that the update in progress can finish and be saved. A second Ctrl-C aborts.

    Once a graph has run, MindSpore turns Ctrl-C into SIGTERM, which launchers and schedulers may also send twice.
    """
    received: list[int] = []

    def note(number: int, _frame: Any) -> None:
        is_second = (at_a_terminal and received) or (number == signal.SIGINT and number in received)
        if is_second and number != signal.SIGHUP:  # both the shell and the kernel may send that
            raise KeyboardInterrupt
        received.append(number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
            for number in STOP_SIGNALS if under_nohup else (*STOP_SIGNALS, signal.SIGHUP):
                stack.callback(signal.signal, number, signal.signal(number, note) or signal.SIG_DFL)
        yield received
