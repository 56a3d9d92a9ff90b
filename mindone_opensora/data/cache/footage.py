"""What a cache's keys know of the footage: the digests of its files, and how their pixels are corrected."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from mindone_opensora.base.waiting import SLOW_BAR, doing
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.inspection import file_corrections
from mindone_opensora.data.memo import FileMemo
from mindone_opensora.data.workers import in_order

CLIPS = ""  # beside the names of the companions
_DIGEST_BYTES = 32


class Footage(NamedTuple):
    digests: dict[str, np.ndarray]  # uint8 [clips, 32], which are 0 where no file was read
    corrections: dict[int, list[str]]

    def digest(self, files: str, clip: int) -> str | None:
        digest = self.digests[files][clip].tobytes()
        return digest.hex() if any(digest) else None


def _stamps(files: Dataset, clips: list[int]) -> dict[int, str | None]:
    named = [clip for clip in clips if files.names[clip]]
    with doing("Looking for the files"):
        return dict(zip(named, files.stamps(named), strict=True))


class Survey:
    """The files of some clips and of their companions, as they are now."""

    def __init__(self, dataset: Dataset, clips: list[int], config: DataConfig, state_folder: Path) -> None:
        self._dataset, self._clips, self._config, self._folder = dataset, clips, config, state_folder
        self._files = {CLIPS: dataset} | {name: each.clips for name, each in dataset.companions.items()}
        self._stamps = {name: _stamps(files, clips) for name, files in self._files.items()}

    def fingerprint(self) -> str:
        """Return a digest that changes with any file or name."""
        digest = hashlib.sha256()
        for name, stamps in self._stamps.items():
            for clip, when in stamps.items():
                digest.update(f"{name}\0{self._files[name].names[clip]}\0{when}\0".encode(errors="backslashreplace"))
        return digest.hexdigest()

    @property
    def missing(self) -> int:
        return sum(when is None for when in self._stamps[CLIPS].values())

    def has_changed(self, clip: int) -> bool:
        return any(self._files[name].stamp(clip) != own[clip] for name, own in self._stamps.items() if clip in own)

    def is_covered_by(self, footage: Footage) -> bool:
        """Whether each file that is there was read, which may have failed for a passing reason."""
        return all(
            footage.digests[name][[clip for clip, when in stamps.items() if when]].any(axis=1).all()
            for name, stamps in self._stamps.items()
        )

    def _digests(self, files: Dataset, stamps: dict[int, str | None]) -> np.ndarray:
        digests, threads = np.zeros((len(files), _DIGEST_BYTES), np.uint8), self._config.num_parallel_workers
        unknown: dict[tuple[str, str | None], list[int]] = {}  # many clips may be parts of one file
        journal = self._folder / "digests-v1.jsonl"
        with FileMemo(journal, list(map(files.name, stamps))) as memo, ThreadPoolExecutor(threads) as pool:
            for clip, when in stamps.items():
                if digest := memo.get(address := files.address(clip), when):
                    digests[clip] = np.frombuffer(bytes.fromhex(digest), np.uint8)
                elif when:
                    unknown.setdefault((address, when), []).append(clip)
            results = in_order(unknown, lambda file: pool.submit(files.content_digest, unknown[file][0]), 4 * threads)
            for (address, when), digest in tqdm(results, "Hashing clips", len(unknown), **SLOW_BAR):
                if digest:
                    digests[unknown[address, when]] = np.frombuffer(bytes.fromhex(digest), np.uint8)
                    memo.put(address, when, digest)
        return digests

    def read(self, clips: list[int]) -> Footage:
        """A file is read only if it has changed since a job on this cache read it."""
        digests = {
            name: self._digests(self._files[name], {clip: stamps[clip] for clip in clips if clip in stamps})
            for name, stamps in self._stamps.items()
        }
        is_corrected = clips and self._config.data_rules > 1
        return Footage(
            digests, file_corrections(self._dataset, clips, self._config, self._folder) if is_corrected else {}
        )

    @cached_property
    def footage(self) -> Footage:
        """Ranks that have divided the reading set it."""
        return self.read(self._clips)
