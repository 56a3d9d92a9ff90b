"""LoRAs in the files that diffusers, ComfyUI and other trainers read and write."""

import json
import logging
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.base.files import read_json
from mindone_opensora.base.tensorfile import TensorFile, damaged, write_tensors
from mindone_opensora.weights.formats import Fields, Format, matching
from mindone_opensora.weights.hub import locate
from mindone_opensora.weights.identify import known_formats, recognise
from mindone_opensora.weights.lazy import NOTE_KEY, read_note, write_note
from mindone_opensora.weights.lora import ALPHA, DIFFERENCE, DOWN, LORA, UP, adapted_layers, scale_of
from mindone_opensora.weights.store import Weights

log = logging.getLogger(__name__)

FILE_NAME = "pytorch_lora_weights.safetensors"
_PEFT_FILE, _PEFT_SETTINGS = "adapter_model.safetensors", "adapter_config.json"
_PREFIX, _COMFY_PREFIX = "transformer.", "diffusion_model."
_SETTINGS = "lora_adapter_metadata"  # JSON in the header: peft's LoraConfig, with the prefix on every key
_UNSUPPORTED = ("use_dora", "use_rslora", "lora_bias")
_KEY = re.compile(
    r"(?P<prefix>transformer\.|(?:model\.)?diffusion_model\.|base_model\.model\.|lora_unet__?)?(?P<layer>.+?)\."
    r"(?:(?P<half>lora_(?:A|B|down|up))(?:\.default)?\.weight|(?P<other>alpha|diff|diff_b|diff_m))"
)
_HALVES = {"lora_A": DOWN, "lora_down": DOWN, "lora_B": UP, "lora_up": UP}
# The tensors of a layer that each kind of plain difference may be added to.
_CHANGED = {"diff": (".weight", ""), "diff_b": (".bias",), "diff_m": (".modulation",)}


def format_of_lora(adapter: Weights) -> Format | None:
    """Return the format of the network that these adapters are for, if other programs load its LoRAs."""
    formats = (each for each in known_formats().values() if each.lora_layers)
    return next((each for each in formats if matching(each.lora_layers, adapter.shapes)), None)


def _write(path: Path, tensors: Mapping[str, np.ndarray], metadata: dict[str, str], origin: Mapping[str, Any]) -> None:
    metadata |= {"format": "pt", NOTE_KEY: write_note(origin, None)}
    write_tensors(path, {key: (m.shape, m.dtype) for key, m in tensors.items()}, tensors.__getitem__, metadata)


def write_lora(path: Path, adapter: Weights, origin: Mapping[str, Any]) -> None:
    """Write diffusers' form. The matrices stay unscaled, and alpha goes in the header, where 0.35 looks for it.

    `origin` is what one of our runs knows of its model and its sampling.
    """
    layers = adapted_layers(adapter)
    ranks = {adapter.shapes[layer + DOWN][0] for layer in layers}
    if len(ranks) != 1 or len(adapter.shapes) != 2 * len(layers):
        raise UserError(f"{adapter.origin} is not a plain LoRA of one rank.", "Merge it with `convert --lora_path`.")
    settings = {"r": ranks.pop(), "lora_alpha": adapter.config["lora_alpha"], "target_modules": sorted(layers)}
    settings |= {"rank_pattern": {}, "alpha_pattern": {}}  # the loader wants them even when they are empty
    header = json.dumps({_PREFIX + name: value for name, value in settings.items()})
    _write(path, {_PREFIX + name: adapter.read(name) for name in adapter.shapes}, {_SETTINGS: header}, origin)


