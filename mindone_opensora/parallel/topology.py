"""Joins the ranks that a launcher started, and forms their groups."""

import logging
import os
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import NamedTuple

from mindspore import communication, runtime

from mindone_opensora.backend import card, device
from mindone_opensora.base.errors import UserError, logging_only_errors
from mindone_opensora.base.waiting import doing
from mindone_opensora.config.schema import ParallelConfig, ShardingConfig
from mindone_opensora.parallel import launcher, watchdog

log = logging.getLogger(__name__)
_package_log = logging.getLogger("mindone_opensora")


class Group(NamedTuple):
    name: str
    size: int
    rank: int  # this process's place in the group
    # If ZeRO divides it into groups: this rank's, and the ranks that have the same place in each of them.
    grid: "tuple[Group, Group] | None" = None


ALONE = Group("", 1, 0)
ZERO = "zero"  # begins the names of ZeRO's groups


class Topology(NamedTuple):
    """Neighbouring ranks form a sequence group and see the same samples; each such group is one replica.

    With split guidance a replica is two such groups, and `halves` pairs the ranks that have the same place in them.
    """

    world: Group = ALONE
    sequence: Group = ALONE
    halves: Group = ALONE
    both_groups: Group | None = None

    @property
    def sample(self) -> Group:
        """The ranks of this replica."""
        return self.both_groups or self.sequence

    @property
    def replicas(self) -> int:
        return self.world.size // self.sample.size

    @property
    def replica(self) -> int:
        return self.world.rank // self.sample.size

    @property
    def is_rank_zero(self) -> bool:
        return self.world.rank == 0

    def log_on_rank_zero(self) -> AbstractContextManager[None]:
        """Let other ranks log only errors, so that work which is the same on all of them warns once."""
        return nullcontext() if self.is_rank_zero else logging_only_errors()


ONE_PROCESS = Topology()


def zero_group_size(config: ParallelConfig, ranks: int) -> int | None:
    """Return the size of ZeRO's groups, or None if the ranks form only one."""
    if not isinstance(config, ShardingConfig) or not (size := config.zero_group_size) or config.zero_stage < 2:
        return None
    if ranks % size:
        raise UserError(
            f"zero_group_size is {size}, which does not divide the job's {ranks} rank(s).",
            f"Use a multiple of {size} ranks, or set it to the ranks of one node, or to None for one group of all.",
        )
    return size if size < ranks else None


def join(config: ParallelConfig, split_guidance: bool = False) -> Topology:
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
    if split_guidance and ranks % (2 * shards):
        raise UserError(
            f"split_guidance needs {2 * shards} ranks for each video, and the job has {ranks}.",
            f"Start a multiple of {2 * shards} ranks with scripts/launch.sh.",
        )
    group_size = zero_group_size(config, ranks)
    if launched and launched.schedules:
        if ranks > 1:
            watchdog.schedule()
        raise SystemExit(0)
    with card.explaining_the_cap(), doing("Waiting for the other ranks"):
        topology = connect(shards, split_guidance, group_size) if ranks > 1 else ONE_PROCESS
    if isinstance(config, ShardingConfig) and config.zero_group_size and config.zero_stage < 2:
        log.warning("zero_group_size has no effect: zero_stage %d splits no gradients or weights.", config.zero_stage)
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
def _group(kind: str, members: range) -> Group:
    world = _world()
    if len(members) in (1, world.size):
        return ALONE if len(members) == 1 else world
    name = f"{kind}_{members[0]}_{members[-1]}"
    communication.create_group(name, list(members))
    return Group(name, len(members), members.index(world.rank))


def _neighbours(count: int) -> range:
    first = _world().rank // count * count
    return range(first, first + count)


def _in_groups(size: int, sequence: Group) -> Group:
    world = _world()
    log.info("ZeRO works in %d groups of %d neighbouring ranks", world.size // size, size)
    neighbours = sequence if sequence.size == size else _group(ZERO, _neighbours(size))  # each takes HCCL's buffers
    return world._replace(grid=(neighbours, _group("copies", range(world.rank % size, world.size, size))))


@cache
def connect(shards: int, split_guidance: bool = False, group_size: int | None = None) -> Topology:
    world, halves = _world(), 2 if split_guidance else 1
    guidance = " x 2 halves of guidance" if split_guidance else ""
    log.info("Joined %d ranks: %d data%s x %d sequence", world.size, world.size // shards // halves, guidance, shards)
    sequence = _group("sequence", _neighbours(shards))
    if not split_guidance:
        return Topology(_in_groups(group_size, sequence) if group_size else world, sequence)
    members = _neighbours(2 * shards)
    pair = _group("halves", members[sequence.rank :: shards])
    return Topology(world, sequence, pair, _group("sample", members) if shards > 1 else pair)
