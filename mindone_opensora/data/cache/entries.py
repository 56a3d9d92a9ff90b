"""One entry of a cache: its key, and its bytes, which are those of a safetensors file."""

import json
import zlib
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16
from safetensors import SafetensorError, deserialize
from safetensors.numpy import save

from mindone_opensora.base.files import value_digest

KEY_VERSION = 1  # raise it whenever the pixels of an ordinary clip's view change
_ROUNDING = 2.0**-11  # the relative error of fp16, within its range
_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": bfloat16, "U8": np.uint8}


class CacheKey(NamedTuple):
    kind: str  # "text", "latent", or the name of a companion whose pixels are stored as they are
    source: str  # the caption, or the digest of the clip's file
    encoder: str
    view: tuple = ()
    version: int = KEY_VERSION

    @property
    def digest(self) -> str:
        return value_digest(self)

    @property
    def number(self) -> int:
        return number_of(self.digest)


def number_of(digest: str) -> int:
    """Return what stands for a key in an index. Should two keys share it, their entries' checksums tell them apart."""
    return int(digest[:16], 16)


class Entry(NamedTuple):
    values: np.ndarray
    facts: dict[str, Any]
    extras: dict[str, np.ndarray] | None = None

    @property
    def is_failure(self) -> bool:
        return "failure" in self.facts


class Packed(NamedTuple):
    data: bytes
    is_rounded: bool
    is_failure: bool


def _narrowed(array: np.ndarray, may_round: bool) -> tuple[np.ndarray, bool]:
    """Return the array in the type in which it is stored, and whether that changes it."""
    if array.dtype == np.uint8:
        return np.ascontiguousarray(array), False
    exact = np.ascontiguousarray(array, np.float32)
    if not (exact.view(np.uint32) & 0xFFFF).any():  # as an encoder gives that computes in bf16
        return exact.astype(bfloat16), False
    with np.errstate(over="ignore"):
        half = exact.astype(np.float16)
    error = np.square(half - exact).sum(dtype=np.float64)
    if np.array_equal(half, exact):
        return half, False
    if may_round and 0 < error <= _ROUNDING**2 * np.square(exact, dtype=np.float64).sum():
        return half, True
    return exact, False


def _checksum(key: CacheKey, values: np.ndarray, facts: str, extras: dict[str, np.ndarray]) -> str:
    """A CRC that covers the key too, so that an entry in the wrong place counts as damaged."""
    crc = zlib.crc32(values.tobytes(), zlib.crc32(f"{key.digest}{values.dtype}{values.shape}{facts}".encode()))
    for name in sorted(extras):
        crc = zlib.crc32(extras[name].tobytes(), zlib.crc32(f"{name}{extras[name].shape}".encode(), crc))
    return str(crc)


def pack(key: CacheKey, entry: Entry, may_round: bool) -> Packed:
    given = {"values": entry.values, **(entry.extras or {})}
    narrowed = {name: _narrowed(array, may_round) for name, array in given.items()}
    extras = {name: array for name, (array, _) in narrowed.items()}
    values, facts = extras.pop("values"), json.dumps(entry.facts)
    data = save({"values": values, **extras}, {"facts": facts, "crc32": _checksum(key, values, facts, extras)})
    return Packed(data, any(is_rounded for _, is_rounded in narrowed.values()), entry.is_failure)


def _widened(array: np.ndarray) -> np.ndarray:
    return array if array.dtype == np.uint8 else array.astype(np.float32, copy=False)


def metadata_of(data: bytes) -> dict[str, str]:
    return dict(json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"])


def unpack(key: CacheKey, data: bytes) -> Entry | None:
    """Return the entry in fp32, or None if the bytes are damaged or those of another."""
    try:
        extras = {
            name: np.frombuffer(tensor["data"], _TYPES[tensor["dtype"]]).reshape(tensor["shape"])
            for name, tensor in deserialize(data)
        }
        values, metadata = extras.pop("values"), metadata_of(data)
        if metadata["crc32"] != _checksum(key, values, metadata["facts"], extras):
            return None
    except (SafetensorError, KeyError, ValueError, TypeError):
        return None
    widened = {name: _widened(array) for name, array in extras.items()}
    return Entry(_widened(values), json.loads(metadata["facts"]), widened or None)
