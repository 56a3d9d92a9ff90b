"""A run's logs: the progress bar, and metrics.jsonl with TensorBoard's copy of it."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import atomic_path, flush_to_disk
from mindone_opensora.base.waiting import ProgressBar

FILE = "metrics.jsonl"
VALIDATION_FILE = "validation.jsonl"
SKIPPED_FILE = "skipped.jsonl"
# Told the path of a file of metrics, with its new entry or with None once the file has been started afresh.
listeners: list[Callable[[Path, dict[str, Any] | None], None]] = []


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write a run's file into a message."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}.",
            "Earlier checkpoints are intact. Make room, then continue with --resume auto.",
        ) from error


def _whole_lines(path: Path) -> Iterator[tuple[bytes, dict[str, Any]]]:
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                entry = json.loads(line)
            except ValueError:
                continue
            if line.endswith(b"\n") and isinstance(entry, dict) and isinstance(entry.get("step"), int):
                yield line, entry


def each_entry(path: Path) -> Iterator[dict[str, Any]]:
    """The entries of a file, one at a time. A line that a killed job or a full disk left unfinished is passed over."""
    return (entry for _, entry in _whole_lines(path))


def read_metrics(path: Path) -> list[dict[str, Any]]:
    return list(each_entry(path))


def _forget_after(path: Path, step: int) -> dict[str, Any] | None:
    """Return the entry of that step."""
    found = None
    with atomic_path(path) as temporary, temporary.open("wb") as kept:
        for line, entry in _whole_lines(path):
            if entry["step"] <= step:
                kept.write(line)
                found = entry if entry["step"] == step else found
    return found


def curves_of(entry: dict[str, Any]) -> dict[str, float]:
    """The values that TensorBoard and the trackers draw."""
    return {name: value for name, value in entry.items() if isinstance(value, float) or name == "slowest_rank"}


def json_line(values: dict[str, Any]) -> str:
    """One line of JSON. JSON has no NaN, so a value that is not finite is null."""
    plain = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()}
    return json.dumps(plain, ensure_ascii=False).encode(errors="backslashreplace").decode() + "\n"


class Metrics:
    """Logs a run. What was logged after `first_step` is forgotten, so that a resumed run holds each step once."""

    def __init__(self, output: Path, first_step: int, last_step: int, validates_first: bool = False) -> None:
        """If the job `validates_first`, the validation of `first_step` is forgotten too."""
        # tensorboardX imports PyTorch where that is installed, which takes seconds, so only the rank that logs does.
        from mindone_opensora.training.board import Board

        self.output = output
        repeats = validates_first or first_step == 0
        last_validated = first_step - 1 if repeats else first_step
        with writing(output / FILE):
            latest = _forget_after(output / FILE, first_step)
            if (output / VALIDATION_FILE).exists():
                _forget_after(output / VALIDATION_FILE, last_validated)
            for path in filter(Path.exists, (output / FILE, output / VALIDATION_FILE)):
                for listener in listeners:
                    listener(path, None)
            self._board = Board(output / "tensorboard", last_validated + 1)
            if repeats and latest:  # TensorBoard can only hide whole steps
                self._board.add(first_step, curves_of(latest))
        layout = "{percentage:3.0f}%|{bar}| step {n}/{total}, {remaining} left{postfix}"
        self._bar = ProgressBar(total=last_step, initial=first_step, bar_format=layout, smoothing=0.1, mininterval=1)

    def advance(self, loss: float | None, samples_per_second: float) -> None:
        """Move the bar on. The loss is None after an update that trained another network than the first."""
        if loss is not None:
            self._bar.set_postfix_str(f"loss {loss:.4f}, {samples_per_second:.3g} samples/s", refresh=False)
        self._bar.update()

    def log(self, values: dict[str, Any], file: str = FILE) -> None:
        with writing(self.output / "tensorboard"):
            self._board.add(values["step"], curves_of(values))
            if file == VALIDATION_FILE:  # no save may follow, and a validation that has its line is not repeated
                self._board.flush()
        with writing(self.output / file), (self.output / file).open("a", encoding="utf-8") as stream:
            stream.write(json_line(values))
        for listener in listeners:
            listener(self.output / file, values)

    def flush(self) -> None:
        with writing(self.output / "tensorboard"):
            self._board.flush()

    def flush_to_disk(self) -> None:
        """Call before a checkpoint is whole, from any thread, so that a power cut costs no saved step its line."""
        for path in filter(Path.exists, (self.output / FILE, self.output / VALIDATION_FILE)):
            with writing(path):
                flush_to_disk(path)

    def close(self) -> None:
        self._bar.close()
        self._board.close()
