"""One rank's share of a checkpoint, and the copy of it that is written while training goes on."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from mindone_opensora.base.host import host_memory
from mindone_opensora.training.step import TrainStep
from mindone_opensora.weights import run

_CONTAINER_USAGE = ("/sys/fs/cgroup/memory.stat", "/sys/fs/cgroup/memory/memory.stat")
_UNRECLAIMABLE = ("anon", "shmem", "total_rss", "total_shmem")  # as the two versions of cgroups call it


class Vector(NamedTuple):
    length: int
    read: Callable[[], np.ndarray]


Share = dict[str, dict[str, Vector]]  # by the file's name, and the key in it


def share_of(steps: Mapping[str, TrainStep], rank: int) -> Share:
    """It reads the state where that lies, so it holds only until the next update, and only for the main thread."""
    share: Share = {kind: {} for kind in run.FILE_OF_SLOT.values()}
    for network, step in steps.items():
        for slot in step.slots:
            file = share[run.FILE_OF_SLOT[slot]]
            for piece, read in step.pieces(slot):
                file[run.piece_key(network, slot, piece.name, piece.start)] = Vector(piece.stop - piece.start, read)
    return {f"{kind}-{rank:05d}.safetensors": vectors for kind, vectors in share.items() if vectors}


def length_of(share: Share) -> int:
    return sum(vector.length for vectors in share.values() for vector in vectors.values())


def copied(share: Share, room: np.ndarray) -> Share:
    """What a step reads out may be the very memory that its next update changes, as on the CPU or with offloading."""
    copy: Share = {name: {} for name in share}
    for name in copy:
        for key, (length, read) in share.pop(name).items():  # a reader holds the last buffer that it fetched
            own, room = room[:length], room[length:]
            np.copyto(own, read(), casting="no")
            copy[name][key] = Vector(length, own.view)
    return copy


def _figures(path: str) -> dict[str, int]:
    with suppress(OSError):
        return {name: int(value) for name, value in map(str.split, Path(path).read_text().splitlines())}
    return {}


def free_memory() -> int:
    """Bytes that the processes of this host, or of this container, could still take."""
    used = sum(figures.get(name, 0) for figures in map(_figures, _CONTAINER_USAGE) for name in _UNRECLAIMABLE)
    return min(int(psutil.virtual_memory().available), host_memory() - used)
