"""How far a run has come, and where it began."""

from dataclasses import dataclass
from typing import Any

from mindone_opensora.data.batching import Cursor


@dataclass
class Progress:
    last_step: int = 0
    step: int = 0  # updates so far, skipped ones included
    cursor: Cursor = Cursor()  # noqa: RUF009
    skipped_in_a_row: int = 0
    unvalidated: bool = False  # the job that saved this step ended before its validation did
    start: dict[str, Any] | None = None  # which weights a whole denoiser began with, if that is known

    def record(self) -> dict[str, Any]:
        counts = {"step": self.step, "last_step": self.last_step, "skipped_in_a_row": self.skipped_in_a_row}
        return counts | {"cursor": self.cursor._asdict(), "start": self.start}
