"""Safetensors files, read and written one tensor at a time.

The `safetensors` package reads and checks the header. It cannot read part of a tensor without mapping the file, and
wants every tensor in memory before it writes, which is too much for a text encoder or an optimizer's state.
"""

import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import atomic_path, unreadable

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_DTYPES: dict[str, np.dtype] = {
    "BF16": BFLOAT16,
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "BOOL": np.dtype(bool),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_MAX_AXES = 32  # NumPy's limit


def damaged(path: Path, reason: object) -> UserError:
    return UserError(f"{path} is truncated or damaged: {reason}.", "Download or copy it again.")


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def is_shape(value: Any) -> bool:
    """Whether NumPy can make an array of this shape. It limits the other axes of an empty array too."""
    return (
        isinstance(value, list | tuple)
        and len(value) <= _MAX_AXES
        and all(map(is_count, value))
        and math.prod(max(size, 1) for size in value) < 2**56
    )


def read_spans(path: Path, spans: Sequence[tuple[int, int]]) -> np.ndarray:
    """The bytes at each (offset, length), joined in one writable array."""
    data = np.empty(sum(length for _, length in spans), np.uint8)
    filled = 0
    try:
        with path.open("rb") as file:
            for offset, length in spans:
                file.seek(offset)
                if file.readinto(data[filled : filled + length].data) != length:
                    raise damaged(path, "it ends inside a tensor")
                filled += length
    except OSError as error:
        raise unreadable(path, error) from error
    return data


def raw_bytes(array: np.ndarray) -> memoryview:
    """The array's bytes in C order, without a copy if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


class TensorFile:
    """Reads the header at once and tensors on request. The file is open only during a call."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, np.dtype] = {}
        self._offsets: dict[str, int] = {}
        try:
            # `open` tells why a file cannot be read, whereas `safe_open` calls every such file missing.
            with self.path.open("rb") as raw, safe_open(self.path, "numpy", backend="pread") as file:
                offset = 8 + int.from_bytes(raw.read(8), "little")
                self.metadata: dict[str, str] = file.metadata() or {}
                entries = {name: file.get_slice(name) for name in file.offset_keys()}
        except OSError as error:
            raise unreadable(self.path, error) from error
        except SafetensorError as error:
            raise damaged(self.path, error) from error
        for name, entry in entries.items():  # the format allows no gaps between them
            code, shape = entry.get_dtype(), tuple(entry.get_shape())
            if code not in _DTYPES:
                raise UserError(f"{name} in {self.path} has the unsupported type {code}.", "Save it as bf16.")
            if not is_shape(shape):
                raise damaged(self.path, f"the shape of {name!r} is invalid")
            self.shapes[name], self.dtypes[name], self._offsets[name] = shape, _DTYPES[code], offset
            offset += math.prod(shape) * _DTYPES[code].itemsize

    def read(self, name: str) -> np.ndarray:
        return self.read_range(name, 0, self._size(name)).reshape(self.shapes[name])

    def read_range(self, name: str, start: int, stop: int) -> np.ndarray:
        """Elements `start` to `stop` of the flattened tensor."""
        if not 0 <= start <= stop <= self._size(name):
            raise IndexError(f"{start}:{stop} is outside {name}, which has {self._size(name)} elements")
        dtype = self.dtypes[name]
        span = (self._offsets[name] + start * dtype.itemsize, (stop - start) * dtype.itemsize)
        return read_spans(self.path, [span]).view(dtype)

    def _size(self, name: str) -> int:
        if name not in self.shapes:
            raise UserError(f"{self.path} has no tensor {name}.", "Check that it is the right file.")
        return math.prod(self.shapes[name])


def write_tensors(
    path: str | Path,
    specs: Mapping[str, tuple[Sequence[int], Any]],
    read: Callable[[str], np.ndarray],
    metadata: dict[str, str] | None = None,
) -> str:
    """Write atomically and return the file's SHA-256.

    `specs` gives each tensor's shape and dtype. `read` is called once for each, in that order.
    """
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    position = 0
    for name, (shape, dtype) in specs.items():
        sizes = [int(size) for size in shape]
        stop = position + math.prod(sizes) * np.dtype(dtype).itemsize
        header[name] = {"dtype": _CODES[np.dtype(dtype)], "shape": sizes, "data_offsets": [position, stop]}
        position = stop
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # readers that map the file want aligned data
    opening = len(text).to_bytes(8, "little") + text
    digest = hashlib.sha256(opening)
    with atomic_path(Path(path)) as temporary, temporary.open("wb") as file:
        file.write(opening)
        for name, (shape, dtype) in specs.items():
            array = np.asarray(read(name))
            if array.shape != tuple(shape) or array.dtype != np.dtype(dtype):
                raise ValueError(f"{name} is {array.dtype} {array.shape}, not {np.dtype(dtype)} {tuple(shape)}")
            data = raw_bytes(array)
            file.write(data)
            digest.update(data)
            del array, data  # or two tensors are held while the next is read
    return digest.hexdigest()
