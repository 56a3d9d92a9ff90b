"""A model's settings from the file given to `convert --config`."""

import logging
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.base.files import read_json
from mindone_opensora.config.python_file import read_python_config
from mindone_opensora.config.yaml_file import read_yaml
from mindone_opensora.weights.identify import format_of, named_class
from mindone_opensora.weights.store import Weights

log = logging.getLogger(__name__)


def read_overrides(path: Path, weights: Weights) -> dict[str, Any]:
    """Read a config.json, a mapping of a few fields, or the model's section of a YAML or Python config."""
    settings = _read_mapping(path)
    if path.suffix == ".json" and named_class(settings):
        return settings
    stored_as = format_of(weights, settings)
    for section in ("config", stored_as.config_section):
        if isinstance(settings.get(section), dict):
            settings = settings[section]
    overrides = _known_fields(settings, stored_as.released, stored_as.may_be_none, path)
    if not overrides:
        raise UserError(
            f"{path} has no setting of {stored_as.name}.", f"Its settings are {', '.join(stored_as.released)}."
        )
    return overrides | {"architectures": [stored_as.name]}


def _read_mapping(path: Path) -> dict[str, Any]:
    if path.suffix == ".py":
        return read_python_config(path)
    return read_json(path) if path.suffix == ".json" else read_yaml(path)


def _known_fields(
    settings: Mapping[Any, Any], released: Mapping[str, Any], may_be_none: tuple[str, ...], path: Path
) -> dict[str, Any]:
    """A training config has many other fields, so only the near misses among them are errors."""
    known: dict[str, Any] = {}
    unset = [field for field in released if field not in settings]
    for field, value in settings.items():
        if field not in released:
            alike = [name for name in unset if name[0] == str(field)[:1]]  # batch_size is no slip for patch_size
            if meant := get_close_matches(str(field), alike, n=1, cutoff=0.85):
                raise UserError(f"{path} has the unknown field '{field}'.", f"Did you mean '{meant[0]}'?")
            continue
        if isinstance(released[field], dict) and isinstance(value, dict):
            value = _known_fields(value, released[field], may_be_none, path)
        if value is not None or field in may_be_none:  # a training config leaves the other fields open with None
            known[field] = value
    if others := [str(field) for field in settings if field not in released and field != "architectures"]:
        log.info("These fields of %s do not describe the network and are not used: %s", path, listing(others))
    return known
