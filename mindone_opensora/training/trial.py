"""Finds out at a run's start, and not days into it, that a bucket does not fit the card."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from mindone_opensora.backend import device
from mindone_opensora.base.errors import UserError, is_out_of_memory
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.distillation import MAX_CRITIC_UPDATES
from mindone_opensora.data.loader import LoadedBatch
from mindone_opensora.training.objectives.objective import Objective
from mindone_opensora.training.step import TrainStep

log = logging.getLogger(__name__)


@contextmanager
def naming_the_bucket(batch: LoadedBatch) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        frames, height, width = batch.micro.bucket
        raise UserError(
            f"Out of memory on a batch of {len(batch.clips)} in the bucket {frames}x{height}x{width}.",
            "Lower that bucket's batch size, or set use_recompute full, a higher zero_stage, offload_optimizer, "
            "more sequence_parallel_shards, a lower vae_micro_batch_size or a higher max_device_memory.",
        ) from error


def try_shape(
    objective: Objective, steps: dict[str, TrainStep], shape: BatchShape, batches: int, last_step: int
) -> None:
    """Compute the gradients of blank clips, with the encoders that the run will use, and forget them."""
    log.info("Trying the costliest batch, %d clips of %dx%dx%d", *shape)
    batch = objective.costliest_batch(shape)
    with naming_the_bucket(batch):
        inputs = objective.prepare(batch, np.random.default_rng(0))
        # Networks may take turns, and some start late. Of those that share one, the first stands for all.
        numbers = [*range(last_step, 0, -1)[:MAX_CRITIC_UPDATES], *range(1, last_step + 1)[:MAX_CRITIC_UPDATES]]
        for step in {id(step.trained.network): step for step in reversed(steps.values())}.values():
            if due := next(filter(step.trained.is_due, numbers), None):
                for _ in range(min(batches, 2)):
                    step.accumulate(step.trained.inputs_for(due, inputs))
                step.forget_gradients()
    log.info("It took %.1f GiB of the card", device.peak_memory() / 2**30)
