"""The loss on held-out clips, at fixed noise and noise levels."""

from itertools import islice

import numpy as np

from mindone_opensora.base.rng import generator
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.data.dataset import load_dataset
from mindone_opensora.data.loader import Loader
from mindone_opensora.data.plan import Cursor, Planner
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.topology import Topology
from mindone_opensora.recipes.protocol import Recipe
from mindone_opensora.training.step import TrainStep


class Validation:
    """Its batches and noise depend on the seed alone, and it changes no state of the run."""

    def __init__(self, config: TrainConfig, needs_captions: bool) -> None:
        held_out = config.validation
        own = {"csv_path": held_out.val_csv_path, "video_folder": held_out.val_video_folder, "drop_remainder": False}
        uncached = dict.fromkeys(("cache_folder", "text_embed_folder", "vae_latent_folder"))
        self.data = config.data.model_copy(update={**own, **uncached})
        self.seed, self.levels = config.run.seed, held_out.num_eval_timesteps
        self.dataset = load_dataset(self.data, need_captions=needs_captions)
        planner = Planner(self.dataset, self.data, self.seed, 1)
        count = min(held_out.val_batches, planner.updates_in_epoch(0))
        self.batches = [update.micro_batches[0] for update in islice(planner.updates(Cursor()), count)]

    def run(self, recipe: Recipe, step: TrainStep, topology: Topology, exchange: Exchange) -> float:
        # Sharded weights need every rank in every forward pass, so a rank without a batch repeats one, uncounted.
        places = range(
            topology.replica, -(-len(self.batches) // topology.replicas) * topology.replicas, topology.replicas
        )
        total = samples = 0.0
        with Loader(self.dataset, self.data, self.seed) as loader:
            batches = loader.load(self.batches[place % len(self.batches)] for place in places)
            for place, batch in zip(places, batches, strict=True):
                inputs = recipe.validation_inputs(batch, generator(self.seed, "validation", place), self.levels)
                loss = float(np.mean([step.evaluate(one) for one in inputs]))
                if place < len(self.batches):
                    total, samples = total + loss * len(batch.clips), samples + len(batch.clips)
        sums = exchange.numbers([total, samples]).sum(0)
        return float(sums[0] / sums[1])
