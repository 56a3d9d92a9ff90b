"""One run of msrun or mpirun, with all that it starts on this host."""

import os
import signal
import subprocess
from collections.abc import Iterable, Sequence
from contextlib import suppress

import psutil

from mindone_opensora.parallel.supervision.messages import CONTACT_VARIABLE, Contact

_SCHEDULER_SECONDS = 10  # other nodes' ranks may still be taking leave of it
_MPIRUN_SECONDS = 5  # to end its daemons and remove its files


def _send(number: int, processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _lives(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    return False


class Attempt:
    """msrun passes no signal on and gives each rank a session of its own, so processes are found by their contact."""

    def __init__(self, command: Sequence[str], contact: Contact) -> None:
        self._mark, self._is_msrun = contact.model_dump_json(), command[0] == "msrun"
        self._launcher = subprocess.Popen(
            command,
            env=os.environ | {CONTACT_VARIABLE: self._mark},
            stdin=subprocess.DEVNULL,
            preexec_fn=os.setpgrp,  # keeps Ctrl-C from the launcher, which would kill the ranks before they have saved
        )
        self.stop_signal, self._is_cut_short = 0, False
        self._seconds_left: float | None = None  # until all is killed
        self._killed: set[psutil.Process] = set()

    def _processes(self, role: str | None = None) -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                variables = process.environ()
                if variables.get(CONTACT_VARIABLE) == self._mark and role in (None, variables.get("MS_ROLE")):
                    found.append(process)
        return found

    def _ranks(self) -> list[psutil.Process]:
        """msrun's `tail` and a rank's own processes have the same variables."""
        workers, ranks = self._processes("MS_WORKER"), []
        for process in workers:
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                if os.getsid(process.pid) == process.pid and process.parent() not in workers:
                    ranks.append(process)
        return ranks

    def ask_to_stop(self, number: int) -> None:
        """The ranks save first."""
        self.stop_signal = number
        self._launcher.send_signal(signal.SIGTERM if self._is_msrun else signal.SIGUSR1)  # mpirun passes that one on
        if self._is_msrun:
            _send(signal.SIGTERM, self._ranks())

    def end(self) -> None:
        self._is_cut_short |= self._launcher.poll() is None
        if self._is_msrun:
            self._seconds_left = 0
        elif self._seconds_left is None:
            self._launcher.terminate()
            self._seconds_left = _MPIRUN_SECONDS

    def status(self, seconds: float) -> int | None:
        """None until all its processes are gone. `seconds` have passed since the last call."""
        code = self._launcher.poll()
        if self._seconds_left is None:
            if code is None or code == 0 == self.stop_signal:
                return code
            if self._is_msrun and code < 0 and not self.stop_signal:  # msrun is gone, and its ranks are not
                self.ask_to_stop(-code)
            if self._is_msrun and self.stop_signal and self._ranks():
                return None
            self._seconds_left = _SCHEDULER_SECONDS if self._is_msrun and self.stop_signal else 0
        self._seconds_left -= seconds
        if self._seconds_left > 0 and (self._processes("MS_SCHED") if self._is_msrun else code is None):
            return None
        self._killed = {process for process in (*self._killed, *self._processes()) if _lives(process)}
        _send(signal.SIGKILL, self._killed)
        if self._killed or code is None:
            return None
        if self.stop_signal:
            return 128 + self.stop_signal
        return 1 if self._is_cut_short else 128 - code if code < 0 else code
