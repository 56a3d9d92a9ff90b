"""MindSpore's `.ckpt` files, without MindSpore, whose loader holds the whole file in memory.

A file is one protobuf message, optionally followed by a checksum:

    Checkpoint  1: Value, repeated
    Value       1: name   2: Tensor   3: a map parameter
    Tensor      1: size of an axis, repeated   2: type name   3: bytes

A large tensor is cut into consecutive values, each with the name and the whole shape.
"""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import atomic_path
from mindone_opensora.base.tensorfile import BFLOAT16, damaged, is_shape, raw_bytes, read_spans
from mindone_opensora.weights.store import Contents, LazyTensor, Tensors, read_note, span_crc

_DTYPES: dict[str, np.dtype] = {
    "BFloat16": BFLOAT16,
    "Bool": np.dtype(bool),
    **{f"Float{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"{kind}{bits}": np.dtype(f"{kind.lower()}{bits}") for kind in ("Int", "UInt") for bits in (8, 16, 32, 64)},
}
_TYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_CIPHER_MAGICS = (0x7F3A5ED8, 0x7F3A5ED9, 0x7F3A5EDA)  # AES-GCM, AES-CBC, SM4-CBC
_CRC_LABEL, _CRC_BYTES = b"crc_num", 10
_NOTE_FIELD = 1000  # ours; protobuf readers skip fields that they do not know
_VARINT, _BYTES = 0, 2  # wire types
_MAX_TEXT_BYTES = 1 << 20
SLICE_BYTES = 1 << 29  # as MindSpore cuts them; protobuf cannot hold a field of 2 GiB


@dataclass
class _Value:
    name: str = ""
    type_name: str = ""
    shape: list[int] = field(default_factory=list)
    spans: list[tuple[int, int]] = field(default_factory=list)


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)
        if not byte:
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise ValueError("a number is incomplete")


def _fields(file: BinaryIO, length: int) -> Iterator[tuple[int, int, int]]:
    """(number, wire type, value or length) of each field in the next `length` bytes, with the file at its content."""
    position = file.tell()
    stop = position + length
    while position < stop:
        file.seek(position)
        number, wire_type = divmod(_read_varint(file), 8)
        value = _read_varint(file)
        position = file.tell() + (value if wire_type == _BYTES else 0)
        if wire_type not in (_VARINT, _BYTES):
            raise ValueError("it is not a sequence of MindSpore tensors")
        if position > stop:
            raise ValueError("it ends inside an entry")
        yield number, wire_type, value


def _read_text(file: BinaryIO, length: int) -> str:
    if length > _MAX_TEXT_BYTES:
        raise ValueError("a name is implausibly long")
    return file.read(length).decode()


def _read_value(file: BinaryIO, length: int) -> _Value:
    value = _Value()
    for number, wire_type, size in _fields(file, length):
        if (number, wire_type) == (1, _BYTES):
            value.name = _read_text(file, size)
        elif (number, wire_type) == (2, _BYTES):
            _read_tensor(file, size, value)
        else:
            raise ValueError(f"the entry {value.name!r} is not a dense tensor")
    if not value.name or len(value.spans) != 1:
        raise ValueError(f"the entry {value.name!r} is incomplete")
    return value


def _read_tensor(file: BinaryIO, length: int, value: _Value) -> None:
    for number, wire_type, size in _fields(file, length):
        if (number, wire_type) == (1, _VARINT) and is_shape([*value.shape, size]):
            value.shape.append(size)
        elif (number, wire_type) == (2, _BYTES):
            value.type_name = _read_text(file, size)
        elif (number, wire_type) == (3, _BYTES):
            value.spans.append((file.tell(), size))
        else:
            raise ValueError(f"the tensor {value.name!r} has an invalid field")


def _tensor(path: Path, value: _Value) -> LazyTensor:
    if value.type_name not in _DTYPES:
        raise ValueError(f"{value.name!r} has the unsupported type {value.type_name!r}")
    dtype, stored = _DTYPES[value.type_name], sum(length for _, length in value.spans)
    shape = () if value.shape == [0] and stored else tuple(value.shape)  # older releases write a scalar as [0]
    if stored != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{value.name!r} has {stored} bytes, which does not fit its shape {shape}")
    return LazyTensor(shape, dtype, lambda: read_spans(path, value.spans).view(dtype).reshape(shape))


def _verified_length(path: Path, file: BinaryIO) -> tuple[int, bool]:
    """The length of the message, and whether a checksum follows it."""
    if int.from_bytes(file.read(4), "little") in _CIPHER_MAGICS:
        raise UserError(f"{path} is encrypted.", "Load it in MindSpore with its key and save it without one.")
    file_size = path.stat().st_size
    length = file.seek(max(0, file_size - len(_CRC_LABEL) - _CRC_BYTES))
    if file.read(len(_CRC_LABEL)) != _CRC_LABEL:
        return file_size, False
    if int.from_bytes(file.read(), "big") != span_crc(path, 0, length):
        raise ValueError("its checksum is wrong")
    return length, True


def read_ckpt(path: Path) -> Contents:
    values: dict[str, _Value] = {}
    note, last = None, _Value()
    try:
        with path.open("rb") as file:
            length, has_checksum = _verified_length(path, file)
            file.seek(0)
            for number, wire_type, size in _fields(file, length):
                if (number, wire_type) == (_NOTE_FIELD, _BYTES):
                    note = read_note(_read_text(file, size), path)
                    continue
                if (number, wire_type) != (1, _BYTES):
                    raise ValueError("it is not a sequence of MindSpore tensors")
                value = _read_value(file, size)
                if (value.name, value.type_name, value.shape) == (last.name, last.type_name, last.shape):
                    last.spans += value.spans
                elif value.name in values:
                    raise ValueError(f"it holds {value.name!r} twice")
                else:
                    last = values[value.name] = value
        if note is not None and not has_checksum:
            raise ValueError("the checksum at its end is gone")
        tensors = {name: _tensor(path, value) for name, value in values.items() if value.type_name != "str"}
    except ValueError as error:
        raise damaged(path, error) from error
    return Contents(tensors, (path,), note, from_mindspore=True)


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def _bytes_field(number: int, content: bytes, following: int = 0) -> bytes:
    """A field whose content goes on for `following` more bytes."""
    return _varint(number << 3 | _BYTES) + _varint(len(content) + following) + content


def _pieces(name: str, tensor: LazyTensor) -> Iterator[bytes | memoryview]:
    description = b"".join(_varint(1 << 3 | _VARINT) + _varint(size) for size in tensor.shape)
    description += _bytes_field(2, _TYPE_NAMES[tensor.dtype].encode())
    data = raw_bytes(tensor.read())
    for start in range(0, max(len(data), 1), SLICE_BYTES):
        size = min(SLICE_BYTES, len(data) - start)
        opening = _bytes_field(2, description + _bytes_field(3, b"", size), size)
        yield _bytes_field(1, _bytes_field(1, name.encode()) + opening, size)
        yield data[start : start + size]


def write_ckpt(path: Path, tensors: Tensors, note: str) -> None:
    """Write atomically, with the checksum that `load_checkpoint(crc_check=True)` verifies."""
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        opening = _bytes_field(_NOTE_FIELD, note.encode())
        file.write(opening)
        crc = zlib.crc32(opening)
        for name, tensor in tensors.items():
            for piece in _pieces(name, tensor):
                file.write(piece)
                crc = zlib.crc32(piece, crc)
            del piece  # or two tensors are held while the next is read
        file.write(_CRC_LABEL + crc.to_bytes(_CRC_BYTES, "big"))
