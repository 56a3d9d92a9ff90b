"""Summaries of a series of any length, in a fixed amount of memory."""

import random
import statistics
from array import array
from collections.abc import Iterable

import numpy as np

MOST_STRETCHES = 400
_MOST_SAMPLED = 1000


class Curve:
    """Consecutive points as stretches of equal length, which double in length when they become too many."""

    def __init__(self, points: Iterable[tuple[float, float]] = ()) -> None:
        self._stretches: list[list[float]] = []  # the count, the sums of the steps and of the values, the extremes
        self.stretch_length = 1
        self.last = (0.0, 0.0)
        for step, value in points:
            self.add(step, value)

    def add(self, step: float, value: float) -> None:
        self.last, stretches = (step, value), self._stretches
        if stretches and (own := stretches[-1])[0] < self.stretch_length:
            own[:] = own[0] + 1, own[1] + step, own[2] + value, min(own[3], value), max(own[4], value)
            return
        if len(stretches) == MOST_STRETCHES:
            pairs = np.reshape(stretches, (-1, 2, 5))
            stretches[:] = np.column_stack([pairs[..., :3].sum(1), pairs[..., 3].min(1), pairs[..., 4].max(1)]).tolist()
            self.stretch_length *= 2
        stretches.append([1, step, value, value, value])

    def outline(self) -> np.ndarray:
        """Return four rows: each stretch's mean step, mean value, lowest value and highest value."""
        counts, steps, values, low, high = np.array(self._stretches, float).T
        return np.stack([steps / counts, values / counts, low, high])


class Median:
    """Exact for the first thousand values, and then that of a thousand which are drawn evenly from all."""

    def __init__(self, rng: random.Random) -> None:
        self._rng, self._sample, self.count = rng, array("d"), 0

    def add(self, value: float) -> None:
        self.count += 1
        if self.count <= _MOST_SAMPLED:
            self._sample.append(value)
        elif (place := int(self._rng.random() * self.count)) < _MOST_SAMPLED:
            self._sample[place] = value

    @property
    def value(self) -> float:
        return statistics.median(self._sample)
