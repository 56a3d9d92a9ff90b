"""Stored adapters, and merging them into the weights that they were trained on.

An adapter holds `<layer>.lora_A.weight` [rank, inputs] and `<layer>.lora_B.weight` [outputs, rank] for each layer.
One from another trainer may also hold a layer's own `<layer>.alpha`, and plain differences `<tensor>.diff`.
"""

import dataclasses
import hashlib
import logging
import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.weights.distilled import few_steps_of, recorded
from mindone_opensora.weights.hubs import absolute_source
from mindone_opensora.weights.identify import named_class, recognise
from mindone_opensora.weights.places import is_unknown
from mindone_opensora.weights.run import sampling_defaults
from mindone_opensora.weights.store import COMPUTED, LazyTensor, Weights, tensors_of, with_tensors

log = logging.getLogger(__name__)

LORA = "LoRA"
DOWN, UP = ".lora_A.weight", ".lora_B.weight"
ALPHA, DIFFERENCE = ".alpha", ".diff"
_SAMPLED_VALUES = 4096


def layers_of(names: Iterable[str]) -> list[str]:
    return [name.removesuffix(DOWN) for name in names if name.endswith(DOWN)]


def is_adapter(weights: Weights) -> bool:
    return named_class(weights.config) == LORA or bool(layers_of(weights.shapes))


def _fingerprint(base: Weights, layers: Sequence[str]) -> str:
    digest = hashlib.sha256()
    for layer in (min(layers), max(layers)):
        digest.update(base.read(f"{layer}.weight").astype(np.float32).tobytes())
    return digest.hexdigest()


def sampled_digest(base: Weights) -> str:
    """A digest of the beginning of every tensor. Reading all of a 14B model would hold up every start."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors_of(base).items()):
        if name not in COMPUTED:
            count = min(math.prod(tensor.shape), _SAMPLED_VALUES)
            values = tensor.read_range(0, count) if tensor.read_range else tensor.read().reshape(-1)[:count]
            digest.update(values.astype(np.float32).tobytes())
    return digest.hexdigest()


def adapter_config(base: Weights, layers: Sequence[str], rank: int, alpha: float) -> dict[str, Any]:
    """Remembers the base by its place, and by digests of two whole tensors and of a part of all."""
    source = absolute_source(base.origin)
    origin: dict[str, Any] = {
        "base_model": source,
        "base_ema": base.ema is not False,
        "base_digest": _fingerprint(base, layers),
    }
    origin["base_digest_layers"] = [min(layers), max(layers)]  # a continued LoRA's files may have other layers
    sampled = {"base_sampled_digest": sampled_digest(base)} if base.files else {}  # a dry run's are made up
    return {"architectures": [LORA], "r": rank, "lora_alpha": alpha, **origin, **sampled}


def is_base_of(base: Weights, config: dict[str, Any], layers: Sequence[str]) -> bool:
    """Whether the weights have every digest that the LoRA's config states."""
    if "base_digest" not in config:
        return True
    layers = config.get("base_digest_layers") or layers
    if any(f"{layer}.weight" not in base.shapes for layer in layers):
        return False
    if config["base_digest"] != _fingerprint(base, layers):
        return False
    return "base_sampled_digest" not in config or config["base_sampled_digest"] == sampled_digest(base)


def adapted_layers(adapter: Weights) -> list[str]:
    """After checking that `adapter` holds whole pairs and nothing else."""
    shapes = adapter.shapes
    layers = layers_of(shapes)
    whole = [x for x in layers if len(up := shapes.get(x + UP, ())) == 2 == len(shapes[x + DOWN]) and up[1]]
    whole = [layer for layer in whole if shapes[layer + UP][1] == shapes[layer + DOWN][0]]
    known = {layer + ending for layer in whole for ending in (DOWN, UP, ALPHA)}
    if unpaired := sorted(name for name in shapes if name not in known and not name.endswith(DIFFERENCE)):
        raise UserError(
            f"{adapter.origin} is no LoRA: {listing(unpaired, 3)} are not pairs of lora_A and lora_B.",
            "Give a run that was trained with lora_rank, or its export.",
        )
    alpha = adapter.config.get("lora_alpha")
    if type(alpha) not in (int, float) or not math.isfinite(alpha):  # type: ignore[arg-type]
        raise UserError(f"{adapter.origin} does not state lora_alpha.", "Put it in the config.json beside it.")
    return layers


