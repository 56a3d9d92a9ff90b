"""Low-rank adapters on linear layers, for training. Sampling merges them into the weights instead."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
from mindspore import Parameter, Tensor, nn

from mindone_opensora.backend.graph import from_array, to_device
from mindone_opensora.backend.kernels import Kernels
from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.layers.linear import Linear
from mindone_opensora.layers.parameter import ZEROS, named_parameters, uniform

_INSIDE_AN_ADAPTER = ".adapters."
Reach = Callable[[str], bool]  # of a layer's path: whether its block gets adapters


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


def block_layers(network: nn.Cell) -> dict[str, tuple[str, Linear]]:
    """The blocks' linear layers by their paths, each with its path within its block."""
    blocks, found = {id(block) for block in network.units()}, {}
    for block_path, block in network.cells_and_names():
        for path, layer in block.cells_and_names() if id(block) in blocks else ():
            if isinstance(layer, Linear) and _INSIDE_AN_ADAPTER not in path:
                found[f"{block_path}.{path}"] = path, layer
    return found


def _adapted_layers(network: nn.Cell, ranks: Mapping[str, int], reaches: Reach) -> Iterator[tuple[str, Linear, int]]:
    """Those whose path ends in a target, with its rank.

    Blocks share one compiled graph, so a target must select the same layers in all that it reaches.
    """
    layers = {path: each for path, each in block_layers(network).items() if reaches(path)}
    known = list(dict.fromkeys(place for place, _ in layers.values()))
    for target in ranks:
        if not any(_ends_in(place, target) for place in known):
            raise UserError(f"No layer of a block is called {target!r}.", f"Choose among {listing(known, 20)}.")
    for path, (place, layer) in layers.items():
        if fitting := [rank for target, rank in ranks.items() if _ends_in(place, target)]:
            yield path, layer, max(fitting)


def _ends_in(path: str, target: str) -> bool:
    return f".{path}".endswith(f".{target}")


def attach(
    network: nn.Cell,
    ranks: Mapping[str, int],
    alpha: float,
    kernels: Kernels,
    switched: bool = False,
    reaches: Reach = bool,
) -> Adapters:
    """Freeze the network and add a set of adapters that change nothing yet. Call it before anything is compiled.

    `ranks` are by the ends of layers' names. A network may carry several sets, and those that are `switched` start on.
    """
    for parameter in named_parameters(FrozenBase(network)).values():
        parameter.requires_grad = False
    gate = Parameter(from_array(np.ones(1), kernels.dtype), requires_grad=False) if switched else None
    layers = {}
    for path, layer, rank in _adapted_layers(network, ranks, reaches):
        layers[path] = LowRank(layer, rank, alpha / rank, gate, kernels)
        layer.adapters = nn.CellList([*(layer.adapters or ()), layers[path]])
    for name, parameter in named_parameters(network).items():
        parameter.name = name
    return Adapters(network, layers, max(ranks.values()), alpha, gate)
