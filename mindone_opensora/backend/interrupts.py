"""Requests to stop while graphs run: they raise KeyboardInterrupt, or are collected for a run that must save first.

Every graph that MindSpore runs installs a handler for SIGINT that sends the process SIGTERM, and leaves it in place.
"""

import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from mindone_opensora.base import pulse

# mpirun passes SIGUSR1 on to every rank, whereas it follows SIGTERM with SIGKILL a second later.
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_pending = threading.Event()


def _interrupt(_number: int, frame: FrameType | None) -> None:
    """MindSpore does not recover from an exception in the middle of compiling, so there only a second one raises."""
    callers = (str(caller.f_globals.get("__name__")) for caller, _ in traceback.walk_stack(frame))
    if _pending.is_set() or not any(name.startswith("mindspore.") for name in callers):
        _pending.clear()
        raise KeyboardInterrupt
    _pending.set()


def raise_if_interrupted() -> None:
    if _pending.is_set():
        _pending.clear()
        raise KeyboardInterrupt


@contextmanager
def interruptible() -> Iterator[None]:
    """Here SIGTERM counts as Ctrl-C, unless the program handles it itself. Its handlers hold again afterwards."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(_pending.clear)
            for number, usual in ((signal.SIGINT, signal.default_int_handler), (signal.SIGTERM, signal.SIG_DFL)):
                if (own := signal.getsignal(number)) is not None:
                    stack.callback(signal.signal, number, own)
                if own == usual:
                    signal.signal(number, _interrupt)
        yield
        raise_if_interrupted()


@contextmanager
def collecting_stop_requests(at_a_terminal: bool) -> Iterator[list[int]]:
    """Collects the stop signals, so that the update in progress can finish and be saved. A second Ctrl-C aborts.

    Once a graph has run, MindSpore turns Ctrl-C into SIGTERM, which launchers and schedulers may also send twice.
    """
    received: list[int] = []

    def note(number: int, _frame: FrameType | None) -> None:
        is_second = (at_a_terminal and received) or (number == signal.SIGINT and number in received)
        if is_second and number != signal.SIGHUP:  # both the shell and the kernel may send that
            raise KeyboardInterrupt
        received.append(number)
        pulse.note(was_asked_to_stop=True)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
            for number in _STOP_SIGNALS if under_nohup else (*_STOP_SIGNALS, signal.SIGHUP):
                stack.callback(signal.signal, number, signal.signal(number, note) or signal.SIG_DFL)
        yield received