def finite(adapter: Weights, name: str) -> np.ndarray:
    values = adapter.read(name).astype(np.float32)
    if not np.isfinite(values).all():
        raise UserError(f"{name} of the LoRA {adapter.origin} is not finite.", "Use an earlier checkpoint of it.")
    return values


def scale_of(adapter: Weights, layer: str) -> float:
    """Return alpha / rank, with the layer's own alpha if it has one."""
    alpha = finite(adapter, layer + ALPHA).item() if layer + ALPHA in adapter.shapes else adapter.config["lora_alpha"]
    return float(alpha / adapter.shapes[layer + DOWN][0])


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _misfits(base: Weights, adapter: Weights, layers: Sequence[str]) -> list[str]:
    """A convolution's kernel counts as a matrix."""
    misfits = []
    for layer in layers:
        outputs, *inputs = base.shapes.get(f"{layer}.weight") or (0,)
        up, down = adapter.shapes[layer + UP], adapter.shapes[layer + DOWN]
        if not inputs or outputs != up[0] or math.prod(inputs) != down[1]:
            misfits.append(layer)
    for name in _differing(adapter):
        if _squeezed(base.shapes.get(name, (0,))) != _squeezed(adapter.shapes[name + DIFFERENCE]):
            misfits.append(name)
    return misfits


def require_fit(base: Weights, adapter: Weights) -> None:
    if misfits := _misfits(base, adapter, adapted_layers(adapter)):
        raise UserError(
            f"The LoRA {adapter.origin} does not fit {base.origin}, in {listing(misfits, 3)}.",
            f"Use the model that it was trained on, {adapter.config.get('base_model', 'which it does not name')}.",
        )


def _differing(adapter: Weights) -> list[str]:
    return [name.removesuffix(DIFFERENCE) for name in adapter.shapes if name.endswith(DIFFERENCE)]


def changed_tensors(adapter: Weights) -> set[str]:
    return {*(f"{layer}.weight" for layer in adapted_layers(adapter)), *_differing(adapter)}


def _remembered(adapter: Weights, base: Weights) -> dict[str, Any]:
    """The model's own encoders stand in for those that lie on another user's machine."""
    own, of_base = sampling_defaults(adapter), sampling_defaults(base)
    known = {name: value for name, value in own.items() if not is_unknown(value)}
    return {name: of_base[name] for name in own if name in of_base} | known if own else of_base


def merge(base: Weights, adapter: Weights, strength: float = 1.0, original: Weights | None = None) -> Weights:
    """Lazily, and in fp32, so that a small change is not rounded away before the weights are loaded.

    `original` is the model without LoRAs, if `base` holds some already.
    """
    layers, tensors = adapted_layers(adapter), tensors_of(base)
    require_fit(base, adapter)
    if not is_base_of(original or base, adapter.config, layers):
        log.warning("The LoRA %s was trained on other weights than those of %s.", adapter.origin, base.origin)

    def merged(name: str) -> np.ndarray:
        values, layer = base.read(name).astype(np.float32), name.removesuffix(".weight")
        if layer + DOWN in adapter.shapes:
            down, up = finite(adapter, layer + DOWN), finite(adapter, layer + UP)
            values += ((np.float32(strength * scale_of(adapter, layer)) * up) @ down).reshape(values.shape)
        if name + DIFFERENCE in adapter.shapes:
            values += np.float32(strength) * finite(adapter, name + DIFFERENCE).reshape(values.shape)
        return values

    for name in changed_tensors(adapter):
        tensors[name] = LazyTensor(base.shapes[name], np.dtype(np.float32), partial(merged, name))
    kind = {True: "EMA ", False: "plain ", None: ""}[adapter.ema]
    log.info("Merging the %sLoRA of %s into %d layers, at strength %g", kind, adapter.origin, len(layers), strength)
    config = {**base.config, "sampling_defaults": _remembered(adapter, base)}
    brought = few_steps_of(adapter, recognise(base.shapes)) if strength > 0 else None
    config |= recorded(brought or few_steps_of(base))
    return dataclasses.replace(with_tensors(base, tensors), config=config, files=(*base.files, *adapter.files))
