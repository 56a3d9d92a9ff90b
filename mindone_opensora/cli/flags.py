"""Turns a config's options into flags, so that each is declared once."""

import argparse
import logging
import os
import types
import typing
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, NoReturn

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.registry import DEFAULTS
from mindone_opensora.cli.legacy.files import read_any_layers
from mindone_opensora.cli.legacy.tables.lora_trainers import BASE_CONFIG, LAUNCH_FLAGS, NAME_THE_MODEL
from mindone_opensora.cli.legacy.translate import with_launch_flags
from mindone_opensora.cli.usual import USUAL
from mindone_opensora.config.aliases import ALIASES, SIDES, option_hint, option_named
from mindone_opensora.config.load import COMMAND_LINE, Config, Layer, options_of, resolve, takes_sides
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.config.section import Section, spelt_as
from mindone_opensora.config.yaml_file import parse_yaml

log = logging.getLogger(__name__)

Complete = Callable[[list[Layer]], list[Layer]]
_CONFIG_HELP = f"A YAML or Python file, or a name such as {DEFAULTS['family']}/tiny; flags override it."
_REMEDIES = {
    "csv_path": "Put a pattern of shards in quotes, list the tables in a --dataset_config, or name a folder that holds "
    "all the clips.",
    "config": "Keep one. A config can name another as its `base`.",
}


class _Store(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        if flag:
            parser.note(self.dest, flag, values)
        setattr(namespace, self.dest, values)


class Parser(argparse.ArgumentParser):
    """A repeated flag adds to a list of texts. Any other is refused, since one of its values would be lost."""

    takes_the_last = False  # as the old scripts do, whose launchers rely on it
    shown: Sequence[str] | None = None  # the options of a config that the help lists, if not all

    def __init__(self, command: str, description: str = "", add_help: bool = True) -> None:
        super().__init__(f"mindone-opensora {command}", description=description, add_help=add_help, allow_abbrev=False)
        self.register("action", None, _Store)
        self._given: dict[str, tuple[str, Any]] = {}

    def note(self, name: str, flag: str, value: Any) -> None:
        earlier_flag, earlier = self._given.get(name, (flag, value))
        self._given[name] = flag, value
        if earlier == value:
            return
        is_one_flag = earlier_flag == flag or not earlier_flag.startswith("--")
        subject = f"{flag} is" if is_one_flag else f"{earlier_flag} and {flag} are one option, which is"
        problem = f"{subject} given twice, as {earlier!r:.200} and as {value!r:.200}."
        if not self.takes_the_last:
            raise UserError(problem, _REMEDIES.get(name, "Keep one."))
        log.warning("%s The last one counts.", problem)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}.", f"See {self.prog} --help.")

    def _get_value(self, action: argparse.Action, arg_string: str) -> Any:
        return spelt_as(super()._get_value(action, arg_string), action.choices or ())

    def parse(self, arguments: Sequence[str]) -> dict[str, Any]:
        values, unknown = self.parse_known_args(arguments)
        if unknown:
            word = unknown[0].partition("=")[0]
            known = [flag for action in self._actions for flag in action.option_strings]
            kind = "option" if word.startswith("-") else "argument"
            hint = option_hint(word, known) if kind == "option" else ""
            raise UserError(f"The {kind} '{word}' is unknown.", hint or f"See {self.prog} --help.")
        return vars(values)


class CommandParser(Parser):
    """Its `--help` shows the usual options and an example, and its `--help-all` every option."""

    def __init__(self, command: str, description: str, arguments: Sequence[str]) -> None:
        super().__init__(command, description)
        self.add_argument("--help-all", "--help_all", action="help", help="Show every option.")
        self.formatter_class = partial(argparse.RawDescriptionHelpFormatter, max_help_position=36, width=120)
        self.epilog = f"example:\n  {self.prog} {USUAL[command].example}"
        if USUAL[command].options and not {"--help-all", "--help_all"} & set(arguments):
            self.shown = USUAL[command].options.split()


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    if typing.get_origin(annotation) is typing.Annotated:
        return _alternatives(typing.get_args(annotation)[0])
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return tuple(kind for part in typing.get_args(annotation) for kind in _alternatives(part))
    return (annotation,)


