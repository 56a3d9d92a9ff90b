"""Lets Ctrl-C raise KeyboardInterrupt while graphs run.

Every graph that MindSpore runs installs a handler for SIGINT that sends the process SIGTERM, and leaves it in place.
"""

import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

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
