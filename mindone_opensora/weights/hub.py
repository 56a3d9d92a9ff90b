"""Fetches from the Hugging Face hub only the files that a model needs."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mindone_opensora.base.errors import UserError, suggest
from mindone_opensora.weights.containers import INDEX_SUFFIX, WEIGHT_SUFFIXES, needed_shards, weight_names

HUB_SCHEME = "hf://"
_PART = r"\w[\w.-]*"
_HUB_NAME = re.compile(rf"({_PART}/{_PART})((?:/{_PART})*)", re.ASCII)


def locate(source: str) -> Path:
    """The local file or folder for a path, or for a hub name after fetching it. A local path comes first."""
    path = Path(source).expanduser()
    if source and path.exists():
        return path
    found = _HUB_NAME.fullmatch(source.removeprefix(HUB_SCHEME))
    if not found or found[1].endswith(WEIGHT_SUFFIXES):
        raise _no_such_path(source, path)
    if not source.startswith(HUB_SCHEME) and Path(path.parts[0]).is_dir():
        raise _no_such_path(source, path, f"If it is a hub name, write {HUB_SCHEME}{source}.")
    return _Repository(source, found[1]).fetch_model(found[2].lstrip("/"))


def absolute_source(source: str) -> str:
    """A local path as it can be found from any folder; any other name as it is."""
    return str(Path(source).resolve()) if Path(source).exists() else source


def _no_such_path(source: str, path: Path, advice: str = "") -> UserError:
    nearest = suggest(path.name, [entry.name for entry in path.parent.iterdir()]) if path.parent.is_dir() else ""
    return UserError(
        f"The weights '{source}' do not exist.",
        f"{nearest or 'Give a file, a folder or a hub name such as org/model.'} {advice}".strip(),
    )


@contextmanager
def _endpoint() -> Iterator[str | None]:
    """HF_ENDPOINT as it is now. For a mirror Xet is off meanwhile, as it would fetch from the hub's own servers."""
    from huggingface_hub import constants  # the client read its variables into these when it was imported

    endpoint, before = os.environ.get("HF_ENDPOINT", "").rstrip("/"), constants.HF_HUB_DISABLE_XET
    is_mirror = endpoint not in ("", constants.HUGGINGFACE_CO_URL_HOME.rstrip("/"))
    if is_mirror and not os.environ.get("HF_HUB_DISABLE_XET"):
        constants.HF_HUB_DISABLE_XET = True
    try:
        yield endpoint or None
    finally:
        constants.HF_HUB_DISABLE_XET = before


class _Repository:
    def __init__(self, source: str, name: str) -> None:
        self.source, self.name = source, name
        self.commit: str | None = None  # of the first file, so that all come from one revision

    def fetch_model(self, inside: str) -> Path:
        if inside.endswith((*WEIGHT_SUFFIXES, ".json", "spiece.model")):
            return self._with_shards(inside, self._require(inside))
        prefix = f"{inside}/" if inside else ""
        folder = self._require(f"{prefix}config.json").parent
        for name in weight_names(folder):
            if weights := self._fetch(prefix + name):
                self._with_shards(prefix + name, weights)
                self._fetch(f"{prefix}spiece.model")
                return folder
        raise self._unavailable("it has no weights under a standard name, or they could not be downloaded")

    def _with_shards(self, name: str, local: Path) -> Path:
        if name.endswith(INDEX_SUFFIX):
            for shard in needed_shards(local):
                self._require(name.removesuffix(local.name) + shard)
        return local

    def _require(self, name: str) -> Path:
        if local := self._fetch(name):
            return local
        raise self._unavailable(f"it has no {name}, or the hub cannot be reached")

    def _fetch(self, name: str) -> Path | None:
        """Download a file. None if the repository lacks it or, without a connection, the cache does."""
        from huggingface_hub import hf_hub_download  # slow to import, and local weights do not need it
        from huggingface_hub.utils import EntryNotFoundError

        try:
            with _endpoint() as endpoint:
                local = Path(hf_hub_download(self.name, name, revision=self.commit, endpoint=endpoint))
        except EntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise self._unavailable(str(error).strip().partition("\n")[0] or type(error).__name__) from error
        self.commit = local.parents[name.count("/")].name
        return local

    def _unavailable(self, reason: str) -> UserError:
        return UserError(
            f"'{self.source}' is not a local file or folder, and the hub did not supply {self.name}: {reason}.",
            "Check the spelling. For a hub model, check the connection, HF_ENDPOINT and, if it is gated, HF_TOKEN.",
        )
