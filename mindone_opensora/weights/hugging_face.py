"""The Hugging Face hub and its mirrors. Its library is slow to import, and local weights do not need it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mindone_opensora.weights.hub_client import HubClient, HubError

_METADATA_SECONDS = 10


class HuggingFace(HubClient):
    title, token_variable = "the hub", "HF_TOKEN"
    other_ways = "Name a mirror in HF_ENDPOINT; or set OPENSORA_HUB=modelscope"

    def __init__(self, repository: str) -> None:
        from huggingface_hub import constants  # the library read its variables into these when it was imported

        super().__init__(repository, os.environ.get("HF_ENDPOINT", "").rstrip("/") or constants.ENDPOINT)
        self.commit: str | None = None  # of the first file, so that all come from one revision

    def url(self, name: str) -> str:
        from huggingface_hub import hf_hub_url

        return str(hf_hub_url(self.repository, name, endpoint=self.endpoint))

    @contextmanager
    def _plain_http_for_a_mirror(self) -> Iterator[None]:
        """Xet would fetch from the hub's own servers."""
        from huggingface_hub import constants

        before = constants.HF_HUB_DISABLE_XET
        if self.endpoint != constants.HUGGINGFACE_CO_URL_HOME.rstrip("/") and not os.environ.get("HF_HUB_DISABLE_XET"):
            constants.HF_HUB_DISABLE_XET = True
        try:
            yield
        finally:
            constants.HF_HUB_DISABLE_XET = before

    def fetch(self, name: str) -> Path | None:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.utils import EntryNotFoundError

        known = self.commit and try_to_load_from_cache(self.repository, name, revision=self.commit)
        if not isinstance(known, str | None):  # the cache remembers that this revision lacks it
            return None
        offline = {"local_files_only": True} if self.why_offline(name) else {}
        try:
            with self._plain_http_for_a_mirror():
                local = hf_hub_download(self.repository, name, revision=self.commit, endpoint=self.endpoint, **offline)
        except EntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise HubError.of(error) from error
        self.commit = Path(local).parents[name.count("/")].name
        return Path(local)

    def cached(self, name: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(self.repository, name, revision=self.commit)
        return Path(found) if isinstance(found, str) else None

    def remote_size(self, name: str) -> int | None:
        from huggingface_hub import get_hf_file_metadata
        from huggingface_hub.utils import EntryNotFoundError

        try:
            size: int | None = get_hf_file_metadata(self.url(name), timeout=_METADATA_SECONDS).size
        except EntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise HubError.of(error) from error
        if size is None:
            raise HubError(f"it does not tell the size of {name}")
        return size
