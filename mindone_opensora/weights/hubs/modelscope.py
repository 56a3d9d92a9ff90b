"""ModelScope, through its own client, which goes on with a broken download by itself."""

from functools import cached_property
from pathlib import Path
from typing import Any

from mindone_opensora.base.errors import UserError
from mindone_opensora.weights.hubs.client import HubClient, HubError, reported

# The owner on ModelScope, for an owner or a repository of the Hugging Face hub.
_OWNERS = {
    "THUDM": "ZhipuAI",
    "zai-org": "ZhipuAI",
    "hpcai-tech": "luchentech",
    "DeepFloyd/t5-v1_1-xxl": "AI-ModelScope",
    "PixArt-alpha/pixart_sigma_sdxlvae_T5_diffusers": "AI-ModelScope",
    "stabilityai/sd-vae-ft-ema": "AI-ModelScope",
}


def name_on_modelscope(repository: str) -> str:
    owner, _, name = repository.partition("/")
    return f"{_OWNERS.get(repository) or _OWNERS.get(owner, owner)}/{name}"


class ModelScope(HubClient):
    title, token_variable, cache_variable = "ModelScope", "MODELSCOPE_API_TOKEN", "MODELSCOPE_CACHE"
    other_ways = "Name a mirror in MODELSCOPE_ENDPOINT; or write hf://org/name, with a mirror in HF_ENDPOINT"

    def __init__(self, repository: str) -> None:
        try:
            from modelscope_hub import HubApi, HubConfig
        except ImportError as error:
            raise UserError(
                f"{repository} is to come from ModelScope, whose client is not installed.",
                "Run `pip install modelscope-hub`, or install mindone-opensora with the extra `modelscope`.",
            ) from error
        settings = HubConfig()  # reads the variables as they are now
        super().__init__(repository, str(settings.endpoint), Path(settings.cache_dir))
        self._api, self._keeps_to_the_cache = HubApi(settings), False

    @cached_property
    def _files(self) -> dict[str, Any]:
        with reported():
            return {file.path: file for file in self._api.list_repo_files(self.repository, "model") if not file.is_dir}

    def fetch(self, name: str) -> Path | None:
        local = self.cached(name)
        if self._keeps_to_the_cache or self.why_offline(name):
            return local
        try:
            file = self._files.get(name)
        except HubError:
            if not local:
                raise
            self._keeps_to_the_cache = True  # a firewall's proxy may answer, and refuse everything
            return local
        if not file:
            return None
        if local and local.stat().st_size == file.size:  # given a checksum, the client would read it all again
            return local
        checks = {"file_size": file.size, "expected_sha256": file.sha256}
        with reported():
            return Path(self._api.download_file(self.repository, "model", name, **checks))

    def cached(self, name: str) -> Path | None:
        from modelscope_hub import CacheNotFound

        try:
            return Path(self._api.download_file(self.repository, "model", name, local_files_only=True))
        except CacheNotFound:
            return None

    def remote_size(self, name: str) -> int | None:
        return int(self._files[name].size) if name in self._files else None
