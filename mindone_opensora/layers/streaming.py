"""Runs a network's blocks one at a time, so that their weights and their saved inputs can wait on the host.

MindSpore's own offloading leaves weights on the card. So the first block is compiled, is lent each block's parameters
in turn, and while it runs the next block's tensors are copied. The backward pass recomputes every block.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any, NamedTuple

from mindspore import Parameter, ParameterTuple, Tensor, nn, ops

from mindone_opensora.backend import device, transfers
from mindone_opensora.backend.graph import Field, Graph, dtype_name
from mindone_opensora.backend.kernels.flash_attention import FlashAttention, Replayed
from mindone_opensora.config.schema import ShardingConfig
from mindone_opensora.layers.blocks import AttentionBlock, Tensors
from mindone_opensora.layers.lora import FrozenBase, block_layers
from mindone_opensora.layers.parameter import ParameterSet

Axes = Sequence[bool]  # whether each of a tensor's axes has the same length in every batch


class Inputs(NamedTuple):
    tokens: Tensor
    others: Sequence[Tensor]
    constant_axes: Sequence[Axes]  # of the tokens, and then of the others


class _Forward(nn.Cell):
    """Gives the new tokens. If it `saves`, also the old ones as the block reads them, and what attention keeps."""

    def __init__(self, block: AttentionBlock, replayed: Replayed | None, saves: bool) -> None:
        super().__init__(auto_prefix=False)
        self.block, self.attend, self.replayed, self.saves = block, block.attention(), replayed, saves

    def construct(self, tokens: Tensor, *others: Tensor) -> Tensors:
        rounded = tokens.astype(self.block.compute_dtype)
        query, key, value, carried = self.block.before_attention(rounded, others)
        kept = () if self.replayed is None else self.replayed.record(query, key, value)
        result = self.block.after_attention(kept[0] if kept else self.attend(query, key, value, None), carried, others)
        after = tokens + result if self.block.gives_change else result
        return (after, rounded * 1) + kept if self.saves else (after,)  # a copy, so that `tokens` can be freed


class _Seed(nn.Cell):
    """A scalar whose gradient is the given one. MindSpore takes none from outside if its shape is dynamic."""

    def construct(self, result: Tensor, gradient: Tensor) -> Tensor:
        return result.sum()

    def bprop(self, result: Tensor, gradient: Tensor, out: Tensor, dout: Tensor) -> Tensors:
        return gradient, gradient


class _Backward(nn.Cell):
    """Gives the gradients of the block's tokens, and then those of the `trained` parameters."""

    def __init__(self, block: AttentionBlock, replayed: Replayed | None, trained: Sequence[Parameter]) -> None:
        super().__init__(auto_prefix=False)
        self.block, self.attend, self.replayed, self.seed = block, block.attention(), replayed, _Seed()
        self.differentiate = ops.grad(self.seeded, 0, ParameterTuple(trained))

    def seeded(self, rounded: Tensor, dout: Tensor, *rest: Tensor) -> Tensor:
        others = rest if self.replayed is None else rest[3:]
        query, key, value, carried = self.block.before_attention(rounded, others)
        if self.replayed is None:
            mixed = self.attend(query, key, value, None)
        else:
            mixed = self.replayed(query, key, value, *rest[:3])
        return self.seed(self.block.after_attention(mixed, carried, others), dout)

    def construct(self, dout: Tensor, rounded: Tensor, *rest: Tensor) -> Tensors:
        of_tokens, of_trained = self.differentiate(rounded, dout, *rest)
        return (dout + of_tokens.astype(dout.dtype) if self.block.gives_change else of_tokens,) + of_trained


def _field(place: int, tensor: Tensor, constant: Axes, name: str) -> Field:
    shape = tuple(length if constant[axis] else f"{name} {axis}" for axis, length in enumerate(tensor.shape))
    return Field(str(place), dtype_name(tensor.dtype), shape)


