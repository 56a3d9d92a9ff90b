"""What a spreadsheet does to a table when it saves it, and that is no edit."""

import re
from collections.abc import Iterable

import ftfy.bad_codecs  # noqa: F401  # registers Windows-1252 as Windows reads it, with all 256 bytes

_CODE_PAGES = (
    "gb18030",
    "gbk",
    "cp950",
    "cp932",
    "cp949",
    "cp874",
    "mac-roman",
    *(f"cp{n}" for n in range(1250, 1259)),
)
_FORMULA_ERROR = re.compile(r"#¿?[^\W\d]{2,12}[?!]|#DIV/0!|Err:\d{3}")
_WORD = re.compile(r'[^\s,;|"]+')


def is_formula_error(cell: str) -> bool:
    """As in #NAME?, in any language."""
    return bool(_FORMULA_ERROR.fullmatch(cell))


def garbled_forms(text: str) -> set[str]:
    """The text as it is saved in a code page that lacks some of its characters, or after it was opened in one."""
    if text.isascii():
        return set()
    lacking = {text.encode(page, "replace").decode(page) for page in _CODE_PAGES}
    return lacking | {text.encode().decode(page, "replace") for page in ("sloppy-windows-1252", *_CODE_PAGES)}


def _words_beyond_ascii(text: str) -> set[str]:
    return {word for word in _WORD.findall(text) if not word.isascii()}


def code_page_of(saved: bytes, written: Iterable[str]) -> str | None:
    """The one in which most words of the cells that were written come back, if they tell."""
    words = {word for cell in written for word in _words_beyond_ascii(cell)}
    telling = b"\n".join(line for line in saved.splitlines() if not line.isascii())
    readings = {telling.decode(page, "replace"): page for page in reversed(_CODE_PAGES)}
    scores = {page: len(words & _words_beyond_ascii(text)) for text, page in readings.items() if "\ufffd" not in text}
    best = [page for page, score in scores.items() if score == max(scores.values()) > 0]
    return best[0] if len(best) == 1 else None
