"""All that the training loop knows of a model and of what is minimised."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from mindspore import nn

from mindone_opensora.backend.graph import Batch, Field
from mindone_opensora.base.registry import OBJECTIVES
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.data.batching import MicroBatch
from mindone_opensora.data.cache import Cache
from mindone_opensora.data.cache.tables import training_set
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.loader import BatchSource, LoadedBatch, Loader
from mindone_opensora.layers.parameter import ParameterSet, Trainable
from mindone_opensora.parallel.topology import Group
from mindone_opensora.planning.card_model import CardModel
from mindone_opensora.planning.memory import MemoryModel
from mindone_opensora.planning.seconds import DenoiserTime
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.store import Weights

# Each clip's scores, from a held-out batch, the number of its first clip, and a folder for videos (None writes none).
Scorer = Callable[[LoadedBatch, int, Path | None], list[dict[str, float]]]
_Value = TypeVar("_Value")


def _always(update: int) -> bool:
    return True


def _as_prepared(update: int, prepared: Batch) -> Batch:
    return prepared


def _same(value: _Value) -> _Value:
    return value


def with_prefix(prefix: str, inputs: Batch) -> Batch:
    """Name inputs so that they can travel in a batch beside those whose place they will take."""
    return {prefix + name: values for name, values in inputs.items()}


def under(prefix: str, batch: Batch) -> Batch:
    return batch | {name.removeprefix(prefix): values for name, values in batch.items() if name.startswith(prefix)}


class Trained(NamedTuple):
    """A network with its loss. It gets an optimizer of its own. Updates count from 1."""

    loss: nn.Cell  # construct(*inputs) gives the loss, and a vector of details
    inputs: tuple[Field, ...]
    network: Trainable  # its parameters are not loaded yet
    start: Weights  # the initial values of those parameters; any further tensors are saved with them as they are
    config: Fields  # the network's config.json
    details: tuple[str, ...] = ()  # names under which the vector's first entries are logged
    is_due: Callable[[int], bool] = _always
    # Called just before each of its passes, when the networks hold their present weights. It may run and switch them.
    inputs_for: Callable[[int, Batch], Batch] = _as_prepared
    optimizer: Fields | None = None  # options in which it differs from the config's, such as its rate
    averaged: bool = True  # whether use_ema applies to it
    score: Scorer | None = None
    # By name, what gives the inputs of a further pass from those of the first. Its loss is added to theirs.
    terms: Mapping[str, Callable[[Batch], Batch]] = {}
    # For experts, which take turns in one `network` and are all results of the run:
    base: Weights | None = None  # what the frozen network holds during its turns
    own_updates: Callable[[int], int] = _same  # how many of the run's first updates count for its learning rate
    held_out_inputs: Callable[[Batch], Batch] = _same
    serves: str | None = None  # the expert whose turns it shares, if it only helps to train that one

    @property
    def is_expert(self) -> bool:
        return bool(self.base) and not self.serves


def produced(trained: Mapping[str, Trained]) -> list[str]:
    """Name the networks that a run produces: its experts, or else the first."""
    return [name for place, (name, each) in enumerate(trained.items()) if not place or each.is_expert]


class Frozen(NamedTuple):
    """A network that is loaded and sharded, and never updated or saved."""

    network: ParameterSet
    weights: Weights


class Networks(NamedTuple):
    trained: Mapping[str, Trained]  # by the names that checkpoints hold; the first is what the run produces
    frozen: Sequence[Frozen] = ()


def blank_pixels(shape: BatchShape) -> np.ndarray:
    return np.zeros((*shape, 3), np.uint8)


class Objective(ABC):
    """A run calls the first five methods in their order, and then `build`: the cheap checks come first."""

    cache: Cache | None = None
    # Brings an expert into the network, by its name. Whoever holds the experts' weights sets it.
    bring_in: Callable[[str], None] | None = None

    def with_companions(self, dataset: Dataset, data: DataConfig) -> Dataset:
        """Add the files that are to be read with each clip."""
        return dataset

    @property
    def varies_shapes(self) -> bool:
        """Whether those files give the batches of one bucket different shapes."""
        return False

    @abstractmethod
    def check_settings(self, dataset: Dataset, shapes: Sequence[BatchShape]) -> None:
        """Refuse all that can be refused before a cache is filled."""

    def store(self, dataset: Dataset, world: Group) -> None:  # noqa: B027
        """Write this rank's share of what the run will read, such as a cache. It uses no collective."""

    def use_stored(self) -> None:  # noqa: B027
        """Called when all ranks have stored their shares."""

    @abstractmethod
    def check_inputs(self, dataset: Dataset) -> None:
        """Refuse a missing encoder or a stale cache before anything is allocated."""

    def open_loader(self, dataset: Dataset, data: DataConfig, seed: int) -> AbstractContextManager[BatchSource]:
        return Loader(dataset, data, seed, self.cache)

    @abstractmethod
    def build(self, shapes: Sequence[BatchShape], dynamic: bool, sequence: Group) -> Networks:
        """`shapes` begins with the run's most typical bucket."""

    @abstractmethod
    def prepare(self, batch: LoadedBatch, rng: np.random.Generator) -> Batch:
        """Encode a batch and make every random draw. It runs ahead of the updates, so it uses no trained network."""

    @property
    def prepares_on_the_host(self) -> bool:
        """Whether `prepare` uses NumPy alone, and so may run in a thread beside the step before."""
        return False

    def expect_held_out(self, captions: Sequence[str]) -> None:  # noqa: B027
        """Called before `build` with the captions of a run's held-out batches."""

    @abstractmethod
    def validation_inputs(self, batch: LoadedBatch, rng: np.random.Generator, levels: int) -> list[Batch]:
        """Return inputs of the first loss whose mean is comparable from one validation to the next."""

    @property
    def has_previews(self) -> bool:
        return False

    def write_previews(self, folder: Path, write: bool) -> None:  # noqa: B027
        """Sample the previews. Every rank calls this, since sharded weights need them all; one is told to write."""

    def record(self) -> Fields:
        """Return what a checkpoint must remember, besides the weights, to be sampled from."""
        return {}

    def start_record(self) -> Fields | None:
        """Return how `evaluate` finds the weights that a new run begins with."""
        return None

    @abstractmethod
    def memory(self, shapes: Sequence[BatchShape]) -> MemoryModel: ...

    def times(self, memory: MemoryModel, card: CardModel, dynamic: bool) -> DenoiserTime | None:
        return None

    def blank_batch(self, shape: BatchShape, with_vae: bool, tokens: int | None = None) -> LoadedBatch:
        """Return a batch without data, for the dry run and the benchmarks. Its captions have so many tokens."""
        micro, blank = MicroBatch(0, 0, shape[1:], tuple(range(shape.samples))), [""] * shape.samples
        return LoadedBatch(micro, micro.clips, blank, blank, np.full(shape.samples, 24.0), pixels=blank_pixels(shape))

    def costliest_batch(self, shape: BatchShape) -> LoadedBatch:
        """Return a blank batch that needs every encoder which the run will use."""
        return self.blank_batch(shape, with_vae=True)


def open_objective(config: TrainConfig, resumed: Fields | None = None) -> Objective:
    """`resumed` is the config.json of a checkpoint that will supply the weights."""
    opened: Objective = pkgutil.resolve_name(OBJECTIVES[config.objective].opener)(config, resumed)
    return opened


def open_training_set(config: TrainConfig) -> Dataset:
    own = OBJECTIVES[config.objective].training_set
    dataset: Dataset = pkgutil.resolve_name(own)(config) if own else training_set(config)
    return dataset
