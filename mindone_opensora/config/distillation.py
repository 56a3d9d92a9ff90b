"""The `distillation` section of a run that teaches a model to sample in a few steps."""

from pydantic import model_validator

from mindone_opensora.config.few_steps import USUAL_SHIFT, FewSteps, Levels, Transition, even_levels
from mindone_opensora.config.section import Section, Trait, option

DISTILLATION_CONFIG = "distillation/base"
MAX_STEPS, MAX_CRITIC_UPDATES = 16, 100


class DistillationOptions(Section):
    prompt_path: str | None = option(
        None, "Prompts to learn from, with their images; csv_path serves too. `sample` reads such files.", Trait.FREE
    )
    held_out_prompts: int = option(4, "Prompts to keep for `evaluate`, up to a twentieth of all.", ge=0, le=100)
    steps: int = option(4, "The student's steps of sampling. train_steps is the run's length.", ge=1, le=MAX_STEPS)
    level_shift: float = option(
        USUAL_SHIFT, "Shift of the student's even steps, and of the levels at which it is scored.", ge=0.1, le=100
    )
    sigmas: Levels | None = option(None, "The student's noise levels outright, in place of those steps.")
    sampler: Transition = option("euler", "How the student goes from one level to the next.")
    guidance_scale: float = option(3.0, "The teacher's guidance, which the student takes in.", ge=1)
    negative_prompt: str | None = option(None, "What that steers away from; by default the model's own.")
    aes: float | None = option(None, "Aesthetic score to append to the prompts; by default the teacher's own, or none.")
    critic_updates: int = option(
        5, "Every update trains the critic, and one in so many the student too.", ge=1, le=MAX_CRITIC_UPDATES
    )
    critic_learning_rate: float = option(2e-5, "The critic's rate. start_learning_rate is the student's.", gt=0)
    high_noise_steps: int | None = option(
        None, "Of two experts: the updates that the first gets; by default half of train_steps.", ge=1
    )

    @model_validator(mode="after")
    def _has_few_steps(self) -> "DistillationOptions":
        if self.sigmas and len(self.sigmas) > MAX_STEPS:
            raise ValueError(f"sigmas has {len(self.sigmas)} levels, and a student takes at most {MAX_STEPS}")
        if self.sigmas and self.steps not in (len(self.sigmas), type(self).model_fields["steps"].default):
            raise ValueError(f"steps is {self.steps}, and there are {len(self.sigmas)} sigmas; leave out steps")
        return self

    def schedule(self) -> FewSteps:
        levels = self.sigmas or even_levels(self.steps, self.level_shift)
        return FewSteps(name="student", sigmas=levels, sampler=self.sampler, shift=self.level_shift, halves_steps=True)
