"""Distils two experts, one after the other, with one model on the card.

The low-noise student begins where the high-noise one ends. So in its phase the other comes back now and then, to take
its steps for the next batches. Those follow from its weights and the batches, so no checkpoint holds them.
"""

from functools import partial

import numpy as np

from mindone_opensora.backend.graph import Batch
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.diffusion import DiffusionConfig
from mindone_opensora.config.few_steps import shifted
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.diffusion.matching import HIGHEST_LEVEL, Origin, Phase
from mindone_opensora.training.objectives.distillation import CRITIC, STUDENT, Distillation
from mindone_opensora.training.objectives.expert_pair import starts_of_experts
from mindone_opensora.training.objectives.objective import Frozen, Networks, Trained
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.run import SIDES
from mindone_opensora.weights.store import Weights

_FIRST_PHASE = "high_noise_steps"  # in the students' config, so that a run that is made longer keeps it


class PhasedDistillation(Distillation):
    def __init__(self, config: DiffusionConfig, resumed: Fields | None = None) -> None:
        super().__init__(config, resumed)
        self.starts = starts_of_experts(config, self.start)
        if len(self.schedule.sigmas) < 2 or self.schedule.sampler != "euler":
            raise UserError(
                "Two experts need a step each, and hand over without new noise.", "Use euler, and more steps."
            )
        self.phases = dict(zip(SIDES, Phase.of_experts(self.schedule), strict=True))
        high = self.phases["high"]
        if shifted(high.scored_shares()[0], self.schedule.shift) >= HIGHEST_LEVEL:
            raise UserError(
                f"The high-noise expert would hand over at {high.end:.3g}, which leaves no level to score it at.",
                "Lower level_shift or the sigmas.",
            )
        self.high_steps = self._first_phase(resumed or {})
        self.batches_ahead = config.model.turn_length() * config.optimizer.gradient_accumulation_steps - 1
        self._handed_over: dict[tuple[int, ...], np.ndarray] = {}  # by the batches' places

    def _first_phase(self, resumed: Fields) -> int:
        every, length = self.options.critic_updates, self.config.run.train_steps
        if not length:
            raise UserError(
                "Two experts divide the run's updates between them.", "Give train_steps in place of epochs."
            )
        steps = int(self.options.high_noise_steps or resumed.get(_FIRST_PHASE) or length // (2 * every) * every)
        if not every <= steps <= length - every:
            raise UserError(
                f"Each expert needs at least {every} updates, and they would get {steps} and {length - steps}.",
                "Raise train_steps, or change high_noise_steps.",
            )
        return steps

    def _updates_of(self, side: str, updates: int) -> int:
        return min(updates, self.high_steps) if side == "high" else max(updates - self.high_steps, 0)

    def _in_its_phase(self, side: str, alone: Trained, base: Weights) -> Trained:
        """`alone` counts its updates as if its phase were the whole run."""
        own = partial(self._updates_of, side)
        return alone._replace(
            base=base,
            config=alone.config | {"expert": side, _FIRST_PHASE: self.high_steps},
            is_due=lambda update: own(update) > own(update - 1) and alone.is_due(own(update)),
            own_updates=lambda updates: alone.own_updates(own(updates)),
        )

    def _networks(self, students: dict[str, Trained], critics: dict[str, Trained], bases: list[Weights]) -> Networks:
        trained = {
            side: self._in_its_phase(side, students[side], base) for side, base in zip(SIDES, bases, strict=True)
        }
        for side, base in zip(SIDES, bases, strict=True):
            trained[f"{side}_{CRITIC}"] = self._in_its_phase(side, critics[side], base)._replace(serves=side)
        return Networks(trained, [Frozen(self.learners[STUDENT].base, bases[0])])

    def _bring_in(self, side: str) -> None:
        assert self.bring_in
        self.bring_in(side)
        self.bring_in(f"{side}_{CRITIC}")

    def _high_steps_of(self, prepared: Batch) -> np.ndarray:
        high, rng = self.phases["high"], self.rng_of(prepared, "handover")
        origin = super().origin("high", prepared, rng)
        return high.rollout(self.predictor(STUDENT, prepared), origin, len(high.sigmas) - 1, rng)[1]

    def _handover(self, prepared: Batch) -> np.ndarray:
        place = tuple(prepared["place"].tolist())
        if place not in self._handed_over or not self.loader:  # blank batches all have one place
            self._bring_in("high")
            self._handed_over = {place: self._high_steps_of(prepared)}
            for batch in self.loader.upcoming() if self.loader else ():
                self._handed_over[batch.micro.epoch, batch.micro.index] = self._high_steps_of(self.conditions_of(batch))
        return self._handed_over[place]

    def origin(self, name: str, prepared: Batch, rng: np.random.Generator) -> Origin:
        """It also puts that expert into the network."""
        origin = (
            Origin(self._handover(prepared), prepared["x_mask"])
            if name == "low"
            else super().origin(name, prepared, rng)
        )
        self._bring_in(name)
        return origin


def open_distillation(config: TrainConfig, resumed: Fields | None = None) -> Distillation:
    if isinstance(config, DiffusionConfig) and config.model.side() == "both":
        return PhasedDistillation(config, resumed)
    return Distillation(config, resumed)
