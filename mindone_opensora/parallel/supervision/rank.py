"""In a rank: starts its watcher, and leaves word of how it ends."""

import atexit
import errno
import faulthandler
import os
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from pathlib import Path

from mindone_opensora.base import pulse
from mindone_opensora.base.errors import UserError, is_out_of_memory
from mindone_opensora.parallel.supervision import stacks
from mindone_opensora.parallel.supervision.messages import CONTACT_VARIABLE, Contact

_LASTING = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT, errno.EEXIST)
_SCHEDULER_PATIENCE = 5  # times the watchers', so that they speak first


def start_watcher() -> None:
    """Do so once, and only in a rank of launch.sh."""
    contact = Contact.given()
    if not contact or os.environ.get(pulse.FOLDER_VARIABLE):
        return
    if contact.stuck_after:
        for name in ("MS_NODE_TIMEOUT", "MS_HEARTBEAT_RETRY_TIMEOUT"):  # for a rank, and a rank's for the scheduler
            os.environ.setdefault(name, str(max(_SCHEDULER_PATIENCE * contact.stuck_after, 300)))
    rank = os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ.get("MS_NODE_ID")
    if os.environ.get("MS_ROLE") == "MS_SCHED" or not rank:
        return
    # Without these, nothing takes the watcher for a rank or ends it with the attempt.
    variables = {k: v for k, v in os.environ.items() if k != CONTACT_VARIABLE and not k.startswith(("MS_", "OMPI_"))}
    folder = os.environ[pulse.FOLDER_VARIABLE] = tempfile.mkdtemp(prefix="mindone-opensora-rank-")
    pulse.note()
    dumps, stops = (os.open(Path(folder, name), os.O_RDWR | os.O_CREAT | os.O_APPEND) for name in ("dumps", "stops"))
    faulthandler.register(stacks.SIGNAL, dumps)  # it needs neither Python's lock nor its main thread
    for number in (signal.SIGTERM, signal.SIGUSR1):  # these may end the process before Python hears of them
        faulthandler.register(number, stops, all_threads=False, chain=True)
    spare = threading.Thread(target=threading.Event().wait, name="stack-dumps", daemon=True)
    spare.start()
    lifeline, _held_until_death = os.pipe()
    details = [contact.model_dump_json(), folder, rank, os.getpid(), threading.main_thread().ident, spare.native_id]
    subprocess.Popen(
        [sys.executable, "-m", f"{__package__}.watcher", *map(str, details)],
        cwd=Path(__file__).parents[3],  # `-m` imports from here: this very package, and none of the user's files
        env=variables,
        stdin=lifeline,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,  # mpirun would wait for the stream to close
        start_new_session=True,
    )
    os.close(lifeline)
    atexit.register(_note_exit)


def _note_exit() -> None:
    if uncaught := getattr(sys, "last_value", None):
        note_error(uncaught)
    elif not pulse.has_outcome():
        pulse.note_outcome("exited")


def note_error(error: BaseException) -> None:
    """Say whether the error that ends this rank would end it again."""
    if isinstance(error, KeyboardInterrupt):
        pulse.note_outcome("stopped")
    elif isinstance(error, UserError):
        pulse.note_outcome("failed" if error.may_pass else "refused", error.message)
    elif is_out_of_memory(error):
        pulse.note_outcome("refused", "Out of memory.")
    elif isinstance(error, OSError) and error.errno in _LASTING:
        pulse.note_outcome("refused", f"{error.strerror}.")
    else:
        where = [f" in {Path(f.filename).name}, line {f.lineno}" for f in traceback.extract_tb(error.__traceback__)]
        pulse.note_outcome("failed", f"{type(error).__name__}{''.join(where[-1:])}.")


def note_status(status: int) -> None:
    """A command that was stopped returns 128 plus the signal's number."""
    pulse.note_outcome("stopped" if status > 128 else "refused" if status else "", f"Its exit status is {status}.")
