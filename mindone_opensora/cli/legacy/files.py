"""Tells the three formats of config apart, and brings the two older ones under today's names."""

import ast
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

from mindone_opensora.base.errors import UserError
from mindone_opensora.cli.legacy.rules import Table
from mindone_opensora.cli.legacy.tables import VAE
from mindone_opensora.cli.legacy.tables.common import BUCKET_RULES, LAUNCH_OPTIONS
from mindone_opensora.cli.legacy.tables.inference import INFERENCE
from mindone_opensora.cli.legacy.tables.train import TRAIN
from mindone_opensora.cli.legacy.tables.train_vae import TRAIN_VAE
from mindone_opensora.cli.legacy.tables.upstream import GROUPS, UPSTREAM_SAMPLE, UPSTREAM_TRAIN
from mindone_opensora.cli.legacy.translate import DEFAULTS, known_options, translate
from mindone_opensora.config.load import Layer, read_layers
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.config.section import Section

log = logging.getLogger(__name__)

VAE_FAMILY = Layer(DEFAULTS, {"family": VAE})
_WITHOUT_SCRIPT = {
    "add_datetime": "only the old scripts make a start-time folder, so results go into output_path itself",
    "log_level": "only the old scripts read log_level",
    "must_resume": "resume True becomes auto, which starts afresh if output_path holds no run",
}


def is_python(layer: Layer) -> bool:
    return layer.origin.lower().endswith(".py")


def is_marked(layer: Layer) -> bool:
    """As today's format. A section is a mapping, unlike the old `sampling: rflow`."""
    sections = {option.section for schema in (TrainConfig, SampleConfig) for option in known_options(schema).values()}
    return any(
        name in ("config_version", "family") or (name in sections and isinstance(value, dict))
        for name, value in layer.settings.items()
    )


def is_old(layer: Layer, table: Table, schema: type[Section], if_either: bool) -> bool:
    """Whether it is a flat file of the old port. `if_either` answers for one whose every name exists in both."""
    if is_python(layer) or is_marked(layer):
        return False
    options = known_options(schema)
    if any(name in table and name not in options for name in layer.settings):
        return True
    return if_either and not any(name in options and name not in table for name in layer.settings)


def _dotted(name: str, value: object) -> dict[str, object]:
    if name not in GROUPS or not isinstance(value, dict):
        return {name: value}
    return {inner: each for key, part in value.items() for inner, each in _dotted(f"{name}.{key}", part).items()}


def _from_python(layer: Layer, schema: type[Section]) -> list[Layer]:
    if schema not in (TrainConfig, SampleConfig):
        raise UserError(f"{layer.origin} is a Python config, which only training and sampling read.", "Use flags.")
    table = UPSTREAM_TRAIN if schema is TrainConfig else UPSTREAM_SAMPLE
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about odd escapes
        nodes = ast.walk(ast.parse(Path(layer.origin).read_bytes()))
    used_later = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    settings = {}
    for name, value in layer.settings.items():
        if name in GROUPS or name in table or name not in used_later:  # the others are the file's own variables
            settings.update(_dotted(name, value))
    return translate(table, [Layer(layer.origin, settings)], schema)


def _from_flat(layer: Layer, schema: type[Section]) -> list[Layer] | None:
    names = layer.settings.keys()
    trains_vae = names & (TRAIN_VAE.keys() - TRAIN.keys()) and "model_version" not in names
    table = INFERENCE if schema is SampleConfig else TRAIN_VAE if trains_vae else TRAIN
    if schema not in (TrainConfig, SampleConfig) or not is_old(layer, table, schema, if_either=False):
        return None
    base = [VAE_FAMILY] if table is TRAIN_VAE else []
    return [*base, *translate(table, [layer], schema, base)]


def modernised(layers: Sequence[Layer], schema: type[Section]) -> list[Layer]:
    """Only the most basic file can have an older format, since `base` marks today's."""
    if not layers:
        return []
    first, *rest = layers
    return [*(_from_python(first, schema) if is_python(first) else _from_flat(first, schema) or [first]), *rest]


def split_launch(layers: Sequence[Layer]) -> tuple[list[Layer], list[Layer]]:
    """The settings of the job, and those of the script that starts it."""
    return (
        [Layer(origin, {k: v for k, v in settings.items() if k not in LAUNCH_OPTIONS}) for origin, settings in layers],
        [Layer(origin, {k: v for k, v in settings.items() if k in LAUNCH_OPTIONS}) for origin, settings in layers],
    )


def read_any_layers(path: str | None, schema: type[Section]) -> list[Layer]:
    """For `mindone-opensora`. `TrainConfig` stands for all families."""
    read = read_layers(path)
    layers = modernised(read, schema)
    if layers == read:
        return layers
    layers, launch = split_launch(layers)
    if schema is TrainConfig:  # the published stages are such files
        layers = [Layer(DEFAULTS, BUCKET_RULES), *layers]
    for origin, settings in launch:
        for name in (name for name, value in settings.items() if value):
            log.info("%s: %s.", origin, _WITHOUT_SCRIPT[name])
    return layers
