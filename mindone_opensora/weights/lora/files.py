"""LoRAs in the files that diffusers, ComfyUI and other trainers read and write."""

import json
import math
import statistics
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.base.tensorfile import damaged, write_tensors
from mindone_opensora.weights.containers import WEIGHT_SUFFIXES, read_file
from mindone_opensora.weights.containers.deepspeed import is_states_file, refuse_placeholders
from mindone_opensora.weights.export import in_type
from mindone_opensora.weights.formats import Fields, Format, matching
from mindone_opensora.weights.hubs import locate
from mindone_opensora.weights.identify import known_formats
from mindone_opensora.weights.lora import ALPHA, DIFFERENCE, DOWN, LORA, UP, adapted_layers, layers_of, scale_of
from mindone_opensora.weights.lora.alphas import DIFFUSERS_SETTINGS, PEFT_SETTINGS, PEFT_STEM, StatedAlphas
from mindone_opensora.weights.lora.keys import PREFIX, is_adapter_key, placed_keys, spellings
from mindone_opensora.weights.names import BASE_LAYER
from mindone_opensora.weights.pipeline import small_file
from mindone_opensora.weights.places import for_export, with_places
from mindone_opensora.weights.run import is_run, names_an_expert
from mindone_opensora.weights.store import NOTE_KEY, Contents, Weights, write_note

FILE_NAME = "pytorch_lora_weights.safetensors"
_FILE_NAMES = (FILE_NAME, f"{PEFT_STEM}.safetensors", "pytorch_lora_weights.bin", f"{PEFT_STEM}.bin")
_COMFY_PREFIX = "diffusion_model."
_STRENGTH_ADVICE = "strength_advice"  # in the config of a LoRA whose alpha is unknown, and may well not be its rank


def format_of_lora(adapter: Weights) -> Format | None:
    """Return the format of the network that these adapters are for, if other programs load its LoRAs."""
    formats = (each for each in known_formats().values() if each.lora_layers)
    return next((each for each in formats if matching(each.lora_layers, adapter.shapes)), None)


def _write(path: Path, tensors: Mapping[str, np.ndarray], metadata: dict[str, str], origin: Mapping[str, Any]) -> None:
    metadata |= {"format": "pt", NOTE_KEY: write_note(for_export(origin), None)}
    write_tensors(path, {key: (m.shape, m.dtype) for key, m in tensors.items()}, tensors.__getitem__, metadata)


def write_lora(path: Path, adapter: Weights, origin: Mapping[str, Any], notes: Mapping[str, str] = {}) -> None:
    """Write diffusers' form. The matrices stay unscaled, and alpha goes in the header, where 0.35 looks for it.

    `origin` is what one of our runs knows of its model and its sampling, and `notes` are further keys of the header.
    """
    layers = adapted_layers(adapter)
    if len(adapter.shapes) != 2 * len(layers):
        remedy = "Merge it with `convert --lora_path`, or write it with --layout comfyui."
        raise UserError(f"{adapter.origin} has several alphas, or changes other than adapters.", remedy)
    ranks = {layer: adapter.shapes[layer + DOWN][0] for layer in layers}
    usual = statistics.mode(ranks.values())
    settings = {"r": usual, "lora_alpha": adapter.config["lora_alpha"], "target_modules": sorted(layers)}
    # The loader wants both patterns even when they are empty.
    settings |= {"rank_pattern": {layer: rank for layer, rank in ranks.items() if rank != usual}, "alpha_pattern": {}}
    header = {**notes, DIFFUSERS_SETTINGS: json.dumps({PREFIX + name: value for name, value in settings.items()})}
    _write(path, {PREFIX + name: adapter.read(name) for name in adapter.shapes}, header, origin)


def write_own_lora(path: Path, adapter: Weights, origin: Mapping[str, Any], notes: Mapping[str, str]) -> None:
    """Write our names, for a network that no other program runs."""
    _write(path, {name: adapter.read(name) for name in adapter.shapes}, dict(notes), origin)


def _comfy_difference(name: str) -> str:
    layer, _, kind = name.rpartition(".")
    return {"weight": layer + DIFFERENCE, "bias": f"{layer}{DIFFERENCE}_b"}.get(kind, name + DIFFERENCE)


def write_comfy_lora(
    path: Path,
    adapter: Weights,
    stored_as: Format,
    origin: Mapping[str, Any],
    notes: Mapping[str, str] = {},
    dtype: str | None = None,
) -> None:
    """Write ComfyUI's names. The scale is folded into the matrices, since not every reader looks for an alpha."""
    tensors = {}
    for layer in adapted_layers(adapter):
        name, up = str(stored_as.comfy_name(f"{layer}.weight")).removesuffix(".weight"), adapter.read(layer + UP)
        tensors[name + DOWN] = adapter.read(layer + DOWN)
        tensors[name + UP] = (up.astype(np.float32) * scale_of(adapter, layer)).astype(up.dtype)
    for name in (name for name in adapter.shapes if name.endswith(DIFFERENCE)):
        tensors[_comfy_difference(str(stored_as.comfy_name(name.removesuffix(DIFFERENCE))))] = adapter.read(name)
    cast = in_type(Weights(adapter.origin, {name: t.shape for name, t in tensors.items()}, tensors.__getitem__), dtype)
    origin = {name: value for name, value in origin.items() if name != "lora_alpha"}
    unscaled = {"ss_network_alpha": notes["ss_network_dim"]} if "ss_network_dim" in notes else {}
    _write(path, {_COMFY_PREFIX + name: cast.read(name) for name in tensors}, {**notes, **unscaled}, origin)


