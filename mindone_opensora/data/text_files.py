"""Reads text files in the encodings that people save them in, and makes their text safe to print."""

import codecs
import logging
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from mindone_opensora.base.errors import UserError

logger = logging.getLogger(__name__)

MAX_CAPTION_LENGTH = 10_000
MAX_LINE_LENGTH = 1_000_000
_BLOCK = 1 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_BINARY_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")  # xlsx and zip, xls, gzip
_REMEDY = "Save it as UTF-8, or name its encoding with table_encoding."


def printable(text: str) -> str:
    """Spell out control characters, so that a name from a table cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _first_bad_byte(path: Path, encoding: str) -> tuple[int, bytes] | None:
    """The line of the first byte that does not decode, and the bytes around it."""
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with path.open("rb") as file:
        while True:
            block = file.read(_BLOCK)
            try:
                line += decoder.decode(block, final=not block).count("\n")
            except UnicodeDecodeError as error:
                return line + error.object[: error.start].count(b"\n"), block + file.readline(_BLOCK) or error.object
            if not block:
                return None


def _is_chinese(sample: bytes) -> bool:
    """Nearly all of a Chinese text comes from the punctuation and the common characters of GB 2312."""
    pairs = re.findall(rb"[\x81-\xfe].", sample, re.DOTALL)
    common = sum((0xA1 <= lead <= 0xA3 or 0xB0 <= lead <= 0xD7) and trail >= 0xA1 for lead, trail in pairs)
    return common >= 0.75 * len(pairs) > 0 and "\ufffd" not in sample.decode("gb18030", "replace")


def _is_western(sample: bytes) -> bool:
    """Accents come in ones and twos, and neither capitals nor symbols stand inside a lower-case word."""
    unlikely = r"\ufffd|[^\x00-\x7f]{4}|[À-ÿ]{3}|[a-z][À-ÖØ-ÞŽŠŒŸ]|[ƒˆ˜¤¦¨¬¯¸]|[a-z][‚„†‡‰‹›¹³±¶¼¾][a-z]"
    return not re.search(unlikely, sample.decode("cp1252", "replace"))


def _detect_encoding(path: Path, given: str | None) -> str:
    with path.open("rb") as file:
        head = file.read(4096)
    marked = next((name for mark, name in _MARKS if head.startswith(mark)), given)
    if head.startswith(_BINARY_STARTS):
        raise UserError(f"{path} is not a text file.", "Save a spreadsheet as CSV, and unpack an archive.")
    if marked is None:  # without a mark, UTF-16 shows in the zero byte beside each ASCII character
        patterns = {"utf-16-le": rb"([ -~\r\n]\0){4}", "utf-16-be": rb"(\0[ -~\r\n]){4}"}
        marked = next((name for name, pattern in patterns.items() if re.match(pattern, head)), None)
    fault = _first_bad_byte(path, marked or "utf-8")
    if fault is None:
        return marked or "utf-8"
    line, sample = fault
    if not marked and b"\0" in sample:
        raise UserError(f"{path} is not a text file.", _REMEDY)
    as_utf8 = sample.decode("utf-8", "replace")
    broken = as_utf8.count("\ufffd")
    if marked or len(re.findall(r"[^\x00-\x7f]", as_utf8)) >= 2 * broken:
        raise UserError(f"Line {line} of {path} is not valid {marked or 'utf-8'}, unlike the rest.", _REMEDY)
    guesses = [name for name, fits in (("gb18030", _is_chinese), ("cp1252", _is_western)) if fits(sample)]
    if len(guesses) != 1 or _first_bad_byte(path, guesses[0]):
        raise UserError(f"Line {line} of {path} is not UTF-8, and its encoding cannot be told.", _REMEDY)
    logger.info("%s is not UTF-8; reading it as %s. table_encoding overrides this.", printable(str(path)), guesses[0])
    return guesses[0]


def read_lines(path: Path, encoding: str | None, longest: int = MAX_LINE_LENGTH) -> Iterator[str]:
    """The lines of a file, each ending in LF whatever the file has, without byte-order marks."""
    try:
        with path.open(encoding=_detect_encoding(path, encoding)) as file:
            for number, line in enumerate(iter(partial(file.readline, longest + 1), ""), 1):
                if len(line) > longest:
                    raise UserError(f"Line {number} of {path} is longer than {longest:,} characters.", "Shorten it.")
                if "\0" in line:
                    raise UserError(f"Line {number} of {path} holds a NUL character.", "Restore or correct the file.")
                # Files joined with `cat` have a mark at each seam, and DOS tools end theirs with Ctrl-Z.
                yield line.strip("\ufeff\x1a")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.", "Check the path and its permissions.") from error
    except UnicodeError as error:
        raise UserError(f"{path} cannot be decoded ({error}).", _REMEDY) from error


def filled_lines(path: Path, encoding: str | None) -> list[str]:
    return [text for line in read_lines(path, encoding) if (text := line.strip())]
