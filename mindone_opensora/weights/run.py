"""Reads the checkpoints of a training run, whatever rank count and ZeRO stage wrote them.

A checkpoint is a folder with one file per rank and kind of state, and a record that is written last. The files hold
flat fp32 pieces of tensors under the keys `<network>/<slot>/<tensor name>@<offset of the first element>`.
"""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import file_digest, read_json, value_digest
from mindone_opensora.base.tensorfile import TensorFile
from mindone_opensora.weights.store import LazyTensor, Weights, as_weights

FORMAT_VERSION = 1
RECORD = "checkpoint.json"
FOLDER = "checkpoints"
LORA_BASE = "lora_base"  # beside the checkpoints of a LoRA; see lora/frozen_base.py
START_LORAS = "start_loras"  # likewise; see lora/kept.py
SIDES = ("high", "low")  # the networks of a run that trains two experts
PRUNED = "pruned"  # an empty file that stands in place of the optimizer's
# Sampling reads, and so verifies, only the files of the weights that it uses.
FILE_OF_SLOT = {"weights": "weights", "ema": "ema", "exp_avg": "optimizer", "exp_avg_sq": "optimizer"}


def piece_key(network: str, slot: str, name: str, start: int) -> str:
    return f"{network}/{slot}/{name}@{start}"


def base_folder(expert: str | None) -> str:
    """Name the folder of a LoRA's model. `expert` says which it is, if the run trains two."""
    return f"{LORA_BASE}_{expert}" if expert else LORA_BASE


def checkpoint_path(run: Path, step: int) -> Path:
    return run / FOLDER / f"step-{step:08d}"


