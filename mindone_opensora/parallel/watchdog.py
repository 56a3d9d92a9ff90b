"""Makes the processes of a job end together: none is given up for being slow, and none waits for a dead one.

MindSpore's scheduler hears a heartbeat from every rank, and exits some seconds after it has missed one for
MS_NODE_TIMEOUT: 30 s by default, and longer under launch.sh, whose `supervision` also notices a rank that hangs.
"""

import atexit
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mindspore import communication
from mindspore.communication._comm_helper import set_cluster_exit_with_exception

from mindone_opensora.backend import device
from mindone_opensora.base import pulse
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import value_digest
from mindone_opensora.base.host import signal_when_parent_ends
from mindone_opensora.config.schema import RuntimeConfig
from mindone_opensora.parallel import launcher
from mindone_opensora.parallel.supervision import rank

_PATIENCE_SECONDS = 6000  # as for HCCL; ranks wait for each other through compiles and previews
_MSRUN_JOIN_SECONDS = "600"


class SharedError(UserError):
    """Every rank raises it at the same point, so they can leave in good order."""


def _wait_longer_to_join() -> None:
    """A rank may first try its card's kernels. msrun always sets the variable, so its default counts as unset."""
    if os.environ.get("MS_TOPO_TIMEOUT", _MSRUN_JOIN_SECONDS) == _MSRUN_JOIN_SECONDS and device.current() == "Ascend":
        os.environ["MS_TOPO_TIMEOUT"] = str(_PATIENCE_SECONDS)


def schedule() -> None:
    """Be the scheduler until all ranks have left. They need it even to save after a stop signal."""
    address = f"{os.environ['MS_SCHED_HOST']}:{os.environ['MS_SCHED_PORT']}"
    with socket.socket(socket.AF_UNIX) as lock:
        try:
            lock.bind(f"\0mindone-opensora-scheduler-{value_digest(address)[:32]}")  # a name that dies with its process
        except OSError:
            # When several nodes share a machine, the msrun of each starts a scheduler.
            print(f"A scheduler for {address} runs here already. Another job needs another port.", file=sys.stderr)
            return
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        rank.start_watcher()
        _wait_longer_to_join()
        try:
            communication.init()
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[0]
            raise SystemExit(f"error: The scheduler at {address} gave up: {cause}") from error


def schedule_cpu_ranks() -> None:
    """For a scheduler that runs no command. On a host with cards it would otherwise start HCCL."""
    device.start(RuntimeConfig(device_target="CPU"))
    schedule()


def prepare_rank() -> None:
    """Lengthen the collectives' timeout, and tie this rank to its msrun. Call before joining."""
    rank.start_watcher()
    os.environ.setdefault("MS_CPU_COMM_OP_TIMEOUT", str(_PATIENCE_SECONDS))  # or a CPU collective gives up after 30 s
    _wait_longer_to_join()
    with suppress(OSError):
        parent = Path(f"/proc/{os.getppid()}/cmdline").read_text(errors="replace").split("\0")
        if launcher.joining_msrun(parent):  # SIGTERM ends msrun alone, and its workers would train on unseen
            signal_when_parent_ends(signal.SIGTERM)


def watch_scheduler() -> None:
    """End this rank when the scheduler ends. MindSpore sends a SIGTERM, which a rank in a collective cannot act on."""
    connection = socket.create_connection((os.environ["MS_SCHED_HOST"], int(os.environ["MS_SCHED_PORT"])))
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # a node that loses power closes nothing
    for option, value in ((socket.TCP_KEEPIDLE, 30), (socket.TCP_KEEPINTVL, 10), (socket.TCP_KEEPCNT, 9)):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    leaving = threading.Event()
    atexit.register(leaving.set)  # runs before MindSpore's own handler takes leave of the scheduler

    def watch() -> None:
        with suppress(OSError):
            while connection.recv(1024):
                pass
        if not leaving.is_set():
            message = "Another process of this job died or failed; the scheduler's log names it."
            remedy = "What was saved is intact. Start the job again, and `train` with --resume auto."
            pulse.note_outcome("abandoned")
            print(f"\nerror: {message} {remedy}", file=sys.stderr)
            sys.stderr.flush()
            os._exit(1)

    threading.Thread(target=watch, name="watchdog", daemon=True).start()


@contextmanager
def failure_ends_the_job() -> Iterator[None]:
    """Keep a rank that fails alone from taking leave of the scheduler, or the others would go on waiting for it."""
    rank.start_watcher()
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        if communication.GlobalComm.INITED and not isinstance(error, SharedError):
            rank.note_error(error)
            set_cluster_exit_with_exception()
        raise
