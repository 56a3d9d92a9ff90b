"""Small messages between the ranks' host code, so that all take the same decisions."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from mindspore import Tensor, communication, nn

from mindone_opensora.backend.graph import Field, Graph, to_array
from mindone_opensora.base import pulse
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.stopwatch import spent_on
from mindone_opensora.parallel.collectives import all_gather
from mindone_opensora.parallel.topology import ALONE, Group
from mindone_opensora.parallel.watchdog import SharedError

_WIDTH = 256  # every message has this length, so that one graph serves all


def _shared(message: str, remedy: str, may_pass: bool) -> SharedError:
    error = SharedError(message, remedy)
    error.may_pass = may_pass
    return error


class Exchange:
    """Gathers values from all ranks of a group. Each must make the same calls in the same order."""

    def __init__(self, group: Group) -> None:
        self.group = group

    @cached_property
    def _gather(self) -> nn.Cell:
        return all_gather(self.group)

    @cached_property
    def _gather_any(self) -> Graph:
        return Graph(all_gather(self.group), [Field("x", "float32", ("N",))])

    @contextmanager
    def _meeting(self) -> Iterator[None]:
        with spent_on("waiting"), pulse.meeting(self.group.name == communication.GlobalComm.WORLD_COMM_GROUP):
            yield

    def numbers(self, values: Sequence[float] | np.ndarray) -> np.ndarray:
        """Every rank's values, as fp32 [ranks, len(values)]."""
        if self.group.size == 1:
            return np.array([values], np.float32)
        message = np.zeros((1, _WIDTH), np.float32)
        message[0, : len(values)] = values
        with self._meeting():
            return to_array(self._gather(Tensor(message)))[:, : len(values)]

    def texts(self, text: str) -> list[str]:
        if self.group.size == 1:
            return [text]
        data = np.frombuffer(text.encode(errors="replace"), np.uint8)
        lengths = self.numbers([len(data)])[:, 0].astype(int)
        padded = np.pad(data, (0, lengths.max() - len(data)))
        rounds = [self.numbers(padded[start : start + _WIDTH]) for start in range(0, len(padded), _WIDTH)]
        rows = np.concatenate(rounds, 1).astype(np.uint8) if rounds else np.zeros((len(lengths), 0), np.uint8)
        return [row[:length].tobytes().decode() for row, length in zip(rows, lengths, strict=True)]

    def gather(self, own: Any) -> list[Any]:
        """Every rank's value, as JSON keeps it."""
        return [json.loads(text) for text in self.texts(json.dumps(own))]

    def gather_strings(self, own: Sequence[str]) -> list[str]:
        """The strings of all ranks, in one list."""
        return [string for strings in self.gather(own) for string in strings]

    def arrays(self, own: np.ndarray) -> np.ndarray:
        """Every rank's array of this shape, as fp32 [ranks, ...]."""
        with self._meeting():
            return to_array(self._gather_any({"x": own.reshape(-1)})).reshape(-1, *own.shape)

    def side_by_side(self, own: np.ndarray, widths: Sequence[int] | np.ndarray) -> np.ndarray:
        """Join every rank's strip of uint8 [T, H, width, 3]. A pixel travels as one whole number, which fp32 holds."""
        padded = np.pad(own, ((0, 0), (0, 0), (0, max(widths) - own.shape[2]), (0, 1)))
        strips = self.arrays(padded.view("<u4").astype(np.float32)).astype("<u4").view(np.uint8)
        return np.concatenate([strip[:, :, :width, :3] for strip, width in zip(strips, widths, strict=True)], 2)

    def map(self, compute: Callable[[np.ndarray], np.ndarray], items: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        """As `share`, one item for each rank at a time, for items and results whose shapes may differ."""
        if self.group.size == 1:
            yield from map(compute, items)
            return
        for start in range(0, len(items), self.group.size):
            turn = items[start : start + self.group.size]
            own = compute(turn[min(self.group.rank, len(turn) - 1)])
            shapes = self.numbers(own.shape).astype(int)
            results = self.arrays(np.pad(own.reshape(-1), (0, shapes.prod(1).max() - own.size)))
            for shape, result in zip(shapes[: len(turn)], results, strict=False):
                yield result[: shape.prod()].reshape(shape)

    def share(self, items: np.ndarray, compute: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """`compute(items)` in fp32, where all ranks hold the same items and each computes a share of them."""
        if self.group.size == 1:
            return compute(items)
        count = -(-len(items) // self.group.size)
        own = compute(items[np.minimum(self.group.rank * count + np.arange(count), len(items) - 1)])
        return self.arrays(own).reshape(-1, *own.shape[1:])[: len(items)]

    @contextmanager
    def fail_together(self) -> Iterator[None]:
        """If the block raises a UserError on any rank, all raise a SharedError. The block must hold no collective."""
        own = None
        try:
            yield
        except UserError as error:
            own = error
        reports = self.texts(json.dumps([own.message, own.remedy, own.may_pass]) if own else "")
        if own:
            raise _shared(own.message, own.remedy, own.may_pass) from own
        for rank, report in enumerate(reports):
            if report:
                message, remedy, may_pass = json.loads(report)
                raise _shared(f"Rank {rank} failed: {message}", remedy, may_pass)


ONE_RANK = Exchange(ALONE)
