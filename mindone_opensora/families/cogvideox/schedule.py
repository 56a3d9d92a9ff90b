"""CogVideoX's noise levels, the spacing of its steps, and its guidance."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.diffusion.process import VariancePreserving
from mindone_opensora.diffusion.solvers import Schedule


@dataclass(frozen=True)
class SchedulerConfig:
    """The fields of diffusers' scheduler_config.json. The defaults are those of the 5b and 1.5 models."""

    num_train_timesteps: int = 1000
    beta_start: float = 0.00085
    beta_end: float = 0.012
    snr_shift_scale: float = 1.0
    rescale_betas_zero_snr: bool = True
    set_alpha_to_one: bool = True
    timestep_spacing: Literal["trailing", "leading", "linspace"] = "trailing"
    steps_offset: int = 0
    beta_schedule: Literal["scaled_linear"] = "scaled_linear"
    prediction_type: Literal["v_prediction"] = "v_prediction"
    trained_betas: None = None

    def __post_init__(self) -> None:
        if not 0 < self.beta_start <= self.beta_end < 1:
            raise ValueError("beta_start and beta_end must rise, and lie between 0 and 1")
        if self.num_train_timesteps < 2 or not self.snr_shift_scale > 0 or self.steps_offset < 0:
            raise ValueError("num_train_timesteps must be above 1, snr_shift_scale above 0 and steps_offset at least 0")

    @cached_property
    def alphas(self) -> np.ndarray:
        """The data's share of the variance at each timestep, in float64."""
        kept = np.cumprod(1 - np.linspace(self.beta_start**0.5, self.beta_end**0.5, self.num_train_timesteps) ** 2)
        shifted = kept / (self.snr_shift_scale + (1 - self.snr_shift_scale) * kept)
        if not self.rescale_betas_zero_snr:
            return shifted
        signal = np.sqrt(shifted)
        return ((signal - signal[-1]) * signal[0] / (signal[0] - signal[-1])) ** 2

    def process(self) -> VariancePreserving:
        """Upstream weights the error of the implied clean latents by 1 / (1 - alpha).

        That equals the plain error of the velocity, which loses no digits at small timesteps.
        """
        return VariancePreserving(self.alphas, "velocity", final=1.0 if self.set_alpha_to_one else self.alphas[0])

    def schedule(self, steps: int) -> Schedule:
        """As upstream, a step goes down by a whole stride, which need not reach the next timestep."""
        times = np.array(self.timesteps(steps))
        return Schedule(times, times - self.num_train_timesteps // steps)

    def timesteps(self, steps: int) -> list[int]:
        """Return them from noise to data."""
        total = self.num_train_timesteps
        if not 1 <= steps <= total:
            raise UserError(f"This schedule cannot take {steps} sampling steps.", f"Use 1 to {total}.")
        if self.timestep_spacing == "trailing":
            stride = total - (total - total / steps)  # rounded as in upstream's `arange`, which decides exact ties
            return [round(total - index * stride) - 1 for index in range(steps)]
        if self.timestep_spacing == "linspace":
            return [round(time) for time in np.linspace(0, total - 1, steps)[::-1]]
        times = [index * (total // steps) + self.steps_offset for index in reversed(range(steps))]
        if times[0] >= total:
            raise UserError(f"steps_offset puts the first of {steps} steps beyond the schedule.", "Use fewer steps.")
        return times


def guidance_weight(scale: float, dynamic: bool, timestep: int, steps: int) -> float:
    """Return the prompt's weight. A scale of 1 or less means no guidance.

    Upstream's dynamic form puts the timestep where the step's index was meant, so it jumps about in [1, 1 + scale].
    """
    if scale <= 1:
        return 1.0
    return 1 + scale * (1 - math.cos(math.pi * ((steps - timestep) / steps) ** 5.0)) / 2 if dynamic else scale
