"""Messages between a process and the workers that it started. Arrays travel beside the pickle, uncopied."""

import pickle
import socket
import struct
from typing import Any

import numpy as np

_HEADER = struct.Struct("=Q")


def send(channel: socket.socket, message: Any) -> None:
    arrays: list[pickle.PickleBuffer] = []
    body = pickle.dumps(message, protocol=5, buffer_callback=arrays.append)
    parts = [memoryview(body), *(array.raw() for array in arrays)]
    channel.sendall(b"".join(map(_HEADER.pack, [len(parts), *(part.nbytes for part in parts)])))
    for part in parts:
        channel.sendall(part)


def _read(channel: socket.socket, size: int) -> memoryview:
    whole = rest = np.empty(size, np.uint8).data
    while rest.nbytes:
        # One call for the whole array: each return to Python would have to win the GIL back from the training loop.
        count = channel.recv_into(rest, 0, socket.MSG_WAITALL)
        if not count:
            raise EOFError
        rest = rest[count:]
    return whole


def receive(channel: socket.socket) -> Any:
    (count,) = _HEADER.unpack(_read(channel, _HEADER.size))
    sizes = _HEADER.iter_unpack(_read(channel, count * _HEADER.size))
    body, *arrays = (_read(channel, size) for (size,) in sizes)
    return pickle.loads(body, buffers=arrays)