def _files_in(folder: Path) -> list[Path]:
    """The file of a standard name; else any that may be a LoRA, also where PEFT puts an adapter that has a name."""
    if standard := [folder / name for name in _FILE_NAMES if (folder / name).is_file()]:
        return standard[:1]
    if (folder / "config.json").exists() or is_run(folder):
        return []
    files = [path for path in sorted(folder.iterdir()) if path.suffix in WEIGHT_SUFFIXES and path.name[0] != "."]
    return files or sorted(folder.glob(f"*/{PEFT_STEM}.*"))


def _on_hub(source: str) -> Path | None:
    names = [source] if source.endswith(WEIGHT_SUFFIXES) else [f"{source.rstrip('/')}/{name}" for name in _FILE_NAMES]
    for name in names:
        with suppress(UserError):  # opening it as a model then says what is wrong
            path = locate(name)
            if path.stem == PEFT_STEM:
                small_file(name.rpartition("/")[0], PEFT_SETTINGS)
            return path
    return None


def _candidates(source: str | Path) -> list[Path]:
    path = Path(source).expanduser()
    if names_an_expert(source):
        return []
    if path.exists():
        return _files_in(path) if path.is_dir() else [path]
    return [found] if (found := _on_hub(str(source))) else []


def _find(source: str | Path) -> Path:
    found = _candidates(source)
    if len(found) > 1:
        raise UserError(f"{source} holds several LoRAs.", f"Name one of them: {listing(list(map(str, found)))}.")
    if not found:
        locate(str(source))
        raise UserError(f"{source} holds no {FILE_NAME}.", "Name the LoRA's file, or the folder that it is in.")
    return found[0]


def _holds_adapters(path: Path) -> bool:
    if path.name in _FILE_NAMES:
        return True
    if path.suffix not in WEIGHT_SUFFIXES or is_states_file(path):
        return False
    try:
        contents = read_file(path)
    except UserError:  # it may be an optimizer's state beside the weights; other damage is reported on opening
        return False
    # Our own exports in other containers, and a whole model that still has its adapters, are opened as weights.
    if path.suffix != ".safetensors" and (contents.note or contents.from_mindspore):
        return False
    return any(map(is_adapter_key, contents.tensors)) and not any(BASE_LAYER in key for key in contents.tensors)


def is_lora_file(source: str | Path) -> bool:
    """Whether it is such a file, or a folder or hub name of one."""
    found = _candidates(source)
    return bool(found) and all(map(_holds_adapters, found))


def _note(contents: Contents) -> Fields:
    note = contents.note or {"config": {}, "ema": None}
    return note | {"config": with_places(note["config"])}


def origin_of(source: str | Path) -> Fields:
    """Return what a file that we wrote knows of its model and its sampling."""
    return dict(_note(read_file(_find(source)))["config"])


def read_lora(source: str | Path, base: Weights | None = None) -> Weights:
    """Open a file, its folder or a hub name, in the form that `weights.lora` merges.

    Other names than diffusers' are understood only with the `base` that the LoRA is for.
    """
    path = _find(source)
    contents = read_file(path)
    tensors, note = contents.tensors, _note(contents)
    refuse_placeholders(tensors, str(path))
    stated = StatedAlphas(path, contents)
    keys = placed_keys(tensors, base, path)
    shapes = {name: tensors[key].shape for name, key in keys.items()}
    alphas: dict[str, float] = {}
    for layer in layers_of(keys):
        down, up = shapes[layer + DOWN], shapes[layer + UP]
        if not (min(len(down), len(up)) > 1 and 0 not in down and down[0] == math.prod(up[1:])):
            raise UserError(f"In {path}, {layer} has another rank in one matrix than in the other.", "Export it again.")
        shapes[layer + DOWN], shapes[layer + UP] = (down[0], math.prod(down[1:])), (up[0], down[0])
        own = None
        if layer + ALPHA in keys:
            if math.prod(shapes.pop(layer + ALPHA)) != 1:
                raise damaged(path, f"{keys[layer + ALPHA]} is not one number")
            own = tensors[keys[layer + ALPHA]].read().astype(np.float64).item()
        alphas[layer] = stated.alpha((layer, *spellings(keys[layer + DOWN])), down[0], own)
    stated.report()
    usual = next(iter(alphas.values()), 1.0)
    shapes |= {layer + ALPHA: () for layer, alpha in alphas.items() if alpha != usual}

    def read(name: str) -> np.ndarray:
        if name.endswith(ALPHA):
            return np.array(alphas[name.removesuffix(ALPHA)], np.float32)
        return tensors[keys[name]].read().reshape(shapes[name])

    config = {**note["config"], "architectures": [LORA], "lora_alpha": usual}
    adapter = Weights(str(source), shapes, read, config, (path,), ema=note["ema"])
    stored_as = format_of_lora(adapter)
    if stored_as and stated.is_unknown and all(key.startswith(PREFIX) for key in tensors):
        rank = shapes[next(iter(alphas)) + DOWN][0]
        if (alpha := stored_as.unrecorded_alpha(alphas, rank)) not in (None, rank):
            config[_STRENGTH_ADVICE] = f"{alpha / rank:g} for the default alpha of its model's own trainer"
    elif stated.is_unknown and all(key.startswith("base_model.model.") for key in tensors):
        config[_STRENGTH_ADVICE] = f"PEFT saved both in its {PEFT_SETTINGS}"
    return adapter


def refuse_unknown_strength(adapter: Weights, option: str = "lora_strength") -> None:
    if advice := adapter.config.get(_STRENGTH_ADVICE):
        raise UserError(
            f"{adapter.origin} records no alpha, and has the form of a trainer whose alpha is often not the rank.",
            f"Set {option} to alpha / rank: {advice}. It is 1 if they were equal. "
            f"Or state lora_alpha in an {PEFT_SETTINGS} beside it, in a folder of its own.",
        )
