"""The base of every config section."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class Section(BaseModel):
    """Option names are unique across a command's sections, so that each is also a flag: `--train_steps`."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=(), coerce_numbers_to_str=True
    )


def option(default: Any, description: str, **limits: Any) -> Any:
    """Declare an option. The description is its `--help` text and its row in the config reference."""
    return Field(default=default, description=description, **limits)
