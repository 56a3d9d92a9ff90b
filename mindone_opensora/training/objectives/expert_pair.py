"""A LoRA for each of two experts. They take turns in one network, so only one model is on the card."""

import dataclasses
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from mindone_opensora.backend.graph import Batch
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.diffusion import DiffusionConfig
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.data.loader import LoadedBatch
from mindone_opensora.data.windows import Shape
from mindone_opensora.diffusion.loss import loss_inputs
from mindone_opensora.diffusion.times import ExpertTimes
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.start import Start
from mindone_opensora.parallel.topology import Group
from mindone_opensora.training.objectives.adapting import adapted
from mindone_opensora.training.objectives.denoising import Denoising
from mindone_opensora.training.objectives.objective import Networks, under, with_prefix
from mindone_opensora.training.turns import Turns
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.run import SIDES, Checkpoint

log = logging.getLogger(__name__)

_LOW = "low/"  # before the names of the low-noise expert's inputs


def _inputs_of(side: str, prepared: Batch) -> Batch:
    return under(_LOW, prepared) if side == "low" else prepared


def starts_of_experts(config: DiffusionConfig, high: Start) -> dict[str, Start]:
    low = high.resumed and Checkpoint(Path(high.resumed["checkpoint"]), "low").resumed_config
    return {"high": high, "low": Start(config.model, True, low, "low")}


class ExpertPair(Denoising):
    """As a `Denoising` it is the high-noise expert. Every batch is prepared for both, since that runs ahead."""

    def __init__(self, config: DiffusionConfig, resumed: Fields | None = None) -> None:
        if not config.trains_lora:
            raise UserError(
                "expert both trains a LoRA for each expert.", "Set lora_rank, or train one at a time in full."
            )
        super().__init__(config, resumed)
        self.starts = starts_of_experts(config, self.start)
        self.turns = Turns(config.model.turn_length())

    def _low_times(self, shape: Shape) -> ExpertTimes:
        times = self.model.training_times(shape)
        assert isinstance(times, ExpertTimes)
        return dataclasses.replace(times, expert="low")

    def build(self, shapes: Sequence[BatchShape], dynamic: bool, sequence: Group) -> Networks:
        networks, trained = super().build(shapes, dynamic, sequence), {}
        high, ((_, high_base),) = networks.trained["high"], networks.frozen
        assert self.adapters
        base = self.starts["low"].weights or loading.new_weights(self.model.architecture, self.seed + 1)
        low = adapted(self.adapters, base, self.start_loras["low"], self.seed + 1)
        for side, (start, own_base, config) in zip(SIDES, ((high.start, high_base, high.config), low), strict=True):
            log.info("The %s-noise expert is %s, and takes the LoRA `%s`.", side, own_base.origin, side)
            trained[side] = high._replace(
                start=start,
                config=config | {"expert": side},
                base=own_base,
                is_due=partial(self.turns.is_due, side),
                own_updates=partial(self.turns.updates_of, side),
                inputs_for=lambda _, prepared, side=side: _inputs_of(side, prepared),  # type: ignore[misc]
                held_out_inputs=partial(_inputs_of, side),
            )
        return networks._replace(trained=trained)

    def prepare(self, batch: LoadedBatch, rng: np.random.Generator) -> Batch:
        inputs, times = super().prepare(batch, rng), self._low_times(batch.micro.bucket)
        low = inputs | {"timestep": times.draw(rng, len(inputs["latents"]))}
        return inputs | with_prefix(_LOW, self.weighted(low, batch))

    def at_level(self, drawn: Batch, share: float, shape: Shape) -> Batch:
        times = np.full(len(drawn["latents"]), self._low_times(shape).at(share))
        low = loss_inputs(self.model.process, drawn | {"timestep": times})
        return super().at_level(drawn, share, shape) | with_prefix(_LOW, low)


def open_denoising(config: TrainConfig, resumed: Fields | None = None) -> Denoising:
    if isinstance(config, DiffusionConfig) and config.model.side() == "both":
        return ExpertPair(config, resumed)
    return Denoising(config, resumed)
