"""A cache's entries, in shards that each belong to one writer.

`shards/NAME.data` holds entries end to end, and `shards/NAME.index` a heading and then a row for each of them. Both
only grow, so a kill tears at most the last entry. Format 1 had a file for each entry, and those are read too.
"""

import fcntl
import re
import threading
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from mindone_opensora.base import remote
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import flush_to_disk
from mindone_opensora.data.cache.entries import CacheKey, Entry, Packed, number_of, pack, unpack
from mindone_opensora.data.cache.files import CacheFiles

SHARDS = "shards"
SHARD_BYTES = 16 << 30  # so that a million clips of 480p make about a thousand files
REMOTE_SHARD_BYTES = 2 << 30  # each rank keeps one on its disk until it is full
_HEADING, _VERSION = b"cache shard ", b"0002"
_ROW = np.dtype([("number", "<u8"), ("start", "<u8"), ("length", "<u8"), ("is_rounded", "?"), ("is_failure", "?")])
_LOOSE = re.compile(r"(?:text|latent)/[0-9a-f]{2}/([0-9a-f]{64})\.safetensors")
_READERS = 8


def _publish(files: CacheFiles, index: Path) -> None:
    """Put a finished shard into its place. The index goes last, so that it names no entry that is not there."""
    paths = (index.with_suffix(".data"), index)
    for path in paths:
        flush_to_disk(path)
        if files.is_remote:
            remote.upload(path, files / f"{SHARDS}/{path.name}")
    for path in reversed(paths) if files.is_remote else ():
        path.unlink()


