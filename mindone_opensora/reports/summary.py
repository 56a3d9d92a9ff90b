"""What a page shows of a file of metrics. It is read once, in memory that does not grow with its length."""

import math
import random
from collections import defaultdict
from pathlib import Path
from typing import Any

from mindone_opensora.reports.curves import Curve, Median
from mindone_opensora.reports.stragglers import MOST_RANKS, Delay, Delays
from mindone_opensora.training.metrics import each_entry
from mindone_opensora.weights.places import without_folders

_MOST_ROWS = 200
_SPEED = ("step_s", "data_wait_s", "tokens_per_s", "utilisation", "peak_gib")
_BOOKKEEPING = {"step", "epoch", "samples", "samples_per_s", "tflops", "ranks", "slowest_rank", "slowest_delay_s"}
_BOOKKEEPING |= set(_SPEED)


class Rows:
    """The first rows of a table, and the count of all."""

    def __init__(self) -> None:
        self.first: list[tuple[object, ...]] = []
        self.count = 0

    def add(self, row: tuple[object, ...]) -> None:
        self.count += 1
        if self.count <= _MOST_ROWS:
            self.first.append(row)


class Bucket:
    def __init__(self, rng: random.Random) -> None:
        self.seconds, self.rate = Median(rng), Median(rng)
        self.total = self.waited = 0.0


class Summary:
    def __init__(self, path: Path) -> None:
        rng = random.Random(0)
        self.curves: dict[str, Curve] = defaultdict(Curve)  # of losses and the like
        self.speed: dict[str, Curve] = defaultdict(Curve)  # without the first update, which compiles
        self.buckets: dict[str, Bucket] = defaultdict(lambda: Bucket(rng))
        self.delays, self.skipped = Delays(), Rows()
        self.last_step: int | None = None
        self.last_time: object = None
        self.is_virtual = False
        for entry in each_entry(path):
            self._add(entry)

    def _add(self, entry: dict[str, Any]) -> None:
        step = self.last_step = entry["step"]
        self.last_time = entry.get("time")
        self.is_virtual |= entry.get("device") == "virtual card"
        if "skipped" in entry:
            self.skipped.add((step, ", ".join(without_folders(str(clip)) for clip in entry.get("clips", ()))))
        numbers = {name: value for name, value in entry.items() if type(value) in (int, float) and math.isfinite(value)}
        for name, value in numbers.items():
            if name not in _BOOKKEEPING:
                self.curves[name].add(step, value)
        if step > 1 and numbers.get("step_s", 0) > 0 and "data_wait_s" in numbers and "samples_per_s" in numbers:
            self._add_times(step, numbers, self.buckets[str(entry.get("bucket"))])

    def _add_times(self, step: int, numbers: dict[str, float], bucket: Bucket) -> None:
        seconds = numbers["step_s"]
        bucket.seconds.add(seconds)
        bucket.rate.add(numbers["samples_per_s"])
        bucket.total, bucket.waited = bucket.total + seconds, bucket.waited + numbers["data_wait_s"]
        for name in _SPEED:
            if name in numbers:
                self.speed[name].add(step, numbers[name])
        rank, ranks = int(numbers.get("slowest_rank", -1)), int(numbers.get("ranks", 1))
        if 0 <= rank < ranks and 1 < ranks <= MOST_RANKS and "slowest_delay_s" in numbers:
            self.speed["slowest_delay_s"].add(step, numbers["slowest_delay_s"])
            self.delays.add(Delay(step, rank, ranks, min(numbers["slowest_delay_s"] / seconds, 1)))
