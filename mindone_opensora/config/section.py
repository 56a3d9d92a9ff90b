"""The base of every config section."""

import os
from collections.abc import Iterable
from typing import Any, ClassVar, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from mindone_opensora.base.errors import UserError

AnySection = TypeVar("AnySection", bound="Section")


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [choice for choice in get_args(annotation) if isinstance(choice, str)]
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def spelt_as(value: Any, choices: Iterable[str]) -> Any:
    """Return the choice that differs from the value in letter case alone, or else the value."""
    same = (choice for choice in choices if isinstance(value, str) and choice.casefold() == value.strip().casefold())
    return next(same, value)


class Section(BaseModel):
    """Option names are unique across a command's sections, so that each is also a flag: `--train_steps`."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        protected_namespaces=(),
        coerce_numbers_to_str=True,
        validate_default=True,
    )
    # Groups of options that say the same thing in different ways: setting one drops the others from earlier files.
    alternatives: ClassVar[tuple[tuple[str, ...], ...]] = ()
    # Options that the weights may supply. They are printed only if set, as a printed default would override those.
    deferred: ClassVar[tuple[str, ...]] = ()
    # Options of a shared section that would have no effect in this command. They are hidden, and refused if changed.
    unused: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def spelt_out(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """One file's settings with the options that they imply, so that a later file can change one of those."""
        return settings

    def with_default(self: AnySection, name: str, value: Any) -> AnySection:
        """Return a copy with another default for this option, which still counts as unset."""
        if name in self.model_fields_set:
            return self
        return self.model_construct(self.model_fields_set, **(dict(self) | {name: value}))

    def require(self, *names: str) -> None:
        for name in names:
            if not getattr(self, name):
                raise UserError(f"{name} is not set.", f"Pass --{name}.")

    def check_complete(self) -> None:
        """Refuse to start a job without the options that it needs. A config may be printed or planned without them."""

    @field_validator("*")
    @classmethod
    def _expand_home(cls, value: Any, info: ValidationInfo) -> Any:
        """No shell does this for a config file, or for --flag=~/path."""
        is_path = str(info.field_name).endswith(("_path", "_folder", "_checkpoint", "resume"))
        if is_path and isinstance(value, list):
            return [os.path.expanduser(path) for path in value]
        return os.path.expanduser(value) if is_path and isinstance(value, str) else value

    @field_validator("*", mode="before")
    @classmethod
    def _choice_in_any_case(cls, value: Any, info: ValidationInfo) -> Any:
        if info.field_name == "max_device_memory" and isinstance(value, str):
            return value.upper().replace(" ", "")
        if not (choices := _choices(cls.model_fields[str(info.field_name)].annotation)):
            return value
        return [spelt_as(item, choices) for item in value] if isinstance(value, list) else spelt_as(value, choices)

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_no_number(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and {int, float} & {annotation, *get_args(annotation)}:
            raise ValueError("it should be a number")
        return value


def option(default: Any, description: str, **limits: Any) -> Any:
    """Declare an option. The description is its `--help` text and its row in the config reference."""
    return Field(default=default, description=description, **limits)
