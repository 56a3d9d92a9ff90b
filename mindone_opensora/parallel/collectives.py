"""Differentiable collectives: native on Ascend, and composed from AllReduce on the CPU, which has little else.

Collectives are matched by their order, which the compiler derives from the graph. So every rank must compile the same
graph, and a rank's place in its group enters only as a tensor.
"""

import numpy as np
from mindspore import Tensor, communication, nn, ops

from mindone_opensora.backend import device
from mindone_opensora.parallel.topology import ZERO, Group


class _Unchanged(nn.Cell):
    def construct(self, x: Tensor) -> Tensor:
        return x


class _Native(nn.Cell):
    def __init__(self, operator: ops.Primitive) -> None:
        super().__init__()
        self.operator = operator

    def construct(self, x: Tensor) -> Tensor:
        return self.operator(x)


def _place(group: Group) -> Tensor:
    """Equal constants are merged, which would happen on some ranks only. So its shape and type set it apart."""
    is_subgroup = group.size > 1 and group.name != communication.GlobalComm.WORLD_COMM_GROUP
    shape = (1, 1, 1) if group.name.startswith(ZERO) else (1, 1)  # it shares a graph with the sequence's group
    return Tensor(np.full(shape, group.rank, np.int64 if is_subgroup else np.int32))


class OwnPart(nn.Cell):
    """Cuts an axis evenly among the group, and keeps this rank's part."""

    def __init__(self, group: Group, axis: int) -> None:
        super().__init__()
        self.ranks, self.axis = group.size, axis
        self.place = _place(group)

    def construct(self, x: Tensor) -> Tensor:
        before, after = x.shape[: self.axis], x.shape[self.axis + 1 :]
        part = (x.shape[self.axis] // self.ranks,)
        own = ops.gather(x.reshape(before + (self.ranks,) + part + after), self.place, self.axis)
        return own.reshape(before + part + after)


class _ComposedGather(nn.Cell):
    def __init__(self, group: Group) -> None:
        super().__init__()
        self.sum = ops.AllReduce(group=group.name)
        self.ranks = group.size
        self.place = _place(group)

    def construct(self, x: Tensor) -> Tensor:
        among_zeros = ops.unsorted_segment_sum(x.reshape(self.place.shape + (-1,)), self.place, self.ranks)
        return self.sum(among_zeros).reshape((self.ranks * x.shape[0],) + x.shape[1:])


class _ComposedExchange(nn.Cell):
    def __init__(self, group: Group, split_axis: int, join_axis: int) -> None:
        super().__init__()
        self.gather = _ComposedGather(group)
        self.by_rank = ops.Split(0, group.size)
        self.own = OwnPart(group, split_axis)
        self.join_axis = join_axis

    def construct(self, x: Tensor) -> Tensor:
        return ops.cat([self.own(theirs) for theirs in self.by_rank(self.gather(x))], self.join_axis)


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
    if device.has_native_collectives():
        return _Native(ops.ReduceScatter(group=group.name))
    return nn.SequentialCell([all_reduce(group), OwnPart(group, 0)])


def all_to_all(group: Group, split_axis: int, join_axis: int) -> nn.Cell:
    """Send each rank its part of one axis, and join what arrives along another."""
    if group.size == 1:
        return _Unchanged()
    if device.has_native_collectives():
        return _Native(ops.AlltoAll(group.size, split_axis, join_axis, group.name))
    return _ComposedExchange(group, split_axis, join_axis)
