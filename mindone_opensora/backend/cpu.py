"""Settings for the CPU: threads that do not stall beside other programs, and fast convolutions.

MindSpore's threads wait for each other by yielding their core. Beside a busy program each yield gives away a whole time
slice, in every kernel, and a small step takes thirty times as long. So the kernel threads are kept beside the
actor threads, on the spare cores, where they mostly yield to each other.

The actor threads stay free: oneDNN divides a convolution by the number of their cores, and that changes its rounding.
"""

import os
import platform
import threading
import time
from contextlib import suppress
from itertools import count as counter
from pathlib import Path

import mindspore as ms
from mindspore._c_expression import RuntimeConf

_INTERVAL = 0.25  # seconds
_calls = counter()
_LIMIT = "ONEDNN_MAX_CPU_ISA"
_OURS_TO_SET = platform.machine() == "x86_64" and _LIMIT not in os.environ


def _busy_seconds(cores: set[int]) -> dict[int, float]:
    rows = (
        line.split() for line in Path("/proc/stat").read_text().splitlines() if line[:3] == "cpu" and line[3] != " "
    )
    ticks = {int(row[0][3:]): sum(map(int, row[1:4])) for row in rows}  # user, nice and system
    return {core: count / os.sysconf("SC_CLK_TCK") for core, count in ticks.items() if core in cores}


def _threads() -> tuple[dict[int, int], dict[int, int]]:
    """Return the actor threads and the kernel threads, with the core on which each last ran."""
    actors, helpers = {}, {}
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # the thread has ended
            name, _, fields = (task / "stat").read_text().partition("(")[2].rpartition(")")
            core = int(fields.split()[36])
            if name.startswith("ActorThread"):
                actors[int(task.name)] = core
            elif name.startswith("KernelThread"):
                helpers[int(task.name)] = core
    return actors, helpers


def spare_cores(allowed: int, used_by_others: float) -> int:
    return max(allowed - int(used_by_others + 0.3), 1)


def _watch() -> None:
    allowed = chosen = os.sched_getaffinity(0)
    busy, own, then = sum(_busy_seconds(allowed).values()), time.process_time(), time.monotonic()
    while True:
        time.sleep(_INTERVAL)
        before = busy - own, then
        busy, own, then = sum(_busy_seconds(allowed).values()), time.process_time(), time.monotonic()
        count = spare_cores(len(allowed), max(busy - own - before[0], 0) / (then - before[1]))
        if count == len(chosen) == len(allowed):
            continue
        actors, helpers = _threads()
        in_use = [core for core in (*actors.values(), *helpers.values()) if core in allowed]
        chosen = set(list(dict.fromkeys([*in_use, *sorted(allowed)]))[:count])
        for thread in helpers:
            with suppress(OSError):
                os.sched_setaffinity(thread, chosen)


def configure(count: int | None) -> None:
    """Set the number of threads, which MindSpore fixes at its first graph. So only a process's first call counts."""
    if next(_calls):
        return
    if count and not RuntimeConf.get_instance().is_op_threads_num_configured():
        ms.device_context.cpu.op_tuning.threads_num(count)
    if count == 1:  # the threads that prepare kernels ahead of their launch would still yield
        os.environ.setdefault("MS_DEV_RUNTIME_CONF", "pipeline:False")
    if hasattr(os, "sched_getaffinity") and Path("/proc/stat").exists():
        threading.Thread(target=_watch, name="cpu-threads", daemon=True).start()


def favour_convolutions() -> None:
    """Limit oneDNN to AVX2. It reads its limit once, when the first operator runs.

    With AVX-512, oneDNN 3.10 hands MindSpore's channels-first convolutions to its reference kernel, which is about a
    hundred times slower.
    """
    if _OURS_TO_SET:
        os.environ[_LIMIT] = "AVX2"


def favour_products() -> None:
    """Lift the limit, for a process that will not convolve: AVX-512 nearly doubles the rate of matrix products."""
    if _OURS_TO_SET:
        os.environ.pop(_LIMIT, None)
