"""Recognises how this process was started, and supplies what MindSpore needs to join the others."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import write_text

_REMEDY = "Start the job with scripts/launch.sh, or see docs/scaling.md."
_LOOPBACK = "127.0.0.1"
_PORT_WAIT_SECONDS = 600  # MindSpore's own limit for forming a cluster
# MindSpore's names for the scheduler's address, and those under which launch.sh gives it to the ranks of mpirun.
_SCHEDULER = {"MS_SCHED_HOST": "MINDONE_OPENSORA_SCHED_HOST", "MS_SCHED_PORT": "MINDONE_OPENSORA_SCHED_PORT"}


class Launch(NamedTuple):
    name: str  # "msrun" also stands for its variables, set by hand
    ranks: int
    schedules: bool = False  # this process only introduces the ranks to each other


def _count(variables: Mapping[str, str], name: str, most: int = sys.maxsize) -> int:
    text = variables.get(name, "")
    if not text.isdecimal() or not 0 < int(text) <= most:
        raise UserError(f"{name} must be a positive whole number, and it is {text or 'not set'}.", _REMEDY)
    return int(text)


def _check_scheduler_address(variables: Mapping[str, str]) -> None:
    if not variables.get("MS_SCHED_HOST"):
        raise UserError("MS_SCHED_HOST must name the scheduler's node, and it is not set.", _REMEDY)
    _count(variables, "MS_SCHED_PORT", 65535)


def _refuse_rank_table(variables: Mapping[str, str]) -> None:
    """Refuse a start from a rank table. MindSpore deprecated it in 2.4, and compiles no dynamic shapes under it."""
    table = next((name for name in ("RANK_TABLE_FILE", "MINDSPORE_HCCL_CONFIG_PATH") if variables.get(name)), None)
    one_of_several = variables.get("RANK_ID") and variables.get("RANK_SIZE") != "1"
    if table and one_of_several and not variables.get("MS_SIMULATION_LEVEL"):  # the dry run poses as a rank
        raise UserError(
            f"{table} and RANK_ID are set, and ranks that are started from a rank table cannot be joined.",
            "Put scripts/launch.sh before the command and run it once on each node; on ModelArts it may also run "
            f"once for each card. To run this process alone, unset {table}.",
        )


def detect(variables: Mapping[str, str] = os.environ) -> Launch | None:
    """How this process was started. An incomplete or foreign launch is an error: each rank would work alone."""
    if role := variables.get("MS_ROLE"):
        if role not in ("MS_WORKER", "MS_SCHED"):
            raise UserError(f"MS_ROLE must be MS_WORKER or MS_SCHED, and it is {role}.", _REMEDY)
        _check_scheduler_address(variables)
        return Launch("msrun", _count(variables, "MS_WORKER_NUM"), role == "MS_SCHED")
    if "OMPI_COMM_WORLD_SIZE" in variables:
        return Launch("mpirun", _count(variables, "OMPI_COMM_WORLD_SIZE"))
    if variables.get("MS_WORKER_NUM", "1") != "1":
        raise UserError("MS_WORKER_NUM is set, and MS_ROLE is not.", _REMEDY)
    if variables.get("PMI_SIZE", "1") != "1":
        raise UserError("An MPI other than Open MPI started several ranks, and MindSpore cannot join them.", _REMEDY)
    _refuse_rank_table(variables)
    return None


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        return int(probe.getsockname()[1])


def _local_port(variables: Mapping[str, str]) -> str:
    """The scheduler's port. Rank 0 leaves it in the folder that mpirun makes for this job and removes afterwards."""
    folder = variables.get("PMIX_SERVER_TMPDIR")
    if not folder or variables.get("OMPI_COMM_WORLD_LOCAL_SIZE") != variables["OMPI_COMM_WORLD_SIZE"]:
        raise UserError(
            "These CPU ranks under mpirun cannot agree on a scheduler by themselves.",
            "Pass -x MS_SCHED_HOST=<rank 0's node> -x MS_SCHED_PORT=<a free port>, or use scripts/launch.sh.",
        )
    note = Path(folder, f"mindone-opensora-{variables.get('PMIX_NAMESPACE', 'job')}.port")
    if variables["OMPI_COMM_WORLD_RANK"] == "0" and not note.exists():
        write_text(note, str(free_port()))
    deadline = time.monotonic() + _PORT_WAIT_SECONDS
    while not note.exists():
        if time.monotonic() > deadline:
            raise UserError(f"Rank 0 did not start a scheduler in {_PORT_WAIT_SECONDS} s.", "Look at its messages.")
        time.sleep(0.05)
    return note.read_text()


def msrun_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """What msrun would have set for this rank of mpirun."""
    given = {name: value for name, ours in _SCHEDULER.items() if (value := variables.get(name) or variables.get(ours))}
    if given:
        address = {"MS_SCHED_HOST": _LOOPBACK, **given}
        _check_scheduler_address(address)
    else:
        address = {"MS_SCHED_HOST": _LOOPBACK, "MS_SCHED_PORT": _local_port(variables)}
    return {
        "MS_ROLE": "MS_WORKER",
        "MS_WORKER_NUM": variables["OMPI_COMM_WORLD_SIZE"],
        "MS_NODE_ID": variables["OMPI_COMM_WORLD_RANK"],
        "MS_SCHED_HOST": address["MS_SCHED_HOST"],
        "MS_SCHED_PORT": address["MS_SCHED_PORT"],
    }


def imitate_msrun() -> None:
    """Set msrun's variables and start a scheduler that ends with the ranks: CPU collectives cannot start from MPI."""
    os.environ.update(msrun_variables(os.environ))
    host = os.environ["MS_SCHED_HOST"]
    try:
        os.environ["MS_SCHED_HOST"] = socket.gethostbyname(host)  # as msrun does
    except OSError as error:
        raise UserError(f"Cannot find the scheduler's node {host}: {error.strerror}.", _REMEDY) from error
    if os.environ["MS_NODE_ID"] == "0":
        environment = {name: value for name, value in os.environ.items() if name != "MS_NODE_ID"}
        command = [sys.executable, "-c", f"from {__package__} import watchdog; watchdog.schedule_cpu_ranks()"]
        root = Path(__file__).parents[2]  # Python imports from here: this very package, and none of the user's files
        subprocess.Popen(command, cwd=root, env=environment | {"MS_ROLE": "MS_SCHED"}, stdin=subprocess.DEVNULL)


def forget_scheduler() -> None:
    """Unset the scheduler's address, for cards under mpirun. MindSpore would take it for a start by msrun."""
    for name in _SCHEDULER:
        os.environ.pop(name, None)


def joining_msrun(command: list[str]) -> bool:
    """Whether this is the command line of an msrun that stays until its workers end."""
    words = [part for word in command for part in word.split("=", 1)]
    joins = "--join" in words[:-1] and words[words.index("--join") + 1] == "True"
    return joins and any(Path(word).name == "msrun" for word in command[:2])
