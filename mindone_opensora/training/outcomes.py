"""What an update of a run's networks came to, over all ranks."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.training.objectives.objective import produced
from mindone_opensora.training.step import Outcome, TrainStep


def results_of(steps: Mapping[str, TrainStep]) -> dict[str, TrainStep]:
    return {name: steps[name] for name in produced({name: step.trained for name, step in steps.items()})}


def averaged(
    outcomes: Mapping[str, Outcome], steps: Mapping[str, TrainStep], samples: int, replicas: int, exchange: Exchange
) -> dict[str, Any]:
    """Average over all ranks. The first network's values have plain names, as an expert's do. Others carry theirs."""
    local, norms = {}, {}
    for name, outcome in outcomes.items():
        trained = steps[name].trained
        prefix = "" if name == next(iter(steps)) or trained.is_expert else f"{name}_"
        local[f"{prefix}loss"] = float(np.mean(outcome.losses))
        local.update(zip((prefix + key for key in (*trained.details, *trained.terms)), outcome.details, strict=True))
        if trained.is_expert:  # the two experts' losses have other sizes, so each gets a curve
            local[f"{name}_loss"] = local["loss"]
        norms[f"{prefix}grad_norm"] = outcome.grad_norm
    *means, mean_samples = exchange.numbers([*local.values(), samples]).mean(0, dtype=np.float64).tolist()
    return {**dict(zip(local, means, strict=True)), **norms, "samples": round(mean_samples * replicas)}


def suspect_clips(outcomes: Mapping[str, Outcome], names: list[list[str]], exchange: Exchange) -> list[str]:
    """Name the batches whose loss is not finite; all of them, if only the gradient overflowed."""
    finite = np.isfinite([outcome.losses for outcome in outcomes.values()]).all(0)
    blameless = exchange.numbers([finite.all()]).all()
    own = [name for batch, fine in zip(names, finite, strict=True) if blameless or not fine for name in batch]
    return list(dict.fromkeys(filter(None, exchange.gather_strings(own))))
