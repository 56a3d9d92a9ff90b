"""Checks one table of another trainer's file, and names the field that is at fault."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from mindone_opensora.base.errors import UserError, suggest

NO_CONTROL = "it serves models that edit images"


class ForeignTable(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


Table = TypeVar("Table", bound=ForeignTable)


def tables_in(settings: dict[str, Any], name: str, path: Path) -> list[tuple[str, dict[str, Any]]]:
    """Take the array of tables out of the settings, and return each with its place."""
    tables = settings.pop(name)
    if not (isinstance(tables, list) and tables and all(isinstance(table, dict) for table in tables)):
        raise UserError(f"{name} in {path} is no list of tables.", f"Begin each with [[{name}]], in double brackets.")
    return [(f"{path}, [[{name}]] {number}", table) for number, table in enumerate(tables, 1)]


def checked(kind: type[Table], fields: Mapping[str, Any], where: str, refused: Mapping[str, str]) -> Table:
    """`refused` gives the reason against each field that cannot be honoured, by the beginning of its name."""
    taken = {}
    for name, value in fields.items():
        reason = next((why for start, why in refused.items() if name.startswith(start)), None)
        if reason and value is not False:
            raise UserError(f"{where}: {name} cannot be honoured, as {reason}.", "Remove it.")
        if not reason and name not in kind.model_fields:
            raise UserError(
                f"{where}: the field '{name}' is unknown.", suggest(name, kind.model_fields) or "Remove it."
            )
        if not reason:
            taken[name] = value
    try:
        return kind.model_validate(taken)
    except ValidationError as error:
        problem = error.errors()[0]
        name, reason = str(problem["loc"][0]), problem["msg"]
        shown = f" = {taken[name]!r:.80}" if name in taken else ""
        raise UserError(
            f"{where}: {name}{shown} is not valid: {reason[0].lower()}{reason[1:]}.", "Correct it."
        ) from None
