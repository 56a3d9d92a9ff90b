"""A transformer's LoRA in the file that diffusers' pipelines load."""

import json
import logging
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.base.tensorfile import TensorFile, damaged, write_tensors
from mindone_opensora.weights.hub import locate
from mindone_opensora.weights.lazy import NOTE_KEY, read_note, write_note
from mindone_opensora.weights.lora import adapted_layers
from mindone_opensora.weights.store import Weights

log = logging.getLogger(__name__)

FILE_NAME = "pytorch_lora_weights.safetensors"
_PREFIX = "transformer."
_SETTINGS = "lora_adapter_metadata"  # JSON in the header: peft's LoraConfig, with the prefix on every key
_KEY = re.compile(r"transformer\.(.+)\.lora_[AB]\.weight")
_UNSUPPORTED = ("use_dora", "use_rslora", "lora_bias", "alpha_pattern", "rank_pattern")


class Adapter(NamedTuple):
    """Each layer's weight grows by alpha / rank x up @ down."""

    layers: dict[str, tuple[np.ndarray, np.ndarray]]  # down [rank, in] and up [out, rank]
    alpha: float
    origin: Mapping[str, Any] = {}  # what one of our runs knows of its model and its sampling

    @property
    def rank(self) -> int:
        return len(next(iter(self.layers.values()))[0])

    def as_weights(self, origin: str) -> Weights:
        """In the form that `weights.lora` merges."""
        tensors = {key.removeprefix(_PREFIX): matrix for key, matrix in _tensors(self).items()}
        config = {**self.origin, "r": self.rank, "lora_alpha": self.alpha}
        return Weights(origin, {name: matrix.shape for name, matrix in tensors.items()}, tensors.__getitem__, config)

    @classmethod
    def from_weights(cls, weights: Weights) -> "Adapter":
        """Of a LoRA run, or of its export."""

        def read(key: str) -> np.ndarray:
            return weights.read(key.removeprefix(_PREFIX))

        layers = {name: (read(_keys(name)[0]), read(_keys(name)[1])) for name in adapted_layers(weights)}
        return cls(layers, weights.config["lora_alpha"], weights.config)


def _keys(layer: str) -> tuple[str, str]:
    return f"{_PREFIX}{layer}.lora_A.weight", f"{_PREFIX}{layer}.lora_B.weight"


def _tensors(adapter: Adapter) -> dict[str, np.ndarray]:
    return {key: m for name, pair in adapter.layers.items() for key, m in zip(_keys(name), pair, strict=True)}


def _misfits(adapter: Adapter) -> list[str]:
    first = next(iter(adapter.layers.values()))[0].shape[:1]
    return [
        name
        for name, (down, up) in adapter.layers.items()
        if not (down.ndim == up.ndim == 2 and down.size and down.shape[:1] == up.shape[1:] == first)
    ]


def has_diffusers_names(adapters: Weights) -> bool:
    return any(name.startswith("transformer_blocks.") for name in adapters.shapes)


def write_lora(path: Path, adapter: Adapter) -> None:
    """The matrices stay unscaled, and alpha goes in the header, where diffusers 0.35 looks for it."""
    if not adapter.layers or _misfits(adapter):
        raise ValueError("A LoRA needs at least one layer, and matrices of one rank.")
    tensors = _tensors(adapter)
    settings = {"r": adapter.rank, "lora_alpha": adapter.alpha, "target_modules": sorted(adapter.layers)}
    settings |= {"rank_pattern": {}, "alpha_pattern": {}}  # the loader wants them even when they are empty
    metadata = {"format": "pt", _SETTINGS: json.dumps({_PREFIX + name: value for name, value in settings.items()})}
    metadata[NOTE_KEY] = write_note(adapter.origin, None)
    write_tensors(path, {key: (m.shape, m.dtype) for key, m in tensors.items()}, tensors.__getitem__, metadata)


def _settings(file: TensorFile) -> dict[str, Any]:
    try:
        stored = json.loads(file.metadata.get(_SETTINGS, "{}"))
    except (ValueError, RecursionError) as error:
        raise damaged(file.path, f"its {_SETTINGS} is not JSON") from error
    if not isinstance(stored, dict):
        raise damaged(file.path, f"its {_SETTINGS} is not a JSON object")
    settings = {name.removeprefix(_PREFIX): value for name, value in stored.items()}
    if used := [name for name in _UNSUPPORTED if settings.get(name)]:
        raise UserError(f"{file.path} uses {listing(used)}, which is not supported.", "Use a plain LoRA of one rank.")
    return settings


def _find(source: str | Path) -> Path:
    path = Path(source).expanduser()
    if path.is_dir() and not (path / FILE_NAME).is_file():
        raise UserError(f"{source} holds no {FILE_NAME}.", "Name the LoRA's file, or the folder that it is in.")
    return locate(str(source) if path.is_file() or path.suffix == ".safetensors" else f"{source}/{FILE_NAME}")


def is_diffusers_lora(source: str | Path) -> bool:
    """A name that is no local path is taken for one on the hub."""
    path = Path(source).expanduser()
    if path.is_dir():
        return (path / FILE_NAME).is_file()
    return not path.exists() or (path.suffix == ".safetensors" and any(map(_KEY.fullmatch, TensorFile(path).shapes)))


def read_lora(source: str | Path) -> Adapter:
    """From a file, its folder or a hub name, in fp32."""
    file = TensorFile(_find(source))
    names = list(dict.fromkeys(found[1] for key in file.shapes if (found := _KEY.fullmatch(key))))
    expected = {key for name in names for key in _keys(name)}
    if not names or expected != set(file.shapes):
        odd = [f"{key} is {'missing' if key in expected else 'unexpected'}" for key in expected ^ set(file.shapes)]
        raise UserError(
            f"{file.path} is not a LoRA of a transformer: {listing(sorted(odd), 3) or 'it is empty'}.",
            f"It must hold pairs such as {' and '.join(_keys('NAME'))}.",
        )

    def read(key: str) -> np.ndarray:
        return file.read(key).astype(np.float32)

    adapter = Adapter({name: (read(_keys(name)[0]), read(_keys(name)[1])) for name in names}, 0)
    if misfits := _misfits(adapter):
        raise UserError(f"In {file.path}, {listing(misfits, 3)} has another rank.", "Use a plain LoRA of one rank.")
    alpha = _settings(file).get("lora_alpha")
    if alpha is None:
        log.warning(
            "%s does not record its alpha, so its rank, %d, is taken, as in diffusers. If it was trained with "
            "another, set lora_strength to alpha / rank: 0.5 for upstream's defaults.",
            file.path,
            adapter.rank,
        )
        alpha = adapter.rank
    if not isinstance(alpha, int | float) or not 0 < alpha < math.inf:
        raise UserError(f"The alpha of {file.path} is {alpha!r}.", "Export the LoRA again, with a number above 0.")
    origin = read_note(file.metadata[NOTE_KEY], file.path)["config"] if NOTE_KEY in file.metadata else {}
    return Adapter(adapter.layers, alpha, origin)
