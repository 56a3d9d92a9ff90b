"""The progress bar, metrics.jsonl and TensorBoard."""

import json
import math
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter
from tqdm import tqdm

from mindone_opensora.base.files import write_text

FILE = "metrics.jsonl"
VALIDATION_FILE = "validation.jsonl"


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """A line that a killed job left unfinished is passed over."""
    lines = path.read_text(encoding="utf-8", errors="replace").split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("}")]


def _line(values: dict[str, Any]) -> str:
    """JSON has no NaN, so a value that is not finite is null."""
    plain = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()}
    return json.dumps(plain, ensure_ascii=False) + "\n"


class Metrics:
    """Forgets what was logged after `first_step`, so that a resumed run holds each step once."""

    def __init__(self, output: Path, first_step: int, last_step: int) -> None:
        self.output = output
        for name in (FILE, VALIDATION_FILE):
            if name == FILE or (output / name).exists():
                kept = (entry for entry in read_metrics(output / name) if entry["step"] <= first_step)
                write_text(output / name, "".join(map(_line, kept)))
        self._board = SummaryWriter(str(output / "tensorboard"), purge_step=first_step + 1, flush_secs=30)
        layout = "{percentage:3.0f}%|{bar}| step {n}/{total}, {remaining} left{postfix}"
        self._bar = tqdm(total=last_step, initial=first_step, bar_format=layout, smoothing=0.1, mininterval=1)

    def advance(self, loss: float, samples_per_second: float) -> None:
        self._bar.set_postfix_str(f"loss {loss:.4f}, {samples_per_second:.3g} samples/s", refresh=False)
        self._bar.update()

    def log(self, values: dict[str, Any], file: str = FILE) -> None:
        with (self.output / file).open("a", encoding="utf-8") as stream:
            stream.write(_line(values))
        for name, value in values.items():
            if isinstance(value, float) and math.isfinite(value):
                self._board.add_scalar(name, value, values["step"])

    def close(self) -> None:
        self._bar.close()
        self._board.close()
