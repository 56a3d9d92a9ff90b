"""The moving average of this rank's part of the weights. It lives on the host and is updated in the background."""

from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from mindone_opensora.training.optim import HOST_BLOCK


class MovingAverage:
    def __init__(self, decay: float) -> None:
        self._share = np.float32(1 - decay)
        self._parts: list[np.ndarray] = []
        self._thread = ThreadPoolExecutor(1, "ema")  # runs NumPy only: MindSpore stays with the main thread
        self._pending: list[Future[None]] = []

    def add(self, values: np.ndarray) -> None:
        self._parts.append(values)

    def follow(self, buffer: int, weights: np.ndarray) -> None:
        """Start to blend `weights` in. They must stay as they are until `wait` has returned."""
        self._pending.append(self._thread.submit(self._blend, self._parts[buffer], weights))

    def wait(self) -> None:
        while self._pending:
            self._pending.pop(0).result()

    def part(self, buffer: int) -> np.ndarray:
        self.wait()
        return self._parts[buffer]

    def _blend(self, averages: np.ndarray, weights: np.ndarray) -> None:
        scratch = np.empty(HOST_BLOCK, np.float32)
        for start in range(0, len(averages), HOST_BLOCK):
            average = averages[start : start + HOST_BLOCK]
            step = np.subtract(weights[start : start + HOST_BLOCK], average, out=scratch[: len(average)])
            step *= self._share
            average += step
