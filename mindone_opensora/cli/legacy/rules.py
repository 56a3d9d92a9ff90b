"""What can become of an old option: it is mapped, or accepted with a reason, or refused with its replacement."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mindone_opensora.base.errors import UserError
from mindone_opensora.cli.legacy.tables import V1_2

log = logging.getLogger(__name__)


Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Context:
    """What a rule may look at besides its own value."""

    name: str
    values: Settings  # the old options in effect, defaults included
    origins: Mapping[str, str]  # of those that the user gave
    current: Settings = field(default_factory=dict)  # what is set under today's names
    family: str = V1_2

    def given(self, name: str) -> bool:
        return name in self.origins and self.values[name] is not None

    def say(self, text: str) -> dict[str, Any]:
        """One line about an option that the user gave. Returns no settings, so that a rule can end with it."""
        if self.name in self.origins:
            log.info("%s: %s %s.", self.origins[self.name], self.name, text)
        return {}

    def refusal(self, reason: str, remedy: str) -> UserError:
        origin = self.origins.get(self.name, "By default")
        return UserError(f"{origin}: {self.name} = {self.values[self.name]!r} is refused: {reason}.", remedy)


Convert = Callable[[Any, Context], Settings]


@dataclass(frozen=True)
class Rule:
    kind: Any  # the type that values are read as
    fate: str  # its help text, and its row in the migration page
    convert: Convert
    default: Any = None  # None leaves today's default in place
    clears: bool = False  # an empty value also goes to `convert`

    def by_default(self, default: Any) -> "Rule":
        return replace(self, default=default)


Table = dict[str, Rule]


def same(kind: Any, default: Any = None) -> Rule:
    return Rule(kind, "the same", lambda value, old: {old.name: value}, default, clears=True)


def renamed(name: str, kind: Any, default: Any = None) -> Rule:
    return Rule(kind, f"`{name}`", lambda value, old: {name: value}, default, clears=True)


def optional(name: str, unset: int) -> Rule:
    """The rule for a number that stood for no value."""
    fate = f"`{name}`, with {unset} as None"
    return Rule(int, fate, lambda value, old: {name: None if value == unset else value}, clears=True)


def needless(kind: Any, reason: str) -> Rule:
    return Rule(kind, f"not needed: {reason}", lambda value, old: old.say(f"is not needed: {reason}"), clears=True)


def only(kind: Any, accepted: tuple[Any, ...], reason: str, remedy: str) -> Rule:
    """The rule that accepts the values which ask for what always happens now, and refuses the others."""

    def convert(value: Any, old: Context) -> Settings:
        if value not in accepted:
            raise old.refusal(reason, remedy)
        return old.say(f"is not needed: {reason}")

    return Rule(kind, f"refused unless {' or '.join(map(str, accepted))}: {reason}", convert)


def choice(fate: str, meanings: Mapping[Any, Settings], default: Any = None) -> Rule:
    def convert(value: Any, old: Context) -> Settings:
        if value not in meanings:
            raise old.refusal("it has no counterpart", f"Use {' or '.join(map(str, meanings))}.")
        return meanings[value]

    return Rule(str, fate, convert, default)


def rule(kind: Any, fate: str, default: Any = None) -> Callable[[Convert], Rule]:
    """Decorates a function of the value and its context."""
    return lambda convert: Rule(kind, fate, convert, default)
