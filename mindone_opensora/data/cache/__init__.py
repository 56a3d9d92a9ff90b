"""The cache of prompt embeddings and VAE posteriors, and what a table needs from it."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.base.files import value_digest
from mindone_opensora.base.places import as_place
from mindone_opensora.base.waiting import doing
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.cache.claims import Claim, DamagedClaim, arrays_of, claimed_entries, read_claim, write_claim
from mindone_opensora.data.cache.entries import KEY_VERSION
from mindone_opensora.data.cache.files import CacheFiles
from mindone_opensora.data.cache.footage import CLIPS, Survey
from mindone_opensora.data.cache.keys import Keys, TextNeeds, pictured
from mindone_opensora.data.cache.pruning import delete_unclaimed
from mindone_opensora.data.cache.recorded import Inventory, RecordedDataset, inventory_of, reading_options, to_arrays
from mindone_opensora.data.cache.store import Store
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.items import Items
from mindone_opensora.data.old_caches import OLD_FOLDERS, OldLatents, OldTexts, in_old_files
from mindone_opensora.data.windows import Shape, View, Window
from mindone_opensora.media.source import BadClip

CACHE_VERSION = 2
REFILL = "Run `cache` with this config and table; it redoes only what is needed. All nodes must share its folder."
WITHOUT_FOOTAGE = "To train from the cache alone, pass --use_recorded_table True."
UNREADABLE = "the file does not exist, or cannot be read"

# The options that decide which entries a table needs.
_CLAIMED_BY = {
    *("video_folder", "video_column", "caption_column", "use_ranges", "bucket_config", "image_size", "num_frames"),
    *("target_fps", "frame_stride", "transform_name", "small_clips", "short_clips", "views_per_clip"),
    *("max_views_per_clip", "data_rules", "video_backend", "image_column", "side_multiple"),
}
_UNCLAIMED_OPTIONS = ("num_repeats", "loss_weight")  # of those that a dataset has besides


class Encoder(NamedTuple):
    digest: str  # of everything on the encoder's side that changes its output
    info: dict
    encode: Callable
    # More to store with a clip's latents, from its `pixels` and those of its companions:
    conditions: Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]] | None = None


class CachedView(NamedTuple):
    name: str
    caption: str
    bucket: Shape
    fps: float
    moments: np.ndarray  # [2C, t, h, w]
    start: int
    conditions: dict[str, np.ndarray]


class Cache:
    def __init__(self, folder: Path | str, needs: TextNeeds | None = None) -> None:
        self.files, self.needs = CacheFiles(folder), needs or TextNeeds()
        self._pinned: dict[str, tuple[str, dict] | None] = {}
        self._checked: Contents | None = None

    def pin(self) -> None:
        """Keep to the present encoders' entries, even if another job fills the folder with other encoders."""
        self._pinned = {kind: self.encoder_record(kind) for kind in ("text", "latent")}

    def encoder_record(self, kind: str) -> tuple[str, dict] | None:
        """The digest and info of the encoder that last filled the "text" or "latent" entries."""
        if kind in self._pinned:
            return self._pinned[kind]
        if (text := self.files.read(f"{kind}.json")) is None:
            return None
        with suppress(ValueError, KeyError, TypeError):
            if (record := json.loads(text))["version"] in range(1, CACHE_VERSION + 1):
                return record["digest"], record["info"]
        raise UserError(f"{self.files / kind}.json is not a cache record that this release can read.", REFILL)

    def encoder_digest(self, kind: str) -> str:
        """It is empty if the cache holds no entries of that kind."""
        record = self.encoder_record(kind)
        return record[0] if record else ""

    def record_encoder(self, kind: str, encoder: Encoder) -> None:
        record = {"version": CACHE_VERSION, "digest": encoder.digest, "info": encoder.info}
        with self.files.writing(f"{kind}.json") as path:
            path.write_text(json.dumps(record, indent=2) + "\n")

    def empty_text(self) -> np.ndarray:
        """Call it after `check`."""
        assert self._checked
        return self._checked.empty_text()

    def contents(self, dataset: Dataset, config: DataConfig) -> "Contents":
        """Those that were checked serve again, since a large table takes a while to look at."""
        checked = self._checked
        is_same = checked and checked.dataset is dataset and checked.config == config
        return checked if checked and is_same else Contents(self, dataset, config)

    def check(self, dataset: Dataset, config: DataConfig, claims: bool = True) -> None:
        """Stop unless everything that any epoch can ask for is there and up to date. It reads no entry."""
        contents = Contents(self, dataset, config)
        contents.check()
        self._checked = contents
        if claims and contents.survey:
            with suppress(UserError):  # a complete cache may be read-only
                # Files that are away for the moment must not spoil the record of the whole table.
                if not ((contents.survey.missing or lacks_files(dataset)) and contents.earlier_claim()):
                    contents.claim()

    def prune(self, dataset: Dataset, config: DataConfig) -> tuple[int, int]:
        """Delete the entries that no table uses. Return their number and their bytes."""
        contents = Contents(self, dataset, config)
        for clip in contents.unreadable():
            raise UserError(
                f"{dataset.name(clip)!r} cannot be read, so its entries cannot be told from unused ones.",
                "Restore the file, or remove its row. Nothing was deleted.",
            )
        contents.claim()
        return delete_unclaimed(self.files, lambda: claimed_entries(self.files, contents.inventory.numbers()))

    def entries(self, dataset: Dataset, config: DataConfig) -> Iterator[CachedView]:
        """Every cached view that training can be fed, in table order."""
        contents = Contents(self, dataset, config)
        if not contents.latent_encoder:
            raise UserError(f"The cache {self.files} holds no latents.", REFILL)
        for clip, view, _ in contents.keys.views():
            window = contents.window(clip, view)
            if not isinstance(window, BadClip):
                name, caption, conditions = dataset.name(clip), dataset.caption(clip), window.conditions or {}
                yield CachedView(name, caption, view.shape, window.fps, window.values, view.start, conditions)


