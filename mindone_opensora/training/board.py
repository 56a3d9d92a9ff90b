"""TensorBoard's event file."""

import math
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import RecordWriter
from tensorboardX.summary import scalar

_FLUSH_SECONDS = 30


class Board:
    """Writes TensorBoard events in the caller's thread. SummaryWriter's dies on a full disk, and then blocks."""

    def __init__(self, folder: Path, first_step: int) -> None:
        """What earlier jobs logged from `first_step` on is hidden."""
        folder.mkdir(exist_ok=True)
        self._file = RecordWriter(str(folder / f"events.out.tfevents.{time.time():.6f}"))
        self._flushed_at = time.monotonic()
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def _write(self, **fields: Any) -> None:
        self._file.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def add(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            if math.isfinite(value):
                self._write(step=step, summary=scalar(name, value))
        if time.monotonic() - self._flushed_at > _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        self._file.flush()
        self._flushed_at = time.monotonic()

    def close(self) -> None:
        with suppress(OSError):  # a run that ends well has flushed already, and one that does not has its own error
            self._file.close()
