"""Settles the steps of a distilled model, between the schedule that its weights bring and the user's options."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.few_steps import SCHEDULES, FewSteps, even_levels
from mindone_opensora.config.sampling import SamplingConfig
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.run import SIDES

log = logging.getLogger(__name__)

_OF_SINGLE_STEPS = ("euler", "renoise", "rflow")


def brought_by(of_experts: Sequence[FewSteps | None]) -> FewSteps | None:
    """Return the schedule of a model, given that of each of its experts."""
    if any(of_experts) and not all(of_experts):
        side = SIDES[of_experts.index(None)]
        log.warning(
            "The %s-noise expert is not distilled, so the usual steps and guidance stay the defaults. "
            "Give each expert a speed-up LoRA, in lora_path and lora_path_2, or set the steps yourself.",
            side,
        )
    return of_experts[0] if all(of_experts) else None


class ChosenSteps(NamedTuple):
    made_for: FewSteps | None  # None for an ordinary model on levels that the user gave
    sigmas: tuple[float, ...] | None  # None for a sampler that spaces its own

    @property
    def name(self) -> str | None:
        return self.made_for.name if self.made_for else None

    def defaults(self, experts: int) -> Fields:
        """Return options of `sample`."""
        if not self.made_for:
            return {"sampler": "euler", "sampling_steps": len(self.sigmas or ())}
        own = self.made_for.model_copy(update={"sigmas": self.sigmas or self.made_for.sigmas})
        options = {
            "sampler": own.sampler,
            "sampling_steps": len(own.sigmas),
            "guidance_scale": 1,
            "guidance_scale_2": None,
        }
        return options | ({"boundary_ratio": own.boundary} if experts == 2 and own.halves_steps and self.sigmas else {})

    def announce(self, completed: SamplingConfig) -> None:
        if not self.made_for:
            return
        is_kept = (self.sigmas, completed.sampler) == (self.made_for.sigmas, self.made_for.sampler)
        log.log(
            logging.INFO if is_kept else logging.WARNING,
            "The schedule `%s` is %s%s. The guidance is %g.",
            self.name,
            self.made_for.describe(),
            "" if is_kept else ", and your options change that",
            completed.guidance_scale,
        )


def choose_steps(given: SamplingConfig, brought: FewSteps | None) -> ChosenSteps | None:
    """`given` holds the user's options alone. None stands for the ordinary steps."""
    stated = given.model_fields_set
    made_for = SCHEDULES[given.sigmas] if isinstance(given.sigmas, str) else brought
    if not given.sigmas and ("sigmas" in stated or not made_for):
        return None
    if given.fast:
        subject = "sigmas are set" if given.sigmas else "These weights are distilled"
        raise UserError(f"{subject}, and fast has steps of its own.", "Leave out fast.")
    if "sampler" in stated and given.sampler not in _OF_SINGLE_STEPS:
        if given.sigmas:
            raise UserError(f"sigmas are set, and {given.sampler} has levels of its own.", "Use euler or renoise.")
        return ChosenSteps(made_for, None)
    if isinstance(given.sigmas, list):
        if "sampling_steps" in stated and given.sampling_steps != len(given.sigmas):
            raise UserError(
                f"sampling_steps is {given.sampling_steps}, and there are {len(given.sigmas)} sigmas.",
                "Leave out sampling_steps.",
            )
        return ChosenSteps(made_for, tuple(given.sigmas))
    assert made_for
    steps = given.sampling_steps if "sampling_steps" in stated else len(made_for.sigmas)
    shift = given.flow_shift or made_for.shift
    is_same = (steps, shift) == (len(made_for.sigmas), made_for.shift)
    return ChosenSteps(made_for, made_for.sigmas if is_same else even_levels(steps, shift))