def _is_yaml(kind: Any) -> bool:
    """Whether a value nests, and so cannot be written as words."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    return origin is dict or (origin is list and typing.get_origin(inner[0]) in (dict, tuple))


def add_option(group: Any, name: str, annotation: Any, text: str, alias: str | None = None, adds: bool = False) -> None:
    """With `adds`, a list of texts grows when its flag is repeated."""
    kind, *others = _alternatives(annotation)
    origin = typing.get_origin(kind)
    shape: dict[str, Any] = {"metavar": "VALUE"}
    if kind is bool:
        words = [word for other in _alternatives(annotation) for word in typing.get_args(other)]
        shape = {"nargs": "?", "const": "True", "metavar": "|".join(["True", "False", *words])}
    elif _is_yaml(kind):
        shape["metavar"] = "YAML"
    elif origin in (list, tuple):
        shape["nargs"] = "+"
    elif list[kind] in others:  # type: ignore[valid-type]
        shape |= {"nargs": "+", "action": "extend"}  # one value or several, so the flag may be repeated
    elif origin is Literal:
        shape["metavar"] = "|".join(map(str, typing.get_args(kind)))
    if (
        adds
        and origin is list
        and not _is_yaml(kind)
        and _alternatives(typing.get_args(kind)[0])[0] not in (int, float)
    ):
        shape["action"] = "extend"
    group.add_argument(
        f"--{alias or name}", dest=name, default=argparse.SUPPRESS, help=text.replace("%", "%%"), **shape
    )


def flag_value(name: str, annotation: Any, given: Any) -> Any:
    """Scalars stay text, for pydantic to convert by the option's own type."""
    kinds = _alternatives(annotation)
    if type(None) in kinds and given in ("None", "null", ["None"], ["null"]):
        return None
    return parse_yaml(given, f"--{name}") if _is_yaml(kinds[0]) else given


def add_options(parser: Parser, schema: type[Section]) -> None:
    groups: dict[str | None, Any] = {None: parser}
    for name, option in options_of(schema).items():
        if option.section not in groups:
            groups[option.section] = parser if parser.shown else parser.add_argument_group(option.section)
        default = option.field.default
        text = f"{option.field.description}" + ("" if default in (None, [], {}) else f" [{default}]")
        shown = argparse.SUPPRESS if name in schema.unused or name not in (parser.shown or [name]) else text
        add_option(groups[option.section], name, option.field.annotation, shown, adds=True)
    options = options_of(schema)
    for alias in ALIASES.keys() - options.keys():
        if (name := option_named(alias, options)) in options and f"--{alias}" not in parser._option_string_actions:
            add_option(parser, name, options[name].field.annotation, argparse.SUPPRESS, alias, adds=True)
    for side in SIDES if takes_sides(options) else ():
        add_option(parser, side, int, argparse.SUPPRESS)


def parse_config(
    parser: Parser,
    arguments: Sequence[str],
    choose_schema: Callable[[list[Layer]], type[Config]],
    complete: Complete = list,
) -> tuple[Config, dict[str, Any]]:
    """The config from -c, a file of prompts and the flags, and the values of the parser's other arguments.

    `complete` may add layers to those of -c.
    """
    first = Parser("", add_help=False)
    for each in (first, parser):
        each.add_argument("-c", "--config", metavar="CONFIG", help=_CONFIG_HELP)
    for name in ("--family", "--objective"):  # they decide which other options there are
        first.add_argument(name, default=argparse.SUPPRESS)
    early = vars(first.parse_known_args(arguments)[0])
    usual, path = choose_schema([]), early.pop("config")
    is_training = issubclass(usual, TrainConfig)
    if (
        is_training
        and not path
        and {word[2:].partition("=")[0] for word in arguments if word[:2] == "--"} & {*NAME_THE_MODEL}
    ):
        path = BASE_CONFIG
    layers = complete(read_any_layers(path, TrainConfig if is_training else usual))
    schema = choose_schema([*layers, Layer(COMMAND_LINE, early)])
    parser.usage = parser.format_usage().removeprefix("usage: ").rstrip() + " [--OPTION VALUE ...]"
    add_options(parser, schema)
    for name, rule in LAUNCH_FLAGS.items() if is_training else ():
        add_option(parser, name, rule.kind, argparse.SUPPRESS)
    values, options = parser.parse(arguments), options_of(schema)
    given = [name for name in options if name in values]
    flags = {name: flag_value(name, options[name].field.annotation, values.pop(name)) for name in given}
    flags |= {side: values.pop(side) for side in SIDES if side in values}
    if foreign := {name: values.pop(name) for name in LAUNCH_FLAGS if name in values}:
        flags = with_launch_flags(LAUNCH_FLAGS, foreign, flags, layers, schema)
    config = resolve(schema, [*layers, Layer(COMMAND_LINE, flags)])
    if isinstance(config, SampleConfig) and os.path.isfile(path := config.sampling.prompt_path or ""):
        from mindone_opensora.sampling.prompt_files import settings_in

        sizes = {*SIDES, "image_size", "resolution"}
        decided = {*flags, *(sizes if sizes & flags.keys() else ())}
        of_prompts = Layer(path, settings_in(Path(path), decided))
        return resolve(schema, [*layers, of_prompts, Layer(COMMAND_LINE, flags)]), values
    return config, values
