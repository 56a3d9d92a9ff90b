"""Which ranks held the others up, and when."""

import math
import statistics
from collections import Counter, defaultdict, deque
from typing import NamedTuple

import numpy as np

_RECENT = 200  # updates; a rank that has just become slow would be lost in a long run's mean
_MOST_COLUMNS = 160
MOST_RANKS = 1 << 14
_LEAST_SHARE = 0.02  # of an update's time; a smaller delay is not worth a word
_CHANCE = 0.01  # that ranks of equal speed would give such a count


class Delay(NamedTuple):
    step: int
    rank: int
    ranks: int
    share: float  # of the update's time


class Straggler(NamedTuple):
    rank: int
    slowest_in: float  # this share of the updates
    cost: float  # its delay's mean share of an update, over all updates


class Tally:
    """Shares are averaged, not seconds, so that one long update, such as one that compiles, decides nothing."""

    def __init__(self) -> None:
        self.updates = self.ranks = 0
        self._counts, self._shares = Counter[int](), defaultdict[int, float](float)

    def add(self, delay: Delay) -> None:
        self.updates, self.ranks = self.updates + 1, max(self.ranks, delay.ranks)
        self._counts[delay.rank] += 1
        self._shares[delay.rank] += delay.share

    def ranking(self) -> list[Straggler]:
        found = [Straggler(r, n / self.updates, self._shares[r] / self.updates) for r, n in self._counts.items()]
        return sorted(found, key=lambda each: -each.cost)

    def _is_beyond_chance(self, share: float) -> bool:
        """By Chernoff's bound on the binomial distribution, for any one of the ranks."""
        even = 1 / self.ranks
        divergence = sum(p * math.log(p / q) for p, q in ((share, even), (1 - share, 1 - even)) if p)
        return share > even and self.ranks * math.exp(-self.updates * divergence) < _CHANCE

    def stragglers(self) -> list[Straggler]:
        """Ranks that draw costly batches by turns are none, however long the others wait."""
        ranking = self.ranking()
        costs = [each.cost for each in ranking] + [0.0] * (self.ranks - len(ranking))
        least = max(_LEAST_SHARE, 2 * statistics.median_low(costs or [0]))
        return [each for each in ranking if each.cost >= least and self._is_beyond_chance(each.slowest_in)]


class Delays:
    def __init__(self) -> None:
        self.whole = Tally()
        self._recent = deque[Delay](maxlen=_RECENT)
        # The run is cut into columns of equally many updates. Each has its first step, and each rank's sum of shares.
        self._steps: list[int] = []
        self._sums = np.zeros((0, _MOST_COLUMNS))
        self._width = 1

    def add(self, delay: Delay) -> None:
        if delay.ranks > len(self._sums):
            self._sums = np.pad(self._sums, ((0, delay.ranks - len(self._sums)), (0, 0)))
        if self.whole.updates == self._width * _MOST_COLUMNS:
            self._sums = np.pad(self._sums[:, ::2] + self._sums[:, 1::2], ((0, 0), (0, _MOST_COLUMNS // 2)))
            self._steps, self._width = self._steps[::2], 2 * self._width
        if self.whole.updates % self._width == 0:
            self._steps.append(delay.step)
        self._sums[delay.rank, len(self._steps) - 1] += delay.share
        self.whole.add(delay)
        self._recent.append(delay)

    def recent(self) -> Tally:
        tally = Tally()
        for delay in self._recent:
            tally.add(delay)
        return tally

    def grid(self) -> tuple[list[int], np.ndarray]:
        """Return the steps at the columns' edges, and [ranks, columns] mean shares of an update."""
        counts = np.minimum(self.whole.updates - self._width * np.arange(len(self._steps)), self._width)
        return [*self._steps, self._recent[-1].step + 1], self._sums[:, : len(counts)] / counts
