"""Turns objects, as JSON and Parquet hold them, into rows."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from mindone_opensora.base.errors import UserError
from mindone_opensora.data.columns import (
    Columns,
    Row,
    Wanted,
    find_columns,
    mention_unread,
    parse_details,
    parse_directions,
)

Rows = Iterator[tuple[Any, Row]]  # each with its number, or in a shard with its name


def record_rows(records: Iterable[tuple[Any, Any]], wanted: Wanted, path: object) -> Rows:
    layouts: dict[tuple[str, ...], Columns] = {}
    for number, record in records:
        if not isinstance(record, dict):
            raise UserError(f"Row {number} of {path} is not an object.", 'Write {"path": "a.mp4", "text": "A cat."}.')
        keys, values = tuple(record), list(record.values())
        if keys not in layouts:
            layouts[keys] = find_columns(keys, wanted._replace(captions=False), f"Row {number} of {path}")
        columns = layouts[keys]
        positions = (columns.path, columns.caption, *columns.sizes)
        name, caption, *size_values = (None if position is None else values[position] for position in positions)
        further: list[str] = []
        if isinstance(caption, list) and len(caption) == 1:
            caption = caption[0]
        elif isinstance(caption, list) and all(isinstance(each, str) for each in caption):
            caption, *further = [each.strip() for each in caption if each.strip()] or [""]
        if any(isinstance(cell, list | dict | bytes) for cell in (name, caption)):
            raise UserError(f"The path or caption in row {number} of {path} is not one text.", "Give each its own row.")
        name, caption, *sizes = ("" if cell is None else str(cell).strip() for cell in (name, caption, *size_values))
        if re.search(r"[\ud800-\udfff]", "".join([name, caption, *further])):
            raise UserError(f"Row {number} of {path} holds half of a Unicode escape pair.", "Correct the text.")
        extras = {label: str(values[position]).strip() for label, position in columns.extras.items()}
        yield number, Row(name, None if columns.caption is None else caption, sizes, extras, further)
    mention_unread(dict.fromkeys(name for columns in layouts.values() for name in columns.unread), path)


def renamed_files(cells: Mapping[str, str], rename: Callable[[str], str], row: str) -> tuple[dict[str, str], set[str]]:
    """Return a row's cells with other paths for its controls and masks, and those paths."""
    try:
        control, mask, references = parse_directions(cells).renamed(rename)
    except ValueError as error:
        raise UserError(f"{row} cannot be used: {error}.", "Correct it.") from None
    loss_mask = rename(parse_details({"loss_mask": cells.get("loss_mask", "")}, ()).mask)
    turned = {"control": control, "mask": mask, "references": ";".join(references), "loss_mask": loss_mask}
    return {label: turned.get(label, cell) for label, cell in cells.items()}, {control, mask, loss_mask, *references}
