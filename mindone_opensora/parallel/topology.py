"""Joins the ranks that a launcher started, and forms their groups."""

import logging
from functools import cache
from typing import NamedTuple

from mindspore import communication

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.schema import ParallelConfig
from mindone_opensora.parallel import launcher

log = logging.getLogger(__name__)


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
    def leads(self) -> bool:
        return self.world.rank == 0


def join(config: ParallelConfig) -> Topology:
    """Call after the device is chosen."""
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
    if launched is None or ranks == 1:
        return Topology()
    launcher.prepare(launched)
    return connect(shards)


@cache
def connect(shards: int) -> Topology:
    communication.init()
    world = Group(communication.GlobalComm.WORLD_COMM_GROUP, communication.get_group_size(), communication.get_rank())
    log.info("Joined %d ranks: %d data x %d sequence", world.size, world.size // shards, shards)
    if shards in (1, world.size):
        return Topology(world, ALONE if shards == 1 else world)
    first = world.rank // shards * shards
    communication.create_group(f"sequence_{first}", list(range(first, first + shards)))
    return Topology(world, Group(f"sequence_{first}", shards, world.rank - first))
