"""The cache of prompt embeddings and VAE posteriors, and what a data set needs from it."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.base.files import file_digest, read_json, stamp, value_digest, write_json
from mindone_opensora.base.waiting import SLOW_BAR
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.cache_store import (
    CACHE_VERSION,
    CacheKey,
    claim,
    delete_unclaimed,
    has_entry,
    read_entry,
)
from mindone_opensora.data.captions import has_words_at_risk
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.inspection import file_corrections
from mindone_opensora.data.items import Items
from mindone_opensora.data.memo import FileMemo
from mindone_opensora.data.old_caches import OLD_FOLDERS, OldLatents, OldTexts, in_old_files
from mindone_opensora.data.windows import Shape, View, Window, view_of
from mindone_opensora.data.workers import in_order
from mindone_opensora.media.frame_folder import frame_files
from mindone_opensora.media.source import BadClip

REFILL = "Run `cache` with this config and table; it redoes only what is needed. All nodes must share its folder."

# The options that decide which entries a table needs.
_CLAIMED_BY = {
    *("video_folder", "video_column", "caption_column", "use_ranges", "bucket_config", "image_size", "num_frames"),
    *("target_fps", "frame_stride", "transform_name", "small_clips", "short_clips", "views_per_clip"),
    *("max_views_per_clip", "data_rules", "video_backend", "image_column", "side_multiple"),
}
_UNCLAIMED_OPTIONS = ("num_repeats", "loss_weight")  # of those that a dataset has besides


class TextNeeds(NamedTuple):
    """What a job needs of the embeddings, besides their encoder."""

    keeps_words: bool = False
    drops_captions: bool = False  # for the empty text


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


def _content_digest(path: Path) -> str | None:
    try:
        if os.path.isdir(path):
            return value_digest([file_digest(frame) for frame in frame_files(path)])
        return file_digest(path) if os.path.isfile(path) else None
    except OSError:
        return None


class Cache:
    def __init__(self, folder: Path | str, needs: TextNeeds | None = None) -> None:
        self.folder, self.needs = Path(folder).expanduser(), needs or TextNeeds()
        self._pinned: dict[str, tuple[str, dict] | None] = {}

    def pin(self) -> None:
        """Keep to the present encoders' entries, even if another job fills the folder with other encoders."""
        self._pinned = {kind: self.encoder_record(kind) for kind in ("text", "latent")}

    def encoder_record(self, kind: str) -> tuple[str, dict] | None:
        """The digest and info of the encoder that last filled the "text" or "latent" entries."""
        if kind in self._pinned:
            return self._pinned[kind]
        path = self.folder / f"{kind}.json"
        if not path.exists():
            return None
        record = read_json(path)
        if record.get("version") != CACHE_VERSION or not {"digest", "info"} <= record.keys():
            raise UserError(f"{path} is not a cache record of version {CACHE_VERSION}.", REFILL)
        return record["digest"], record["info"]

    def encoder_digest(self, kind: str) -> str:
        """It is empty if the cache holds no entries of that kind."""
        record = self.encoder_record(kind)
        return record[0] if record else ""

    def record_encoder(self, kind: str, encoder: Encoder) -> None:
        record = {"version": CACHE_VERSION, "digest": encoder.digest, "info": encoder.info}
        try:
            write_json(self.folder / f"{kind}.json", record)
        except OSError as error:
            raise self.unwritable(error) from error

    def unwritable(self, error: OSError) -> UserError:
        return UserError(f"Cannot write to the cache {self.folder}: {error.strerror}.", "Check its path.")

    def text_key(self, caption: str, encoder: str) -> CacheKey:
        differs = self.needs.keeps_words and has_words_at_risk(caption)
        return CacheKey("text", caption, encoder, ("all words",) if differs else ())

    def empty_text(self) -> np.ndarray:
        entry = read_entry(self.folder, self.text_key("", self.encoder_digest("text")))
        if not entry:
            raise UserError(f"The cache {self.folder} lacks the empty caption, for class_dropout_prob.", REFILL)
        return entry.values

    def clip_digests(
        self, dataset: Dataset, clips: list[int], threads: int
    ) -> dict[int, tuple[str | None, str | None]]:
        """The digest of each clip's file, or None where it cannot be read, and the file's stamp at that time."""
        digests = {}
        unknown: dict[tuple[Path, str | None], list[int]] = {}  # many clips may be parts of one file
        journal = self.folder / f"digests-v{CACHE_VERSION}.jsonl"
        with FileMemo(journal, [dataset.name(clip) for clip in clips]) as memo, ThreadPoolExecutor(threads) as pool:
            for clip in clips:
                path = dataset.path(clip)
                when = stamp(path)
                digests[clip] = (memo.get(path, when), when)
                if digests[clip][0] is None:
                    unknown.setdefault((path, when), []).append(clip)
            results = in_order(unknown, lambda file: pool.submit(_content_digest, file[0]), 4 * threads)
            for (path, when), digest in tqdm(results, "Hashing clips", len(unknown), **SLOW_BAR):
                digests |= dict.fromkeys(unknown[path, when], (digest, when))
                memo.put(path, when, digest)
        return digests

    def check(self, dataset: Dataset, config: DataConfig) -> None:
        """Stop unless everything that any epoch can ask for is there and up to date."""
        contents = Contents(self, dataset, config)
        missing = {
            "embeddings": [
                c for text, c in contents.captions().items() if not has_entry(self.folder, contents.text_key(text))
            ],
            "latents": [c for c, _, key in contents.views() if key and not has_entry(self.folder, key)],
        }
        for kind, clips in missing.items():
            if clips:
                raise contents.stale(kind, list(dict.fromkeys(clips)))
        if contents.text_encoder and self.needs.drops_captions:
            self.empty_text()
        with suppress(UserError):  # a complete cache may be read-only
            contents.claim()

    def prune(self, dataset: Dataset, config: DataConfig) -> tuple[int, int]:
        """Delete the entries that no table uses. Return their number and their bytes."""
        contents = Contents(self, dataset, config)
        for clip, _, key in contents.views():
            if key is None:
                raise UserError(
                    f"{dataset.name(clip)!r} cannot be read, so its entries cannot be told from unused ones.",
                    "Restore the file, or remove its row. Nothing was deleted.",
                )
        return delete_unclaimed(self.folder, contents.claim())

    def entries(self, dataset: Dataset, config: DataConfig) -> Iterator[CachedView]:
        """Every cached view that training can be fed, in table order."""
        contents = Contents(self, dataset, config)
        if not contents.latent_encoder:
            raise UserError(f"The cache {self.folder} holds no latents.", REFILL)
        for clip, view, _ in contents.views():
            window = contents.window(clip, view)
            if not isinstance(window, BadClip):
                name, caption, conditions = dataset.name(clip), dataset.caption(clip), window.conditions or {}
                yield CachedView(name, caption, view.shape, window.fps, window.values, view.start, conditions)


