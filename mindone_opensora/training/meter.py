"""Measures each update on every rank: its tokens, its arithmetic, its memory, and who held the others up."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from mindone_opensora.backend import device
from mindone_opensora.backend.graph import Batch
from mindone_opensora.base import stopwatch
from mindone_opensora.base.host import GIB
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.data.loader import LoadedBatch
from mindone_opensora.parallel.topology import Topology
from mindone_opensora.training.objectives.autoencoder import Reconstruction
from mindone_opensora.training.objectives.denoising import Denoising
from mindone_opensora.training.objectives.objective import Objective


class Reading(NamedTuple):
    """One rank's, of one update. What is not known is NaN."""

    tokens: float  # of its samples, which its sequence group shares
    flops: float  # likewise
    peak_bytes: float
    own_seconds: float  # outside the passes, and without its waits for other ranks
    pass_seconds: float  # in their graphs, with any waits in those


def work_of(objective: Objective, batch: LoadedBatch, inputs: Batch) -> tuple[float, float]:
    """Return a batch's tokens, and the FLOP that it needs. A VAE's tokens are the positions of its latents."""
    if isinstance(objective, Reconstruction) and hasattr(objective.architecture, "latent_size") and "video" in inputs:
        samples, _, *size = inputs["video"].shape  # which may be shorter than its bucket
        return samples * math.prod(objective.architecture.latent_size(*size)), math.nan
    if not isinstance(objective, Denoising):
        return math.nan, math.nan
    model, shape, passes = objective.model, BatchShape(len(batch.clips), *batch.micro.bucket), objective.passes
    held = model.activations(shape, 1, objective.lora)
    forward = model.flops(shape, model.architecture.model_max_length) / 3
    attention = min(4 * held.blocks * held.tokens * held.width * held.work.keys, forward)
    backward = forward + attention if objective.lora.lora_rank else 2 * forward  # frozen weights get no gradient
    return held.tokens, passes.with_gradient * (forward + backward) + passes.forward * forward


def slowest(own_seconds: np.ndarray, pass_seconds: np.ndarray, ranks_in_a_pass: int) -> tuple[int, float]:
    """Return the rank whose work took longest, and by how much it exceeded the median of the other ranks'.

    Neighbours that share a pass leave it together. The one that entered last has waited least, so its time counts
    for all of them.
    """
    passes = pass_seconds.reshape(-1, ranks_in_a_pass).min(1).repeat(ranks_in_a_pass)
    work = own_seconds + passes
    rank = int(work.argmax())
    return rank, float(work[rank] - np.median(np.delete(work, rank))) if len(work) > 1 else 0.0


class Meter:
    def __init__(self, objective: Objective, topology: Topology, zero_stage: int, peak_flops: float | None) -> None:
        self._objective, self._topology, self._peak_flops = objective, topology, peak_flops or math.nan
        world = topology.world  # from stage 2 on, a pass also holds collectives of ZeRO's group
        zero_group = (world.grid[0] if world.grid else world).size if zero_stage >= 2 else 1
        self._ranks_in_a_pass = math.lcm(zero_group, topology.sequence.size)
        self._peak_bytes = 0.0
        self.start()

    def _busy_seconds(self) -> float:
        return stopwatch.seconds("work") + stopwatch.seconds("graph")

    def start(self) -> None:
        self._started, self._pass_seconds = self._busy_seconds(), 0.0
        self._tokens = self._flops = 0.0

    @contextmanager
    def passing(self, batch: LoadedBatch, inputs: Batch) -> Iterator[None]:
        """For the block in which the networks take a batch."""
        before = stopwatch.seconds("graph")
        yield
        self._pass_seconds += stopwatch.seconds("graph") - before
        tokens, flops = work_of(self._objective, batch, inputs)
        self._tokens, self._flops = self._tokens + tokens, self._flops + flops

    def reading(self) -> Reading:
        self._peak_bytes = max(self._peak_bytes, device.recent_peak())
        own_seconds = self._busy_seconds() - self._started - self._pass_seconds
        return Reading(self._tokens, self._flops, self._peak_bytes, own_seconds, self._pass_seconds)

    def figures(self, readings: np.ndarray, seconds: float) -> dict[str, Any]:
        """Return the fields of a line of metrics, from a row for each rank. The next line's peak starts here."""
        tokens, flops, peak_bytes, own_seconds, pass_seconds = readings.astype(float).T
        rank, delay = slowest(own_seconds, pass_seconds, self._ranks_in_a_pass)
        shards, self._peak_bytes = self._topology.sequence.size, 0.0
        rate = float(flops.mean()) / shards / seconds
        measured = {
            "peak_gib": float(peak_bytes.max()) / GIB,
            "tokens_per_s": float(tokens.sum()) / shards / seconds,
            "tflops": rate / 1e12,
            "utilisation": rate / self._peak_flops,
        }
        return {
            "time": datetime.now().astimezone().isoformat(timespec="milliseconds"),
            **{name: value if math.isfinite(value) else None for name, value in measured.items()},
            "ranks": len(readings),
            "slowest_rank": rank,
            "slowest_delay_s": delay,
        }
