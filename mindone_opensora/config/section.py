"""The base of every config section."""

import os
from collections.abc import Iterable
from enum import Enum
from typing import Any, ClassVar, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from mindone_opensora.base.errors import UserError

AnySection = TypeVar("AnySection", bound="Section")


class Trait(str, Enum):
    """What the code that handles options in bulk must know of one. `options_with` lists those that have a trait."""

    # When a run is resumed, a change of an option with none of these three needs accept_changes.
    FREE = "free"  # says where things are, how fast or how long the run goes, or what it reports; not what it learns
    NOTED = "noted"  # free, but the run goes on with other rounding or other windows of the clips
    ORDERING = "ordering"  # decides the order of the batches, and so is not free even where its section is
    PER_DATASET = "per dataset"  # each of a run's datasets may have a value of its own
    # In sampling.
    DEFERRED = "deferred"  # the weights may supply it, so it is printed only if set: a default would override them
    LOADING = "loading"  # fixed once the networks are loaded
    COMMAND = "command"  # belongs to `sample`, and not to the Python API
    PER_MODEL = "per model"  # means something only for a model that says so
    LORA = "lora"  # decides which LoRAs are merged into the weights
    MACHINE = "machine"  # may differ when unfinished samples are taken up again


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
    traits: ClassVar[tuple[Trait, ...]] = ()  # of all its options
    # Options of a shared section that would have no effect in this command. They are hidden, and refused if changed.
    unused: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def traits_of(cls, name: str) -> set[Trait]:
        """Return an option's traits. A subclass adds to those of its bases, even if it declares the option anew."""
        found: set[Trait] = set()
        for section in cls.__mro__:
            if issubclass(section, Section):
                found.update(section.traits)
                field = section.model_fields.get(name)
                extra: Any = field.json_schema_extra if field else None
                found.update(extra["traits"] if extra else ())
        return found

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


def option(default: Any, description: str, *traits: Trait, **limits: Any) -> Any:
    """Declare an option. The description is its `--help` text and its row in the config reference."""
    return Field(default=default, description=description, json_schema_extra={"traits": list(traits)}, **limits)
