"""An old script's command line: its own flags, their unambiguous prefixes, and today's flags as well."""

import typing
from collections.abc import Sequence
from typing import Any

from mindone_opensora.base.errors import UserError
from mindone_opensora.cli.flags import Parser, add_option, flag_value
from mindone_opensora.cli.legacy.rules import Table
from mindone_opensora.config.load import Option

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


def parse_flags(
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