def write_comfy_lora(path: Path, adapter: Weights, stored_as: Format, origin: Mapping[str, Any]) -> None:
    """Write the makers' names. The scale is folded into the matrices, since not every reader looks for an alpha."""
    tensors = {}
    for layer in adapted_layers(adapter):
        name, up = str(stored_as.original_name(f"{layer}.weight")).removesuffix(".weight"), adapter.read(layer + UP)
        tensors[_COMFY_PREFIX + name + DOWN] = adapter.read(layer + DOWN)
        tensors[_COMFY_PREFIX + name + UP] = (up.astype(np.float32) * scale_of(adapter, layer)).astype(up.dtype)
    if len(tensors) != sum(not name.endswith(ALPHA) for name in adapter.shapes):
        raise UserError(f"{adapter.origin} is not a plain LoRA.", "Merge it with `convert --lora_path`.")
    _write(path, tensors, {}, {name: value for name, value in origin.items() if name != "lora_alpha"})


def _find(source: str | Path) -> Path:
    path = Path(source).expanduser()
    if not path.is_dir():
        return locate(str(source) if path.is_file() or path.suffix == ".safetensors" else f"{source}/{FILE_NAME}")
    for name in (FILE_NAME, _PEFT_FILE):
        if (path / name).is_file():
            return path / name
    raise UserError(f"{source} holds no {FILE_NAME}.", "Name the LoRA's file, or the folder that it is in.")


def is_lora_file(source: str | Path) -> bool:
    """Whether it is such a file, or its folder. A name that is no local path is taken for one on the hub."""
    path = Path(source).expanduser()
    if path.is_dir():
        return (path / FILE_NAME).is_file() or (path / _PEFT_FILE).is_file()
    if not path.exists():
        return True
    keys = map(_KEY.fullmatch, TensorFile(path).shapes if path.suffix == ".safetensors" else ())
    return any(key and (key["half"] or key["other"] in _CHANGED) for key in keys)


def _note(file: TensorFile) -> Fields:
    return read_note(file.metadata[NOTE_KEY], file.path) if NOTE_KEY in file.metadata else {"config": {}, "ema": None}


def origin_of(source: str | Path) -> Fields:
    """Return what a file that we wrote knows of its model and its sampling."""
    return dict(_note(TensorFile(_find(source)))["config"])


def _settings(file: TensorFile) -> dict[str, Any]:
    beside = file.path.with_name(_PEFT_SETTINGS)
    try:
        stored = json.loads(file.metadata.get(_SETTINGS, "{}"))
    except (ValueError, RecursionError) as error:
        raise damaged(file.path, f"its {_SETTINGS} is not JSON") from error
    if not isinstance(stored, dict):
        raise damaged(file.path, f"its {_SETTINGS} is not a JSON object")
    if not stored and file.path.name == _PEFT_FILE and beside.is_file():
        stored = read_json(beside)
    settings = {name.removeprefix(_PREFIX): value for name, value in stored.items()}
    if not isinstance(settings.get("alpha_pattern") or {}, dict):
        raise damaged(file.path, "its alpha_pattern is not a JSON object")
    if used := [name for name in _UNSUPPORTED if settings.get(name)]:
        raise UserError(f"{file.path} uses {listing(used)}, which is not supported.", "Use a plain LoRA.")
    return settings


def _tensor_names(base: Weights) -> dict[str, str]:
    """Map each name that a tensor goes by to its own. Some trainers write `_` for `.`, so all dots become that."""
    stored_as = recognise(base.shapes)
    others = {stored_as.original_name(name) or name: name for name in base.shapes} if stored_as else {}
    return {alias.replace(".", "_"): name for alias, name in (others | {name: name for name in base.shapes}).items()}


def _own_name(key: str, names: Mapping[str, str] | None) -> str | None:
    """Return what `weights.lora` calls a file's tensor, or None if it has no place in the model."""
    if not (found := _KEY.fullmatch(key)):
        return None
    if names is None:
        return found["layer"] + _HALVES[found["half"]] if found["half"] and found["prefix"] in (_PREFIX, None) else None
    for ending in _CHANGED.get(found["other"], (".weight",)):
        if name := names.get((found["layer"] + ending).replace(".", "_")):
            if found["other"] in _CHANGED:
                return name + DIFFERENCE
            return name.removesuffix(".weight") + _HALVES.get(found["half"], ALPHA)
    return None


