"""A decoding process: runs the calls that arrive on its socket, one at a time."""

import contextlib
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator

from mindone_opensora.base.host import signal_when_parent_ends


def serve(channel: socket.socket, pulse_seconds: float) -> None:
    from mindone_opensora.base.errors import UserError
    from mindone_opensora.data.workers import receive, send
    from mindone_opensora.media.source import progress_listeners, wait_listeners
    from mindone_opensora.media.transforms import cv2

    last_pulse, is_waiting = time.monotonic(), False

    def pulse() -> None:
        nonlocal last_pulse
        if not is_waiting and time.monotonic() - last_pulse > pulse_seconds:
            send(channel, ("alive", None))
            last_pulse = time.monotonic()

    @contextlib.contextmanager
    def waiting(work: str) -> Iterator[None]:
        """A thread gives the pulse meanwhile, so a process that is frozen is still found out."""
        nonlocal is_waiting
        done, is_waiting = threading.Event(), True

        def beat() -> None:
            while not done.wait(min(pulse_seconds, 1)):
                send(channel, ("waiting", work))

        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            is_waiting = False
            send(channel, ("alive", None))

    cv2.setNumThreads(1)
    progress_listeners.append(pulse)
    wait_listeners.append(waiting)
    send(channel, ("ready", None))
    while True:
        function, arguments = receive(channel)
        try:
            reply = ("result", function(*arguments))
        except UserError as error:
            reply = ("error", error)
        except Exception:
            reply = ("error", RuntimeError(f"A decoding process failed:\n{traceback.format_exc()}"))
        send(channel, reply)
        del reply


if __name__ == "__main__":
    # A scheduler signals every process of a job. The trainer then still needs batches until it has saved.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if sys.platform == "linux":  # an idle worker sees its socket close, but one stuck in native code would not
        signal_when_parent_ends(signal.SIGKILL)
    with contextlib.suppress(EOFError, ConnectionError):
        serve(socket.socket(fileno=int(sys.argv[1])), float(sys.argv[2]))
