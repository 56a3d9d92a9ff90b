"""Data parallelism and ZeRO: how gradients reach the rank that updates them, and new weights reach the network.

| Stage | After each batch | Once per update | New weights |
| 0     |                  | all-reduce      | assigned    |
| 1     |                  | reduce-scatter  | all-gathered |
| 2     | reduce-scatter   |                 | all-gathered |
| 3     | as stage 2, but large weights stay scattered and each layer gathers its own when it runs |

With zero_group_size, all that happens for each batch stays within a group of neighbouring ranks, and the other groups
hold copies. Once per update the copies reduce-scatter their gradients and all-gather their new weights. So the
optimizer is split among all ranks even then, and no two of them save the same values.
"""

from collections.abc import Callable, Container
from itertools import accumulate
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, ParameterTuple, Tensor, nn, ops
from mindspore.common.initializer import initializer

from mindone_opensora.backend import device, transfers
from mindone_opensora.backend.graph import from_array, to_array, to_device, without_waiting
from mindone_opensora.parallel.collectives import all_gather, all_reduce, reduce_scatter
from mindone_opensora.parallel.layout import ROW, FlatBuffer, Member, Reader, make_buffers
from mindone_opensora.parallel.topology import ALONE, Group

# A smaller weight saves too little to be worth a collective of its own.
SMALLEST_SCATTERED = 4096


class _GatherHalves(nn.Cell):
    """A gather whose backward pass sums over the ranks in fp32, as the other stages do, and then rounds once."""

    def __init__(self, group: Group) -> None:
        super().__init__()
        self.gather, self.scatter = all_gather(group), reduce_scatter(group)

    def construct(self, share: Tensor) -> Tensor:
        return self.gather(share)

    def bprop(self, share: Tensor, out: Tensor, dout: Tensor) -> tuple[Tensor]:
        return (self.scatter(dout.astype(ms.float32)).astype(dout.dtype),)


class _GatherWeight(nn.Cell):
    """It runs inside the recomputed block, so a whole weight exists only while its layer does."""

    def __init__(self, group: Group, whole: Parameter) -> None:
        super().__init__()
        is_half = whole.dtype in (ms.float16, ms.bfloat16)
        self.gather = _GatherHalves(group) if is_half and group.size > 1 else all_gather(group)
        self.widens = whole.dtype == ms.int8 and not device.has_native_collectives()  # the CPU sums no integers
        self.whole_shape, self.whole_size = tuple(whole.shape), whole.size
        self.is_padded = whole.size % group.size != 0

    def construct(self, share: Tensor) -> Tensor:
        flat = self.gather(share.astype(ms.float32) if self.widens else share)
        if self.is_padded:
            flat = flat[: self.whole_size]
        return flat.reshape(self.whole_shape)


# Tensors are mapped over, not looped over: each turn of a loop counts towards the compiler's recursion limit.
_each = ops.Map()


def _flatten(x: Tensor) -> Tensor:
    return x.reshape(-1)


def _slice(whole: Tensor, end: int, size: int) -> Tensor:
    return whole[end - size : end]


def _assign(weight: Parameter, values: Tensor) -> Tensor:
    return ops.assign(weight, values.reshape(weight.shape))


