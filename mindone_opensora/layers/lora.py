"""Low-rank adapters on linear layers, for training. Sampling merges them into the weights instead."""

from collections.abc import Iterator, Sequence

import numpy as np
from mindspore import Parameter, Tensor, nn

from mindone_opensora.backend.graph import from_array, to_device
from mindone_opensora.backend.kernels import Kernels
from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.layers.linear import Linear
from mindone_opensora.layers.parameter import ZEROS, named_parameters, uniform

_INSIDE_AN_ADAPTER = ".adapters."


class LowRank(nn.Cell):
    """Gives the narrow half of its product, which its layer widens by `lora_B`."""

    def __init__(self, layer: Linear, rank: int, scale: float, gate: Parameter | None, kernels: Kernels) -> None:
        super().__init__()
        outputs, inputs = layer.weight.shape
        self.lora_A = Linear(inputs, rank, kernels, bias=False, draw=uniform(inputs**-0.5))
        self.lora_B = Linear(rank, outputs, kernels, bias=False, draw=ZEROS)
        self.scale, self.gate = scale, gate

    def construct(self, x: Tensor) -> Tensor:
        narrow = self.lora_A(x) * self.scale
        return narrow if self.gate is None else narrow * self.gate


class FrozenBase:
    """A network without its adapters."""

    def __init__(self, network: nn.Cell) -> None:
        self.network = network

    def cells_and_names(self) -> Iterator[tuple[str, nn.Cell]]:
        return ((path, cell) for path, cell in self.network.cells_and_names() if _INSIDE_AN_ADAPTER not in path)

    def parameters_and_names(self) -> Iterator[tuple[str, Parameter]]:
        return ((name, each) for name, each in self.network.parameters_and_names() if _INSIDE_AN_ADAPTER not in name)


class Adapters:
    """One set of a network's adapters, under the names that LoRA files give them. Only they are updated and saved."""

    def __init__(
        self, network: nn.Cell, layers: dict[str, LowRank], rank: int, alpha: float, gate: Parameter | None
    ) -> None:
        self.network, self.layers, self.rank, self.alpha, self._gate = network, layers, rank, alpha, gate
        self.base = FrozenBase(network)

    def cells_and_names(self) -> Iterator[tuple[str, nn.Cell]]:
        for path, adapter in self.layers.items():
            yield from ((f"{path}.lora_A", adapter.lora_A), (f"{path}.lora_B", adapter.lora_B))

    def parameters_and_names(self) -> Iterator[tuple[str, Parameter]]:
        return ((f"{path}.weight", half.weight) for path, half in self.cells_and_names())

    def units(self) -> list[nn.Cell]:
        return self.network.units()

    def switch(self, on: bool) -> None:
        """The gate is a tensor, so the graphs stay as they were compiled."""
        if self._gate is None:
            raise TypeError("Only adapters that were attached as `switched` have a gate.")
        self._gate.set_data(to_device(from_array(np.full(1, on), self._gate.dtype)))


def adapted_layers(network: nn.Cell, targets: Sequence[str]) -> dict[str, Linear]:
    """The blocks' linear layers whose path ends in a target.

    Blocks share one compiled graph, so a target must select the same layers in all of them.
    """
    blocks, chosen = {id(block) for block in network.units()}, {}
    known: dict[str, None] = {}
    for block_path, block in network.cells_and_names():
        for path, layer in block.cells_and_names() if id(block) in blocks else ():
            if isinstance(layer, Linear) and _INSIDE_AN_ADAPTER not in path:
                known[path] = None
                if any(_ends_in(path, target) for target in targets):
                    chosen[f"{block_path}.{path}"] = layer
    for target in targets:
        if not any(_ends_in(path, target) for path in known):
            raise UserError(f"No layer of a block is called {target!r}.", f"Choose among {listing(list(known), 20)}.")
    return chosen


def _ends_in(path: str, target: str) -> bool:
    return f".{path}".endswith(f".{target}")


def attach(
    network: nn.Cell, targets: Sequence[str], rank: int, alpha: float, kernels: Kernels, switched: bool = False
) -> Adapters:
    """Freeze the network and add a set of adapters that change nothing yet. Call it before anything is compiled.

    A network may carry several sets. Those that are `switched` start switched on.
    """
    for parameter in named_parameters(FrozenBase(network)).values():
        parameter.requires_grad = False
    gate = Parameter(from_array(np.ones(1), kernels.dtype), requires_grad=False) if switched else None
    layers = {}
    for path, layer in adapted_layers(network, targets).items():
        layers[path] = LowRank(layer, rank, alpha / rank, gate, kernels)
        layer.adapters = nn.CellList([*(layer.adapters or ()), layers[path]])
    for name, parameter in named_parameters(network).items():
        parameter.name = name
    return Adapters(network, layers, rank, alpha, gate)
