"""Files of `torch.save`, in the zip format and the older one, without PyTorch."""

import logging
import math
import pickle
import struct
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.base.files import atomic_path
from mindone_opensora.base.tensorfile import damaged, is_count, raw_bytes, read_spans
from mindone_opensora.weights.containers.unpickle import STORAGE_DTYPES, ForbiddenGlobal, Unpickler, View
from mindone_opensora.weights.store import NOTE_KEY, Contents, LazyTensor, Tensors, read_note, span_crc

log = logging.getLogger(__name__)

ZIP_MAGIC = b"PK\x03\x04"
LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_NOTE_RECORD = f"{NOTE_KEY}.json"
_MAX_PICKLE_BYTES = 1 << 25
_MAX_EXPANDED_ELEMENTS = 1 << 20  # with a stride of 0, a few bytes can describe a tensor of any size
_ZIP_HEADER = struct.Struct("<4s22xHH")  # magic; lengths of the name and the extra field
_ALIGNMENT = 64  # of each storage, as PyTorch writes it, so that `torch.load(mmap=True)` gets aligned tensors
_STORAGE_NAMES = {dtype: name for name, dtype in STORAGE_DTYPES.items()}


@dataclass
class _Record:
    """A stretch of the file. Its checksum is verified when any of it is first read."""

    path: Path
    name: str
    offset: int
    length: int
    unverified_crc: int | None = None

    def read(self, start: int, length: int) -> np.ndarray:
        data = read_spans(self.path, [(self.offset + start, length)])
        if self.unverified_crc is not None:
            crc = zlib.crc32(data.data) if length == self.length else span_crc(self.path, self.offset, self.length)
            if crc != self.unverified_crc:
                raise damaged(self.path, f"the checksum of {self.name} is wrong")
            self.unverified_crc = None
        return data

    def small_content(self) -> bytes:
        if self.length > _MAX_PICKLE_BYTES:
            raise ValueError(f"{self.name} is implausibly large")
        return self.read(0, self.length).tobytes()


def read_pth(path: Path, ema: bool = True, choose: Callable[[Any], Any] = lambda saved: saved) -> Contents:
    """List a file's tensors, unread. `choose` picks one model out of a checkpoint that holds several."""
    try:
        is_zip = read_spans(path, [(0, 4)]).tobytes() == ZIP_MAGIC
        saved, storages, note = _open_zip(path) if is_zip else _open_legacy(path)
        views, averaged = _state_dict(choose(saved), path, ema)
        tensors = {name: _tensor(name, view, storages[view.storage.key]) for name, view in views.items()}
    except ForbiddenGlobal as error:
        raise UserError(
            f"{path} is refused: its pickle asks for {str(error)!r}, and only tensors and plain data are read.",
            "If you trust the file, load it in PyTorch and save the state dict alone.",
        ) from error
    except (ValueError, zipfile.BadZipFile, NotImplementedError, struct.error) as error:
        raise damaged(path, error) from error
    return Contents(tensors, (path,), note, averaged)


def _zip_records(path: Path) -> dict[str, _Record]:
    """The archive's records by name, without the archive's one top folder."""
    records, file_size = {}, path.stat().st_size
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        has_checksums = any(info.CRC for info in archive.infolist())  # PyTorch can be told to write zeros
        for info in archive.infolist():
            if info.compress_type != zipfile.ZIP_STORED:
                raise ValueError("it has compressed entries, which torch.save does not write")
            if not 0 <= info.header_offset < file_size:
                raise ValueError(f"{info.filename!r} lies outside it")
            file.seek(info.header_offset)
            magic, name_length, extra_length = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))
            offset = file.tell() + name_length + extra_length
            if magic != ZIP_MAGIC or offset + info.file_size > file_size:
                raise ValueError(f"{info.filename!r} is not where its directory says")
            name = info.filename.partition("/")[2]
            records[name] = _Record(path, repr(name), offset, info.file_size, info.CRC if has_checksums else None)
    return records


def _open_zip(path: Path) -> tuple[Any, dict[str, _Record], dict[str, Any] | None]:
    records = _zip_records(path)
    if "data.pkl" not in records:
        raise ValueError("it is a zip archive without PyTorch's data.pkl")
    if "byteorder" in records and records["byteorder"].small_content() != b"little":
        raise ValueError("its byte order is not little-endian")
    unpickler = Unpickler(records["data.pkl"].small_content())
    saved = unpickler.load()
    storages = {}
    for key, storage in unpickler.storages.items():
        record = records.get(f"data/{key}")
        if record is None or record.length != storage.size * storage.dtype.itemsize:
            raise ValueError(f"storage {key!r} is missing or has the wrong size")
        storages[key] = record
    note = read_note(records[_NOTE_RECORD].small_content(), path) if _NOTE_RECORD in records else None
    return saved, storages, note


def _open_legacy(path: Path) -> tuple[Any, dict[str, _Record], None]:
    """Open the older format: five pickles, then each storage after its element count. It has no checksums."""
    file_size = path.stat().st_size
    unpickler = Unpickler(read_spans(path, [(0, min(file_size, _MAX_PICKLE_BYTES))]).tobytes())
    _magic, _version, system, saved, keys = (unpickler.load() for _ in range(5))
    if not (isinstance(system, dict) and system.get("little_endian") is True):
        raise ValueError("its byte order is not little-endian")
    if not (isinstance(keys, list) and all(isinstance(k, str) for k in keys) and set(keys) == set(unpickler.storages)):
        raise ValueError("its list of storages does not match its tensors")
    records, position = {}, unpickler.stream.tell()
    for key in keys:
        storage = unpickler.storages[key]
        records[key] = _Record(path, repr(key), position + 8, storage.size * storage.dtype.itemsize)
        stored_size = int.from_bytes(read_spans(path, [(position, 8)]).tobytes(), "little")
        position += 8 + records[key].length
        if stored_size != storage.size or position > file_size:
            raise ValueError(f"storage {key!r} is incomplete")
    return saved, records, None


