"""Finds which network some weights belong to, and its complete config."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.base.files import read_json
from mindone_opensora.base.registry import FAMILIES
from mindone_opensora.config.python_file import read_python_config
from mindone_opensora.config.yaml_file import read_yaml
from mindone_opensora.weights.formats import Fields, Format, Shapes, merged, under
from mindone_opensora.weights.spatial_vae import SpatialVaeFormat
from mindone_opensora.weights.store import Weights
from mindone_opensora.weights.t5 import T5Format

log = logging.getLogger(__name__)

_LISTED = 20


@cache
def known_formats() -> dict[str, Format]:
    """The shared formats come last, since many video VAEs also have the per-frame VAE's names."""
    own = [each for family in FAMILIES.values() for each in family.formats]
    return {each.name: each for each in (*own, SpatialVaeFormat(), T5Format())}


def recognise(names: Collection[str]) -> Format | None:
    return next((each for each in known_formats().values() if each.recognises(names)), None)


def named_class(config: Mapping[str, Any]) -> str | None:
    """Return the class that a config of transformers or diffusers names."""
    match config:
        case {"architectures": [str(name), *_]} | {"_class_name": str(name)} | {"model_type": str(name)} if name:
            return name
    return None


def format_of(weights: Weights, overrides: Mapping[str, Any] | None = None) -> Format:
    """Go by the class that a config names, and otherwise by the tensors' names."""
    supported = f"Supported: {', '.join(known_formats())}."
    if name := named_class(overrides or {}) or named_class(weights.config):
        for each in known_formats().values():
            if name in (each.name, *each.aliases):
                return each
        raise UserError(f"{weights.origin} holds a {name} model, which is not supported.", supported)
    if found := recognise(weights.shapes):
        return found
    raise UserError(
        f"{weights.origin} is not a known model; its tensors are {listing(list(weights.shapes), 5)}.",
        _prefix_advice(weights.shapes, lambda shapes: bool(recognise(shapes))) or f"It may be truncated. {supported}",
    )


def identify(weights: Weights, overrides: Mapping[str, Any] | None = None) -> tuple[str, Fields]:
    """Return the class, and its config from `overrides`, config.json, the shapes and the released values, in turn."""
    found = format_of(weights, overrides)
    config = found.complete_config(weights, merged(weights.config, overrides or {}))
    return found.name, config | {"architectures": [found.name]}


def _prefix_advice(shapes: Shapes, is_known: Callable[[Shapes], bool]) -> str:
    """Return a sentence about a prefix on every name, if the names are known without it."""
    prefix = ""
    for part in next(iter(shapes), "").split(".")[:-1][:4]:
        prefix += f"{part}."
        if not all(name.startswith(prefix) for name in shapes):
            break
        if is_known(under(prefix, shapes)):
            return f"Every name starts with '{prefix}': save the weights without that prefix."
    return ""


def check_tensors(weights: Weights, expected: Mapping[str, Sequence[int]], optional: Collection[str] = ()) -> None:
    """Raise one error that lists every kind of difference. An `optional` tensor may be absent from either side."""
    found = weights.shapes
    differences = {
        "Missing": [name for name in expected if name not in found and name not in optional],
        "Extra": [name for name in found if name not in expected and name not in optional],
        "Misshapen": [
            f"{name} is {tuple(found[name])} instead of {tuple(shape)}"
            for name, shape in expected.items()
            if name in found and tuple(found[name]) != tuple(shape)
        ],
    }
    lines = [f"{label} ({len(names)}): {listing(names, _LISTED)}." for label, names in differences.items() if names]
    if not lines:
        return
    stored_as = recognise(found)
    if stored_as and stored_as.why_partial(found):
        remedy = stored_as.why_partial(found)
    elif differences["Missing"]:
        remedy = _prefix_advice(found, lambda shapes: any(name in expected for name in shapes))
        remedy = remedy or "The file may be truncated, or its config may describe another model."
    else:
        remedy = "Check that the weights and the config belong together."
    raise UserError("\n  ".join([f"The tensors of {weights.origin} do not match the model.", *lines]), remedy)


def read_overrides(path: Path, weights: Weights) -> dict[str, Any]:
    """Read the file of `convert --config`: a config.json, a few fields, or the model's section of a config."""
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