def distinct_captions(items: Items) -> dict[str, int]:
    """Return each caption that training can draw, with one of its clips."""
    dataset, found = items.dataset, {}
    for clip in items.drawable().tolist():
        for caption in dataset.captions_of(clip):
            found[caption] = clip
            if (as_class := dataset.class_caption(clip, caption, items.config)) is not None:
                found[as_class] = clip
    return found


def _claiming_options(config: DataConfig) -> dict[str, Any]:
    own = set(config.changed_options())
    return config.model_dump(mode="json", include=_CLAIMED_BY | own - set(_UNCLAIMED_OPTIONS))


class Contents:
    """The entries that one data set and config call for, under the cache's present encoders."""

    def __init__(
        self, cache: Cache, dataset: Dataset, config: DataConfig, encoders: tuple[str, str] | None = None
    ) -> None:
        self.cache, self.folder, self.dataset, self.config = cache, cache.folder, dataset, config
        self.text_encoder, self.latent_encoder = encoders or map(cache.encoder_digest, ("text", "latent"))
        if not (self.text_encoder or self.latent_encoder):
            raise UserError(f"{self.folder} holds no cache.", REFILL)
        for kind, encoder in (("text", self.text_encoder), ("latent", self.latent_encoder)):
            if encoder and in_old_files(config, kind):
                raise UserError(
                    f"Both {OLD_FOLDERS[kind]} and the cache {self.folder} would supply the same data.", "Unset one."
                )
        self.items = Items(dataset, config)
        self.clips = self.items.drawable().tolist()
        clips, threads = self.clips if self.latent_encoder else [], config.num_parallel_workers
        self._digests = cache.clip_digests(dataset, clips, threads) if clips else {}
        cached = {name: each.clips for name, each in dataset.companions.items() if each.is_cached}
        self._companion_digests = {
            name: cache.clip_digests(files, [clip for clip in clips if files.names[clip]], threads)
            for name, files in cached.items()
        }
        is_corrected = self.latent_encoder and config.data_rules > 1
        self._corrections = file_corrections(dataset, self.clips, config, self.folder) if is_corrected else {}

    def text_key(self, caption: str) -> CacheKey:
        return self.cache.text_key(caption, self.text_encoder)

    def text_keys(self) -> list[CacheKey]:
        has_empty = bool(self.text_encoder) and self.cache.needs.drops_captions
        keys = list(map(self.text_key, self.captions()))
        return list(dict.fromkeys([*keys, self.text_key("")])) if has_empty else keys

    def claim(self) -> Path:
        keys = [*self.text_keys(), *(key for _, _, key in self.views() if key)]
        configs = [part.config for part in self.items.parts]
        options = [_claiming_options(config) for config in configs]
        further = [[config.csv_path for config in configs[1:]], options[1:]] if options[1:] else []
        settings = [options[0], self.cache.needs, self.text_encoder, self.latent_encoder, *further]
        try:
            return claim(self.folder, Path(str(configs[0].csv_path)).resolve(), settings, (key.digest for key in keys))
        except OSError as error:
            raise self.cache.unwritable(error) from error

    def latent_key(self, clip: int, view: View) -> CacheKey | None:
        digest, _ = self._digests[clip]
        fields: tuple = (view.shape, view.start, view.stride, view.transform, view.backend)
        if clip in self.dataset.cuts:
            fields = (*fields, view.fps, self.dataset.cuts[clip])
        elif view.fps:
            fields = (*fields, view.fps)
        if view.source_fps:
            fields = (*fields, "source_fps", view.source_fps)
        if clip in self._corrections:  # an entry without them may hold the pixels as they are stored
            fields = (*fields, *self._corrections[clip])
        for name, digests in self._companion_digests.items():
            fields = (*fields, name, digests[clip][0] if clip in digests else "white")
        return CacheKey("latent", digest, self.latent_encoder, fields) if digest else None

    def has_changed(self, clip: int) -> bool:
        sources = [(self.dataset, self._digests)]
        sources += [(self.dataset.companions[name].clips, digests) for name, digests in self._companion_digests.items()]
        return any(stamp(files.path(clip)) != digests[clip][1] for files, digests in sources if clip in digests)

    def captions(self) -> dict[str, int]:
        return distinct_captions(self.items) if self.text_encoder else {}

    def views(self) -> Iterator[tuple[int, View, CacheKey | None]]:
        for clip in self.clips if self.latent_encoder else []:
            config = self.dataset.options_of(clip, self.config)
            for shape, start in self.items.windows(clip):
                view = view_of(config, shape, start, config.frame_stride)
                yield clip, view, self.latent_key(clip, view)

    def stale(self, kind: str, clips: list[int]) -> UserError:
        names = listing([repr(self.dataset.name(clip)) for clip in clips], 5)
        return UserError(f"In the cache {self.folder}, the {kind} of {names} are missing, stale or damaged.", REFILL)

    def text(self, clip: int, caption: str) -> np.ndarray:
        entry = read_entry(self.folder, self.text_key(caption))
        if entry is None:
            raise self.stale("embeddings", [clip])
        return entry.values

    def window(self, clip: int, view: View) -> Window | BadClip:
        key = self.latent_key(clip, view)
        if key is None:
            return BadClip(self.dataset.name(clip), "the file does not exist, or cannot be read")
        entry = read_entry(self.folder, key)
        if entry is None:
            raise self.stale("latents", [clip])
        if "failure" in entry.facts:
            return BadClip(self.dataset.name(clip), entry.facts["failure"])
        return Window(entry.values, **entry.facts, conditions=entry.extras)


def open_stores(
    cache: Cache | None, dataset: Dataset, config: DataConfig
) -> tuple[Contents | OldTexts | None, Contents | OldLatents | None]:
    """Return what supplies the embeddings and the latents in place of their encoders."""
    contents = Contents(cache, dataset, config) if cache else None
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
    return config.model_copy(update=dict.fromkeys(("cache_folder", *OLD_FOLDERS.values())))