def _state_dict(saved: Any, path: Path, ema: bool) -> tuple[dict[str, View], bool | None]:
    """The tensors, and whether they are the averaged ones."""
    if not isinstance(saved, dict):
        raise UserError(f"{path} does not hold a state dict.", "Save it with torch.save(model.state_dict(), ...).")
    averaged = [key for key in ("ema", "state_dict_ema") if isinstance(saved.get(key), dict) and saved[key]]
    plain = [key for key in ("state_dict", "model", "module") if isinstance(saved.get(key), dict)]
    wrappers = averaged + plain if ema else plain + averaged
    state = saved[wrappers[0]] if wrappers else saved
    views = {name: value for name, value in state.items() if isinstance(name, str) and isinstance(value, View)}
    others = [repr(name) for name in state if name not in views]
    if not views:
        raise UserError(
            f"{path} holds no state dict; its entries are: {listing(others) or 'none'}.",
            "The tensors must be at the top level, or under 'state_dict', 'model', 'module' or 'ema'.",
        )
    if others:
        log.info("Ignoring the entries of %s that are not tensors: %s", path, listing(others))
    return views, wrappers[0] in averaged if averaged else None


def _tensor(name: str, view: View, record: _Record) -> LazyTensor:
    if not all(map(is_count, view.strides)):
        raise ValueError(f"{name!r} has invalid strides")
    dtype, count = view.storage.dtype, math.prod(view.shape)
    if count == 0:
        return LazyTensor(view.shape, dtype, partial(np.empty, view.shape, dtype))
    strides = [stride if size > 1 else 0 for size, stride in zip(view.shape, view.strides, strict=True)]
    extent = 1 + sum((size - 1) * stride for size, stride in zip(view.shape, strides, strict=True))
    if view.offset + extent > view.storage.size or count > max(extent, _MAX_EXPANDED_ELEMENTS):
        raise ValueError(f"{name!r} is larger than its storage")

    def read() -> np.ndarray:
        data = record.read(view.offset * dtype.itemsize, extent * dtype.itemsize)
        array: np.ndarray = np.ndarray(view.shape, dtype, data, strides=[s * dtype.itemsize for s in strides])
        return array if array.flags.c_contiguous else array.copy()

    return LazyTensor(view.shape, dtype, read)


def write_pth(path: Path, tensors: Tensors, note: str) -> None:
    """Write a state dict in the zip format."""
    with atomic_path(path) as temporary, temporary.open("wb") as file, zipfile.ZipFile(file, "w") as archive:

        def add(name: str, data: bytes | memoryview) -> None:
            info = zipfile.ZipInfo(f"archive/{name}")
            large = len(data) > zipfile.ZIP64_LIMIT
            header_end = file.tell() + _ZIP_HEADER.size + len(info.filename) + 4 + (20 if large else 0)
            padding = -header_end % _ALIGNMENT
            info.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            with archive.open(info, "w", force_zip64=large) as entry:
                entry.write(data)

        add("data.pkl", _pickle_state_dict(tensors))
        add("byteorder", b"little")
        for key, tensor in enumerate(tensors.values()):
            add(f"data/{key}", raw_bytes(tensor.read()))
        add("version", b"3\n")
        add(_NOTE_RECORD, note.encode())


def _pickle_state_dict(tensors: Tensors) -> bytes:
    """The pickle of a state dict. It is assembled from opcodes, as `pickle` names only what it can import."""

    def text(value: str) -> bytes:
        return pickle.BINUNICODE + struct.pack("<I", len(value.encode())) + value.encode()

    def number(value: int) -> bytes:
        return pickle.LONG1 + struct.pack("<Bq", 8, value)

    def group(*items: bytes) -> bytes:
        return pickle.MARK + b"".join(items) + pickle.TUPLE

    def named(dotted: str) -> bytes:
        return pickle.GLOBAL + "".join(f"{part}\n" for part in dotted.rsplit(".", 1)).encode()

    ordered_dict = named("collections.OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    parts = [pickle.PROTO, b"\x02", ordered_dict]
    for key, (name, tensor) in enumerate(tensors.items()):
        if tensor.dtype not in _STORAGE_NAMES:
            raise UserError(f"{name} is {tensor.dtype}, which a .pth file cannot hold.", "Write safetensors instead.")
        shape = tensor.shape
        kind = named(_STORAGE_NAMES[tensor.dtype])
        storage = group(text("storage"), kind, text(str(key)), text("cpu"), number(math.prod(shape))) + pickle.BINPERSID
        strides = group(*(number(math.prod(shape[axis + 1 :])) for axis in range(len(shape))))
        arguments = group(storage, number(0), group(*map(number, shape)), strides, pickle.NEWFALSE, ordered_dict)
        parts += [text(name), named("torch._utils._rebuild_tensor_v2"), arguments, pickle.REDUCE, pickle.SETITEM]
    return b"".join([*parts, pickle.STOP])
