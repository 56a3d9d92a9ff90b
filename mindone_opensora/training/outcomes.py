"""What the ranks' results of one update come to."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.training.step import Outcome, TrainStep


def averaged(
    outcomes: Mapping[str, Outcome], steps: Mapping[str, TrainStep], samples: int, replicas: int, exchange: Exchange
) -> dict[str, Any]:
    """Average over all ranks. The first objective's values have plain names, and the others' carry theirs."""
    local, norms = {}, {}
    for name, outcome in outcomes.items():
        prefix = "" if name == next(iter(steps)) else f"{name}_"
        local[f"{prefix}loss"] = float(np.mean(outcome.losses))
        local.update(zip((prefix + key for key in steps[name].objective.details), outcome.details, strict=True))
        norms[f"{prefix}grad_norm"] = outcome.grad_norm
    *means, mean_samples = exchange.numbers([*local.values(), samples]).mean(0, dtype=np.float64).tolist()
    return {**dict(zip(local, means, strict=True)), **norms, "samples": round(mean_samples * replicas)}


def suspect_clips(outcomes: Mapping[str, Outcome], names: list[list[str]], exchange: Exchange) -> list[str]:
    """Name the batches whose loss is not finite; all of them, if only the gradient overflowed."""
    finite = np.isfinite([outcome.losses for outcome in outcomes.values()]).all(0)
    blameless = exchange.numbers([finite.all()]).all()
    own = [name for batch, fine in zip(names, finite, strict=True) if blameless or not fine for name in batch]
    return list(dict.fromkeys(filter(None, "\0".join(exchange.texts("\0".join(own))).split("\0"))))