class _Pack(nn.Cell):
    """One gradient for each parameter to one vector for each buffer. It becomes fp32 when something is added to it."""

    def __init__(self, buffers: list[FlatBuffer], group: Group) -> None:
        super().__init__()
        self.counts = tuple(len(buffer.members) for buffer in buffers)
        self.paddings = tuple(buffer.padding for buffer in buffers)
        self.widths = tuple(buffer.width for buffer in buffers)
        self.sums = tuple(group.size > 1 and not buffer.scattered for buffer in buffers)
        self.scatter = reduce_scatter(group)
        # The CPU cannot tell the messages of two groups apart, so there the buffers wait for the backward pass.
        self.waits = group.size > 1 and not device.has_native_collectives()

    def construct(self, gradients: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        vectors: tuple[Tensor, ...] = ()
        first = 0
        for index in range(len(self.counts)):
            parts = gradients[first : first + self.counts[index]]
            width, padding = self.widths[index], self.paddings[index]
            if not width:
                parts = _each(_flatten, parts)
            if padding:
                parts += (ops.zeros((padding // width, width) if width else (padding,), parts[0].dtype),)
            vector = ops.cat(parts)
            if self.waits:
                vector = ops.depend(vector, gradients + vectors)
            vectors += (self.scatter(vector.astype(ms.float32)) if self.sums[index] else vector,)
            first += self.counts[index]
        return vectors


class _Reduce(nn.Cell):
    """Finishes the sum over ranks, and gives the squared norm of the whole gradient."""

    def __init__(self, stage: int, world: Group, copies: Group) -> None:
        super().__init__()
        unsummed = world if stage < 2 else copies
        self.reduce = all_reduce(unsummed) if stage == 0 else reduce_scatter(unsummed)
        self.total = all_reduce(ALONE if stage == 0 else world)
        self.changes_vectors = unsummed.size > 1

    def squares_by_row(self, vector: Tensor) -> Tensor:
        wide = vector.astype(ms.float32)
        return (wide * wide if vector.ndim == 2 else (wide * wide).reshape(-1, ROW)).sum(1)

    def construct(self, *vectors: Tensor) -> tuple[Tensor, ...]:
        reduced = [self.reduce(vector.astype(ms.float32)) for vector in vectors] if self.changes_vectors else vectors
        rows = ops.cat([self.squares_by_row(vector) for vector in reduced])
        squares = self.total(
            ops.cat((rows, ops.zeros((ROW - rows.shape[0] % ROW,), ms.float32))).reshape(-1, ROW).sum(1)
        )
        return (squares,) + (tuple(reduced) if self.changes_vectors else ())


class _Publish(nn.Cell):
    """One buffer's. The time to compile a graph grows faster than the number of parameters that it assigns."""

    def __init__(self, buffer: FlatBuffer, parameters: dict[str, Parameter], group: Group, copies: Group) -> None:
        super().__init__(auto_prefix=False)
        self.weights = ParameterTuple(parameters[member.name] for member in buffer.members)
        sizes = (*buffer.local_sizes, buffer.padding) if buffer.padding else buffer.local_sizes
        self.sizes = tuple(size // (buffer.width or 1) for size in sizes)
        self.ends, self.splits = tuple(accumulate(self.sizes)), device.has_uneven_split()
        self.from_copies, self.gather = all_gather(copies), all_gather(ALONE if buffer.scattered else group)

    def construct(self, part: Tensor) -> bool:
        whole = self.gather(self.from_copies(part))
        if self.splits:
            values = ms.mint.split(whole, self.sizes)
        else:
            values = _each(ops.partial(_slice, whole), self.ends, self.sizes)
        _each(_assign, self.weights, values[: len(self.weights)])
        return True


def _run_on_card(graph: Callable[[Tensor], Any], part: Tensor) -> Any:
    uploaded = to_device(part) if part.device == "CPU" else part
    result = graph(uploaded)
    if part.dtype != ms.float32:  # in fp32 it may be the master weights
        device.discard_later([uploaded])
    return result


class Sharding:
    """Applies a ZeRO stage to a network, or to a part of one, whose parameters are not loaded yet."""

    def __init__(
        self, network: nn.Cell, stage: int, world: Group, offload: bool = False, streamed: Container[str] = ()
    ) -> None:
        """The parameters that `streamed` names are loaded into the host, for a `BlockStream`."""
        self._streamed = streamed
        self.world = world
        self.owners = ALONE if stage == 0 else world  # the group among which the optimizer is split
        self.group, copies = world.grid if world.grid and stage >= 2 else (world, ALONE)
        self.own_part = self.group.rank * copies.size + copies.rank  # of each buffer; this rank averages and saves it
        whole_shapes = {name: tuple(value.shape) for name, value in network.parameters_and_names()}
        scattered = self._scatter(network) if stage == 3 and (self.group.size > 1 or offload) else set()
        self.parameters: dict[str, Parameter] = dict(network.parameters_and_names())
        self.members = {
            name: Member(name, whole_shapes[name], str(value.dtype), name in scattered)
            for name, value in self.parameters.items()
        }
        learns = [member for name, member in self.members.items() if self.parameters[name].requires_grad]
        self.buffers = make_buffers(learns, world.size, by_width=device.current() == "Ascend", copies=copies.size)
        frozen = [member for name, member in self.members.items() if not self.parameters[name].requires_grad]
        self.frozen_buffers = make_buffers(frozen, world.size, copies=copies.size)
        self.trainable = [self.parameters[member.name] for buffer in self.buffers for member in buffer.members]
        self.pack = _Pack(self.buffers, self.group if stage >= 2 else ALONE)
        self.reduce = without_waiting(_Reduce(stage, world, copies))
        self._offloaded = [self.parameters[name] for name in sorted(scattered)] if offload else []
        self._from_copies = all_gather(copies) if copies.size > 1 else None
        within = ALONE if stage == 0 else self.group
        self._publishers = [
            None if offload and buffer.scattered else without_waiting(_Publish(buffer, self.parameters, within, copies))
            for buffer in self.buffers
        ]

    def release(self) -> None:
        """Call after the network has run. Offloaded shares leave the card until it next does."""
        if self._offloaded:
            device.move_to_host(self._offloaded)

    def publish(self, *parts: Tensor) -> None:
        """Give the network new weights: this rank's part of each buffer, in the network's types."""
        for buffer, part, on_card in zip(self.buffers, parts, self._publishers, strict=True):
            if on_card is not None:
                _run_on_card(on_card, part)
                continue
            values = to_array(_run_on_card(self._from_copies, part) if self._from_copies is not None else part)
            shares = np.split(values, list(accumulate(buffer.local_sizes)))  # the last is the buffer's padding
            for member, share in zip(buffer.members, shares[:-1], strict=True):
                self.parameters[member.name].set_data(from_array(share, part.dtype))

    @property
    def owned_parts(self) -> range:
        """The parts of each buffer that this rank updates: all at stage 0, otherwise its own."""
        return range(self.world.size) if self.owners.size == 1 else range(self.own_part, self.own_part + 1)

    def _scatter(self, network: nn.Cell) -> set[str]:
        names = set()
        for path, layer in list(network.cells_and_names()):
            whole = layer.weight if hasattr(layer, "fetch") else None
            if whole is None or whole.size < SMALLEST_SCATTERED:
                continue
            with nn.no_init_parameters():
                share = Parameter(initializer("zeros", (-(-whole.size // self.group.size),), whole.dtype))
            share.requires_grad = whole.requires_grad
            layer.weight, layer.fetch = share, _GatherWeight(self.group, whole)
            share.name = whole.name
            names.add(f"{path}.weight" if path else "weight")
        return names

    def load(self, read: Reader) -> None:
        """Give every parameter its values, or this rank's share of them."""
        for name in self.parameters:
            self._load_one(name, read)

    def _load_one(self, name: str, read: Reader) -> None:
        parameter = self.parameters[name]
        start = self.group.rank * parameter.size if self.members[name].scattered else 0
        stop = min(start + parameter.size, self.members[name].size)
        values = read(name, min(start, stop), stop)
        if len(values) < parameter.size:
            values = np.pad(values, (0, parameter.size - len(values)))
        on_host = from_array(values.reshape(parameter.shape), parameter.dtype)
        if name in self._streamed:
            parameter.set_data(transfers.page_locked(on_host))
        else:
            parameter.set_data(on_host if self._offloaded and self.members[name].scattered else to_device(on_host))