def _stated_alpha(layer: str, settings: Mapping[str, Any], path: Path) -> float | None:
    pattern = settings.get("alpha_pattern") or {}
    chosen = (value for name, value in pattern.items() if f".{layer}".endswith(f".{name}"))
    alpha = next(chosen, settings.get("lora_alpha"))
    if alpha is not None and not (isinstance(alpha, int | float) and 0 < alpha < math.inf):
        raise UserError(f"The alpha of {path} is {alpha!r}.", "Export the LoRA again, with a number above 0.")
    return alpha


def _placed(file: TensorFile, base: Weights | None) -> dict[str, str]:
    """Return the file's key for each of our names, after checking that every tensor has a place."""
    names, keys = _tensor_names(base) if base else None, defaultdict(list)
    for key in file.shapes:
        keys[_own_name(key, names)].append(key)
    odd = [f"{key} is unexpected" for key in keys.pop(None, ())]
    odd += [f"{' and '.join(same)} are the same tensor" for same in keys.values() if len(same) > 1]
    placed = {str(name): same[0] for name, same in keys.items()}
    for layer in {name.removesuffix(end) for name in placed for end in (DOWN, UP, ALPHA) if name.endswith(end)}:
        odd += [f"{layer}{half} is missing" for half in (DOWN, UP) if layer + half not in placed]
    if odd or not placed:
        model = base.origin if base else "a model"
        raise UserError(
            f"{file.path} cannot be applied to {model}: {listing(sorted(odd), 5) or 'it is empty'}.",
            "Use the model that the LoRA was made for. No tensor is ever left out.",
        )
    return placed


def read_lora(source: str | Path, base: Weights | None = None) -> Weights:
    """Open a file, its folder or a hub name, in the form that `weights.lora` merges.

    Other names than diffusers' are understood only with the `base` that the LoRA is for.
    """
    file = TensorFile(_find(source))
    keys, note = _placed(file, base), _note(file)
    settings = {"lora_alpha": note["config"].get("lora_alpha")} | _settings(file)
    shapes = {name: file.shapes[key] for name, key in keys.items()}
    alphas: dict[str, float] = {}
    for layer in (name.removesuffix(DOWN) for name in keys if name.endswith(DOWN)):
        down, up = shapes[layer + DOWN], shapes[layer + UP]
        if not (min(len(down), len(up)) > 1 and 0 not in down and down[0] == math.prod(up[1:])):
            raise UserError(
                f"In {file.path}, {layer} has another rank in one matrix than in the other.", "Export it again."
            )
        shapes[layer + DOWN], shapes[layer + UP] = (down[0], math.prod(down[1:])), (up[0], down[0])
        if layer + ALPHA in keys:
            if math.prod(shapes.pop(layer + ALPHA)) != 1:
                raise damaged(file.path, f"{keys[layer + ALPHA]} is not one number")
            alphas[layer] = file.read(keys[layer + ALPHA]).astype(np.float64).item()
        else:
            alphas[layer] = _stated_alpha(layer, settings, file.path) or down[0]
    if settings["lora_alpha"] is None and all(key.startswith(_PREFIX) for key in file.shapes):
        log.warning(
            "%s does not record its alpha, so its rank is taken, as in diffusers. If it was trained with "
            "another, set lora_strength to alpha / rank.",
            file.path,
        )
    usual = next(iter(alphas.values()), 1.0)
    shapes |= {layer + ALPHA: () for layer, alpha in alphas.items() if alpha != usual}

    def read(name: str) -> np.ndarray:
        if name.endswith(ALPHA):
            return np.array(alphas[name.removesuffix(ALPHA)], np.float32)
        return file.read(keys[name]).reshape(shapes[name])

    config = {**note["config"], "architectures": [LORA], "lora_alpha": usual}
    return Weights(str(source), shapes, read, config, (file.path,), ema=note["ema"])
