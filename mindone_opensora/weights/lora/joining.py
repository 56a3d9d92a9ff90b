"""Makes one LoRA of several, by setting their matrices side by side along the rank."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np

from mindone_opensora.weights.lora import DIFFERENCE, DOWN, UP, adapted_layers, finite, scale_of
from mindone_opensora.weights.lora.kept import Lora
from mindone_opensora.weights.store import LazyTensor, Tensors

_FP32 = np.dtype(np.float32)


def _down(loras: Sequence[Lora], layer: str) -> np.ndarray:
    return np.concatenate([finite(adapter, layer + DOWN) for adapter, _ in loras])


def _up(loras: Sequence[Lora], layer: str, scale: float) -> np.ndarray:
    parts = [
        finite(each, layer + UP) * np.float32(strength * scale_of(each, layer) / scale) for each, strength in loras
    ]
    return np.concatenate(parts, 1)


def _difference(loras: Sequence[Lora], name: str, shape: tuple[int, ...]) -> np.ndarray:
    return np.sum([finite(adapter, name).reshape(shape) * np.float32(strength) for adapter, strength in loras], 0)


def joined(loras: Sequence[Lora]) -> tuple[Tensors, int]:
    """Return the tensors of a LoRA that does what all of these do, and its greatest rank, which is also its alpha."""
    by_layer: dict[str, list[Lora]] = defaultdict(list)
    by_difference: dict[str, list[Lora]] = defaultdict(list)
    for adapter, strength in loras:
        for layer in adapted_layers(adapter):
            by_layer[layer].append((adapter, strength))
        for name in (name for name in adapter.shapes if name.endswith(DIFFERENCE)):
            by_difference[name].append((adapter, strength))
    ranks = {layer: sum(adapter.shapes[layer + DOWN][0] for adapter, _ in own) for layer, own in by_layer.items()}
    alpha, tensors = max(ranks.values()), {}
    for layer, own in by_layer.items():
        shapes, rank = own[0][0].shapes, ranks[layer]
        tensors[layer + DOWN] = LazyTensor((rank, shapes[layer + DOWN][1]), _FP32, partial(_down, own, layer))
        tensors[layer + UP] = LazyTensor((shapes[layer + UP][0], rank), _FP32, partial(_up, own, layer, alpha / rank))
    for name, own in by_difference.items():
        shape = own[0][0].shapes[name]
        tensors[name] = LazyTensor(shape, _FP32, partial(_difference, own, name, shape))
    return tensors, alpha
