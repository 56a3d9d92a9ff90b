"""Finds weights by their path or hub name, and fetches only the files that a model needs."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

from mindone_opensora.base.errors import UserError, listing, suggest
from mindone_opensora.weights.containers import (
    INDEX_SUFFIX,
    WEIGHT_SUFFIXES,
    distinct_models,
    is_pattern,
    needed_shards,
    shard_names,
    weight_names,
)
from mindone_opensora.weights.hubs.client import DownloadFailed, Fault, HubClient, HubError
from mindone_opensora.weights.hubs.hugging_face import HuggingFace
from mindone_opensora.weights.hubs.modelscope import ModelScope, name_on_modelscope
from mindone_opensora.weights.t5 import VOCABULARY_FILES

log = logging.getLogger(__name__)

HUB_SCHEME, HUB_VARIABLE = "hf://", "OPENSORA_HUB"
_PART = r"\w[\w.-]*"
_HUB_NAME = re.compile(
    rf"(?P<scheme>hf://|modelscope:(?://)?)?(?P<name>{_PART}/{_PART})(?P<inside>(/{_PART})*)/?", re.A
)
HIDDEN_PLACE = re.compile(r"local:(?P<option>\w+):(?P<digest>[0-9a-f]{32})")  # see places.py
_BRIEF_SECONDS = 4
_records: list[set[Path]] = []


def locate(source: str) -> Path:
    """The local file or folder for a path, a pattern of shards, or a hub name, which is fetched. A path comes first."""
    path = Path(source).expanduser()
    if source and path.exists():
        return path
    if is_hub_name(source):
        return HubSource(source).fetch()
    if place := HIDDEN_PLACE.match(source):
        raise UserError(
            f"The file was made with local weights, and this account has no note of where they are ({place[0]}).",
            f"Name them in --{place['option']}.",
        )
    if is_pattern(path.name) and (found := _matches(path)):
        if len(found) > 1:
            names = listing([each.name for each in found])
            raise UserError(f"'{source}' matches more than the shards of one model.", f"Name one of {names}.")
        return found[0]
    advice = f"If it is a hub name, write {HUB_SCHEME}{source} or modelscope:{source}." if _parsed(source) else ""
    nearest = suggest(path.name, [entry.name for entry in path.parent.iterdir()]) if path.parent.is_dir() else ""
    raise UserError(
        f"The weights '{source}' do not exist.",
        f"{nearest or 'Give a file, a folder or a hub name such as org/model.'} {advice}".strip(),
    )


def _matches(pattern: Path) -> list[Path]:
    files = sorted(path for path in pattern.parent.glob("[!.]*") if fnmatchcase(path.name, pattern.name))
    return distinct_models([path for path in files if path.name.endswith(WEIGHT_SUFFIXES)])


def absolute_source(source: str) -> str:
    """A local path as it can be found from any folder; any other name as it is."""
    path = Path(source)
    # In the hub's cache a file is a link into another folder, where its fellow shards have no names.
    needs_its_folder = path.exists() and (shard_names(path.name) or path.name.endswith(INDEX_SUFFIX))
    if needs_its_folder or (is_pattern(path.name) and _matches(path)):
        return str(path.parent.resolve() / path.name)
    return str(path.resolve()) if path.exists() else source


@contextmanager
def recorded_files() -> Iterator[set[Path]]:
    """Collects the files that a hub, or its cache, supplies meanwhile."""
    _records.append(set())
    try:
        yield _records[-1]
    finally:
        _records.pop()


def _parsed(source: str) -> re.Match[str] | None:
    found = _HUB_NAME.fullmatch(source)
    return found if found and not found["name"].endswith(WEIGHT_SUFFIXES) else None


def is_hub_name(source: str) -> bool:
    """A name that starts with a local folder is taken for a mistyped path."""
    found = _parsed(source)
    return bool(found and (found["scheme"] or not Path(source.partition("/")[0]).is_dir()))


def _client(scheme: str | None, repository: str) -> HubClient:
    if scheme:
        return HuggingFace(repository) if scheme == HUB_SCHEME else ModelScope(repository)
    chosen = os.environ.get(HUB_VARIABLE) or "huggingface"
    if chosen.lower() not in ("huggingface", "modelscope"):
        raise UserError(f"{HUB_VARIABLE} is '{chosen}'.", "Set it to huggingface or modelscope.")
    return ModelScope(name_on_modelscope(repository)) if chosen.lower() == "modelscope" else HuggingFace(repository)


class HubSource:
    """A model's folder in a repository, or one file."""

    def __init__(self, source: str) -> None:
        found = _parsed(source)
        assert found, "is_hub_name comes first"
        self.source, self.inside = source, found["inside"].lstrip("/")
        self.client = _client(found["scheme"], found["name"])
        self._prefix = f"{self.inside}/" if self.inside else ""
        self._is_file = self.inside.endswith((*WEIGHT_SUFFIXES, ".json", *VOCABULARY_FILES))
        self._first = self.inside if self._is_file else f"{self._prefix}config.json"
        self._fetched: dict[str, Path | None] = {}
        self._refusals: dict[str, HubError] = {}

    def fetch(self) -> Path:
        for name in self._names(self._fetch):
            local = self._require(name)
            for record in _records:
                record.add(local)
        first = self._require(self._first)
        return first if self._is_file else first.parent

    def answers_soon(self) -> bool:
        """The answer holds for the requests that follow, so that none of them waits for a hub that is not there."""
        return not self.client.why_offline(self._first, _BRIEF_SECONDS, is_patient=False)

    def size(self) -> tuple[int | None, bool]:
        """Return its bytes, if they can be told, and whether all are in the cache. Only configs are fetched."""
        is_online = self.answers_soon()
        sizes: dict[str, int | None] = {}

        def size_of(name: str) -> int | None:
            if name not in sizes:
                local = self.client.cached(name)
                sizes[name] = local.stat().st_size if local else self.client.remote_size(name) if is_online else None
            return sizes[name]

        try:
            names = list(self._names(lambda name: size_of(name) is not None))
            if None not in (known := [size_of(name) for name in names]):
                return sum(filter(None, known)), all(map(self.client.cached, names))
        except (HubError, UserError) as error:
            if is_online:
                reason = error.message if isinstance(error, UserError) else f"{error}."
                log.warning("The size of %s is not known: %s", self.source, reason)
        return None, False

    def _names(self, exists: Callable[[str], object]) -> Iterator[str]:
        """The files that make up the model."""
        weights = self._first
        if not self._is_file:
            yield self._first
            standard = (self._prefix + name for name in weight_names(self._require(self._first).parent))
            if not (weights := next(filter(exists, standard), "")):
                refused = next(iter(self._refusals), None)
                raise self._unavailable("it has no weights under a standard name", refused)
        yield from shard_names(weights) or [weights]
        if weights.endswith(INDEX_SUFFIX):
            index = self._require(weights)
            yield from (weights.removesuffix(index.name) + shard for shard in needed_shards(index))
        if not self._is_file:
            yield from islice(filter(exists, (self._prefix + name for name in VOCABULARY_FILES)), 1)

    def _fetch(self, name: str) -> Path | None:
        if name not in self._fetched:
            try:
                self._fetched[name] = self.client.fetch(name)
            except HubError as error:
                if error.fault is not Fault.REFUSED:
                    raise DownloadFailed(*self._explained(error, name)) from error
                # Some mirrors refuse the files that they lack, so it is an error only if the file is needed.
                self._fetched[name], self._refusals[name] = None, error
        return self._fetched[name]

    def _require(self, name: str) -> Path:
        if local := self._fetch(name):
            return local
        raise self._unavailable(f"it has no {name}", name)

    def _unavailable(self, absence: str, name: str | None) -> UserError:
        if name in self._refusals:
            return UserError(*self._explained(self._refusals[name], name))
        if offline := self.client.why_offline(self._first):
            lack = f"{offline}, and the cache {self.client.cache} lacks {name or 'its weights'}"
            return UserError(*self._explained(HubError(lack, offline.fault)))
        return UserError(self._explained(HubError(absence))[0], "Check the spelling, and the repository's files.")

    def _explained(self, error: HubError, name: str | None = None) -> tuple[str, str]:
        """Return the message and the remedy."""
        client = self.client
        ways = (
            f"{client.other_ways}; or run `mindone-opensora download` with this config on a machine that has a "
            "network, and share its cache."
        )
        again = "run the command again: the download goes on where it stopped."
        reasons = {
            Fault.CONNECTION: f"the connection broke ({error})",
            Fault.CACHE: f"the cache {client.cache} cannot be written ({error})",
        }
        remedies = {
            Fault.REFUSED: f"Check the spelling. If it is gated or private, get access to it and set "
            f"{client.token_variable} to a valid token. Is a firewall in the way? {ways}",
            Fault.RATE_LIMITED: f"Wait a few minutes, or set {client.token_variable}, and {again} {ways}",
            Fault.SERVER: f"Try again later, or set HF_HUB_OFFLINE=1 if the cache has all that the job needs. {ways}",
            Fault.CERTIFICATE: "If a proxy signs the traffic, name its certificate in SSL_CERT_FILE and "
            f"REQUESTS_CA_BUNDLE. {ways}",
            Fault.CONNECTION: f"{again.capitalize()} {ways}",
            Fault.CACHE: f"Make room or mend its permissions, and {again} {client.cache_variable} moves the cache.",
        }
        wanted = f"{client.repository}/{name}" if name else client.repository
        return (
            f"'{self.source}' is not a local file or folder, and {client.title} did not supply {wanted}: "
            f"{reasons.get(error.fault, error)}.",
            remedies.get(error.fault, ways),
        )
