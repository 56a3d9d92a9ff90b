"""The moving average of this rank's part of the weights. It lives on the host and is updated in the background."""

from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from mindone_opensora.training.optim import HOST_BLOCK


class MovingAverage:
    def __init__(self, decay: float, warms_up: bool) -> None:
        self._decay, self._warms_up = decay, warms_up
        self._parts: list[np.ndarray] = []
        self._thread = ThreadPoolExecutor(1, "ema")  # runs NumPy only: MindSpore stays with the main thread
        self._pending: list[Future[None]] = []

    def add(self, values: np.ndarray) -> None:
        self._parts.append(values)

    def decay_at(self, update: int) -> float:
        """While it warms up, the average spans about the last tenth of the run, so the first weights fade at once."""
        return min(self._decay, update / (update + 9)) if self._warms_up else self._decay

    def follow(self, buffer: int, weights: np.ndarray, update: int) -> None:
        """Start to blend in the weights after this update. They must stay as they are until `wait` has returned."""
        share = np.float32(1 - self.decay_at(update))
        self._pending.append(self._thread.submit(self._blend, self._parts[buffer], weights, share))

    def wait(self) -> None:
        while self._pending:
            self._pending.pop(0).result()

    def part(self, buffer: int) -> np.ndarray:
        self.wait()
        return self._parts[buffer]

    def _blend(self, averages: np.ndarray, weights: np.ndarray, share: np.float32) -> None:
        scratch = np.empty(HOST_BLOCK, np.float32)
        for start in range(0, len(averages), HOST_BLOCK):
            average = averages[start : start + HOST_BLOCK]
            step = np.subtract(weights[start : start + HOST_BLOCK], average, out=scratch[: len(average)])
            step *= share
            average += step
