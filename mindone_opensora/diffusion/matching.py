"""Distribution matching for a flow: DMD2 without its GAN (arXiv 2405.14867), in phases for two experts (2510.27684).

The student makes a sample in its few steps. A critic learns to denoise such samples. Where the critic's estimate of a
noised sample differs from the teacher's, the student has made too much of the one and too little of the other.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from mindspore import Tensor, ops

from mindone_opensora.backend.graph import Batch, Field
from mindone_opensora.config.few_steps import FewSteps, shifted
from mindone_opensora.diffusion.loss import Denoiser, PredictionLoss, by_sample, frame_weights, latent_field
from mindone_opensora.diffusion.process import END_TIME, RectifiedFlow, on_latents
from mindone_opensora.diffusion.solvers import SOLVERS, Predict, Problem, Schedule, where_frames

LOWEST_LEVEL, HIGHEST_LEVEL = 0.02, 0.98  # at which samples are scored
_CLEAR_OF_THE_END = 0.02  # before the shift. At the end itself the critic's target has no finite variance.
_LEAST_GAP = 1e-4
_FLOW = RectifiedFlow()


class Origin(NamedTuple):
    """Where a rollout begins."""

    latents: np.ndarray
    is_noisy: np.ndarray  # [B, T]; the other frames are given


class Noised(NamedTuple):
    latents: np.ndarray
    times: np.ndarray
    target: np.ndarray  # whose mean, given those two, is the flow of the student's samples


class Phase(NamedTuple):
    """The part of the way from noise to data that one student goes."""

    schedule: FewSteps
    sigmas: Sequence[float]
    top: float = 1.0  # the level at which it takes over
    end: float = 0.0  # and that at which it hands over

    @classmethod
    def whole(cls, schedule: FewSteps) -> "Phase":
        return cls(schedule, schedule.sigmas)

    @classmethod
    def of_experts(cls, schedule: FewSteps) -> tuple["Phase", "Phase"]:
        high, low = schedule.sigmas[: schedule.high_steps], schedule.sigmas[schedule.high_steps :]
        return cls(schedule, high, end=low[0]), cls(schedule, low, top=low[0])

    def scored_shares(self) -> tuple[float, float]:
        """Return the range of the levels at which its samples are scored, before the shift."""
        end, top = (shifted(level, 1 / self.schedule.shift) for level in (self.end, self.top))
        return end + _CLEAR_OF_THE_END * bool(self.end), top

    def draw_turn(self, rng: np.random.Generator) -> int:
        """Return which of its steps ends a rollout, counted from 0."""
        return int(rng.integers(len(self.sigmas)))

    def rollout(
        self, student: Predict, origin: Origin, turn: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Take the steps before that turn as sampling does. Return its input, and its jump to the phase's end."""
        latents, is_noisy = origin

        def noise(*_: int) -> np.ndarray:
            return rng.standard_normal(latents.shape, np.float32)

        problem, level = Problem(student, _FLOW, latents, is_noisy.astype(float), noise), self.sigmas[turn]
        for step in SOLVERS[self.schedule.sampler](problem, Schedule.of_levels(self.sigmas[:turn], level)):
            latents = step.latents
        flow = student(latents, self._times(turn, latents), is_noisy)
        return latents, where_frames(is_noisy, latents + np.float32(level - self.end) * flow, latents)

    def _times(self, turn: int, latents: np.ndarray) -> np.ndarray:
        return np.full(len(latents), END_TIME * self.sigmas[turn], np.float32)

    def noised(self, sample: np.ndarray, is_noisy: np.ndarray, rng: np.random.Generator) -> Noised:
        """A sample at the phase's end has some noise already, for which the usual target would be biased."""
        shares = rng.uniform(*self.scored_shares(), len(sample))
        levels = np.clip([shifted(share, self.schedule.shift) for share in shares], LOWEST_LEVEL, HIGHEST_LEVEL)
        kept = (1 - levels) / (1 - self.end)
        added = np.sqrt(levels**2 - (kept * self.end) ** 2)
        noise = rng.standard_normal(sample.shape, np.float32)
        latents = where_frames(is_noisy, on_latents(kept) * sample + on_latents(added) * noise, sample)
        target = sample / np.float32(1 - self.end) + on_latents((added - levels / added) / (1 - levels)) * noise
        return Noised(latents, (END_TIME * levels).astype(np.float32), target)

    def critic_inputs(self, student: Predict, origin: Origin, turn: int, rng: np.random.Generator) -> Batch:
        """Return inputs of the denoising loss. What is handed over to another expert has been through all steps."""
        _, sample = self.rollout(student, origin, len(self.sigmas) - 1 if self.end else turn, rng)
        latents, times, target = self.noised(sample, origin.is_noisy, rng)
        return {"noisy": latents, "timestep": times, "target": target, "weights": frame_weights(origin.is_noisy, 1)}

    def student_inputs(
        self, student: Predict, critic: Predict, teacher: Predict, origin: Origin, turn: int, rng: np.random.Generator
    ) -> Batch:
        """Return inputs of `MatchingLoss`."""
        is_noisy, weights = origin.is_noisy, frame_weights(origin.is_noisy, 1)
        before, sample = self.rollout(student, origin, turn, rng)
        latents, times, _ = self.noised(sample, is_noisy, rng)
        of_critic, of_teacher = (
            _FLOW.to_clean(latents, network(latents, times, is_noisy), times) for network in (critic, teacher)
        )
        gaps = (np.abs(sample - of_teacher) * weights).mean((1, 2, 3, 4))
        return {
            "excess": (of_critic - of_teacher) / on_latents(np.maximum(gaps, _LEAST_GAP)),
            "jump": on_latents(np.full(len(sample), self.sigmas[turn] - self.end)),
            "weights": weights,
            "noisy": before,
            "timestep": self._times(turn, sample),
        }


class MatchingLoss(PredictionLoss):
    """Its gradient at the student's sample is the excess. It returns what `DenoisingLoss` does.

    The prediction is subtracted from itself, and not from an earlier graph's, whose rounding would add to the excess.
    """

    def __init__(self, denoiser: Denoiser) -> None:
        super().__init__(auto_prefix=False)
        self.denoiser, self.channels, self.has_further_channels = (
            denoiser,
            denoiser.channels,
            denoiser.predicts_variance,
        )
        self.inputs = (
            latent_field("excess", denoiser.channels),
            Field("jump", "float32", ("B", 1, 1, 1, 1)),
            Field("weights", "float32", ("B", 1, "T", 1, 1)),
            *denoiser.fields,
        )

    def construct(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.score(self.denoiser(*inputs[3:]), *inputs)

    def score(self, prediction: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        excess, jump, weights = inputs[:3]
        if self.has_further_channels:
            prediction = prediction[:, : self.channels]
        error = excess + jump * (prediction - ops.stop_gradient(prediction))
        losses = 0.5 * by_sample(error * error, weights)
        return losses.mean(), losses
