"""Fits a LoRA from elsewhere to the adapters that training can attach, and gives it its own ranks back.

All blocks share one graph, so a layer has the same rank in each. A lower rank is padded with zeros in both matrices.
Neither half then gets a gradient, so the padding stays zero. What is no pair in a block is carried along untrained.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.weights.formats import Shapes
from mindone_opensora.weights.lora import ALPHA, DIFFERENCE, DOWN, UP, adapted_layers, finite, scale_of
from mindone_opensora.weights.store import LazyTensor, Weights, as_weights, tensors_of, with_tensors

_FP32 = np.dtype(np.float32)


def at_strength(adapter: Weights, strength: float) -> Weights:
    """Return the same LoRA, scaled through its alphas so that its matrices stay as they are."""
    tensors = tensors_of(adapter)
    for name in (name for name in adapter.shapes if name.endswith((ALPHA, DIFFERENCE))):
        tensors[name] = LazyTensor(adapter.shapes[name], _FP32, partial(_scaled, adapter, name, strength))
    config = adapter.config | {"lora_alpha": adapter.config["lora_alpha"] * strength}
    return dataclasses.replace(with_tensors(adapter, tensors), config=config)


def _scaled(adapter: Weights, name: str, factor: float) -> np.ndarray:
    return finite(adapter, name) * np.float32(factor)


def ranks_in_blocks(adapters: Sequence[Weights], places: Mapping[str, str]) -> dict[str, int]:
    """Return the greatest rank of each layer of a block. `places` gives each layer's name within its block."""
    ranks: dict[str, int] = {}
    for adapter in adapters:
        layers = [layer for layer in adapted_layers(adapter) if layer in places]
        if not layers:
            raise UserError(
                f"{adapter.origin} adapts no layer of a block that is trained, so there is nothing to continue.",
                "Give it as base_lora_path.",
            )
        for layer in layers:
            ranks[places[layer]] = max(ranks.get(places[layer], 0), adapter.shapes[layer + DOWN][0])
    return {place: ranks[place] for place in dict.fromkeys(places.values()) if place in ranks}


def fitted(adapter: Weights, trained: Shapes, alpha: float) -> Weights:
    """Return the same LoRA with this one alpha. It has the `trained` shapes, and whatever else `adapter` holds."""
    shapes = {**trained, **{n: s for n, s in adapter.shapes.items() if n not in trained and not n.endswith(ALPHA)}}

    def read(name: str) -> np.ndarray:
        padded = np.zeros(shapes[name], np.float32)
        if name in adapter.shapes:
            factor = scale_of(adapter, name.removesuffix(UP)) / (alpha / shapes[name][1]) if name.endswith(UP) else 1
            padded[tuple(map(slice, adapter.shapes[name]))] = _scaled(adapter, name, factor)
        return padded

    tensors = {name: LazyTensor(shape, _FP32, partial(read, name)) for name, shape in shapes.items()}
    return as_weights(adapter.origin, tensors, config={"lora_alpha": alpha}, files=adapter.files)


def part_of(adapter: Weights, trained: Shapes, is_trained: bool) -> Weights:
    tensors = {name: tensor for name, tensor in tensors_of(adapter).items() if (name in trained) == is_trained}
    config = {"lora_alpha": adapter.config["lora_alpha"]}
    return dataclasses.replace(with_tensors(adapter, tensors), config=config)


def without_padding(adapter: Weights) -> Weights:
    """Undo `fitted`, as far as the ranks go."""
    tensors = tensors_of(adapter)
    for layer in adapted_layers(adapter):
        down, up = adapter.read(layer + DOWN), adapter.read(layer + UP)
        rank = int(np.flatnonzero(down.any(1) | up.any(0)).max(initial=-1)) + 1
        for name, values in ((DOWN, down[:rank]), (UP, up[:, :rank] * np.float32(rank / len(down)))):
            if rank:
                tensors[layer + name] = LazyTensor(values.shape, values.dtype, values.copy)
            else:
                del tensors[layer + name]
    return with_tensors(adapter, tensors)
