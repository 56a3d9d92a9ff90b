"""Runs a module of this package in a process of its own, which has its own device and may crash or hang."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from mindone_opensora.base.files import read_json, write_json
from mindone_opensora.base.host import signal_when_parent_ends

_OF_A_LAUNCHER = ("MS_ROLE", "MS_WORKER_", "MS_SCHED_", "MS_NODE_ID", "OMPI_", "PMIX_", "PMI_", "RANK_")


class Helper(NamedTuple):
    process: "subprocess.Popen[bytes]"
    folder: Path  # in which it finds its request and leaves its results

    def last_output(self, characters: int) -> str:
        return (self.folder / "log").read_text(errors="replace").strip()[-characters:]


@contextmanager
def helper_process(module: str, request: dict[str, Any], variables: Mapping[str, str]) -> Iterator[Helper]:
    """It is no rank, so it gets none of a launcher's variables. When the block ends it is gone, with its children."""
    environment = {name: value for name, value in variables.items() if not name.startswith(_OF_A_LAUNCHER)}
    # It imports this very package and none of the user's files, and then goes where the config's paths start.
    root, request = Path(__file__).parents[3], request | {"working_folder": os.getcwd(), "parent": os.getpid()}
    with tempfile.TemporaryDirectory(prefix="check-") as name, Path(name, "log").open("w") as log:
        write_json(Path(name, "request.json"), request)
        process = subprocess.Popen(
            [sys.executable, "-m", module, name],
            cwd=root,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            yield Helper(process, Path(name))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def take_request(folder: Path) -> dict[str, Any]:
    """In the helper. From here on it dies with the process that started it, and so leaves the card."""
    signal_when_parent_ends(signal.SIGKILL)
    request = read_json(folder / "request.json")
    if os.getppid() != request["parent"]:
        raise SystemExit("The process that asked has ended.")
    os.chdir(request["working_folder"])
    return request
