"""Differentiable collectives: native on Ascend, and composed from AllReduce on the CPU, which has little else."""

from mindspore import Tensor, nn, ops

from mindone_opensora.backend import device
from mindone_opensora.parallel.topology import Group


class _Unchanged(nn.Cell):
    def construct(self, x: Tensor) -> Tensor:
        return x


class _Native(nn.Cell):
    def __init__(self, operator: ops.Primitive) -> None:
        super().__init__()
        self.operator = operator

    def construct(self, x: Tensor) -> Tensor:
        return self.operator(x)


class _ComposedGather(nn.Cell):
    def __init__(self, group: Group) -> None:
        super().__init__()
        self.sum = ops.AllReduce(group=group.name)
        self.ranks, self.rank = group.size, group.rank

    def construct(self, x: Tensor) -> Tensor:
        nothing = ops.zeros_like(x)
        return self.sum(ops.cat([x if rank == self.rank else nothing for rank in range(self.ranks)], 0))


class _ComposedScatter(nn.Cell):
    def __init__(self, group: Group) -> None:
        super().__init__()
        self.sum = ops.AllReduce(group=group.name)
        self.split = ops.Split(0, group.size)
        self.rank = group.rank

    def construct(self, x: Tensor) -> Tensor:
        return self.split(self.sum(x))[self.rank]


class _ComposedExchange(nn.Cell):
    def __init__(self, group: Group, split_axis: int, join_axis: int) -> None:
        super().__init__()
        self.gather = _ComposedGather(group)
        self.by_rank = ops.Split(0, group.size)
        self.split = ops.Split(split_axis, group.size)
        self.rank, self.join_axis = group.rank, join_axis

    def construct(self, x: Tensor) -> Tensor:
        return ops.cat([self.split(theirs)[self.rank] for theirs in self.by_rank(self.gather(x))], self.join_axis)


def all_reduce(group: Group) -> nn.Cell:
    """The sum over the group."""
    return _Unchanged() if group.size == 1 else _Native(ops.AllReduce(group=group.name))


def all_gather(group: Group) -> nn.Cell:
    """Every rank's tensor, joined along axis 0. The backward pass is `reduce_scatter`."""
    if group.size == 1:
        return _Unchanged()
    return _Native(ops.AllGather(group=group.name)) if device.has_native_collectives() else _ComposedGather(group)


def reduce_scatter(group: Group) -> nn.Cell:
    """This rank's part, along axis 0, of the sum."""
    if group.size == 1:
        return _Unchanged()
    return _Native(ops.ReduceScatter(group=group.name)) if device.has_native_collectives() else _ComposedScatter(group)


def all_to_all(group: Group, split_axis: int, join_axis: int) -> nn.Cell:
    """Send each rank its part of one axis, and join what arrives along another."""
    if group.size == 1:
        return _Unchanged()
    if device.has_native_collectives():
        return _Native(ops.AlltoAll(group.size, split_axis, join_axis, group.name))
    return _ComposedExchange(group, split_axis, join_axis)
