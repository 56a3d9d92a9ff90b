"""Started by the native library. Reads requests from the socket on its standard input, and does them in order."""

import json
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path[0] = str(Path(__file__).resolve().parents[1])

import torch

from virtual_card import faults, kernels  # noqa: F401  (importing registers them)
from virtual_card.collectives import Collectives
from virtual_card.contract import KERNELS, Kernel, Refusal, require, same_type, write
from virtual_card.memory import Memory


def _find(name: str) -> Kernel:
    require(name in KERNELS, "this kernel is not implemented; add it to tools/virtual_card/kernels")
    return KERNELS[name]


def signature(name: str) -> str:
    return _find(name).signature


def run_aclnn(name: str, arguments: list[Any]) -> None:
    _find(name)(*arguments)


def run_aclop(name: str, inputs: list[Any], outputs: list[torch.Tensor], attributes: list[tuple[str, Any]]) -> None:
    # Attributes that begin with an underscore are notes for CANN's compiler.
    results = _find(name)(*inputs, **{key: value for key, value in attributes if not key.startswith("_")})
    for out, result in zip(outputs, results if isinstance(results, tuple) else (results,), strict=True):
        same_type(out, result)
        write(out, result)


def _brief(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, dict):
        return f"tensor{value.get('shape', [])}"
    return f"({', '.join(map(_brief, value))})" if isinstance(value, list) else str(value)


def serve(memory: Memory, link: socket.socket) -> None:
    collectives, trace = Collectives(), bool(os.environ["VIRTUAL_CARD_TRACE"])
    functions: dict[str, Callable[..., str | None]] = {"signature": signature, "aclnn": run_aclnn, "aclop": run_aclop}
    functions |= {"listen": collectives.listen, "join": collectives.join, "state": collectives.state}
    functions |= {"collective": collectives.run}
    for line in link.makefile("rb"):
        function, arguments = json.loads(line)
        try:
            arguments = memory.decode(arguments)
            if trace and function in ("aclnn", "aclop", "collective"):
                print("virtual card:", *map(_brief, arguments), file=sys.stderr)
            reply = "=" + (functions[function](*arguments) or "")
        except Exception as error:  # PyTorch's own complaints about shapes are refusals too
            reason = str(error) if isinstance(error, Refusal) else repr(error)
            reply = "!" + " ".join([*map(_brief, arguments), "was refused:", *reason.split()])
        link.sendall(reply.encode() + b"\n")


def end_with_rank() -> None:
    """A rank may be killed while its worker waits in a collective, where it would wait on for HCCL's timeout."""
    watch = select.poll()
    watch.register(0, select.POLLRDHUP)
    watch.poll()
    os._exit(0)


if __name__ == "__main__":
    # It ends when its rank closes the socket. A rank that was told to stop needs it until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=end_with_rank, daemon=True).start()
    torch.set_num_threads(1)  # so that sums have one order, and a run repeats exactly
    faults.plant(card=sys.argv[2])
    try:
        serve(Memory(int(sys.argv[1])), socket.socket(fileno=0))
    except ConnectionError:
        sys.exit(1)  # its rank was killed in the middle of a kernel