def lacks_files(dataset: Dataset) -> bool:
    """Whether rows were left out because their files are not there."""
    return any("exist" in reason for _, reason in dataset.rejected)


def claiming_options(config: DataConfig) -> dict[str, Any]:
    own = set(config.changed_options())
    return config.model_dump(mode="json", include=_CLAIMED_BY | own - set(_UNCLAIMED_OPTIONS))


class Contents:
    """The entries that one data set and config call for, under the cache's present encoders."""

    def __init__(
        self,
        cache: Cache,
        dataset: Dataset,
        config: DataConfig,
        encoders: tuple[str, str] | None = None,
        survey: Survey | None = None,
    ) -> None:
        self.cache, self.files, self.dataset, self.config = cache, cache.files, dataset, config
        self.text_encoder, self.latent_encoder = encoders or map(cache.encoder_digest, ("text", "latent"))
        if not (self.text_encoder or self.latent_encoder):
            raise UserError(f"{self.files} holds no cache.", REFILL)
        for kind, encoder in (("text", self.text_encoder), ("latent", self.latent_encoder)):
            if encoder and in_old_files(config, kind):
                raise UserError(
                    f"Both {OLD_FOLDERS[kind]} and the cache {self.files} would supply the same data.", "Unset one."
                )
        self.items = Items(dataset, config)
        self.drawable = self.items.drawable()
        self.survey: Survey | None = None  # unless the table is a recorded one
        self._recorded: Inventory | None
        if isinstance(dataset, RecordedDataset):
            self._recorded, self.footage = dataset.inventory, dataset.inventory.footage
        else:
            clips = self.drawable.tolist() if self.latent_encoder else []
            self.survey = survey or Survey(dataset, clips, config, self.files.on_disk)
            self._recorded = self._claimed_inventory(self.survey)
            self.footage = self._recorded.footage if self._recorded else self.survey.footage
        self.keys = Keys(self.items, self.footage, self.text_encoder, self.latent_encoder, cache.needs)

    @cached_property
    def store(self) -> Store:
        with doing(f"Reading the indices of {self.files}"):
            return Store(self.files, may_round=self.config.cache_dtype == "half")

    @cached_property
    def _job(self) -> tuple[str, str]:
        """Its first table, and a name that is the same for all jobs that need the same entries of it."""
        configs = [part.config for part in self.items.parts]
        options = [claiming_options(config) for config in configs]
        further: list[Any] = [[config.csv_path for config in configs[1:]], options[1:]] if options[1:] else []
        further += [*pictured(self.dataset), *(config.trigger_word for config in configs if config.trigger_word)]
        table = str(as_place(str(configs[0].csv_path)).resolve())
        settings = [options[0], self.cache.needs, self.text_encoder, self.latent_encoder, *further]
        return table, value_digest([table, settings])[:16]

    @cached_property
    def _description(self) -> Claim:
        assert self.survey
        dataset, configs = self.dataset, [part.config for part in self.items.parts]
        options = reading_options(self.config) | self.config.model_dump(mode="json", include={"datasets"})
        tables, windows = list(map(reading_options, configs)), list(map(claiming_options, configs))
        rows = [dataset.digest, dataset.rejected, dataset.companion_digests]
        fingerprint = value_digest([KEY_VERSION, options, tables, rows, self.survey.fingerprint()])
        encoders, keeps_words = [self.text_encoder, self.latent_encoder], self.cache.needs.keeps_words
        return Claim(self._job[0], len(dataset), encoders, keeps_words, options, tables, windows, fingerprint)

    def earlier_claim(self) -> Claim | None:
        try:
            return read_claim(self.files, self._job[1])
        except DamagedClaim:  # it is written anew
            return None

    def _claimed_inventory(self, survey: Survey) -> Inventory | None:
        """Return what this job has worked out before, if nothing has changed since."""
        claim = self.earlier_claim()
        if claim and claim.fingerprint == self._description.fingerprint:
            with suppress(DamagedClaim), arrays_of(self.files, claim) as arrays:
                inventory = inventory_of(arrays)
                return inventory if survey.is_covered_by(inventory.footage) else None
        return None

    @cached_property
    def inventory(self) -> Inventory:
        return self._recorded or self.keys.inventory()

    def claim(self) -> None:
        """Record the table and its entries, unless the cache has that record already."""
        if self._recorded:
            return
        contents = hashlib.sha256(self._description.fingerprint.encode() + self.inventory.numbers().tobytes())
        claim = self._description._replace(arrays=f"{self._job[1]}-{contents.hexdigest()[:16]}.npz")
        with doing("Recording the table"):
            write_claim(self.files, self._job[1], claim, to_arrays(self.dataset, self.inventory))

    def unreadable(self) -> list[int]:
        is_read = self.footage.digests[CLIPS][self.drawable].any(axis=1)
        return self.drawable[~is_read].tolist() if self.latent_encoder else []

    def require_some_footage(self) -> None:
        if (lost := self.unreadable()) and len(lost) == len(self.drawable):
            raise UserError(
                f"None of the table's clips can be read; the first is {self.dataset.address(lost[0])!r}.",
                f"Check video_folder. {WITHOUT_FOOTAGE}",
            )

    def check(self) -> None:
        if self.survey:
            self.require_some_footage()
        for kind, (numbers, clips) in self.inventory.needed.items():
            if kind == "pictures" and self.survey:  # they are read from the footage
                continue
            if len(lacking := clips[~self.store.holds(numbers) & (clips >= 0)]):
                raise self.stale(kind, list(dict.fromkeys(lacking.tolist())))
        if self.text_encoder and self.cache.needs.drops_captions:
            self.empty_text()

    def stale(self, kind: str, clips: list[int]) -> UserError:
        names = listing([repr(self.dataset.name(clip)) for clip in clips], 5)
        return UserError(f"In the cache {self.files}, the {kind} of {names} are missing, stale or damaged.", REFILL)

    def empty_text(self) -> np.ndarray:
        if not (entry := self.store.read(self.keys.text_key(""))):
            raise UserError(f"The cache {self.files} lacks the empty caption, for class_dropout_prob.", REFILL)
        return entry.values

    def text(self, clip: int, caption: str) -> np.ndarray:
        entry = self.store.read(self.keys.text_key(caption))
        if entry is None:
            raise self.stale("embeddings", [clip])
        return entry.values

    def window(self, clip: int, view: View) -> Window | BadClip:
        key = self.keys.latent_key(clip, view)
        if key is None:
            return BadClip(self.dataset.name(clip), UNREADABLE)
        entry = self.store.read(key)
        if entry is None:
            raise self.stale("latents", [clip])
        if entry.is_failure:
            return BadClip(self.dataset.name(clip), entry.facts["failure"])
        return Window(entry.values, **entry.facts, conditions=entry.extras)

    def pictures(self, clip: int, view: View) -> dict[str, np.ndarray]:
        if (key := self.keys.picture_key(clip, view)) is None:
            return {}
        if (entry := self.store.read(key)) is None:
            raise self.stale("pictures", [clip])
        if entry.is_failure:
            raise BadClip(self.dataset.name(clip), entry.facts["failure"])
        return entry.extras or {}


def open_stores(
    cache: Cache | None, dataset: Dataset, config: DataConfig
) -> tuple[Contents | OldTexts | None, Contents | OldLatents | None]:
    """Return what supplies the embeddings and the latents in place of their encoders."""
    contents = cache.contents(dataset, config) if cache else None
    texts: Contents | OldTexts | None = contents if contents and contents.text_encoder else None
    latents: Contents | OldLatents | None = contents if contents and contents.latent_encoder else None
    if in_old_files(config, "text"):
        texts = OldTexts(dataset.names, config)
        texts.check(dataset.captions)
    if in_old_files(config, "latent"):
        latents = OldLatents(dataset.names, config)
        latents.check(dataset.names)
    return texts, latents


def without_stores(config: DataConfig) -> DataConfig:
    unset = dict.fromkeys(("cache_folder", *OLD_FOLDERS.values()))
    return config.model_copy(update={**unset, "use_recorded_table": False})
