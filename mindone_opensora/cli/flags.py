"""Turns a config's options into flags, so that each is declared once."""

import argparse
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn

from mindone_opensora.base.errors import UserError, suggest
from mindone_opensora.cli.legacy.files import read_any_layers
from mindone_opensora.config.load import COMMAND_LINE, Config, Layer, options_of, resolve
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.config.section import Section
from mindone_opensora.config.yaml_file import parse_yaml
from mindone_opensora.families.registry import DEFAULT_FAMILY

_CONFIG_HELP = f"A YAML or Python file, or a name such as {DEFAULT_FAMILY}/tiny; flags override it."


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str = "", add_help: bool = True) -> None:
        super().__init__(f"mindone-opensora {command}", description=description, add_help=add_help, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}.", f"See {self.prog} --help.")

    def parse(self, arguments: Sequence[str]) -> dict[str, Any]:
        values, unknown = self.parse_known_args(arguments)
        if unknown:
            word = unknown[0].partition("=")[0]
            known = [flag for action in self._actions for flag in action.option_strings]
            kind = "option" if word.startswith("-") else "argument"
            raise UserError(f"The {kind} '{word}' is unknown.", suggest(word, known) or f"See {self.prog} --help.")
        return vars(values)


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    if typing.get_origin(annotation) is typing.Annotated:
        return _alternatives(typing.get_args(annotation)[0])
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return tuple(kind for part in typing.get_args(annotation) for kind in _alternatives(part))
    return (annotation,)


def add_option(group: Any, name: str, annotation: Any, text: str) -> None:
    kind = _alternatives(annotation)[0]
    origin = typing.get_origin(kind)
    shape: dict[str, Any] = {"metavar": "VALUE"}
    if kind is bool:
        shape = {"nargs": "?", "const": "True", "metavar": "True|False"}
    elif origin in (list, tuple):
        shape["nargs"] = "+"
    elif origin is Literal:
        shape["metavar"] = "|".join(map(str, typing.get_args(kind)))
    elif origin is dict:
        shape["metavar"] = "YAML"
    group.add_argument(f"--{name}", default=argparse.SUPPRESS, help=text.replace("%", "%%"), **shape)


def flag_value(name: str, annotation: Any, given: Any) -> Any:
    """Scalars stay text, for pydantic to convert by the option's own type."""
    kinds = _alternatives(annotation)
    if type(None) in kinds and given in ("None", "null", ["None"], ["null"]):
        return None
    return parse_yaml(given, f"--{name}") if typing.get_origin(kinds[0]) is dict else given


def add_options(parser: Parser, schema: type[Section]) -> None:
    groups: dict[str | None, Any] = {None: parser}
    for name, option in options_of(schema).items():
        if option.section not in groups:
            groups[option.section] = parser.add_argument_group(option.section)
        default = option.field.default
        text = f"{option.field.description}" + ("" if default in (None, [], {}) else f" [{default}]")
        shown = argparse.SUPPRESS if name in schema.unused else text
        add_option(groups[option.section], name, option.field.annotation, shown)


def parse_config(
    parser: Parser, arguments: Sequence[str], choose_schema: Callable[[list[Layer]], type[Config]]
) -> tuple[Config, dict[str, Any]]:
    """The config from -c and the flags, and the values of the parser's other arguments."""
    first = Parser("", add_help=False)
    for each in (first, parser):
        each.add_argument("-c", "--config", metavar="CONFIG", help=_CONFIG_HELP)
    first.add_argument("--family", default=argparse.SUPPRESS)
    early = vars(first.parse_known_args(arguments)[0])
    usual = choose_schema([])
    layers = read_any_layers(early.pop("config"), TrainConfig if issubclass(usual, TrainConfig) else usual)
    schema = choose_schema([*layers, Layer(COMMAND_LINE, early)])
    parser.usage = parser.format_usage().removeprefix("usage: ").rstrip() + " [--OPTION VALUE ...]"
    add_options(parser, schema)
    values, options = parser.parse(arguments), options_of(schema)
    given = [name for name in options if name in values]
    flags = {name: flag_value(name, options[name].field.annotation, values.pop(name)) for name in given}
    return resolve(schema, [*layers, Layer(COMMAND_LINE, flags)]), values
