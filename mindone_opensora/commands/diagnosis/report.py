"""What `doctor` has found: lines for the user, and a record that says nothing of whose machine it is."""

import getpass
import os
import platform
import re
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from mindone_opensora import __version__

_NAMES_A_PLACE = re.compile(r"(^c|^config|path|folder|checkpoint|root|dir|list|resume)$")
_NAMES_A_HOST = re.compile(r"HOST|ADDR|NODELIST|NODENAME|_IP$|PROXY|ENDPOINT|^USER$|^LOGNAME$", re.IGNORECASE)
_HIDDEN = "<hidden>"
_SOURCE_LINE = re.compile(r"\w+\.(cc|cpp|h):\d+$")  # where in MindSpore or CANN an error arose
_PRIVATE_FORMS = re.compile(
    r"""(?<!\w)'[^'/\\\n]*[/\\][^'\n]*' | (?<!\w)"[^"/\\\n]*[/\\][^"\n]*"  # a quoted path, which may hold spaces
    | \S*[/\\@]\S*  # a path, URL, hub name or login
    | \b\d{1,3}(\.\d{1,3}){3}\b(:\d+)?  # IPv4
    | (?<![\w:])([\da-f]{0,4}:){2,7}[\da-f]{0,4}(?![\w:])(%\w+)?  # IPv6, or a hardware address
    | (?<![\w.-])(?!\d+\.\d)[\w-]+(\.[\w-]+)*\.[a-z][\w-]*(:\d+)?  # a file's name, or a host's with its domain
    | \b[a-z][\w-]*:\d{2,5}\b  # a host and its port""",
    re.VERBOSE | re.IGNORECASE,
)
FORMAT_VERSION = 1
_PACKAGES = ("mindspore", "numpy", "protobuf", "safetensors", "tokenizers", "sentencepiece", "huggingface-hub", "av")
_LONGEST_ERROR = 2000
Record = dict[str, Any]


def places_in(settings: Mapping[str, Any]) -> list[str]:
    """Return the paths among options' values. A path that the user gave may have any form, such as a bare word."""
    paths = [value for name, value in settings.items() if isinstance(value, str) and _NAMES_A_PLACE.search(name)]
    return [form for path in paths for form in (path, os.path.abspath(path), Path(path).name)]


def _names_of_this_machine() -> list[str]:
    names = [socket.gethostname(), socket.gethostname().partition(".")[0], os.path.expanduser("~")]
    with suppress(OSError):
        names.append(os.getcwd())
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.append(getpass.getuser())
    hosts = (value for name, value in os.environ.items() if _NAMES_A_HOST.search(name))
    return names + [part for value in hosts for part in re.findall(r"[^\W\d][\w.-]+", value)]


def _hidden(found: re.Match[str]) -> str:
    line = _SOURCE_LINE.search(found[0])
    return line[0] if line else _HIDDEN


def anonymous(text: str, places: Iterable[str] = ()) -> str:
    """Hide whatever has the form of a path or an address, and the names that are known to be private."""
    text = re.sub(r"Did you mean '.*?'\?", "", text)  # which may name another file of the user's
    for name in sorted({*places, *_names_of_this_machine()} - {"", ".", "/"}, key=len, reverse=True):
        # As a path, so that the forms take the rest of the word too.
        text = re.sub(rf"(?<![a-z\d]){re.escape(name)}(?![a-z\d])", "/", text, flags=re.IGNORECASE)
    return _PRIVATE_FORMS.sub(_hidden, text)


class Source(NamedTuple):
    """Where one network's weights came from."""

    network: str
    origin: str | None  # None for random ones

    def __str__(self) -> str:
        return f"{self.network}: " + (f"weights of {self.origin}" if self.origin else "random weights")


def _short(text: str) -> str:
    return " ".join(text.split())[:_LONGEST_ERROR]


class Report:
    """Prints each finding at once. Nothing that it is given may be private, except errors and sources."""

    def __init__(self) -> None:
        self.record: Record = {
            "format": FORMAT_VERSION,
            "versions": {"mindone-opensora": __version__, "python": platform.python_version()}
            | {package: metadata.version(package) for package in _PACKAGES},
            "processor": platform.machine(),
            "libc": " ".join(platform.libc_ver()),
            "rank": int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ.get("RANK_ID") or 0),
            "checks": [],
            "notes": [],
        }
        self.step = "start"  # what is under way, and is blamed for a crash
        self.is_handed_over = False  # whether another process reports for this one
        self.places: list[str] = []  # paths that the user gave
        self.on_change: Callable[[], None] = lambda: None
        self._started = time.monotonic()

    @property
    def passed(self) -> bool:
        return all(check["passed"] for check in self.record["checks"])

    def begin(self, step: str) -> None:
        self.step, self._started = step, time.monotonic()
        self.on_change()

    @contextmanager
    def checking(self, step: str, remedy: Callable[[Exception], str] = lambda error: "") -> Iterator[None]:
        """An error fails this check, and does not hide the others."""
        self.begin(step)
        try:
            yield
        except Exception as error:
            self.add_error(error, remedy(error))

    def note(self, text: str) -> None:
        self.record["notes"].append(text)
        print(text, flush=True)

    def add(self, passed: bool, text: str, sources: Iterable[Source] = (), **figures: Any) -> None:
        used = list(sources)
        weights = {source.network: "given" if source.origin else "random" for source in used}
        self.keep(passed, text, **({"weights": weights} if used else {}), **figures)
        origins = f" ({'; '.join(map(str, used))})" if used else ""
        print(f"{'ok  ' if passed else 'FAIL'}  {text}{origins}", flush=True)

    def add_error(self, error: Exception, remedy: str = "") -> None:
        self.keep_error(error, remedy)
        print(f"FAIL  {self.step}: {_short(str(error))} {remedy}".rstrip(), flush=True)

    def keep(self, passed: bool, text: str, **figures: Any) -> None:
        """Record the outcome of the step, and print nothing."""
        seconds = round(time.monotonic() - self._started, 1)
        outcome = {"name": self.step, "rank": self.record["rank"], "passed": bool(passed), "seconds": seconds}
        self.record["checks"].append(outcome | {"text": text} | figures)
        self.on_change()

    def keep_error(self, error: Exception, remedy: str = "") -> None:
        self.keep(False, f"{_short(anonymous(str(error), self.places))} {remedy}".strip(), error=type(error).__name__)
