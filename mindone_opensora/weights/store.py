"""What every container is opened into: tensors that are described now and read later, so that renaming is free."""

import dataclasses
import json
import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.tensorfile import damaged, read_spans

NOTE_KEY = "mindone_opensora"
FORMAT_VERSION = 1
COMPUTED = ("rope.freqs", "scale", "shift")  # these follow from the config, so a file may leave them out
NULL_CAPTION = "y_embedder.y_embedding"  # never trained, so the old port keeps no average of it
_CRC_BLOCK_BYTES = 1 << 24
_CAST_BLOCK_VALUES = 1 << 20


@dataclass(frozen=True)
class Weights:
    """Tensors under PyTorch's names and layouts, read one at a time."""

    origin: str  # for messages: the source as the user named it
    shapes: dict[str, tuple[int, ...]]
    read: Callable[[str], np.ndarray]  # in the stored dtype; bf16 is ml_dtypes.bfloat16
    config: dict[str, Any] = field(default_factory=dict)  # config.json, if there is one
    files: tuple[Path, ...] = ()  # the files that hold the tensors
    folder: Path | None = None  # where config.json and a tokenizer are found
    ema: bool | None = None  # whether these are averaged weights; None if the source does not tell
    vocabulary: Callable[[], np.ndarray] | None = None  # the bytes of a spiece.model, if the weights' file holds one


@dataclass(frozen=True)
class LazyTensor:
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]
    read_range: Callable[[int, int], np.ndarray] | None = None  # of the flattened tensor, if its container allows it

    def reshaped(self, shape: tuple[int, ...]) -> "LazyTensor":
        return LazyTensor(shape, self.dtype, lambda: self.read().reshape(shape))

    def transposed(self) -> "LazyTensor":
        return LazyTensor(self.shape[::-1], self.dtype, lambda: self.read().T)


Tensors = dict[str, LazyTensor]


@dataclass(frozen=True)
class Contents:
    """What a container holds, under its own names."""

    tensors: Tensors
    files: tuple[Path, ...]
    note: dict[str, Any] | None = None  # the format version, config and `ema` of a file that we wrote
    ema: bool | None = None
    from_mindspore: bool = False
    header: Mapping[str, str] = field(default_factory=dict)  # the metadata of a safetensors file


@dataclass(frozen=True)
class _Reader:
    """A `Weights.read` that also knows the dtypes."""

    tensors: Tensors

    def __call__(self, name: str) -> np.ndarray:
        return self.tensors[name].read()


def with_tensors(weights: Weights, tensors: Tensors) -> Weights:
    return dataclasses.replace(weights, shapes={n: t.shape for n, t in tensors.items()}, read=_Reader(tensors))


def as_weights(origin: str, tensors: Tensors, **details: Any) -> Weights:
    return with_tensors(Weights(origin, {}, _Reader({}), **details), tensors)


def tensors_of(weights: Weights) -> Tensors:
    """Weights that were made elsewhere do not declare their dtypes, so each of their tensors is read once."""
    if isinstance(weights.read, _Reader):
        return {name: weights.read.tensors[name] for name in weights.shapes}
    return {
        name: LazyTensor(tuple(shape), weights.read(name).dtype, partial(weights.read, name))
        for name, shape in weights.shapes.items()
    }


def read_as(weights: Weights, name: str, dtype: Any) -> np.ndarray:
    """Read a tensor in another type, if possible block by block: UMT5's token table is stored in 4 GB of fp32."""
    tensor = weights.read.tensors[name] if isinstance(weights.read, _Reader) else None
    if not (tensor and tensor.read_range) or tensor.dtype == dtype:
        return np.ascontiguousarray(weights.read(name), dtype)
    values = np.empty(math.prod(tensor.shape), dtype)
    for start in range(0, values.size, _CAST_BLOCK_VALUES):
        stop = min(start + _CAST_BLOCK_VALUES, values.size)
        values[start:stop] = tensor.read_range(start, stop)
    return values.reshape(tensor.shape)


def keeping(weights: Weights, names: Iterable[str]) -> Weights:
    """Return the same weights, which hold these tensors in memory once they have been read."""
    tensors = tensors_of(weights)
    kept = {name: dataclasses.replace(tensors[name], read=cache(tensors[name].read), read_range=None) for name in names}
    return with_tensors(weights, tensors | kept)


def renamed(tensors: Mapping[str, LazyTensor], rename: Callable[[str], str], origin: str) -> Tensors:
    sources: dict[str, str] = {}
    for name in tensors:
        new_name = rename(name)
        if sources.setdefault(new_name, name) != name:
            raise UserError(
                f"{origin} holds {new_name} twice, as {sources[new_name]} and as {name}.", "Remove one of them."
            )
    return {new_name: tensors[name] for new_name, name in sources.items()}


def write_note(config: Mapping[str, Any], ema: bool | None) -> str:
    """What our files carry beside the tensors, in a place that PyTorch and MindSpore ignore."""
    return json.dumps({"format": FORMAT_VERSION, "config": config, "ema": ema})


def read_note(text: str | bytes, path: Path) -> dict[str, Any]:
    try:
        note = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(path, "its stored config is not JSON") from error
    match note:
        case {"format": int(version)} if version > FORMAT_VERSION:
            raise UserError(f"{path} has format {version}, from a newer release.", "Upgrade mindone-opensora.")
        case {"format": int(), "config": dict(), "ema": bool() | None}:
            return dict(note)
    raise damaged(path, "its stored config is invalid")


def span_crc(path: Path, offset: int, length: int) -> int:
    crc, stop = 0, offset + length
    for start in range(offset, stop, _CRC_BLOCK_BYTES):
        crc = zlib.crc32(read_spans(path, [(start, min(_CRC_BLOCK_BYTES, stop - start))]).data, crc)
    return crc
