"""The moving average of this rank's part of the weights. It lives on the host and is updated in the background."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from mindspore import Tensor

from mindone_opensora.backend import transfers
from mindone_opensora.training.optim import HOST_BLOCK


class MovingAverage:
    def __init__(self, decay: float, warms_up: bool) -> None:
        self._decay, self._warms_up = decay, warms_up
        self._parts: list[np.ndarray] = []
        self._thread = ThreadPoolExecutor(1, "ema")  # runs NumPy only: MindSpore stays with the main thread
        self._pending: list[Future[None]] = []
        # Copies of a card's weights: the latest with its update, unless that is blended, and the one before.
        self._latest: list[Tensor] | None = None
        self._unblended: int | None = None
        self._spare: list[Tensor] | None = None

    def add(self, values: np.ndarray) -> None:
        self._parts.append(values)

    def decay_at(self, update: int) -> float:
        """While it warms up, the average spans about the last tenth of the run, so the first weights fade at once."""
        return min(self._decay, update / (update + 9)) if self._warms_up else self._decay

    def follow(self, weights: Sequence[np.ndarray], update: int) -> None:
        """Start to blend in each buffer's weights after this update. They must not change until `wait` has returned."""
        self.wait()
        share = np.float32(1 - self.decay_at(update))
        pairs = zip(self._parts, weights, strict=True)
        self._pending = [self._thread.submit(self._blend, averages, own, share) for averages, own in pairs]

    def follow_card(self, weights: Sequence[Tensor], update: int) -> None:
        """Start to copy them, and to blend the copy before. They must not change before `transfers.wait`."""
        self.wait()
        transfers.wait()
        copy = transfers.to_host(weights, into=self._spare)
        self._blend_latest()
        self._spare, self._latest, self._unblended = self._latest, copy, update

    def _blend_latest(self) -> None:
        if self._latest and self._unblended is not None:
            self.follow([tensor.asnumpy().reshape(-1) for tensor in self._latest], self._unblended)
        self._unblended = None

    def wait(self) -> None:
        while self._pending:
            self._pending.pop(0).result()

    def part(self, buffer: int) -> np.ndarray:
        transfers.wait()
        self._blend_latest()
        self.wait()
        return self._parts[buffer]

    def _blend(self, averages: np.ndarray, weights: np.ndarray, share: np.float32) -> None:
        scratch = np.empty(HOST_BLOCK, np.float32)
        for start in range(0, len(averages), HOST_BLOCK):
            average = averages[start : start + HOST_BLOCK]
            step = np.subtract(weights[start : start + HOST_BLOCK], average, out=scratch[: len(average)])
            step *= share
            average += step
