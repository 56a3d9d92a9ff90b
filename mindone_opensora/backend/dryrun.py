"""The Ascend dry run: the real compiler and memory planner, with no card and no values.

Kernels request no workspace here and no figure was compared with hardware, so a card needs more than the peak.
"""

import csv
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from mindone_opensora.backend import standins


@contextmanager
def simulated_process(arguments: Sequence[str], ranks: int, trace: bool = False) -> Iterator[Path]:
    """Run Python as rank 0 of `ranks` in the simulation, and yield the folder that it worked in.

    It has a process of its own, since the stand-ins cannot be unloaded and a gap in them is a crash.
    """
    with tempfile.TemporaryDirectory(prefix="dry-run-") as name:
        folder = Path(name)
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(("MS_", "ASCEND", "OMPI_"))}
        environment = inherited | {
            "LD_LIBRARY_PATH": str(standins.build(folder / "cann")),
            "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
            "ASCEND_OPP_PATH": "cann",  # MindSpore 2.7 cannot be imported unless this names a folder
            "MS_SIMULATION_LEVEL": "1",
            "RANK_SIZE": str(ranks),
            "RANK_ID": "0",
            "GLOG_v": "3",
        }
        if trace:
            environment["MS_ALLOC_CONF"] = "memory_tracker:True"
        done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"The dry run ended with status {done.returncode}:\n{done.stderr[-6000:]}")
        yield folder


def _executed(folder: Path) -> Iterator[tuple[str, str]]:
    """Each launch's kernel, with its group of ranks if it is a collective."""
    for path in folder.rglob("execute_order.csv"):
        with path.open() as file:
            for row in csv.DictReader(file):
                yield re.sub(r".*/|-op\d+$", "", row["node_name"]), row.get("group") or ""


def launched_kernels(folder: Path) -> Counter[str]:
    """How often each kernel was launched, views included."""
    return Counter(kernel for kernel, _ in _executed(folder))


def launched_collectives(folder: Path) -> dict[str, Counter[str]]:
    """The same for the collectives, by the name of their group."""
    groups: dict[str, Counter[str]] = {}
    for kernel, group in _executed(folder):
        if group:
            groups.setdefault(group, Counter())[kernel] += 1
    return groups


_LAUNCH = re.compile(r"^\((.*)\) = \S*?(\w+)-op\d+\(([^,)]*).*\n(.*) <- (.*)", re.MULTILINE)
_TENSOR = re.compile(r"[A-Za-z]+(\d*):\[([\d, ]*)\]")
_VIEWS = ("Reshape", "ExpandDims", "Squeeze")


class Operand(NamedTuple):
    shape: tuple[int, ...]
    itemsize: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Launch(NamedTuple):
    kernel: str
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    is_view: bool  # a reshape of a graph's input or output is none, since it copies

    @property
    def bytes_moved(self) -> int:
        return 0 if self.is_view else sum(operand.size * operand.itemsize for operand in self.inputs + self.outputs)


def _operands(text: str) -> tuple[Operand, ...]:
    found = _TENSOR.findall(text)
    return tuple(Operand(tuple(map(int, re.findall(r"\d+", shape))), int(bits or 8) // 8) for bits, shape in found)


def traced_launches(folder: Path) -> list[Launch]:
    """Every launch with the shapes of its operands. Needs `trace`."""
    launches = []
    for path in folder.rglob("tracker_graph.ir"):
        for written, kernel, first_read, outputs, inputs in _LAUNCH.findall(path.read_text()):
            is_view = kernel.endswith("View") or (kernel.startswith(_VIEWS) and written == first_read)
            launches.append(Launch(kernel, _operands(inputs), _operands(outputs), is_view))
    return launches


def _thread_seconds() -> dict[int, float]:
    seconds = {}
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has ended
            seconds[int(path.parent.name)] = int(path.read_text().split()[0]) / 1e9
    return seconds


def work_clock() -> Callable[[], float]:
    """Inside the simulation: a clock of CPU seconds from now, without the threads that poll its streams.

    On a card those block in aclrtProcessReport. Simulated, it returns at once, so each spins on any core it gets.
    They are the threads that stay busy while this one sleeps, and from here on they get only idle cores.
    """
    time.sleep(1)  # workers that spin briefly before they sleep
    before = _thread_seconds()
    time.sleep(1)
    pollers = [thread for thread, seconds in _thread_seconds().items() if seconds - before.get(thread, seconds) > 0.05]
    for thread in pollers:
        os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))

    def worked() -> float:
        seconds = _thread_seconds()
        return time.process_time() - sum(seconds[thread] for thread in pollers)

    started = worked()
    return lambda: worked() - started
