"""skipped.jsonl: every clip that a run could not use, and why."""

import json
from collections.abc import Iterable
from pathlib import Path

from mindone_opensora.base.files import write_text
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.training.metrics import SKIPPED_FILE, json_line, read_metrics, writing

_AT_THE_START = 0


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
        reports = map(json.loads, self._exchange.texts(json.dumps(self.pending)))
        new = {clip: reason for report in reports for clip, reason in report.items() if clip not in self._listed}
        self._listed.update(new, self.pending)
        self.pending = {}
        with self._exchange.fail_together():
            if self._writes:
                with writing(self._path), self._path.open("a", encoding="utf-8") as stream:
                    stream.write(_lines(step, new.items()))