def checkpoint_step(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def unfinished_path(run: Path, name: str) -> Path:
    """For a folder that is being written or deleted. The next job removes what is left of it."""
    return run / FOLDER / f".unfinished-{name}"


def retired_path(checkpoint: Path) -> Path:
    """Where a pruned checkpoint's weights stay, if a LoRA that keeps no base may rest on them."""
    return checkpoint.parent / f"base-{checkpoint.name}"


def steps_in(folder: Path) -> list[Path]:
    """Oldest first. What is still being written has another name."""
    found = [path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=checkpoint_step)


def list_checkpoints(run: Path) -> list[Path]:
    return steps_in(run / FOLDER)


def is_run(path: Path) -> bool:
    return (path / RECORD).is_file() or bool(list_checkpoints(path)) or (path / "metrics.jsonl").is_file()


def _record_digest(record: dict[str, Any]) -> str:
    return value_digest({key: value for key, value in json.loads(json.dumps(record)).items() if key != "checksum"})


def sealed(record: dict[str, Any]) -> dict[str, Any]:
    """The record as it is stored, with the format's version and a checksum of its own."""
    record = {"format_version": FORMAT_VERSION, **record}
    return {**record, "checksum": _record_digest(record)}


class UnusableError(UserError):
    """The checkpoint may well be whole, so an older one must not be taken in its place."""


class RemovedError(UserError):
    """The checkpoint was there when it was chosen, and is gone."""


@contextmanager
def _while_present(folder: Path) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if folder.exists():
            raise
        raise RemovedError(
            f"{folder} was removed while it was in use, as a run does with its older checkpoints.",
            "Take a newer one. `convert` makes a copy that stays.",
        ) from error


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnusableError(f"Cannot read {path}: {error.strerror}.", "Check its permissions and the disk.") from error


def _read_record(path: Path) -> dict[str, Any]:
    with _reading(path):
        if not path.is_file():
            raise UserError(f"{path} is missing.", "Use another checkpoint.")
        path.open("rb").close()
    record = read_json(path)
    if isinstance(version := record.get("format_version"), int) and version > FORMAT_VERSION:
        raise UnusableError(
            f"{path.parent} has checkpoint format {version}; this release reads {FORMAT_VERSION}.",
            "Upgrade mindone-opensora.",
        )
    if record.get("checksum") != _record_digest(record):
        raise UserError(f"{path} is damaged or was edited: its checksum differs.", "Use another checkpoint.")
    return record


class Checkpoint:
    def __init__(self, path: Path, expert: str | None = None) -> None:
        """Of two experts, `expert` is the one whose config and weights it gives."""
        self.path, self._expert = path, expert
        with _while_present(path):
            self.record = _read_record(path / RECORD)
        files = self.record.get("files")
        if not isinstance(files, dict) or not all(re.fullmatch(r"[a-z]+-\d+\.safetensors", name) for name in files):
            raise UserError(f"{path / RECORD} is damaged: its list of files is not valid.", "Use another checkpoint.")
        self._pieces: dict[str, dict[str, list[tuple[int, int, TensorFile, str]]]] = {}

    def files(self, slot: str | None = None) -> list[str]:
        return sorted(name for name in self.record["files"] if slot is None or name.startswith(FILE_OF_SLOT[slot]))

    def require_optimizer_state(self) -> None:
        if (self.path / PRUNED).exists():
            raise UnusableError(
                f"{self.path} cannot be resumed: its optimizer state was removed, as it is older than the newest "
                "ckpt_max_keep checkpoints.",
                "Name the newest or the best one in --resume. This one can still be sampled, evaluated and converted.",
            )

    def verify(self, names: Iterable[str]) -> None:
        for name in names:
            path = self.path / name
            with _while_present(self.path), _reading(path):
                if not path.is_file():
                    raise UserError(f"{path} is missing.", "All ranks must save to one shared folder.")
                if file_digest(path) != self.record["files"][name]:
                    raise UserError(f"{path} is damaged: its checksum differs.", "Use another checkpoint.")

    def _index(self, slot: str) -> dict[str, list[tuple[int, int, TensorFile, str]]]:
        kind = FILE_OF_SLOT[slot]
        if kind not in self._pieces:
            self._pieces[kind] = defaultdict(list)
            for file in (TensorFile(self.path / name) for name in self.files(slot)):
                for key, (length,) in file.shapes.items():
                    tensor, _, start = key.rpartition("@")
                    self._pieces[kind][tensor].append((int(start), int(start) + length, file, key))
        return self._pieces[kind]

    def read(self, network: str, slot: str, name: str, start: int, stop: int) -> np.ndarray:
        """Elements start to stop of a flattened tensor."""
        values, filled = np.empty(stop - start, np.float32), 0
        with _while_present(self.path):
            for first, last, file, key in self._index(slot)[f"{network}/{slot}/{name}"]:
                low, high = max(first, start), min(last, stop)
                if low < high:
                    values[low - start : high - start] = file.read_range(key, low - first, high - first)
                    filled += high - low
        if filled != stop - start:
            raise UserError(f"{self.path} lacks the {slot} of {name}.", "Use a checkpoint of the same model.")
        return values

    @cached_property
    def main_network(self) -> str:
        return self._expert or str(next(iter(self.record["objectives"])))

    @property
    def experts(self) -> tuple[str, ...]:
        return SIDES if tuple(self.record["objectives"])[:2] == SIDES else ()

    @property
    def is_lora(self) -> bool:
        return bool(self.record["objectives"][self.main_network]["config"].get("architectures") == ["LoRA"])

    @property
    def config(self) -> dict[str, Any]:
        """The config.json of the network that the run produces. A LoRA's also says where the run keeps its base."""
        config = dict(self.record["objectives"][self.main_network]["config"])
        output = self.record.get("config", {}).get("run", {}).get("output_path")  # if this was copied out of its run
        runs = [Path(run) for run in (self.path.resolve().parent.parent, output) if run and self.is_lora]
        for key, name in (("kept_base", base_folder(config.get("expert"))), ("kept_loras", START_LORAS)):
            if kept := next(filter(os.path.exists, (run / name for run in runs)), None):
                config[key] = str(kept.absolute())
        return config

    @property
    def resumed_config(self) -> dict[str, Any]:
        """What an objective is told of the checkpoint that will supply its weights."""
        return self.config | ({"checkpoint": str(self.path)} if self.is_lora else {})

    def weights(self, ema: bool) -> Weights:
        entry: dict[str, Any] = self.record["objectives"][self.main_network]
        shapes = {name: tuple(shape) for name, shape in entry["shapes"].items()}
        averaged = ema and entry["has_ema"]
        slot = "ema" if averaged else "weights"
        self.verify(self.files(slot))
        tensors = {name: self._tensor(slot, name, shape) for name, shape in shapes.items()}
        files = tuple(self.path / name for name in self.files(slot))
        origin = self.path / self.main_network if self.experts else self.path
        return as_weights(str(origin), tensors, config=self.config, files=files, folder=self.path, ema=averaged)

    def _tensor(self, slot: str, name: str, shape: tuple[int, ...]) -> LazyTensor:
        read_range = partial(self.read, self.main_network, slot, name)
        return LazyTensor(
            shape, np.dtype(np.float32), lambda: read_range(0, math.prod(shape)).reshape(shape), read_range
        )


def newest_checkpoint(path: Path) -> Checkpoint:
    """`path` is a checkpoint or a run's folder."""
    if (path / RECORD).is_file():
        return Checkpoint(path)
    if not (found := list_checkpoints(path)):
        raise UserError(f"{path} holds no checkpoint yet.", "Let the run reach its first save.")
    return Checkpoint(found[-1])


def sampling_defaults(weights: Weights) -> dict[str, Any]:
    """What the run that made these weights remembers for `sample`."""
    if weights.folder and (weights.folder / RECORD).is_file():
        record = dict(Checkpoint(weights.folder).record["recipe"])
    else:
        record = dict(weights.config.get("sampling_defaults", {}))
    if record.get("expert") == "both":
        record["expert"] = weights.config.get("expert")
    if "clean_captions" in record:  # a run from before keep_words never saw the words that it spares
        record.setdefault("keep_words", False)
    return record


def expert_sources(source: str | Path) -> list[str]:
    """If it is a run of two experts or its checkpoint, return the names that open each, from noise to data."""
    path = Path(source).expanduser()
    if not (os.path.isdir(path) and is_run(path) and (found := newest_checkpoint(path)).experts):
        return []
    return [str(found.path / side) for side in SIDES]


def names_an_expert(source: str | Path) -> bool:
    """Whether it is RUN/high or RUN/low, which are no files."""
    path = Path(source)
    return path.name in SIDES and not os.path.exists(path) and bool(expert_sources(path.parent))


def open_expert(source: str | Path, ema: bool) -> Weights:
    path = Path(source).expanduser()
    return Checkpoint(newest_checkpoint(path.parent).path, path.name).weights(ema)


def open_run(path: Path, ema: bool = True) -> Weights:
    if (found := newest_checkpoint(path)).experts:
        raise UserError(f"{path} holds a LoRA for each of two experts.", f"Name {path / 'high'} or {path / 'low'}.")
    return found.weights(ema)
