"""Who gets how much: a host's cores among its ranks, and a list of work among the ranks."""

import heapq
import os
import socket
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from mindone_opensora.base.files import value_digest


class Place(NamedTuple):
    """Where a rank runs."""

    host: str
    cores: int
    affinity: str  # the same for ranks that may use the same cores

    @classmethod
    def here(cls) -> "Place":
        cores = sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))
        return cls(socket.gethostname(), len(cores), value_digest(cores)[:8])


def _dealt(totals: Sequence[int], groups: Sequence[Hashable]) -> list[int]:
    """Each rank's part of what its group has, and at least one."""
    sizes, parts = Counter(groups), []
    served: Counter[Hashable] = Counter()
    for total, group in zip(totals, groups, strict=True):
        parts.append(max(total // sizes[group] + (served[group] < total % sizes[group]), 1))
        served[group] += 1
    return parts


def per_host(places: Sequence[Place], total: int) -> list[int]:
    return _dealt([total] * len(places), [place.host for place in places])


def cores_of(places: Sequence[Place]) -> list[int]:
    return _dealt([place.cores for place in places], places)


def divide(weights: Sequence[float], workers: Sequence[int]) -> list[list[int]]:
    """The numbers of each rank's items, in order. The heaviest are dealt first, each to the least loaded rank."""
    shares: list[list[int]] = [[] for _ in workers]
    loads = sorted((0.0, -count, rank) for rank, count in enumerate(workers))
    for number in sorted(range(len(weights)), key=weights.__getitem__, reverse=True):
        load, priority, rank = loads[0]
        shares[rank].append(number)
        heapq.heapreplace(loads, (load + weights[number] / workers[rank], priority, rank))
    return [sorted(share) for share in shares]
