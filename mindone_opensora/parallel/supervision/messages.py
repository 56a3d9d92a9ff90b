"""What watchers and nodes tell the hub, and what it answers.

Each message holds its sender's whole state and is repeated, so any may be lost, and a link that returns works at once.
They travel by UDP, under the number of the scheduler's TCP port, so a job needs no second one.
"""

import json
import os
import socket
import time
import zlib
from contextlib import suppress
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, TypeAdapter

from mindone_opensora.base.pulse import Pulse

Message = TypeVar("Message")
# Where a silent main thread is: in code that waits for nobody, waiting for its helpers or the disk, in a call that
# may wait for the device and so for other ranks, or compiling.
Place = Literal["", "own code", "helpers", "device", "compiler"]

CONTACT_VARIABLE = "MINDONE_OPENSORA_LAUNCH"
_LARGEST = 1 << 16
_LONGEST_TICK = 3.0  # seconds


class Contact(BaseModel):
    """In the environment of every process that a node has started in one attempt."""

    address: str
    port: int
    node_id: str
    job: str  # the same in all attempts and on all nodes; empty if the job is never restarted
    attempt: int
    stuck_after: int
    host_timeout: int

    @classmethod
    def given(cls) -> "Contact | None":
        text = os.environ.get(CONTACT_VARIABLE)
        return cls.model_validate_json(text) if text else None


class RankReport(BaseModel):
    node_id: str
    attempt: int
    rank: int
    host: str
    process: int
    pulse: Pulse = Pulse()
    work: str = ""  # of the rank, or of a process that it has started
    quiet_seconds: float = 0  # without a sign of life, and without using the disk
    idle_seconds: float = 0  # and without computing
    load: float = 1  # how many threads want each of the host's cores
    is_stopped: bool = False
    place: Place = ""
    stack: str = ""
    was_asked_to_stop: bool = False
    is_gone: bool = False
    checkpoint: str | None = None  # the newest, once a rank that trains is gone


class NodeReport(BaseModel):
    node_id: str
    node: int
    job: str = ""
    attempt: int = -1
    status: int | None = None  # once all its processes of that attempt are gone
    is_stopping: bool = False
    has_left: bool = False


class Order(BaseModel):
    job: str
    attempt: int
    action: Literal["run", "wait", "end", "leave"]  # on "wait", start nothing and end nothing
    news: list[str] = []  # of this attempt, for every node to print
    wants_stack: bool = False
    has_failed: bool = False


REPORT: TypeAdapter[RankReport | NodeReport] = TypeAdapter(RankReport | NodeReport)
ORDER = TypeAdapter(Order)


def encode(message: BaseModel) -> bytes:
    return zlib.compress(json.dumps(message.model_dump()).encode())  # unlike pydantic, it takes any file's name


def decode(data: bytes, kind: TypeAdapter[Message]) -> Message | None:
    """None for what some other program has sent."""
    try:
        return kind.validate_python(json.loads(zlib.decompressobj().decompress(data, _LARGEST)))
    except (zlib.error, ValueError, RecursionError):
        return None


def receive_all(channel: socket.socket) -> list[tuple[bytes, Any]]:
    """What has arrived, with its senders."""
    arrived: list[tuple[bytes, Any]] = []
    with suppress(BlockingIOError):
        while len(arrived) < _LARGEST:
            arrived.append(channel.recvfrom(_LARGEST, socket.MSG_DONTWAIT))
    return arrived


def socket_for(address: str) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM)


class Line:
    """To the hub. A network that is down only makes it silent."""

    def __init__(self, address: str, port: int) -> None:
        self.channel, self._hub = socket_for(address), (address, port)
        self.is_refused = False  # the hub's host has answered that there is none

    def send(self, report: BaseModel) -> None:
        try:
            self.channel.connect(self._hub)
            self.channel.send(encode(report))
        except OSError as error:
            self.is_refused |= isinstance(error, ConnectionRefusedError)

    def newest_order(self) -> Order | None:
        try:
            orders = [order for data, _ in receive_all(self.channel) if (order := decode(data, ORDER))]
        except OSError as error:
            self.is_refused |= isinstance(error, ConnectionRefusedError)
            return None
        self.is_refused &= not orders
        return orders[-1] if orders else None


class Clock:
    """Leaves out the time in which this process did not run, as when the whole job was suspended."""

    def __init__(self) -> None:
        self._then = time.monotonic()

    def tick(self) -> float:
        """The seconds since the last call."""
        before, self._then = self._then, time.monotonic()
        return min(self._then - before, _LONGEST_TICK)
