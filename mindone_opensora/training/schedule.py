"""What follows from a run's step: its progress, the learning rate and the loss scale."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mindone_opensora.config.schema import OptimizerConfig
from mindone_opensora.data.batching import Cursor


@dataclass
class Progress:
    last_step: int = 0
    step: int = 0  # updates so far, skipped ones included
    cursor: Cursor = Cursor()  # noqa: RUF009
    skipped_in_a_row: int = 0
    unvalidated: bool = False  # the job that saved this step ended before its validation did
    start: dict[str, Any] | None = None  # which weights a whole denoiser began with, if that is known

    def record(self) -> dict[str, Any]:
        counts = {"step": self.step, "last_step": self.last_step, "skipped_in_a_row": self.skipped_in_a_row}
        return counts | {"cursor": self.cursor._asdict(), "start": self.start}


def is_due(step: int, last_step: int, cursor: Cursor, steps: int | None, epochs: int | None = None) -> bool:
    """Whether work that comes every so many steps or epochs follows the update that led to `cursor`."""
    ends_epochs = epochs is not None and cursor.index == 0 and cursor.epoch % epochs == 0
    return step == last_step or ends_epochs or (steps is not None and step % steps == 0)


def learning_rates(config: OptimizerConfig, total_steps: int) -> Callable[[int], float]:
    """The rate of each update, counted from 0. The warm-up is upstream's, which never starts at 0."""
    peak, end, warmup = config.start_learning_rate, config.end_learning_rate, config.warmup_steps
    length = config.decay_steps or max(total_steps - warmup, 1)

    def rate(step: int) -> float:
        if step < warmup:
            return peak * (step + 1) / (warmup + 1)
        if config.scheduler == "constant":
            return peak
        done = step - warmup
        if done >= length:
            return end
        if config.scheduler == "cosine_decay":
            return end + 0.5 * (peak - end) * (1 + math.cos(math.pi * done / length))
        if config.scheduler == "polynomial_decay":
            return end + (peak - end) * (1 - done / length) ** 0.9
        return peak + done * ((end - peak) / length)

    return rate


@dataclass
class LossScale:
    """Keeps fp16 gradients above underflow. A dynamic scale backs off at each overflow, and grows when calm."""

    value: float
    factor: float  # 1 for a static scale
    window: int
    calm_updates: int = 0

    @classmethod
    def from_config(cls, config: OptimizerConfig, fp16: bool) -> "LossScale":
        dynamic = config.loss_scaler_type == "dynamic" or (config.loss_scaler_type == "auto" and fp16)
        first = config.init_loss_scale or (65536.0 if dynamic else 1.0)
        return cls(first, config.loss_scale_factor if dynamic else 1.0, config.scale_window)

    def observe(self, finite: bool) -> None:
        self.calm_updates = self.calm_updates + 1 if finite else 0
        if not finite:
            self.value = max(self.value / self.factor, min(self.value, 1.0))
        elif self.calm_updates >= self.window:
            self.value, self.calm_updates = self.value * self.factor, 0
