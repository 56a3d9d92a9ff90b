"""How a family describes a full-size workload of `bench`, and a shipped config that needs no weights."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.load import Layer, read_layers, resolve, resolve_training, train_schema
from mindone_opensora.config.schema import TrainConfig


def sizes_only(name: str, **changes: object) -> TrainConfig:
    """Return a config with random weights of the released sizes, and cached latents."""
    layers = read_layers(name)
    offline = resolve_training(layers).offline_settings()
    return resolve(train_schema(layers), [*layers, Layer("bench", {**offline, "cache_folder": "unused", **changes})])


class Benchmark(NamedTuple):
    """One update of a shipped config, or with `sampling`, which holds options of `sample`, one video of its model."""

    config: str
    shape: BatchShape
    ranks: int = 1
    settings: Mapping[str, Any] = {}
    sampling: Mapping[str, Any] | None = None
