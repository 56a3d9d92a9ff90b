"""Finds the place in a model of each tensor of a LoRA, whichever trainer named it."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.weights.identify import recognise
from mindone_opensora.weights.lora import ALPHA, DIFFERENCE, DOWN, UP
from mindone_opensora.weights.names import INNER, OUTER, without_inner
from mindone_opensora.weights.store import Weights

log = logging.getLogger(__name__)

PREFIX = "transformer."  # diffusers'
_KEY = re.compile(
    r"(?P<layer>.+?)\."
    r"(?:lora[_.](?P<half>A|B|down|up)(?:\.(?P<adapter>[^.]+))?\.weight|(?P<other>alpha|diff|diff_b|diff_m))"
)
_HALVES = {"A": DOWN, "down": DOWN, "B": UP, "up": UP}
# The tensors of a layer that each kind of plain difference may be added to.
_CHANGED = {"diff": (".weight", ""), "diff_b": (".bias",), "diff_m": (".modulation",)}
_OTHER_METHODS = {"lora_magnitude_vector": "DoRA", "dora_scale": "DoRA", "hada_w1": "LoHa", "lokr_w1": "LoKr"}
# kohya's trainers write `_` for `.`, so both separate the parts of a name.
_OUTER = re.compile(rf"(?:{'|'.join((*OUTER, 'lora', 'lycoris'))})[._]+")
_INNER = re.compile(rf"(?:{'|'.join(INNER)})[._]")
_PLAIN_OUTER = re.compile(r"^(?:(?:transformer|base_model\.model|module)\.)+")


def _other_method(key: str) -> str | None:
    return next((method for part, method in _OTHER_METHODS.items() if f".{part}" in key), None)


def is_adapter_key(key: str) -> bool:
    found = _KEY.fullmatch(key)
    return bool(_other_method(key) or (found and found["other"] != "alpha"))


def spellings(key: str) -> Iterator[str]:
    """Yield the name of a tensor's layer as it is stored, and then without each wrapper in turn."""
    layer = found["layer"] if (found := _KEY.fullmatch(key)) else key
    yield layer
    layer = _INNER.sub("", layer)
    yield layer
    while wrapper := _OUTER.match(layer):
        layer = layer[wrapper.end() :]
        yield layer


def _tensor_names(base: Weights) -> dict[str, str]:
    """Map each name that a tensor goes by, with `_` for every dot, to its own."""
    stored_as = recognise(base.shapes)
    others = {stored_as.comfy_name(name) or name: name for name in base.shapes} if stored_as else {}
    return {alias.replace(".", "_"): name for alias, name in (others | {name: name for name in base.shapes}).items()}


def _own_name(key: str, names: Mapping[str, str] | None) -> str | None:
    """Return what `weights.lora` calls a file's tensor, or None if it has no place in the model."""
    if not (found := _KEY.fullmatch(key)):
        return None
    if names is None:
        layer = _PLAIN_OUTER.sub("", without_inner(found["layer"]))
        is_foreign = layer.startswith("lora_") or layer.partition(".")[0] in OUTER or found["other"] in _CHANGED
        return None if is_foreign else layer + _HALVES.get(found["half"], ALPHA)
    for layer in spellings(key):
        for ending in _CHANGED.get(found["other"], (".weight",)):
            if name := names.get((layer + ending).replace(".", "_")):
                if found["other"] in _CHANGED:
                    return name + DIFFERENCE
                return name.removesuffix(".weight") + _HALVES.get(found["half"], ALPHA)
    return None


def _check_method(stored: Collection[str], path: Path) -> None:
    if key := next(filter(_other_method, stored), None):
        raise UserError(
            f"{path} is a {_other_method(key)}, which is not supported: {key} is unexpected.",
            "Merge it in the trainer that made it.",
        )
    adapters = {found["adapter"] for found in map(_KEY.fullmatch, stored) if found and found["adapter"]}
    if len(adapters) > 1:
        raise UserError(f"{path} holds the adapters {listing(sorted(adapters))}.", "Save each in a file of its own.")


def _without_image_layers(stored: Collection[str], base: Weights, path: Path) -> Collection[str]:
    """A LoRA may come from a form of the model that reads CLIP's tokens, which this form is never given."""
    stored_as = recognise(base.shapes)
    if not (stored_as and stored_as.image_layers) or any(re.search(stored_as.image_layers, n) for n in base.shapes):
        return stored
    found = [match for key in stored if re.search(stored_as.image_layers, key) and (match := _KEY.fullmatch(key))]
    halves = Counter(match["layer"] for match in found if match["half"])
    left_out = {match.string for match in found if halves[match["layer"]] in (0, 2)}  # half a pair is damage
    if left_out:
        log.warning("%d tensors of image layers in %s are left out: %s has none.", len(left_out), path, base.origin)
    return [key for key in stored if key not in left_out]


def placed_keys(stored: Collection[str], base: Weights | None, path: Path) -> dict[str, str]:
    """Return the file's key for each of our names, after checking that every tensor has a place."""
    _check_method(stored, path)
    names, keys = _tensor_names(base) if base else None, defaultdict(list)
    for key in _without_image_layers(stored, base, path) if base else stored:
        keys[_own_name(key, names)].append(key)
    odd = [f"{key} is unexpected" for key in keys.pop(None, ())]
    odd += [f"{' and '.join(same)} are the same tensor" for same in keys.values() if len(same) > 1]
    placed = {str(name): same[0] for name, same in keys.items()}
    for layer in {name.removesuffix(end) for name in placed for end in (DOWN, UP, ALPHA) if name.endswith(end)}:
        odd += [f"{layer}{half} is missing" for half in (DOWN, UP) if layer + half not in placed]
    if odd or not placed:
        remedy = "Use the model that the LoRA was made for" if base else "Give it as lora_path, beside its model"
        raise UserError(
            f"{path} cannot be applied to {base.origin if base else 'a model'}: "
            f"{listing(sorted(odd), 5) or 'it is empty'}.",
            f"{remedy}.",
        )
    return placed
