"""Keeps the ranks in agreement: on the clips of a shared sample, on those that are skipped, and on a failure."""

import json
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import tee
from pathlib import Path

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import write_text
from mindone_opensora.data.batching import MicroBatch
from mindone_opensora.data.loader import BatchSource, LoadedBatch
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.training.metrics import SKIPPED_FILE, json_line, read_metrics, writing

_AT_THE_START = 0


@contextmanager
def failing_together(exchange: Exchange) -> Iterator[None]:
    """As `Exchange.fail_together`, for errors of every kind. No rank may be left in a collective of the block."""
    if exchange.group.size == 1:
        yield
        return
    with exchange.fail_together():
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            traceback.print_exc()
            raise UserError(f"{error!r:.500}.", "That rank's log has the traceback.") from error


def load_in_agreement(loader: BatchSource, planned: Iterable[MicroBatch], sequence: Exchange) -> Iterator[LoadedBatch]:
    """Each rank reads the clips by itself, and a read can fail on one alone. Then all of the group replace that clip.

    Replacements follow from the plan and from which clips failed, so ranks with the same failures hold the same batch.
    """
    to_load, to_check = tee(planned)
    loaded = loader.load(to_load)
    for micro in to_check:
        with failing_together(sequence):
            batch = next(loaded)
        while True:
            reports = sequence.texts(json.dumps(batch.failures) if batch.failures else "")
            failures = [dict(json.loads(report or "[]")) for report in reports]
            if all(own.keys() == failures[0].keys() for own in failures):
                break
            with failing_together(sequence):
                batch = loader.load_without(micro, {name: why for own in failures for name, why in own.items()})
        yield batch


def _lines(step: int, clips: Iterable[tuple[str, str]]) -> str:
    return "".join(json_line({"step": step, "clip": clip, "reason": reason}) for clip, reason in clips)


class SkippedClips:
    """Lists each clip that fails once, at the update that first missed it. Rank 0 writes for all."""

    def __init__(self, output: Path, exchange: Exchange) -> None:
        self._path, self._exchange = output / SKIPPED_FILE, exchange
        self._writes = exchange.group.rank == 0
        self._listed: set[str] = set()
        self.pending: dict[str, str] = {}

    def start(self, step: int, left_out: list[tuple[str, str]]) -> None:
        """List the clips that were left out, and forget failures after `step`, as the metrics do."""
        if self._writes:
            with writing(self._path):
                kept = [entry for entry in read_metrics(self._path) if _AT_THE_START < entry["step"] <= step]
                self._listed = {str(entry.get("clip")) for entry in kept}
                write_text(self._path, _lines(_AT_THE_START, left_out) + "".join(map(json_line, kept)))

    def note(self, failures: Iterable[tuple[str, str]]) -> None:
        self.pending |= {clip: reason for clip, reason in failures if clip not in self._listed}

    def gather(self, step: int) -> None:
        """Write every rank's pending failures. All ranks call this when any has something pending."""
        reports = self._exchange.gather(self.pending)
        new = {clip: reason for report in reports for clip, reason in report.items() if clip not in self._listed}
        self._listed.update(new, self.pending)
        self.pending = {}
        with self._exchange.fail_together():
            if self._writes:
                with writing(self._path), self._path.open("a", encoding="utf-8") as stream:
                    stream.write(_lines(step, new.items()))
