"""What is too large for a collective passes between the ranks as a file in the output folder.

Each file has one writer and a name that no host has looked up before, so that a network file system's caches cannot
hide it. Its digest travels in the collective, and only bytes with that digest are unpickled.
"""

import hashlib
import pickle
import shutil
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import atomic_path

_PREFIX = ".messages-"


@contextmanager
def mailbox(output: Path) -> Iterator[Path]:
    folder = output / f"{_PREFIX}{uuid.uuid4().hex}"
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_mailboxes(output: Path) -> None:
    """Those that a killed job has left."""
    for folder in output.glob(_PREFIX + "[0-9a-f]" * 32):
        shutil.rmtree(folder, ignore_errors=True)


def post(path: Path, value: Any) -> str:
    """Write the message, and return its digest."""
    data = pickle.dumps(value, protocol=5)
    with atomic_path(path, durable=False) as temporary:
        temporary.write_bytes(data)
    return hashlib.sha256(data).hexdigest()


def collect(path: Path, digest: str) -> Any:
    remedy = "Put output_path on a file system that all hosts share under the same path."
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        message = f"The host {socket.gethostname()} does not see what another rank wrote to {path.parents[1]}."
        raise UserError(message, remedy) from None
    if hashlib.sha256(data).hexdigest() != digest:
        raise UserError(f"{path} is not as its rank wrote it.", f"Run this again. {remedy}")
    return pickle.loads(data)
