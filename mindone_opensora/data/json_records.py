"""The rows of a JSON file: an object on each line, an array of them, or one object that holds them all."""

import json
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import unreadable
from mindone_opensora.base.places import Place
from mindone_opensora.base.stored_files import local_copy
from mindone_opensora.data.text_files import MAX_LINE_LENGTH, read_lines

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
MAX_JSON_BYTES = 1 << 30


def _parse(text: str, line: int, path: Place, checks_keys: bool = False) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
            raise UserError(f"{path} has the key {key[:200]!r} twice in one object.", "Join the two, or remove one.")
        return found

    try:
        return json.loads(text, object_pairs_hook=without_repeats if checks_keys else None)
    except (ValueError, RecursionError) as error:
        where = line + getattr(error, "lineno", 1) - 1
        cause = getattr(error, "msg", "nested too deeply, or a huge number")
        raise UserError(f"Line {where} of {path} is not valid JSON ({cause}).", "Correct it.") from None


def _is_one_object(line: str) -> bool:
    return line.startswith("{") and line.endswith("}")


def _check_size(path: Place) -> None:
    """Refuse from its first bytes a large file that would have to be parsed whole."""
    try:
        with local_copy(path) as copy, copy.open("rb") as file:
            if copy.stat().st_size <= MAX_JSON_BYTES:
                return
            head = file.read(4 * MAX_LINE_LENGTH)
    except OSError as error:
        raise unreadable(path, error) from error
    # Brackets and line breaks are ASCII in every encoding, once UTF-16's zeros are gone.
    line, *rest = head.replace(b"\0", b"").decode("ascii", "ignore").lstrip().replace("\r", "\n").split("\n", 1)
    if not (rest and _is_one_object(line.strip())):
        raise UserError(f"{path} is a JSON array or object of more than 1 GiB.", "Write one object per line instead.")


def json_records(path: Place, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """Yield each row with its number. finetrainers keeps the array under the key `data`."""
    _check_size(path)
    lines, is_first = enumerate(read_lines(path, encoding, longest=MAX_JSON_BYTES), 1), True
    for number, line in lines:
        if not (text := line.strip()):
            continue
        if is_first and text[0] in "[{" and not _is_one_object(text):
            text = "".join(chain([line], (rest for _, rest in lines)))
        value = _parse(text, number, path, checks_keys=is_first and not text.lstrip().startswith("["))
        if is_first and isinstance(value, dict) and list(value) == ["data"]:
            value = value["data"]
        yield from enumerate(value, 1) if is_first and isinstance(value, list) else [(number, value)]
        is_first = False
