"""Which of two experts has an update. It follows from the update's number alone, so a run can be made longer."""

from mindone_opensora.weights.run import SIDES

# A short run must reach both. With later turns of 25, both have had the same number at each multiple of 50.
_FIRST_TURNS = (1, 2, 2, 5, 5, 10)


class Turns:
    """In each round both have a turn. The one that ends a round begins the next, which halves the changes of model."""

    def __init__(self, longest: int) -> None:
        self._first, self._longest = [min(length, longest) for length in _FIRST_TURNS], longest

    def updates_of(self, side: str, updates: int) -> int:
        """Count how many of the run's first updates are this expert's."""
        rounds, left = 0, updates
        while rounds < len(self._first) and left >= 2 * self._first[rounds]:
            rounds, left = rounds + 1, left - 2 * self._first[rounds]
        length = self._first[rounds] if rounds < len(self._first) else self._longest
        later, left = divmod(left, 2 * length)
        begins = SIDES[(rounds + later) % 2] == side
        return (updates - left) // 2 + (min(left, length) if begins else max(left - length, 0))

    def is_due(self, side: str, update: int) -> bool:
        """Updates count from 1."""
        return self.updates_of(side, update) > self.updates_of(side, update - 1)
