"""Reads text files in the encodings that people save them in, and makes their text safe to print."""

import codecs
import io
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import BinaryIO, NamedTuple

import chardet

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import unreadable
from mindone_opensora.base.places import Place
from mindone_opensora.base.stored_files import local_copy

logger = logging.getLogger(__name__)

MAX_CAPTION_LENGTH = 10_000
MAX_LINE_LENGTH = 1_000_000
_BLOCK = 1 << 16
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_DETECTED = ("cp1252", "gb18030")
# chardet is offered these too, so that their text is refused and not garbled.
_REFUSED = ("big5hkscs", "cp932", "euc-jp", "cp949", "iso8859-2", "cp1251", "koi8-r", "cp1253", "cp1256", "mac-roman")
_BINARY_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")  # xlsx and zip, xls, gzip
_REMEDY = "Save it as UTF-8, or name its encoding with table_encoding, as in gbk or cp1252."
_BAD_BYTE = "\udc80"  # stands for what does not decode; unlike U+FFFD, no valid text holds it
codecs.register_error(__name__, lambda error: (_BAD_BYTE, error.end))


class UnknownEncoding(UserError):
    """A command that lacks table_encoding catches this, and gives its own remedy."""


class InMemory(NamedTuple):
    """A small file that has been fetched already."""

    address: str
    data: bytes

    def __str__(self) -> str:
        return self.address


@contextmanager
def _opened(path: Place | InMemory) -> Iterator[io.BufferedReader]:
    if isinstance(path, InMemory):
        yield io.BufferedReader(io.BytesIO(path.data))
        return
    with local_copy(path) as copy, copy.open("rb") as file:
        yield file


def printable(text: str) -> str:
    """Spell out control characters, so that a name from a table cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def is_utf8(data: bytes) -> bool:
    return _BAD_BYTE not in data.decode("utf-8", __name__)


def _lines_beyond_ascii(file: BinaryIO) -> bytes:
    """The first lines that tell encodings apart, however far into the file they are."""
    found = b""
    while len(found) < _BLOCK and (block := file.read(_BLOCK) + file.readline(_BLOCK)):
        if not block.isascii():
            found += b"".join(line for line in block.splitlines(keepends=True) if not line.isascii())
    return found


def _likeliest(sample: bytes, encodings: tuple[str, ...]) -> str:
    found = chardet.detect(sample, include_encodings=encodings, compat_names=False, no_match_encoding=None)
    return found["encoding"] or "utf-8"


def _encoding(path: Place | InMemory, given: str | None) -> str:
    """The encoding to read a file in. What cannot be told is read as UTF-8, and so fails at its first bad line."""
    with _opened(path) as file:
        head = file.peek()
        if head.startswith(_BINARY_STARTS):
            raise UserError(f"{path} is not a text file.", "Save a spreadsheet as CSV, and unpack an archive.")
        if given and not head.startswith(_MARKS):
            return given
        if head.startswith(_MARKS) or b"\0" in head[:2]:
            return _likeliest(head, _UNICODE)
        sample = _lines_beyond_ascii(file)
    # UTF-8 with a damaged byte is valid in other encodings, which would garble the rest of it.
    as_utf8 = sample.decode("utf-8", __name__)
    if len(re.findall(r"[^\x00-\x7f]", as_utf8)) >= 2 * as_utf8.count(_BAD_BYTE):
        return "utf-8"
    # Amid much English, chardet overlooks a little Chinese, so it is shown only what is near.
    sample = b" ".join(re.findall(rb"(?:.{0,3}[\x80-\xff])+.{0,3}", sample))
    text = sample.decode(_likeliest(sample, _DETECTED + _REFUSED), "replace")
    for name in _DETECTED:
        if sample.decode(name, "replace") == text:  # code pages share many letters, so the names may differ
            logger.info("%s is not UTF-8; reading it as %s. table_encoding overrides this.", printable(str(path)), name)
            return name
    return "utf-8"


def read_lines(path: Place | InMemory, encoding: str | None, longest: int = MAX_LINE_LENGTH) -> Iterator[str]:
    """The lines of a file, each ending in LF whatever the file has, without byte-order marks."""
    try:
        with _opened(path) as data, io.TextIOWrapper(data, _encoding(path, encoding), __name__) as file:
            for number, line in enumerate(iter(partial(file.readline, longest + 1), ""), 1):
                if len(line) > longest:
                    raise UserError(f"Line {number} of {path} is longer than {longest:,} characters.", "Shorten it.")
                if "\0" in line:
                    raise UserError(f"Line {number} of {path} holds a NUL character.", "Restore or correct the file.")
                if _BAD_BYTE in line:
                    cause = "" if encoding else ", and its encoding cannot be told for sure"
                    raise UnknownEncoding(f"Line {number} of {path} is not valid {file.encoding}{cause}.", _REMEDY)
                # Files joined with `cat` have a mark at each seam, and DOS tools end theirs with Ctrl-Z.
                yield line.strip("\ufeff\x1a")
    except OSError as error:
        raise unreadable(path, error) from error
    except UnicodeError as error:
        raise UnknownEncoding(f"{path} cannot be decoded ({error}).", _REMEDY) from error


def read_caption(path: Place | InMemory, encoding: str | None) -> str:
    text = path.data.decode("utf-8", __name__).rstrip("\r\n") if isinstance(path, InMemory) and not encoding else ""
    if text and text.isprintable():
        return text.strip()  # one line of UTF-8, as nearly all of a million are
    return "".join(read_lines(path, encoding)).strip()


def filled_lines(path: Place, encoding: str | None) -> list[str]:
    return [text for line in read_lines(path, encoding) if (text := line.strip())]
