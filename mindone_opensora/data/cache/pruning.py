"""Deletes the entries that no job claims, and moves those of format 1 into shards."""

import json
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from tqdm import tqdm

from mindone_opensora.base.waiting import SLOW_BAR
from mindone_opensora.data.cache.entries import Packed, metadata_of
from mindone_opensora.data.cache.files import CacheFiles
from mindone_opensora.data.cache.store import ShardWriter, loose_files, shard_rows

_FILES_AT_A_TIME = 5_000  # of format 1, which stay until their shard is whole


def _is_failure(data: bytes) -> bool:
    with suppress(ValueError, KeyError, TypeError):
        return "failure" in json.loads(metadata_of(data)["facts"])
    return False


def _move_loose(files: CacheFiles, loose: list[tuple[int, str]], is_kept: np.ndarray) -> list[int]:
    sizes = []
    for first in tqdm(range(0, len(loose), _FILES_AT_A_TIME), "Moving entries into shards", **SLOW_BAR):
        batch = slice(first, first + _FILES_AT_A_TIME)
        with ShardWriter(files) as writer:
            for (number, name), kept in zip(loose[batch], is_kept[batch], strict=True):
                data = files.read(name) or b""
                if not kept:
                    sizes.append(len(data))
                elif data:
                    writer.append(number, Packed(data, False, _is_failure(data)))
        for _, name in loose[batch]:
            files.delete(name)
    return sizes


def _rewrite(files: CacheFiles, name: str, kept: np.ndarray) -> None:
    with ShardWriter(files) as writer:
        for number, start, length, is_rounded, is_failure in kept.tolist():
            if data := files.read(name, start, length):
                writer.append(number, Packed(data, is_rounded, is_failure))
    files.delete(name.replace(".data", ".index"))
    files.delete(name)


def delete_unclaimed(files: CacheFiles, claimed: Callable[[], np.ndarray]) -> tuple[int, int]:
    """Return the number and the bytes of the entries that were deleted. It needs room for one more shard."""
    by_shard, loose = shard_rows(files), list(loose_files(files))  # before the claims, as a job claims and then writes
    numbers = np.sort(claimed())

    def is_claimed(wanted: np.ndarray) -> np.ndarray:
        return np.searchsorted(numbers, wanted, "right") > np.searchsorted(numbers, wanted, "left")

    sizes = _move_loose(files, loose, is_claimed(np.array([number for number, _ in loose], np.uint64)))
    for name, rows in tqdm(by_shard.items(), "Pruning shards", **SLOW_BAR):
        if not (is_kept := is_claimed(rows["number"])).all():
            _rewrite(files, name, rows[is_kept])
            sizes += rows["length"][~is_kept].tolist()
    return len(sizes), sum(sizes)
