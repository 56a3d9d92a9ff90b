"""Prompts for sampling: files of them, trailing JSON, a text per loop, and score suffixes."""

import json
import logging
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from mindone_opensora.base.errors import UserError, suggest
from mindone_opensora.config.sampling import PER_PROMPT
from mindone_opensora.data.table import locate
from mindone_opensora.modeling.request import REFERENCE_IMAGES, Files
from mindone_opensora.sampling.prompt_files import PromptRow, prompt_rows

log = logging.getLogger(__name__)

JSON_KEYS = (*PER_PROMPT, REFERENCE_IMAGES)


class Prompt(NamedTuple):
    text: str
    settings: dict[str, str]


def split_paths(names: str) -> tuple[Path, ...]:
    return tuple(Path(name.strip()).expanduser() for name in names.split(";") if name.strip())


def files_in_cells(cells: Mapping[str, str]) -> Files:
    return {key: paths for key, cell in cells.items() if key != "mask_strategy" and (paths := split_paths(cell))}


def references_of(row: PromptRow, path: Path) -> dict[str, str]:
    """Return a row's files and strategy. A file is found from the working folder, or else from the table's."""
    cells = dict(row.references)
    for key in cells.keys() - {"mask_strategy"}:
        names = [name.strip() for name in cells[key].split(";")]
        beside = [
            name if not name or Path(name).expanduser().exists() else str(locate(path.parent, name)) for name in names
        ]
        cells[key] = ";".join(beside)
    return cells


def _with_settings(row: PromptRow, path: Path) -> str:
    """Turn those into the prompt's trailing JSON."""
    cells = references_of(row, path)
    if cells and (not row.text or "{" in row.text):
        problem = "a prompt that has braces" if row.text else "no prompt"
        raise UserError(f"Line {row.number} of {path} has a {next(iter(cells))} and {problem}.", "Correct the row.")
    return row.text + json.dumps(cells, ensure_ascii=False) if cells else row.text


def read_prompts(path: Path | str, with_references: bool = True) -> list[str]:
    """The prompts of a file, each with its references as trailing JSON."""
    path = Path(path)
    rows = prompt_rows(path)
    if not with_references:
        return [row.text for row in rows if row.text]
    return [_with_settings(row, path) for row in rows]


def split_json(prompt: str, lenient: bool = False, keys: Sequence[str] = JSON_KEYS) -> Prompt:
    """Separate the text from a JSON object at its end. `lenient` passes over unknown keys, with a warning."""
    text, brace, rest = prompt.partition("{")
    if not brace:
        return Prompt(text, {})
    example = 'Braces only start settings, as in: A lake.{"reference_path": "lake.png", "mask_strategy": "0"}'
    try:
        settings = json.loads(brace + rest)
    except (ValueError, RecursionError) as error:
        raise UserError(f"The prompt {prompt[:200]!r} does not end in one JSON object ({error}).", example) from None
    for key in [key for key in settings if key not in keys]:
        if not lenient:
            raise UserError(f"The prompt {prompt[:200]!r} sets {key!r}.", suggest(key, keys) or example)
        log.warning("The prompt %r sets %r, which has no effect. %s", prompt[:200], key, suggest(key, keys))
        del settings[key]
    for key, value in settings.items():
        if not isinstance(value, str):
            raise UserError(f"In the prompt {prompt[:200]!r}, {key} is not a string.", example)
    return Prompt(text, settings)


def split_segments(text: str) -> list[tuple[int, str]]:
    """The first loop and the text of each segment of `|0|sunrise|2|noon`."""
    if not text.startswith("|0|"):
        return [(0, text)]
    fields = [field.strip() for field in text.split("|")[1:]]
    starts = [int(field) if field.isdecimal() and len(field) < 10 else -1 for field in fields[::2]]
    if len(fields) % 2 or any(later <= earlier for earlier, later in pairwise(starts)):
        raise UserError(
            f"The segments of the prompt {text[:200]!r} cannot be read.",
            "Alternate rising loop numbers with texts, as in |0|sunrise|2|noon.",
        )
    return list(zip(starts, fields[1::2], strict=True))


def add_suffixes(
    text: str, aes: float | None = None, flow: float | None = None, camera_motion: str | None = None
) -> str:
    for label, value, form in (
        ("aesthetic score:", aes, ".1f"),
        ("motion score:", flow, ".1f"),
        ("camera motion:", camera_motion, ""),
    ):
        if value is not None and label not in text:
            text = f"{text} {label} {value:{form}}."
    return text


def loop_texts(
    text: str, loops: int, aes: float | None = None, flow: float | None = None, camera_motion: str | None = None
) -> list[str]:
    """What the text encoder is given in each loop."""
    texts = {start: add_suffixes(part, aes, flow, camera_motion) for start, part in split_segments(text)}
    if max(texts) >= loops:
        log.warning("The prompt %r has a text for loop %d, and loop is %d.", text[:200], max(texts), loops)
    return [texts[max(start for start in texts if start <= loop)] for loop in range(loops)]
