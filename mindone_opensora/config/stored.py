"""Keeps a stored run under the rules that it began with, whatever the defaults have become."""

from typing import Any, TypeVar

from mindone_opensora.config.datasets import DatasetOptions
from mindone_opensora.config.load import (
    Layer,
    flat_settings,
    options_of,
    resolve,
    resolve_training,
)
from mindone_opensora.config.schema import TrainConfig

Config = TypeVar("Config", bound=TrainConfig)

# What a run did whose config lacks the option.
_BEFORE_IT_EXISTED = {
    "ema_warmup": False,
    "keep_words": False,
    "class_dropout_prob": 0.0,
    "small_clips": "drop",
    "data_rules": 1,
    "max_lost_share": 1.0,
}
_NO_LORAS: dict[str, list] = {"base_lora_path": [], "base_lora_strength": [], "initial_lora_path": []}
# Their defaults have differed between releases.
_KEPT = (*_BEFORE_IT_EXISTED, "short_clips", "transform_name", "target_fps", "views_per_clip", "invert_image_scale")


def stored_options(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the options of a checkpoint's config by name, with those that came into being later."""
    sections = (part for part in settings.values() if isinstance(part, dict))
    own = {name: value for part in sections for name, value in part.items()}
    choices = {name: settings[name] for name in ("family", "objective") if name in settings}
    return DatasetOptions().model_dump(mode="json") | _NO_LORAS | _BEFORE_IT_EXISTED | choices | own


def as_it_began(config: Config, settings: dict[str, Any]) -> Config:
    """Put the stored run's values in place of today's defaults. What the user has set stays."""
    options, before = options_of(type(config)), stored_options(settings)
    if before["family"] != config.family:
        return config
    given = flat_settings(config, exclude_unset=True)
    kept = {name: before[name] for name in _KEPT if name in options and name in before and name not in given}
    return resolve(type(config), [Layer("The run that is resumed", kept), Layer("The settings", given)])


def stored_config(origin: str, settings: dict[str, Any]) -> TrainConfig:
    """Return the config under which a checkpoint was written."""
    return as_it_began(resolve_training([Layer(origin, settings)]), settings)
