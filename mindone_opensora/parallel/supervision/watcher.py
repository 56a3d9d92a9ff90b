"""A process beside each rank. It tells the hub how the rank is, even if that is stopped or holds Python's lock."""

import os
import select
import shutil
import signal
import socket
import sys
import time
from contextlib import suppress
from functools import cached_property
from glob import glob
from pathlib import Path
from typing import NamedTuple

import psutil

from mindone_opensora.base import pulse
from mindone_opensora.parallel.supervision import stacks, verdict
from mindone_opensora.parallel.supervision.messages import Clock, Contact, Line, RankReport

_INTERVAL = 1.0  # seconds
_PROBE_SECONDS = 4.0
_DUMP_SECONDS = 5.0
# Less than this is only the upkeep of libraries and trackers.
_BUSY_CORES, _BUSY_BYTES_A_SECOND = 0.05, 50_000
_STOPPED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


class Usage(NamedTuple):
    main_seconds: float
    seconds: float  # with the processes that it has started
    disk_bytes: int


def usage_of(rank: psutil.Process) -> Usage:
    main = seconds = disk = 0
    with suppress(psutil.Error):
        main = sum(thread.user_time + thread.system_time for thread in rank.threads() if thread.id == rank.pid)
        for process in (rank, *rank.children(recursive=True)):
            with suppress(psutil.Error, AttributeError):  # some kernels count no bytes
                if process.pid != os.getpid():
                    seconds += sum(process.cpu_times()[:4])
                    disk += sum(process.io_counters()[2:4])
    return Usage(main, seconds, disk)