def publish_leftovers(files: CacheFiles) -> None:
    """Upload the shards that killed jobs left on this host. A living writer holds the lock of its index."""
    for path in sorted((files.on_disk / SHARDS).glob("*.index")) if files.is_remote else ():
        with files.changing(), suppress(BlockingIOError, FileNotFoundError), path.open("r+b") as index:
            fcntl.flock(index, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _publish(files, path)


class ShardWriter:
    def __init__(self, files: CacheFiles, may_round: bool = False) -> None:
        self._files, self._may_round = files, may_round
        self._limit = REMOTE_SHARD_BYTES if files.is_remote else SHARD_BYTES
        self._shard: tuple[BinaryIO, BinaryIO] | None = None

    def __enter__(self) -> "ShardWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self._finish()

    def _begin(self) -> tuple[BinaryIO, BinaryIO]:
        path = self._files.on_disk / SHARDS / f"{uuid.uuid4().hex}.index"
        path.parent.mkdir(parents=True, exist_ok=True)
        index = path.open("xb")
        if self._files.is_remote:
            fcntl.flock(index, fcntl.LOCK_EX)
        index.write(_HEADING + _VERSION)
        return path.with_suffix(".data").open("xb"), index

    def _finish(self) -> None:
        if self._shard:
            (data, index), self._shard = self._shard, None
            with self._files.changing(), data, index:
                _publish(self._files, Path(index.name))

    def write(self, key: CacheKey, entry: Entry) -> None:
        self.append(key.number, pack(key, entry, self._may_round))

    def append(self, number: int, packed: Packed) -> None:
        with self._files.changing():
            data, index = self._shard = self._shard or self._begin()
            row = np.array((number, data.tell(), len(packed.data), packed.is_rounded, packed.is_failure), _ROW)
            for file, written in ((data, packed.data), (index, row.tobytes())):
                file.write(written)
                file.flush()
        if data.tell() >= self._limit:
            self._finish()


def shard_rows(files: CacheFiles) -> dict[str, np.ndarray]:
    """Return the rows of each shard's whole entries, by the name of the file that holds them."""
    sizes = files.sizes(SHARDS)
    stems = sorted(name.removesuffix(".index") for name in sizes if name.endswith(".index"))

    def rows_of(stem: str) -> np.ndarray:
        index = files.read(f"{SHARDS}/{stem}.index") or b""
        heading, body = index[: len(_HEADING + _VERSION)], index[len(_HEADING + _VERSION) :]
        if body and heading.startswith(_HEADING) and heading != _HEADING + _VERSION:
            raise UserError(f"{files / SHARDS}/{stem}.index is of a later release.", "Upgrade this package.")
        rows: np.ndarray = np.frombuffer(body, _ROW, len(body) // _ROW.itemsize)
        size = sizes.get(f"{stem}.data", 0)
        return rows[(rows["length"] > 0) & (rows["length"] <= size) & (rows["start"] <= size - rows["length"])]

    with ThreadPoolExecutor(_READERS) as pool:
        return {f"{SHARDS}/{stem}.data": rows for stem, rows in zip(stems, pool.map(rows_of, stems), strict=True)}


def loose_files(files: CacheFiles) -> Iterator[tuple[int, str]]:
    """Yield the number and the name of each entry of format 1."""
    for name in (*files.names_below("text"), *files.names_below("latent")):
        if match := _LOOSE.fullmatch(name):
            yield number_of(match[1]), name


class _Index(NamedTuple):
    names: list[str]
    numbers: np.ndarray  # rising; of one number, those come first that are read first
    shards: np.ndarray  # positions in `names`; one beyond them stands for a file of format 1
    rows: np.ndarray


class Store:
    """Where `may_round` is False, the entries that were rounded count as missing."""

    def __init__(self, files: CacheFiles, may_round: bool) -> None:
        self.files, self._may_round = files, may_round
        self._lock = threading.Lock()
        self._index = self._read_index()

    def _read_index(self) -> _Index:
        by_shard = shard_rows(self.files)
        numbers = np.fromiter((number for number, _ in loose_files(self.files)), np.uint64)
        loose = np.zeros(len(numbers), _ROW)
        loose["number"] = numbers
        parts = [*by_shard.values(), loose]
        rows = np.concatenate(parts)
        shards = np.repeat(np.arange(len(parts), dtype=np.int32), [len(part) for part in parts])
        # A run keeps to its rounded entries, even after another has added exact ones.
        order = np.lexsort((~rows["is_rounded"], rows["is_failure"], rows["number"]))
        order = order if self._may_round else order[~rows["is_rounded"][order]]
        return _Index(list(by_shard), rows["number"][order], shards[order], rows[order])

    def writer(self) -> ShardWriter:
        return ShardWriter(self.files, self._may_round)

    def holds(self, numbers: np.ndarray) -> np.ndarray:
        """Tell from the indices alone, which show an entry that is cut short but not a changed value."""
        stored = self._index.numbers
        return np.searchsorted(stored, numbers, "right") > np.searchsorted(stored, numbers, "left")

    def holds_values(self, key: CacheKey) -> bool:
        """Whether it is in a shard, and not as a failure. Of a file of format 1 only reading tells that."""
        index = self._index
        return any(
            index.shards[place] < len(index.names) and not index.rows[place]["is_failure"]
            for place in _places(index, key)
        )

    def _copies(self, index: _Index, key: CacheKey) -> Iterator[bytes | None]:
        for place in _places(index, key):
            if (shard := index.shards[place]) < len(index.names):
                row = index.rows[place]
                yield self.files.read(index.names[shard], int(row["start"]), int(row["length"]))
            else:
                yield self.files.read(f"{key.kind}/{key.digest[:2]}/{key.digest}.safetensors")

    def read(self, key: CacheKey) -> Entry | None:
        """Return the entry, or None if it is missing or damaged."""
        index, has_moved = self._index, False
        for data in self._copies(index, key):
            if data and (entry := unpack(key, data)):
                return entry
            has_moved |= data is None
        if not has_moved:
            return None
        with self._lock:  # another job has pruned the cache, which rewrites shards
            if self._index is index:
                self._index = self._read_index()
        return next(filter(None, (unpack(key, data) for data in self._copies(self._index, key) if data)), None)


def _places(index: _Index, key: CacheKey) -> range:
    number = np.uint64(key.number)
    return range(np.searchsorted(index.numbers, number, "left"), np.searchsorted(index.numbers, number, "right"))
