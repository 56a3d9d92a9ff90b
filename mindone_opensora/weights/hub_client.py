"""What the clients of the two hubs have in common."""

import logging
import os
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar

log = logging.getLogger(__name__)

_REMEMBERED_SECONDS = 60
_probes: dict[str, tuple[float, str]] = {}  # for each endpoint: when it was tried, and why it failed


class HubError(Exception):
    """A hub refused a request, or broke it off. The text says why."""

    @classmethod
    def of(cls, error: Exception) -> "HubError":
        return cls(str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__)


class HubClient(ABC):
    """The files of one repository. Without a connection they are those in the hub's cache."""

    title: ClassVar[str]
    token_variable: ClassVar[str]
    other_ways: ClassVar[str]  # to get the files when this hub cannot be reached

    def __init__(self, repository: str, endpoint: str) -> None:
        self.repository, self.endpoint = repository, endpoint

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

    def why_offline(self, name: str, seconds: float = 10, attempts: int = 2) -> str:
        """Empty if the hub answers. Both clients retry each file at length, so a node without a network asks once."""
        if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
            return "HF_HUB_OFFLINE is set"
        when, reason = _probes.get(self.endpoint, (None, ""))
        if when is None or time.monotonic() - when > _REMEMBERED_SECONDS:
            answers = any(_answers(self.url(name), seconds) for _ in range(attempts))
            if not answers and not reason:
                log.info("%s does not answer, so only files that were downloaded before are used.", self.endpoint)
            reason = "" if answers else f"{self.endpoint} cannot be reached"
            _probes[self.endpoint] = time.monotonic(), reason
        return reason


def _answers(url: str, seconds: float) -> bool:
    from huggingface_hub import get_session  # knows the user's proxies and certificates

    try:
        get_session().head(url, timeout=seconds)
    except Exception:  # the session is of requests or of httpx, whose errors have no other base in common
        return False
    return True
