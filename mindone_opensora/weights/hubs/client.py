"""What the clients of the two hubs have in common, and why a hub did not supply a file."""

import errno
import logging
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from http.client import responses
from pathlib import Path
from typing import ClassVar

from mindone_opensora.base.errors import UserError

log = logging.getLogger(__name__)


_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_REPEATED_STATUS = re.compile(r"too many (\d{3}) error responses")  # urllib3 keeps the status only in its text
_LOGIN = re.compile(r"(?<=://)[^/\s]*@")  # in a mirror's or a proxy's address; logs are passed on
_REMEMBERED_SECONDS = 60
_PAUSE_SECONDS = 2


class Fault(Enum):
    REFUSED = auto()
    RATE_LIMITED = auto()
    SERVER = auto()
    CERTIFICATE = auto()
    CONNECTION = auto()
    CACHE = auto()
    OTHER = auto()


class HubError(Exception):
    """A request failed. The text says why."""

    def __init__(self, reason: str, fault: Fault = Fault.OTHER) -> None:
        super().__init__(_LOGIN.sub("", reason))
        self.fault = fault

    @classmethod
    def of_status(cls, status: int) -> "HubError":
        fault = Fault.RATE_LIMITED if status == 429 else Fault.SERVER if status >= 500 else Fault.REFUSED
        return cls(f"the server answered {status} {responses.get(status, '')}".rstrip(), fault)

    @classmethod
    def of(cls, error: BaseException) -> "HubError":
        """The libraries wrap the true cause in errors of their own, some of which say that the file is absent."""
        chain = _causes(error)
        if status := next(filter(None, map(status_of, chain)), None):
            return cls.of_status(status)
        root = chain[-1]
        text = str(root).strip().partition("\n")[0].rstrip(".") or type(root).__name__
        for each in chain:
            if str(each).startswith("[SSL") and "EOF" not in str(each):  # httpx keeps only the text
                return cls(str(each), Fault.CERTIFICATE)
            if isinstance(each, OSError) and each.strerror and (each.errno in _DISK_ERRORS or each.filename):
                return cls(each.strerror, Fault.CACHE)
        return cls(text, Fault.CONNECTION if any(map(_is_of_the_network, chain)) else Fault.OTHER)


class DownloadFailed(UserError):
    """The file may well exist, so a caller must not go on as if the repository lacked it."""


def _causes(error: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while error and error not in chain:  # ModelScope's client raises errors that are their own cause
        chain.append(error)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return chain


def status_of(error: BaseException) -> int | None:
    status = getattr(getattr(error, "response", error), "status_code", None)
    if isinstance(status, int) and status >= 400:
        return status
    return int(found[1]) if (found := _REPEATED_STATUS.search(str(error))) else None


def _is_of_the_network(error: BaseException) -> bool:
    library = type(error).__module__.partition(".")[0]
    return isinstance(error, ConnectionError | TimeoutError) or library.startswith(("http", "requests", "urllib3"))


@contextmanager
def reported() -> Iterator[None]:
    try:
        yield
    except HubError:
        raise
    except Exception as error:  # those of requests, httpx, Xet and the two hubs have no other base in common
        raise HubError.of(error) from error


_probes: dict[str, tuple[float, HubError | None]] = {}  # for each endpoint: when it was tried, and why it failed


class HubClient(ABC):
    """The files of one repository. Without a connection they are those in the hub's cache."""

    title: ClassVar[str]
    token_variable: ClassVar[str]
    cache_variable: ClassVar[str]
    other_ways: ClassVar[str]  # to get the files when this hub cannot be reached

    def __init__(self, repository: str, endpoint: str, cache: Path) -> None:
        self.repository, self.endpoint, self.cache = repository, endpoint, cache

    @abstractmethod
    def fetch(self, name: str) -> Path | None:
        """Download a file. None if the repository lacks it or, without a connection, the cache does."""

    @abstractmethod
    def cached(self, name: str) -> Path | None: ...

    @abstractmethod
    def remote_size(self, name: str) -> int | None:
        """None if the repository lacks the file."""

    def url(self, name: str) -> str:
        """Return an address that answers if the file can be fetched."""
        return self.endpoint

    def why_offline(self, name: str, seconds: float = 10, is_patient: bool = True) -> HubError | None:
        """None if the hub answers. Each file is tried at length, so a node without a network asks once."""
        if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
            return HubError("HF_HUB_OFFLINE is set")
        when, failure = _probes.get(self.endpoint, (None, None))
        if when is None or time.monotonic() - when > _REMEMBERED_SECONDS:
            earlier, failure = failure, self._probe(name, seconds)
            if failure and is_patient:
                time.sleep(_PAUSE_SECONDS if failure.fault is Fault.SERVER else 0)
                failure = None if failure.fault is Fault.RATE_LIMITED else self._probe(name, seconds)
            if failure and not earlier:
                log.info("Only files that were downloaded before are used: %s.", failure)
            _probes[self.endpoint] = time.monotonic(), failure
        return failure

    def _probe(self, name: str, seconds: float) -> HubError | None:
        from huggingface_hub import get_session  # knows the user's proxies and certificates

        try:
            status = get_session().head(self.url(name), timeout=seconds).status_code
        except Exception as error:  # the session is of requests or of httpx, whose errors have no other base in common
            cause = HubError.of(error)
            fault = Fault.CERTIFICATE if cause.fault is Fault.CERTIFICATE else Fault.OTHER
            return HubError(f"{self.endpoint} cannot be reached ({cause})", fault)
        return HubError.of_status(status) if status in (429, 500, 502, 503, 504) else None
