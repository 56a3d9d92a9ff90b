"""Chooses zero_group_size. Smaller groups spare the links between nodes, and take memory that activations could use."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from mindone_opensora.backend.card import MARGIN
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.planning.memory import MemoryModel, choose_kept
from mindone_opensora.planning.seconds import DenoiserTime
from mindone_opensora.planning.setup import Setup

_LEAST_GAIN = 0.005  # of a step's time; less is not worth the memory


class Grouping(NamedTuple):
    size: int | None  # None is one group of all cards
    peak_gib: float
    seconds: float  # of a step, as the mean over the shapes
    seconds_before: float


def best_grouping(
    config: TrainConfig,
    memory: MemoryModel,
    times: DenoiserTime,
    shapes: Sequence[BatchShape],
    cap: float,
    given: Setup,
) -> Grouping | None:
    """Return the quickest groups of whole nodes that fit, if the given ones are slower or do not fit."""
    node, batches = times.card.cards_in_a_node, config.optimizer.gradient_accumulation_steps
    if given.zero_stage < 2 or given.cards <= node:
        return None

    def cost(size: int | None) -> tuple[float, float]:
        setup = given._replace(zero_group_size=size)
        setup = setup.keeping(choose_kept(config, memory, shapes, setup, cap))
        peak = max(memory.peak_gib(shape, setup) for shape in shapes)
        return peak, fmean(times.step_seconds(shape, setup, batches) for shape in shapes)

    budget, (peak, before) = cap * (1 - MARGIN), cost(given.zero_group_size)
    sizes = [None, *(size for size in range(node, given.cards, node) if given.cards % size == 0)]
    fitting = [each for size in sizes if (each := Grouping(size, *cost(size), before)).peak_gib <= budget]
    best = min(fitting, key=lambda each: each.seconds, default=None)
    return best if best and (peak > budget or best.seconds < before * (1 - _LEAST_GAIN)) else None