class BlockStream:
    """For a network whose blocks are of the class `AttentionBlock`, and learn only through adapters."""

    def __init__(self, network: nn.Cell, offloads_activations: bool, keeps_attention: bool) -> None:
        self.network, self._offloads_activations = network, offloads_activations
        self._first: AttentionBlock = network.units()[0]
        attention = self._first.attention()
        can_keep = isinstance(attention, FlashAttention) and not attention.extra
        self._replayed = Replayed(attention) if keeps_attention and can_keep else None
        self._graphs: dict[tuple[Any, ...], Graph] = {}

    def _run(self, key: Any, make: Any, tensors: Sequence[Tensor], axes: Sequence[tuple[Axes, str]]) -> list[Tensor]:
        """Axes of tensors with one name have equal lengths."""
        fields = tuple(_field(place, tensor, *axes[place]) for place, tensor in enumerate(tensors))
        if (key, fields) not in self._graphs:
            dynamic = not all(all(constant) for constant, _ in axes)
            self._graphs[key, fields] = Graph(make(), fields, dynamic, "a block")
        return list(self._graphs[key, fields]({str(place): tensor for place, tensor in enumerate(tensors)}))

    @contextmanager
    def _lending(self) -> Iterator[list[list[Tensor]]]:
        """Yield every block's tensors. The first block has its own again afterwards."""
        borrowers = list(self._first.get_parameters())
        owned = [[parameter.data for parameter in block.get_parameters()] for block in self.network.units()]
        try:
            yield owned
        finally:
            transfers.wait()
            for parameter, tensor in zip(borrowers, owned[0], strict=True):
                parameter.set_data(tensor)

    def _in_turn(self, needs: Sequence[Sequence[Tensor]]) -> Iterator[list[Tensor]]:
        """Lend each entry's parameters, and yield its further tensors. Meanwhile the next entry comes to the card."""
        borrowers, has_card = list(self._first.get_parameters()), device.current() == "Ascend"

        def fetch(tensors: Sequence[Tensor]) -> dict[int, Tensor]:
            away = [place for place, tensor in enumerate(tensors) if has_card and tensor.device == "CPU"]
            return dict(zip(away, transfers.to_card([tensors[place] for place in away]), strict=True))

        coming = fetch(needs[0])
        for tensors, following in zip_longest(needs, needs[1:], fillvalue=()):
            transfers.wait()
            copies, coming = coming, fetch(following)
            here = [copies.get(place, tensor) for place, tensor in enumerate(tensors)]
            for parameter, tensor in zip(borrowers, here, strict=False):
                parameter.set_data(tensor)
            yield here[len(borrowers) :]
            device.discard(copies.values())

    def forward(self, inputs: Inputs, saved: list[list[Tensor]] | None = None) -> Tensor:
        """Return the last block's tokens, and free the given ones. `saved` gets what `backward` needs."""
        tokens, saves = inputs.tokens, saved is not None
        axes = [(constant, str(place)) for place, constant in enumerate(inputs.constant_axes)]
        make = lambda: _Forward(self._first, self._replayed if saves else None, saves)  # noqa: E731
        with self._lending() as owned:
            for place, _ in enumerate(self._in_turn(owned)):
                spent = [tokens]
                if saved and self._offloads_activations:
                    spent += saved[place - 1]
                    saved[place - 1] = transfers.to_host(saved[place - 1])
                tokens, *kept = self._run(saves, make, [tokens, *inputs.others], axes)
                transfers.wait()
                device.discard(spent)
                if saved is not None:
                    saved.append(kept)
        return tokens

    def backward(
        self, inputs: Inputs, saved: list[list[Tensor]], gradient: Tensor, trained: Sequence[Parameter]
    ) -> list[Tensor]:
        """Return the gradients of the `trained` from that of the last tokens, and free what was saved."""
        wanted, found = {id(parameter) for parameter in trained}, dict[int, Tensor]()
        by_block = [[each for each in block.get_parameters() if id(each) in wanted] for block in self.network.units()]
        of_tokens, *of_others = ((constant, str(place)) for place, constant in enumerate(inputs.constant_axes))
        batch, length = of_tokens[0][:2]
        of_kept = [((batch, length, True, True), "output"), *[((batch, True, length, True), "statistic")] * 2]
        axes = [of_tokens, of_tokens, *(of_kept if self._replayed else ()), *of_others]
        make = lambda: _Backward(self._first, self._replayed, by_block[0])  # noqa: E731
        with self._lending() as owned:
            needs = [[*parameters, *kept] for parameters, kept in zip(owned, saved, strict=True)]
            for kept, learners in zip(self._in_turn(needs[::-1]), by_block[::-1], strict=True):
                spent = [gradient, *kept]
                gradient, *own = self._run(id(by_block[0][0]), make, [*spent, *inputs.others], axes)
                device.discard(spent)
                found |= {id(parameter): each for parameter, each in zip(learners, own, strict=True)}
        device.discard([gradient])
        return [found[id(parameter)] for parameter in trained]


def stream_blocks(base: ParameterSet, config: ShardingConfig, keeps_attention: bool = False) -> set[str]:
    """Give a LoRA's model its `stream`, and name the weights that must be loaded into page-locked memory."""
    assert isinstance(base, FrozenBase)
    base.network.stream = BlockStream(base.network, config.offload_activations, keeps_attention)
    return {f"{path}.weight" for path in block_layers(base.network)} if config.offload_parameters else set()
