"""A pool of decoding processes that can be killed one by one. They are started afresh, never forked.

MindSpore 2.10's `GeneratorDataset` only warns about a hung worker and keeps waiting, and it answers a killed worker by
terminating the trainer without naming the sample.
"""

import logging
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.waiting import doing
from mindone_opensora.data.text_files import printable
from mindone_opensora.media.source import BadClip

log = logging.getLogger(__name__)


_HEADER = struct.Struct("=Q")
_START_SECONDS = 300.0  # importing from a cold network file system
T = TypeVar("T")
R = TypeVar("R")


def send(channel: socket.socket, message: Any) -> None:
    arrays: list[pickle.PickleBuffer] = []
    body = pickle.dumps(message, protocol=5, buffer_callback=arrays.append)
    parts = [memoryview(body), *(array.raw() for array in arrays)]
    channel.sendall(b"".join(map(_HEADER.pack, [len(parts), *(part.nbytes for part in parts)])))
    for part in parts:
        channel.sendall(part)


def _read(channel: socket.socket, size: int) -> memoryview:
    whole = rest = np.empty(size, np.uint8).data
    while rest.nbytes:
        # One call for the whole array: each return to Python would have to win the GIL back from the training loop.
        count = channel.recv_into(rest, 0, socket.MSG_WAITALL)
        if not count:
            raise EOFError
        rest = rest[count:]
    return whole


def receive(channel: socket.socket) -> Any:
    (count,) = _HEADER.unpack(_read(channel, _HEADER.size))
    sizes = _HEADER.iter_unpack(_read(channel, count * _HEADER.size))
    body, *arrays = (_read(channel, size) for (size,) in sizes)
    return pickle.loads(body, buffers=arrays)


class _Lost(Exception):
    """The process died or hung."""


class _Worker:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.channel, theirs = socket.socketpair()
        root = Path(__file__).parents[2]  # `-m` imports from here: this very package, and none of the user's files
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.worker_main", str(theirs.fileno()), str(timeout / 10)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd=root,
                env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,
            )
        self.ready = False

    def _receive(self, seconds: float) -> Any:
        # Unlike settimeout(), this keeps the socket blocking, which MSG_WAITALL needs.
        whole, part = divmod(max(seconds, 1e-3), 1)
        self.channel.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", int(whole), int(part * 1e6)))
        return receive(self.channel)

    def call(self, function: Callable[..., R], arguments: tuple) -> R:
        try:
            if not self.ready:
                self._receive(_START_SECONDS)
                self.ready = True
            send(self.channel, (function, arguments))
            kind, value = self._receive(self.timeout)
            while kind in ("alive", "waiting"):
                with doing(value) if kind == "waiting" else nullcontext():
                    state = kind
                    while kind == state:
                        kind, value = self._receive(self.timeout)
        except BlockingIOError:
            self.stop()
            raise _Lost(f"its decoder made no progress for {self.timeout:g} s (decode_timeout)") from None
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(5)
            self.stop()
            raise _Lost(f"its decoding process {self._fate()}") from None
        if kind == "error":
            raise value
        return value

    def _fate(self) -> str:
        code = self.process.returncode or 0
        if code >= 0:
            return f"exited with status {code}"
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        return f"was killed by {name}" + (", as happens when memory runs out" if name == "SIGKILL" else "")

    def stop(self) -> None:
        self.process.kill()
        with suppress(subprocess.TimeoutExpired):  # a process waiting on a dead mount cannot even be killed
            self.process.wait(5)
        self.channel.close()


class WorkerPool:
    """Runs calls in processes. Each thread owns one, which it starts on first use and replaces when it is lost."""

    def __init__(self, size: int, timeout: float) -> None:
        self.size = size
        self._timeout = timeout
        self._threads = ThreadPoolExecutor(size, "decode")
        self._workers: dict[int, _Worker] = {}
        self._lock = threading.Lock()
        self._closed = False

    def __enter__(self) -> "WorkerPool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def process_ids(self) -> list[int]:
        with self._lock:
            return [worker.process.pid for worker in self._workers.values()]

    def submit(self, name: str, function: Callable[..., R], *arguments: Any) -> "Future[R | BadClip]":
        """Run an importable function for the clip `name`. A `BadClip` is returned, not raised."""
        return self._threads.submit(self._run, name, function, arguments)

    def _own_worker(self) -> _Worker:
        with self._lock:
            if self._closed:
                raise CancelledError
            if threading.get_ident() not in self._workers:
                self._workers[threading.get_ident()] = _Worker(self._timeout)
            return self._workers[threading.get_ident()]

    def _run(self, name: str, function: Callable[..., R], arguments: tuple, retry: bool = True) -> R | BadClip:
        worker = self._own_worker()
        try:
            return worker.call(function, arguments)
        except BadClip as error:
            return BadClip(name, error.reason, error.lasting)
        except _Lost as lost:
            with self._lock:
                del self._workers[threading.get_ident()]
            if self._closed:
                raise CancelledError from None
            if retry:  # the clip may be innocent, and replacing it would make the run unrepeatable
                log.warning("While reading %s, %s. Trying once more.", printable(name), lost)
                return self._run(name, function, arguments, retry=False)
            if not worker.ready:
                raise UserError(f"A decoder could not start: {lost}.", "Look at its messages above.") from None
            return BadClip(name, str(lost), lasting=False)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for worker in self._workers.values():
                worker.process.kill()
        self._threads.shutdown(cancel_futures=True)
        while self._workers:
            self._workers.popitem()[1].stop()


def in_order(items: Iterable[T], start: Callable[[T], "Future[R]"], ahead: int) -> Iterator[tuple[T, R]]:
    """Each item with its result, while at most `ahead` later ones are under way."""
    pending: deque[tuple[T, Future[R]]] = deque()
    try:
        for item in items:
            pending.append((item, start(item)))
            if len(pending) > ahead:
                yield pending[0][0], pending.popleft()[1].result()
        while pending:
            yield pending[0][0], pending.popleft()[1].result()
    finally:
        for _, future in pending:
            future.cancel()