class Watcher:
    def __init__(self, contact: Contact, folder: Path, rank: int, process: int, main: int, spare: int) -> None:
        """`main` is Python's name for the main thread, and `spare` the kernel's for one that only takes signals."""
        self.contact, self.folder, self.main, self.spare = contact, folder, main, spare
        self.line = Line(contact.address, contact.port)
        self.dumps, self.stops = (os.open(folder / name, os.O_RDWR) for name in ("dumps", "stops"))
        self.report = RankReport(
            node_id=contact.node_id, attempt=contact.attempt, rank=rank, host=socket.gethostname(), process=process
        )
        self.pulses: dict[int, pulse.Pulse] = {}
        self.start_over()

    @cached_property
    def process(self) -> psutil.Process:
        """A rank with a mistake on its command line is gone before its watcher has started."""
        return psutil.Process(self.report.process)

    def start_over(self) -> None:
        report = self.report
        report.quiet_seconds, report.idle_seconds, report.place, report.stack = 0, 0, "", ""
        self.usage: Usage | None = None
        self.probed_at = self.dumped_at = self.main_seconds = 0.0

    def read_pulses(self) -> bool:
        """Return whether there is a new sign of life."""
        before, self.pulses = self.pulses, {}
        for path in self.folder.glob("[0-9]*"):
            process = int(path.name)
            if process != self.report.process and not psutil.pid_exists(process):
                path.unlink(missing_ok=True)
            elif found := pulse.read(path) or before.get(process):
                self.pulses[process] = found
        self.report.pulse = self.pulses.get(self.report.process, self.report.pulse)
        self.report.work = pulse.foremost([each.work for each in self.pulses.values() if each.work])
        self.report.was_asked_to_stop = self.report.pulse.was_asked_to_stop or os.fstat(self.stops).st_size > 0
        return self.pulses != before

    def probe(self) -> None:
        report, before, now = self.report, self.usage, usage_of(self.process)
        seconds, self.probed_at, self.usage = report.quiet_seconds - self.probed_at, report.quiet_seconds, now
        report.load = max(os.getloadavg()[0] / (os.cpu_count() or 1), 1)
        if not before:
            return
        self.main_seconds += now.main_seconds - before.main_seconds
        computes = now.main_seconds > before.main_seconds or now.seconds - before.seconds > _BUSY_CORES * seconds
        if now.disk_bytes - before.disk_bytes > _BUSY_BYTES_A_SECOND * seconds:
            self.start_over()
        elif computes and not report.pulse.is_meeting:  # a collective may spin while it waits
            report.idle_seconds = 0

    def dump(self) -> list[stacks.Frame]:
        """A thread that runs must write its own stack, and a sleeping one is best not woken."""
        status = self.process.status()
        os.ftruncate(self.dumps, 0)
        sleeps = status in (psutil.STATUS_SLEEPING, psutil.STATUS_DISK_SLEEP)
        os.kill(self.spare if sleeps else self.process.pid, stacks.SIGNAL)
        if status in _STOPPED:
            self.process.resume()
        deadline, size = time.monotonic() + _DUMP_SECONDS, 0
        while time.monotonic() < deadline:
            time.sleep(0.2)
            before, size = size, os.fstat(self.dumps).st_size
            if size == before > 0:
                break
        if status in _STOPPED:
            with suppress(psutil.NoSuchProcess):
                self.process.suspend()
        return stacks.frames_of(os.pread(self.dumps, size, 0).decode(errors="replace"), self.main)

    def take_stack(self) -> None:
        report, status, frames = self.report, self.process.status(), self.dump()
        self.dumped_at, report.place = report.quiet_seconds, stacks.place_of(frames)
        report.stack = stacks.as_text(frames) or f"  The process does not answer. Its state is: {status}."
        is_starved = status == psutil.STATUS_RUNNING and self.main_seconds < self.contact.stuck_after / 6
        if report.place == "own code" and (is_starved or status == psutil.STATUS_DISK_SLEEP):
            report.place = "helpers"

    def look(self, seconds: float) -> None:
        report, stuck_after = self.report, self.contact.stuck_after
        report.is_stopped = self.process.status() in _STOPPED
        if self.read_pulses() and not report.is_stopped:
            self.start_over()
        elif not report.is_stopped:
            report.quiet_seconds += seconds
            report.idle_seconds += seconds
            if report.quiet_seconds - self.probed_at >= min(_PROBE_SECONDS, stuck_after / 4 or _PROBE_SECONDS):
                self.probe()
            is_due = not report.stack or report.quiet_seconds - self.dumped_at >= stuck_after / 3
            if stuck_after and is_due and verdict.is_late(report, stuck_after):
                self.take_stack()

    def obey(self) -> None:
        order = self.line.newest_order()
        if order and (order.attempt != self.contact.attempt or (order.has_failed and order.action != "wait")):
            self.process.kill()  # mpirun may no longer reach this host
        elif order and order.wants_stack and not self.report.stack:
            self.take_stack()

    def watch(self) -> None:
        clock = Clock()
        self.line.send(self.report)
        while not select.select([sys.stdin], [], [], _INTERVAL)[0] and os.getppid() == self.report.process:
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                self.look(clock.tick())
                self.obey()
            self.line.send(self.report)

    def report_the_end(self) -> None:
        """Repeat it until the hub has heard, which over a broken link may take long."""
        report = self.report
        self.read_pulses()
        shutil.rmtree(self.folder, ignore_errors=True)
        report.is_gone = True
        self.line.send(report)  # at once, since the first rank to end is the cause
        if report.pulse.checkpoints:
            report.checkpoint = max(glob(report.pulse.checkpoints), default="")
        time.sleep(0.1)
        self.line.newest_order()  # an answer to earlier reports
        deadline = time.monotonic() + (self.contact.host_timeout if self.contact.job else _DUMP_SECONDS)
        while not self.line.is_refused and time.monotonic() < deadline:
            self.line.send(report)
            select.select([self.line.channel], [], [], _INTERVAL)
            if self.line.newest_order():
                return
            time.sleep(0.1)


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):  # a platform may signal every process of the job
        signal.signal(number, signal.SIG_IGN)
    contact, folder, *numbers = sys.argv[1:]
    try:
        watcher = Watcher(Contact.model_validate_json(contact), Path(folder), *map(int, numbers))
        watcher.watch()
        watcher.report_the_end()
    finally:
        shutil.rmtree(folder, ignore_errors=True)
