"""The loss on held-out clips, at fixed noise and noise levels; and their scores, if the objective has any."""

from collections import defaultdict
from collections.abc import Generator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from mindone_opensora.backend.graph import Batch
from mindone_opensora.base.files import value_digest
from mindone_opensora.base.rng import generator
from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.schema import ValidationConfig
from mindone_opensora.data.batching import Batcher, Cursor
from mindone_opensora.data.cache import without_stores
from mindone_opensora.data.inspection import CaptionFault, load_dataset
from mindone_opensora.data.loader import LoadedBatch, Loader
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.topology import Topology
from mindone_opensora.training.agreement import failing_together, load_in_agreement
from mindone_opensora.training.objectives.objective import Objective
from mindone_opensora.training.step import TrainStep

# Of the options of a dataset, those that say how its clips are cut.
_CUTTING = (
    *("num_frames", "batch_size", "target_fps", "frame_stride", "transform_name", "small_clips", "short_clips"),
    *("target_frames", "max_frames", "frame_extraction", "window_step", "window_count"),
    *("aspect_ratios", "frame_buckets", "enlarge_clips"),
)
_OF_CAPTIONS = ("trigger_word", "caption_prefix", "caption_extension", "caption_separator", "keep_uncaptioned")
_OF_TRAINING_ALONE = (
    *("num_repeats", "loss_weight", "preservation_weight", "tag_shuffles", "keep_tags", "loss_mask_folder", "media"),
)


def held_out_data(held_out: ValidationConfig, data: DataConfig) -> DataConfig:
    """An option val_x replaces the data option x. The clips are cut in each of the ways that the run's datasets are."""
    own = {name: value for name, _ in data if (value := getattr(held_out, f"val_{name}", None))}
    own |= {"video_folder": held_out.val_video_folder, "drop_remainder": False, "random_stride": False}
    own |= dict.fromkeys(data.list_options) | {"max_lost_share": 1.0}  # which is a share of the training set
    own |= {name: type(data).model_fields[name].default for name in _OF_TRAINING_ALONE}
    subjects = [each for each in data.each_dataset() if not each.is_regularisation]
    for name in _OF_CAPTIONS:
        if len(values := {getattr(each, name) for each in subjects}) == 1:
            own[name] = values.pop()
    ways: list[dict[str, Any]] = []
    for entry in (entry for entry in data.datasets if not entry.get("is_regularisation")):
        way = {
            name: value for name, value in entry.items() if name in (*_CUTTING, *data.size_options) and name not in own
        }
        ways += [way] * (way not in ways)
    if data.datasets:
        own |= {"csv_path": None, "datasets": [way | {"csv_path": held_out.val_csv_path} for way in ways or [{}]]}
    return without_stores(data.model_copy(update=own))


class Validation:
    """Its batches and noise depend on the seed alone, and it changes no state of the run."""

    def __init__(
        self,
        held_out: ValidationConfig,
        data: DataConfig,
        seed: int,
        needs_captions: bool,
        caption_fault: CaptionFault | None = None,
    ) -> None:
        self.data = held_out_data(held_out, data)
        self.table = held_out.val_csv_path
        self.seed, self.levels = seed, held_out.num_eval_timesteps
        self.dataset = load_dataset(self.data, need_captions=needs_captions, caption_fault=caption_fault)
        batcher = Batcher(self.dataset, self.data, self.seed, 1)
        count = min(held_out.val_batches, batcher.updates_in_epoch(0))
        self.batches = [update.micro_batches[0] for update in islice(batcher.updates(Cursor()), count)]

    @property
    def digest(self) -> str:
        """Two validations' results can be compared if this is the same."""
        batches = repr(self.batches).replace(", starts=()", "")  # as a stored best.json has them
        return value_digest([self.dataset.portable_digest, self.seed, self.levels, batches])

    def captions(self) -> list[str]:
        return [caption for micro in self.batches for clip in micro.clips for caption in self.dataset.captions_of(clip)]

    def _places(self, topology: Topology) -> range:
        """Sharded weights need every rank in every forward pass, so a rank without a batch repeats one, uncounted."""
        replicas = topology.replicas
        return range(topology.replica, -(-len(self.batches) // replicas) * replicas, replicas)

    def own_batches(self, topology: Topology) -> Generator[tuple[int, LoadedBatch], None, None]:
        places = self._places(topology)
        with Loader(self.dataset, self.data, self.seed) as loader:
            planned = (self.batches[place % len(self.batches)] for place in places)
            yield from zip(places, load_in_agreement(loader, planned, Exchange(topology.sequence)), strict=True)

    def inputs(self, objective: Objective, place: int, batch: LoadedBatch) -> list[Batch]:
        """Return the batch at each noise level, from data to noise."""
        return objective.validation_inputs(batch, generator(self.seed, "validation", place), self.levels)

    def _scores(self, step: TrainStep, place: int, batch: LoadedBatch, folder: Path) -> list[dict[str, float]]:
        first = sum(len(earlier.clips) for earlier in self.batches[:place])
        return step.score(batch, first, folder if place < len(self.batches) else None)

    def run(
        self,
        objective: Objective,
        step: TrainStep,
        topology: Topology,
        exchange: Exchange,
        folder: Path,
        agreeing: Exchange,
    ) -> dict[str, float]:
        """Return means over the clips, for the weights that the network holds. Videos go into `folder`.

        The ranks of `agreeing` learn of a pass that fails on one of them.
        """
        sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        with closing(self.own_batches(topology)) as batches:
            for _ in self._places(topology):
                with failing_together(exchange):
                    place, batch = next(batches)
                with failing_together(agreeing):
                    clips = []
                    if inputs := self.inputs(objective, place, batch):
                        clips = [{"loss": float(np.mean([step.evaluate(one) for one in inputs]))}] * len(batch.clips)
                    clips += self._scores(step, place, batch, folder)
                for name, value in (pair for clip in clips for pair in clip.items()):
                    sums[name] += (value, 1) if place < len(self.batches) else 0
        totals = exchange.numbers(np.concatenate(list(sums.values()))).sum(0).reshape(-1, 2)
        return {name: float(total / clips) for name, (total, clips) in zip(sums, totals, strict=True)}
