"""The old port's entry points. Jobs are imported last, so that help and config errors need no MindSpore."""

import logging
import sys
import typing
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple

from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.base.registry import FAMILIES
from mindone_opensora.cli.flags import Parser, add_option, flag_value
from mindone_opensora.cli.legacy import files
from mindone_opensora.cli.legacy.rules import Table
from mindone_opensora.cli.legacy.tables import common
from mindone_opensora.cli.legacy.tables.inference import INFERENCE
from mindone_opensora.cli.legacy.tables.scripts import SCRIPTS, Script
from mindone_opensora.cli.legacy.tables.train import TRAIN
from mindone_opensora.cli.legacy.tables.train_vae import TRAIN_VAE
from mindone_opensora.cli.legacy.translate import DEFAULTS, chosen_schema, known_options, loosely_flat, translate
from mindone_opensora.cli.main import run
from mindone_opensora.config.load import COMMAND_LINE, Layer, Option, dump, read_layers, resolve
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.config.section import Section
from mindone_opensora.config.tools import ConvertConfig

log = logging.getLogger(__name__)


_SHORT_FLAGS = {"-s": "--src", "-t": "--target"}


def _expanded(argument: str, table: Table, options: dict[str, Option]) -> str:
    """Spell a flag out. Only old names have prefixes, so that a new option makes no old command line ambiguous."""
    flag, equals, value = argument.partition("=")
    if flag in _SHORT_FLAGS and "src" in table:
        return _SHORT_FLAGS[flag] + equals + value
    name = flag.removeprefix("--")
    if not flag.startswith("--") or not name or name in table or name in options:
        return argument
    matches = [full for full in dict.fromkeys([*table, "config", "help"]) if full.startswith(name)]
    if len(matches) > 1:
        raise UserError(f"The option '{flag}' is ambiguous.", f"Write --{' or --'.join(sorted(matches))}.")
    return f"--{matches[0]}{equals}{value}" if matches else argument


def _parse_flags(
    parser: Parser, arguments: Sequence[str], table: Table, options: dict[str, Option]
) -> tuple[dict[str, Any], str | None, bool]:
    """The options that were given, the config file, and whether to print the config."""
    parser.takes_the_last = True
    parser.usage = "%(prog)s [-c FILE] [--print_config] [--OPTION VALUE ...]"
    parser.add_argument("-c", "--config", metavar="FILE", help="Old flat YAML, today's YAML or upstream's Python.")
    parser.add_argument(
        "--print_config", "--print-config", action="store_true", help="Print the resolved config as YAML, and stop."
    )
    kinds = {name: rule.kind for name, rule in table.items() if name != "config"}
    kinds = {name: dict[Any, Any] if kind is dict else kind for name, kind in kinds.items()}
    group = parser.add_argument_group("old options")
    for name, kind in kinds.items():
        rule, today = table[name], options.get(name)
        text = str(today.field.description) if today and rule.fate == "the same" else rule.fate.replace("`", "")
        add_option(group, name, kind, text + ("" if rule.default is None else f" [{rule.default}]"))
    group = parser.add_argument_group("today's other options")
    for name, option in options.items():
        if name not in table:
            add_option(group, name, option.field.annotation, str(option.field.description))
    values = parser.parse([_expanded(argument, table, options) for argument in arguments])
    path, printing = values.pop("config"), values.pop("print_config")
    annotations = {name: option.field.annotation for name, option in options.items()}
    annotations |= {name: typing.Optional[kind] for name, kind in kinds.items()}  # noqa: UP045
    return {name: flag_value(name, annotations[name], value) for name, value in values.items()}, path or None, printing


class Request(NamedTuple):
    config: Any
    launch: dict[str, Any]  # LAUNCH_OPTIONS
    printing: bool


def _borrowed(script: Script, layers: list[Layer]) -> list[Layer]:
    """A config of another job lends a few options. The old scripts did that too, and passed over the rest."""
    if not layers or not script.borrows or files.is_python(layers[0]):
        return layers
    own = {*script.table, *known_options(script.schema)}
    flat = loosely_flat([Layer("", loosely_flat(layers, TrainConfig))], SampleConfig)
    foreign = {*TRAIN, *TRAIN_VAE, *INFERENCE, *known_options(TrainConfig), *known_options(SampleConfig)} - own
    sections = {option.section for option in known_options(script.schema).values()}
    if not (flat.keys() - sections) & foreign:
        return layers
    taken = {name: value for name, value in flat.items() if name in (*script.borrows, "config_version")}
    if len(layers) > 1 or files.is_marked(layers[0]):
        taken = {"config_version": 1} | {name: value for name, value in taken.items() if value is not None}
    rest = [str(name) for name in flat if name not in (*script.borrows, "config_version")]
    log.info("%s is for another job, so these are not read: %s.", layers[-1].origin, listing(rest, len(rest)))
    return [Layer(layers[-1].origin, taken)]


def _habits(schema: type[Section], layers: Sequence[Layer]) -> Layer:
    if issubclass(schema, TrainConfig):
        family = loosely_flat(layers, TrainConfig).get("family", TrainConfig.model_fields["family"].default)
        return Layer(DEFAULTS, common.TRAINERS.get(str(family).lower(), {}))
    return Layer(DEFAULTS, common.CLEANING if "keep_words" in known_options(schema) else {})


def read_request(name: str, arguments: Sequence[str]) -> Request:
    script = SCRIPTS[name]
    parser = Parser("", script.summary)
    parser.prog = name
    options = known_options(FAMILIES[script.family].options if script.family else script.schema)
    given, path, printing = _parse_flags(parser, arguments, script.table, options)
    if script.schema is ConvertConfig and path and path.lower().endswith(".json"):
        given, path = {"architecture": path, **given}, None  # as `mindone-opensora convert --config` takes it
    flags, layers = Layer(COMMAND_LINE, given), _borrowed(script, read_layers(path))
    base = [Layer(DEFAULTS, {"family": script.family})] if script.family else []
    if not layers or (len(layers) == 1 and files.is_old(layers[0], script.table, script.schema, if_either=True)):
        layers = [*base, *translate(script.table, [*layers, flags], script.schema, base)]
    else:
        base += files.modernised(layers, script.schema)
        layers = [*base, *translate(script.table, [flags], script.schema, base, defaults=False)]
    if script.family and (family := loosely_flat(layers, TrainConfig)["family"]) != script.family:
        raise UserError(f"{name} trains {script.family}, and the family is {family}.", "Use `mindone-opensora train`.")
    layers, launch = files.split_launch(layers)
    schema = chosen_schema(script.schema, layers)
    return Request(resolve(schema, [_habits(schema, layers), *layers]), loosely_flat(launch, Section), printing)


def _start(name: str, arguments: Sequence[str]) -> int | None:
    config, launch, printing = read_request(name, arguments)
    if printing:
        if launch.get("add_datetime"):
            log.info("Results go into a start-time folder under output_path, which a config does not record.")
        print(dump(config), end="")
        return None
    config.check_complete()
    if level := launch.pop("log_level", None):
        logging.getLogger("mindone_opensora").setLevel(level)
    module, function = SCRIPTS[name].job.split(":")
    stopped_by = getattr(import_module(f"mindone_opensora.commands.{module}"), function)(config, **launch)
    return 128 + stopped_by if stopped_by else None


def main(name: str, arguments: Sequence[str] | None = None) -> int:
    return run(lambda: _start(name, sys.argv[1:] if arguments is None else arguments))
