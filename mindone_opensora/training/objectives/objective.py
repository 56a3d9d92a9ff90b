"""All that the training loop knows of a model family."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from mindspore import nn

from mindone_opensora.backend.graph import Batch, Field
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.data.cache import Cache
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.loader import LoadedBatch
from mindone_opensora.media.excerpt import ClipFile
from mindone_opensora.parallel.topology import Group
from mindone_opensora.planning.memory import MemoryModel
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.store import Weights

# Each clip's scores, from a held-out batch, the number of its first clip, and a folder for videos (None writes none).
Scorer = Callable[[LoadedBatch, int, Path | None], list[dict[str, float]]]


def _every_update(step: int) -> Batch | None:
    return {}


class Objective(NamedTuple):
    loss: nn.Cell  # construct(*inputs) gives the loss, and a vector of details
    inputs: tuple[Field, ...]
    network: nn.Cell  # its parameters are not loaded yet; `units()` lists its units of recomputation
    start: Weights  # the initial values of those parameters
    config: Fields  # the network's config.json
    details: tuple[str, ...] = ()  # names under which the vector's first entries are logged
    # For an update, counted from 1: None if this objective rests, else inputs that replace those of `prepare`.
    inputs_for_step: Callable[[int], Batch | None] = _every_update
    averaged: bool = True  # whether use_ema applies to it
    score: Scorer | None = None
    base: Weights | None = None  # if `network` is a LoRA's adapters, the values of `network.base`


class Recipe(Protocol):
    @property
    def cache(self) -> Cache | None: ...

    @property
    def start_files(self) -> Sequence[ClipFile] | None:
        """For each clip, a file whose first frame the loader is to decode as well."""

    @property
    def has_previews(self) -> bool: ...

    def check_settings(self, dataset: Dataset, shapes: Sequence[BatchShape]) -> None:
        """Refuse all that can be refused before a cache is filled."""

    def check_inputs(self, dataset: Dataset) -> None:
        """Refuse a missing encoder or a stale cache before anything is allocated."""

    def build(self, shapes: Sequence[BatchShape], dynamic: bool, sequence: Group) -> dict[str, Objective]:
        """Build the objectives. `shapes` begins with the run's most typical bucket.

        Each objective has an optimizer of its own. The first one's network is what the run produces.
        """

    def memory(self, shapes: Sequence[BatchShape]) -> MemoryModel: ...

    def prepare(self, batch: LoadedBatch, rng: np.random.Generator) -> Batch:
        """Encode a batch and make every random draw, since graphs make none."""

    def validation_inputs(self, batch: LoadedBatch, rng: np.random.Generator, levels: int) -> list[Batch]:
        """Return inputs of the first objective whose mean loss is comparable from one validation to the next."""

    def write_previews(self, folder: Path, write: bool) -> None:
        """Sample the previews. Every rank calls this, since sharded weights need them all; one is told to write."""

    def record(self) -> Fields:
        """Return what a checkpoint must remember, besides the weights, to be sampled from."""
