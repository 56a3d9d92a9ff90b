"""Why a hub did not supply a file, told from the errors of its library."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from http.client import responses

from mindone_opensora.base.errors import UserError

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_REPEATED_STATUS = re.compile(r"too many (\d{3}) error responses")  # urllib3 keeps the status only in its text
_LOGIN = re.compile(r"(?<=://)[^/\s]*@")  # in a mirror's or a proxy's address; logs are passed on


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
