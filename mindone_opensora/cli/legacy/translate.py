"""Applies a table of rules to old settings."""

import typing
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.registry import FAMILIES
from mindone_opensora.cli.legacy.rules import Context, Settings, Table
from mindone_opensora.cli.legacy.tables import V1_2
from mindone_opensora.cli.legacy.tables.common import LAUNCH_OPTIONS
from mindone_opensora.config.aliases import option_hint
from mindone_opensora.config.load import COMMAND_LINE, Layer, Option, options_of, train_schema
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.config.section import Section

DEFAULTS = "The old defaults"
# Their rules decide the family, which all other rules may ask for.
_FAMILY_OPTIONS = ("model_version", "model.type")


def known_options(schema: type[Section]) -> dict[str, Option]:
    """`TrainConfig` stands for all families."""
    schemas = [family.options for family in FAMILIES.values()] if schema is TrainConfig else [schema]
    return {name: option for each in schemas for name, option in options_of(each).items()}


def chosen_schema(schema: type[Section], layers: Sequence[Layer]) -> type[Section]:
    return train_schema(list(layers)) if schema is TrainConfig else schema


def loosely_flat(layers: Sequence[Layer], schema: type[Section]) -> dict[str, Any]:
    """The options that layers of today's format set. `resolve` is what checks them."""
    sections = {option.section for option in known_options(schema).values()}
    flat: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.settings.items():
            flat.update(value if name in sections and isinstance(value, dict) else {name: value})
    return flat


@cache
def _reader(kind: Any) -> TypeAdapter:
    return TypeAdapter(kind, config=ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False))


def _typed(name: str, kind: Any, value: Any, origin: str) -> Any:
    if value is None or value == "":
        return None
    is_list = typing.get_origin(kind) is list
    try:
        if isinstance(value, bool) and kind in (int, float):  # pydantic would count True as 1
            return _reader(kind).validate_python(str(value))
        return _reader(kind).validate_python([value] if is_list and not isinstance(value, list | tuple) else value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise UserError(
            f"{origin}: {name} = {value!r:.80} is not valid: {reason[0].lower()}{reason[1:]}.", "See --help."
        ) from None


def _sort(table: Table, layers: Sequence[Layer], schema: type[Section]) -> tuple[Context, list[Layer]]:
    """The old options among these, and the options that only have today's names."""
    options = known_options(schema)
    values, origins, new = {}, {}, []
    for origin, settings in layers:
        for name, value in settings.items():
            if name in table:
                values[name], origins[name] = _typed(name, table[name].kind, value, origin), origin
            elif name in options:
                new.append(Layer(origin, {name: value}))
            else:
                hint = option_hint(str(name), [*table, *options]) or "See --help for the options."
                raise UserError(f"{origin}: the option '{name}' is unknown.", hint)
    return Context("", values, origins), new


def _check_model(table: Table, layers: Sequence[Layer]) -> None:
    """A model that is not supported has options of its own, which should not be blamed."""
    for name in filter(table.__contains__, _FAMILY_OPTIONS):
        for origin, settings in [layer for layer in layers if name in layer.settings][-1:]:
            _apply(table, Context(name, {name: _typed(name, str, settings[name], origin)}, {name: origin}))


def _apply(table: Table, old: Context) -> Settings:
    value, rule = old.values[old.name], table[old.name]
    return rule.convert(value, old) if value is not None or rule.clears else {}


def translate(
    table: Table, layers: Sequence[Layer], schema: type[Section], base: Sequence[Layer] = (), defaults: bool = True
) -> list[Layer]:
    """Old `layers` under today's names, to go on top of `base`, which has today's names already."""
    _check_model(table, layers)
    old, new = _sort(table, layers, schema)
    current = loosely_flat([*base, *new], schema)
    fallback = {name: rule.default for name, rule in table.items() if defaults and rule.default is not None}
    if "family" in current:
        fallback.pop("model_version", None)
    filled = {name: value for name, value in old.values.items() if value is not None or name not in fallback}
    old = replace(old, values=fallback | filled, current=current)
    named = [Layer(DEFAULTS, {"family": current.get("family", V1_2)})]
    for name in filter(old.values.__contains__, _FAMILY_OPTIONS):
        named.append(Layer(old.origins.get(name, DEFAULTS), _apply(table, replace(old, name=name))))
    old = replace(old, family=str(loosely_flat(named, schema)["family"]))
    options = options_of(chosen_schema(schema, [*base, *named, *new]))

    # The old scripts append no score unless they are given one.
    translated = [Layer(DEFAULTS, {"aes": None})] if defaults and "aes" in options.keys() - current.keys() else []
    for name in filter(old.values.__contains__, table):
        own = replace(old, name=name)
        settings = dict(_apply(table, own))
        if old.values[name] is None and name in options and not defaults:
            settings[name] = None  # takes back what the file says
        if name in _FAMILY_OPTIONS and "family" not in options:
            settings.pop("family", None)
        for target, value in list(settings.items()):
            if target not in options and target not in LAUNCH_OPTIONS:
                own.say(f"is not needed: it does not apply to {old.family}")
                del settings[target]
            elif value is None and target in options:
                field = options[target].field
                settings[target] = None if type(None) in typing.get_args(field.annotation) else field.default
        origin = old.origins.get(name, DEFAULTS)
        translated.append(Layer(origin if set(settings) <= {name} else f"{origin} (from {name})", settings))
    # A rule's default must not undo what another rule made of a value that the user gave.
    translated.sort(key=lambda layer: not layer.origin.startswith(DEFAULTS))
    by_flags = {name for layer in translated if layer.origin.startswith(COMMAND_LINE) for name in layer.settings}
    return [*translated, *(each for each in new if each.origin == COMMAND_LINE or by_flags.isdisjoint(each.settings))]


def with_launch_flags(
    table: Table, foreign: Settings, flags: Settings, layers: Sequence[Layer], schema: type[Section]
) -> dict[str, Any]:
    """Add to our own `flags` what another trainer's say. Two that give one option different values are refused."""
    values = {name: _typed(name, table[name].kind, value, COMMAND_LINE) for name, value in foreign.items()}
    current, options = loosely_flat([*layers, Layer(COMMAND_LINE, flags)], schema), options_of(schema)
    old = Context("", values, dict.fromkeys(values, COMMAND_LINE), current)
    merged, setters = dict(flags), {name: name for name in flags}
    for name in values:
        own = replace(old, name=name)
        for target, value in _apply(table, own).items():
            if target not in options:
                raise own.refusal(f"it stands for {target}, which this family lacks", "Leave it out.")
            if str(merged.setdefault(target, value)) != str(value):
                raise own.refusal(f"--{setters[target]} sets {target} to {merged[target]!r}", "Keep one of them.")
            setters.setdefault(target, name)
    return merged
