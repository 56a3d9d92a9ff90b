"""A rank without MindSpore, which meets the other through files. `toy_rank.py A B` does A in attempt 0, and B in 1."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mindone_opensora.base import pulse
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.waiting import doing
from mindone_opensora.cli.main import run
from mindone_opensora.parallel.supervision.messages import Contact

CONTACT = Contact.given()
RANK = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["MS_NODE_ID"])
LONG = 3 * CONTACT.stuck_after


def meet(step):
    Path(f"met-{CONTACT.attempt}-{step}-{RANK}").touch()
    with pulse.meeting(of_all_ranks=True):
        while not Path(f"met-{CONTACT.attempt}-{step}-{1 - RANK}").exists():
            time.sleep(0.02)


def nothing():
    pass


def save():
    Path(f"step-{CONTACT.attempt}").touch()


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def freeze():
    while True:  # it runs for a moment when its stack is taken
        os.kill(os.getpid(), signal.SIGSTOP)


def hang():
    while True:
        ctypes.PyDLL(None).pause()


def crash():
    raise RuntimeError("The card has a fault.")


def refuse():
    raise UserError("The table has no captions.")


def lose_the_storage():
    error = UserError("The storage is away.")
    error.may_pass = True
    raise error


def exhaust_memory():
    raise RuntimeError("Device(id:0) memory isn't enough and alloc failed")


def compile_for_long():
    with doing("Compiling"):
        ctypes.PyDLL(None).sleep(LONG)


def wait_for_a_decoder():
    with ThreadPoolExecutor() as threads:
        threads.submit(time.sleep, LONG).result()


def wait_for_storage_in_a_child():
    waits = f"with doing('Waiting for storage'): print(flush=True); time.sleep({LONG})"
    program = f"import time\nfrom mindone_opensora.base.waiting import doing\n{waits}"
    with doing("Starting it"):
        child = subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE)
        child.stdout.readline()
    while child.poll() is None:
        time.sleep(0.02)


def work_until_stopped():
    with doing("Working"):
        Path("works").touch()
        time.sleep(3000)


def play():
    pulse.note(checkpoints=str(Path("step-*").absolute()))
    meet("start")
    for step in pulse.steps(range(5)):
        if step == 3 and RANK == 1:
            for name in sys.argv[1 + CONTACT.attempt].split("+"):
                globals()[name]()
        meet(step)


if __name__ == "__main__":
    raise SystemExit(run(play))
