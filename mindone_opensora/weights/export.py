"""Writes weights as a model folder or as one file."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import atomic_path, read_json, write_json
from mindone_opensora.base.tensorfile import BFLOAT16, write_tensors
from mindone_opensora.weights.containers.ckpt import write_ckpt
from mindone_opensora.weights.containers.pth import write_pth
from mindone_opensora.weights.formats import Fields, Format
from mindone_opensora.weights.identify import known_formats, named_class, recognise
from mindone_opensora.weights.names import to_port
from mindone_opensora.weights.places import for_export
from mindone_opensora.weights.store import (
    FORMAT_VERSION,
    NOTE_KEY,
    LazyTensor,
    Tensors,
    Weights,
    renamed,
    tensors_of,
    with_tensors,
    write_note,
)
from mindone_opensora.weights.t5 import VOCABULARY_FILES, T5Format

FOLDER_WEIGHTS = ("model.safetensors", "diffusion_pytorch_model.safetensors")
TOKENIZER_FILES = ("spiece.model", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
_FLOAT_TYPES: dict[str, np.dtype] = {
    **dict.fromkeys(("fp32", "float32"), np.dtype("float32")),
    **dict.fromkeys(("fp16", "float16"), np.dtype("float16")),
    **dict.fromkeys(("bf16", "bfloat16"), BFLOAT16),
}


def float_type(name: str) -> np.dtype:
    if name not in _FLOAT_TYPES:
        raise UserError(f"'{name}' is not a type that weights can be written in.", "Choose fp32, bf16 or fp16.")
    return _FLOAT_TYPES[name]


def write_folder(weights: Weights, config: Mapping[str, Any], folder: Path, dtype: str | None = None) -> None:
    """Write a folder as transformers or diffusers would save it. `config` names its class under `architectures`."""
    stored_as = known_formats().get(str(named_class(config)))  # a LoRA has none
    name, other_name = FOLDER_WEIGHTS[::-1] if stored_as and stored_as.library == "diffusers" else FOLDER_WEIGHTS
    tensors = _cast_all(weights, dtype)
    config = _for_pytorch(for_export(config), stored_as, tensors)
    is_new = not folder.exists()
    try:
        # config.json is the only copy of the settings, so that editing it has the expected effect.
        _write_safetensors(folder / name, tensors, write_note({}, weights.ema))
    except BaseException:
        if is_new:
            with suppress(OSError):
                folder.rmdir()
        raise
    (folder / other_name).unlink(missing_ok=True)  # of a model of another kind that was written here before
    if isinstance(stored_as, T5Format) and weights.folder:
        for source in filter(Path.is_file, (weights.folder / file for file in TOKENIZER_FILES)):
            _copy_tokenizer_file(source, folder / source.name)
    if weights.vocabulary:
        with atomic_path(folder / VOCABULARY_FILES[0]) as temporary:
            temporary.write_bytes(weights.vocabulary().tobytes())
    write_json(folder / "config.json", config)


def _copy_tokenizer_file(source: Path, target: Path) -> None:
    """transformers notes in a tokenizer's config where it was loaded from."""
    if source.name == "tokenizer_config.json" and (public := for_export(settings := read_json(source))) != settings:
        write_json(target, public)
    else:
        with atomic_path(target) as temporary:
            shutil.copyfile(source, temporary)


def write_file(weights: Weights, config: Mapping[str, Any], path: Path, to: str, dtype: str | None = None) -> None:
    """Write one `safetensors`, `pth` or `ckpt` file, with the config inside. A `ckpt` gets the old port's names."""
    tensors, note = _cast_all(weights, dtype), write_note(for_export(config), weights.ema)
    if to == "ckpt":
        write_ckpt(path, to_port(tensors), note)
    elif to == "pth":
        stored_as = recognise(tensors)
        write_pth(path, stored_as.to_state_dict(tensors) if stored_as else tensors, note)
    else:
        _write_safetensors(path, tensors, note)


def write_original(
    weights: Weights, config: Fields, stored_as: Format, target: Path, is_file: bool, dtype: str | None
) -> None:
    """Write the names of the model's makers, as their folder or as the single file that ComfyUI reads."""
    config = for_export(config)
    tensors = renamed(_cast_all(weights, dtype), lambda name: str(stored_as.original_name(name)), weights.origin)
    _write_safetensors(target if is_file else target / FOLDER_WEIGHTS[1], tensors, write_note(config, weights.ema))
    if not is_file:
        write_json(target / "config.json", stored_as.original_config(config))


def in_type(weights: Weights, dtype: str | None) -> Weights:
    return with_tensors(weights, _cast_all(weights, dtype))


def _write_safetensors(path: Path, tensors: Tensors, note: str) -> None:
    widest_first = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # keeps every tensor aligned
    specs = {name: (tensors[name].shape, tensors[name].dtype) for name in widest_first}
    write_tensors(path, specs, lambda name: tensors[name].read(), {"format": "pt", NOTE_KEY: note})


def _cast_all(weights: Weights, dtype: str | None) -> Tensors:
    tensors = tensors_of(weights)
    return tensors if dtype is None else {name: _cast(name, t, float_type(dtype)) for name, t in tensors.items()}


def _cast(name: str, tensor: LazyTensor, dtype: np.dtype) -> LazyTensor:
    if tensor.dtype == dtype or not (tensor.dtype.kind == "f" or tensor.dtype == BFLOAT16):
        return tensor

    def read() -> np.ndarray:
        stored = tensor.read()
        with np.errstate(over="ignore"):
            cast = stored.astype(dtype)
        if np.isfinite(stored[np.isinf(cast)]).any():
            raise UserError(f"{name} has values too large for {dtype}.", "Choose a type with a wider range.")
        return cast

    return LazyTensor(tensor.shape, dtype, read)


def _for_pytorch(config: Mapping[str, Any], stored_as: Format | None, tensors: Tensors) -> dict[str, Any]:
    """Add the fields by which transformers and diffusers choose a class and a dtype."""
    written = {field: value for field, value in config.items() if field not in ("dtype", "torch_dtype")}
    if stored_as:
        written = stored_as.exported_config(written)
    if len(dtypes := {tensor.dtype.name for tensor in tensors.values()}) == 1:
        written["torch_dtype"] = dtypes.pop()
    return written | {f"{NOTE_KEY}_format": FORMAT_VERSION}
