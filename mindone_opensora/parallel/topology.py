"""Joins the ranks that a launcher started, and forms their groups."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from mindspore import communication, runtime

from mindone_opensora.backend import card, device
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.schema import ParallelConfig
from mindone_opensora.parallel import launcher, watchdog

log = logging.getLogger(__name__)
_package_log = logging.getLogger("mindone_opensora")


class Group(NamedTuple):
    name: str
    size: int
    rank: int  # this process's place in the group


ALONE = Group("", 1, 0)


class Topology(NamedTuple):
    """Neighbouring ranks form a sequence group and see the same samples; each such group is one replica."""

    world: Group = ALONE
    sequence: Group = ALONE

    @property
    def replicas(self) -> int:
        return self.world.size // self.sequence.size

    @property
    def replica(self) -> int:
        return self.world.rank // self.sequence.size

    @property
    def is_rank_zero(self) -> bool:
        return self.world.rank == 0

    @contextmanager
    def log_on_rank_zero(self) -> Iterator[None]:
        """Let other ranks log only errors, so that work which is the same on all of them warns once."""
        level = _package_log.level
        _package_log.setLevel(level if self.is_rank_zero else logging.ERROR)
        try:
            yield
        finally:
            _package_log.setLevel(level)


def join(config: ParallelConfig) -> Topology:
    """Join the other ranks, once the device is chosen. The scheduler runs the same command line, and exits here."""
    launched = launcher.detect()
    if config.use_parallel and not launched:
        raise UserError(
            "use_parallel is True, and no launcher started this process.", "Start it with scripts/launch.sh."
        )
    if config.use_parallel is False and launched and launched.ranks > 1:
        raise UserError(
            f"use_parallel is False, and {launched.name} started {launched.ranks} ranks.", "Leave it unset."
        )
    ranks, shards = launched.ranks if launched else 1, config.sequence_parallel_shards
    if ranks % shards:
        raise UserError(
            f"sequence_parallel_shards is {shards}, and the job has {ranks} rank(s).",
            f"Start a multiple of {shards} ranks.",
        )
    if launched and launched.schedules:
        if ranks > 1:
            watchdog.schedule()
        raise SystemExit(0)
    with card.explaining_the_cap():
        topology = connect(shards) if ranks > 1 else Topology()
    card.open_card()
    return topology


@cache
def _world() -> Group:
    launched = launcher.detect()
    if launched and launched.name == "mpirun":
        if device.has_native_collectives():
            launcher.forget_scheduler()
        else:
            launcher.imitate_msrun()
    if launched and launched.ranks >= 4 and not device.has_native_collectives():  # fewer form no subgroups
        # Two groups share the CPU's channels, so their collectives must not overlap. This level keeps kernels in order.
        runtime.set_memory(optimize_level="O1")
    scheduled = "MS_ROLE" in os.environ  # otherwise MindSpore starts HCCL from MPI, and mpirun watches the ranks
    if scheduled:
        watchdog.prepare_rank()
    communication.init()
    if scheduled:
        watchdog.watch_scheduler()
    world = Group(communication.GlobalComm.WORLD_COMM_GROUP, communication.get_group_size(), communication.get_rank())
    if world.rank:
        _package_log.setLevel(max(_package_log.getEffectiveLevel(), logging.WARNING))
    return world


@cache
def connect(shards: int) -> Topology:
    world = _world()
    log.info("Joined %d ranks: %d data x %d sequence", world.size, world.size // shards, shards)
    if shards in (1, world.size):
        return Topology(world, ALONE if shards == 1 else world)
    members = range(world.rank // shards * shards, (world.rank // shards + 1) * shards)
    name = f"sequence_{members[0]}_{members[-1]}"
    communication.create_group(name, list(members))
    return Topology(world, Group(name, shards, members.index(world.rank)))
