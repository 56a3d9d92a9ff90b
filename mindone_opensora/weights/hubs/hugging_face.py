"""The Hugging Face hub and its mirrors. Its library is slow to import, and local weights do not need it."""

import logging
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from mindone_opensora.base.files import file_digest
from mindone_opensora.weights.hubs.client import Fault, HubClient, HubError, reported, status_of

log = logging.getLogger(__name__)

_PAUSES = (1, 2, 4, 8, 16)  # seconds before each further try that follows one without gain
_PASSING = (Fault.RATE_LIMITED, Fault.SERVER, Fault.CONNECTION)


def _is_absent(error: Exception) -> bool:
    """Whether the repository is there and lacks the file. A mirror may say so with a bare 404."""
    from huggingface_hub.utils import EntryNotFoundError, LocalEntryNotFoundError, RepositoryNotFoundError

    if isinstance(error, LocalEntryNotFoundError):  # raised in place of whatever kept the hub from answering
        return isinstance(error.__cause__, Exception) and _is_absent(error.__cause__)
    is_bare = status_of(error) == 404 and not isinstance(error, RepositoryNotFoundError)
    return is_bare or isinstance(error, EntryNotFoundError)


def _wants_xet() -> bool:
    """Xet starts a broken file afresh, and goes past a mirror to the hub's own servers."""
    return os.environ.get("HF_HUB_DISABLE_XET", "").upper() in ("0", "OFF", "NO", "FALSE")


def _fails_checksum(path: Path, etag: str) -> bool:
    """A large file's ETag is its SHA-256."""
    return bool(re.fullmatch("[0-9a-f]{64}", etag)) and file_digest(path) != etag


class HuggingFace(HubClient):
    title, token_variable, cache_variable = "the hub", "HF_TOKEN", "HF_HOME"
    other_ways = "Name a mirror in HF_ENDPOINT; or set OPENSORA_HUB=modelscope"

    def __init__(self, repository: str) -> None:
        from huggingface_hub import constants  # the library read its variables into these when it was imported

        endpoint = os.environ.get("HF_ENDPOINT", "").rstrip("/") or constants.ENDPOINT
        super().__init__(repository, endpoint, Path(constants.HF_HUB_CACHE))
        self._held = 0  # the most bytes of the present file that were on the disk after a failure
        self.commit: str | None = None  # of the first file, so that all come from one revision

    def url(self, name: str) -> str:
        from huggingface_hub import hf_hub_url

        return str(hf_hub_url(self.repository, name, revision=self.commit, endpoint=self.endpoint))

    def fetch(self, name: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        known = try_to_load_from_cache(self.repository, name, revision=self.commit)  # a path, or that there is none
        local = Path(known) if isinstance(known, str) else None
        if not (known and self.commit) and not self.why_offline(name):
            try:
                local = self._download_patiently(name, () if known else _PAUSES)
            except HubError:
                if not known:
                    raise
        if local:
            self.commit = local.parents[name.count("/")].name
        return local

    def _download_patiently(self, name: str, pauses: tuple[int, ...]) -> Path | None:
        left, self._held = iter(pauses), 0
        while True:
            before = self._held
            try:
                return self._download(name)
            except HubError as error:
                if self._held > before:
                    left = iter(_PAUSES)
                if error.fault not in _PASSING or not (pause := next(left, 0)):
                    raise
                log.warning("Trying %s again in %d s: %s.", name, pause, error)
                time.sleep(pause)

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import hf_hub_download

        with reported():
            try:
                if not _wants_xet():
                    self._store_blob(name)
                return Path(hf_hub_download(self.repository, name, revision=self.commit, endpoint=self.endpoint))
            except Exception as error:
                if _is_absent(error):
                    return None
                raise

    def _store_blob(self, name: str) -> None:
        """Put the file's bytes where the library finds them. It would delete the part that a broken download leaves."""
        from huggingface_hub import constants
        from huggingface_hub.utils import WeakFileLock

        remote = self._metadata(name)
        # Anything else is the library's to note in the cache, to refuse, or to fetch with Xet.
        if not remote or not re.fullmatch(r"[\w-]+", remote.etag or ""):
            return
        if not remote.size or remote.size > constants.MAX_HTTP_DOWNLOAD_SIZE:
            return
        folder = "--".join(["models", *self.repository.split("/")])
        blob, lock = self.cache / folder / "blobs" / remote.etag, self.cache / ".locks" / folder / f"{remote.etag}.lock"
        link = self.cache / folder / "snapshots" / str(remote.commit_hash) / name  # holds the bytes if links cannot
        if blob.exists() or link.exists():
            return
        for path in (blob, lock):
            path.parent.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(lock):
            if not (blob.exists() or link.exists()):
                self._complete(blob, remote, name)

    def _complete(self, blob: Path, remote: Any, name: str) -> None:
        from huggingface_hub import constants
        from huggingface_hub.file_download import http_get
        from huggingface_hub.utils import build_hf_headers

        headers = build_hf_headers()
        hosts = [urlsplit(url).netloc for url in (self.endpoint, constants.HUGGINGFACE_CO_URL_HOME)]
        if urlsplit(remote.location).netloc not in hosts:
            headers.pop("authorization", None)  # the token is not for a storage server
        part = blob.with_name(f"{blob.name}.incomplete")
        part.touch()
        # Not appended: where locks do not hold among nodes, several writers then put the same bytes in the same places.
        with part.open("r+b") as file:
            start = file.seek(0, os.SEEK_END)
            try:
                if start < remote.size:
                    options = {"headers": headers, "expected_size": remote.size, "displayed_filename": name}
                    http_get(remote.location, file, resume_size=start, **options)
            except Exception:
                self._held = max(self._held, min(file.tell(), remote.size))
                if file.tell() <= remote.size:
                    raise
            size = file.tell()
        with suppress(FileNotFoundError):  # another such writer has finished first
            if size != remote.size or (start and _fails_checksum(part, remote.etag)):
                part.unlink()
                raise HubError("its parts do not fit together", Fault.CONNECTION)
            part.replace(blob)

    def _metadata(self, name: str) -> Any:
        """None if the repository lacks the file."""
        from huggingface_hub import constants, get_hf_file_metadata

        try:
            return get_hf_file_metadata(self.url(name), timeout=constants.HF_HUB_ETAG_TIMEOUT, endpoint=self.endpoint)
        except Exception as error:
            if _is_absent(error):
                return None
            raise HubError.of(error) from error

    def cached(self, name: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(self.repository, name, revision=self.commit)
        return Path(found) if isinstance(found, str) else None

    def remote_size(self, name: str) -> int | None:
        remote = self._metadata(name)
        if remote and remote.size is None:
            raise HubError(f"it does not tell the size of {name}")
        return int(remote.size) if remote else None
