"""This process: how much memory it could have, when that is collected, and when it ends."""

import atexit
import ctypes
import gc
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from mindone_opensora.base.errors import UserError

GIB = 2**30
_PR_SET_PDEATHSIG = 1
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_memory() -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), resource.getrlimit(resource.RLIMIT_AS)[0]]
    for name in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(name).read_text()))
    return min(limit for limit in limits if limit > 0)


def require_memory(job: str, needed: float, available: float, place: str, remedy: str) -> None:
    """`needed` is a lower bound in bytes, so that no job that fits is refused."""
    if needed > available:
        raise UserError(
            f"{job} needs at least {needed / GIB:,.0f} GiB of {place}'s memory, which is {available / GIB:,.0f} GiB.",
            remedy,
        )


@contextmanager
def without_collection() -> Iterator[None]:
    """For short work that keeps what it makes. Python would search MindSpore's many objects for garbage in vain."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def signal_when_parent_ends(number: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))


@cache
def pause_at_exit(seconds: float) -> None:
    """Pause once, after all of Python's exit handlers, and before the destructors of native libraries."""
    libc = ctypes.CDLL(None)
    # C calls its handlers in reverse order, so this one is registered as late as Python can.
    atexit.register(libc.__cxa_atexit, libc.usleep, ctypes.c_void_p(round(seconds * 1e6)), None)
