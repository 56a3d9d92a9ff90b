"""The cache of prompt embeddings and VAE posteriors: what a data set needs from it, and filling it."""

import logging
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from mindone_opensora.base.errors import UserError, listing, overflow_remedy
from mindone_opensora.base.files import file_digest, read_json, stamp, value_digest, write_json
from mindone_opensora.base.waiting import SLOW_BAR
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.buckets import Buckets
from mindone_opensora.data.cache_store import (
    CACHE_VERSION,
    CacheKey,
    Entry,
    claim,
    delete_unclaimed,
    has_entry,
    read_entry,
    write_entry,
)
from mindone_opensora.data.captions import has_words_at_risk
from mindone_opensora.data.dataset import Dataset, file_corrections
from mindone_opensora.data.memo import FileMemo
from mindone_opensora.data.old_caches import OLD_FOLDERS, OldLatents, OldTexts, in_old_files
from mindone_opensora.data.text_files import printable
from mindone_opensora.data.windows import Shape, View, Window, read_window, view_of, window_starts
from mindone_opensora.data.workers import WorkerPool, in_order
from mindone_opensora.media.frame_folder import frame_files
from mindone_opensora.media.source import BadClip

logger = logging.getLogger(__name__)

_CAPTIONS_PER_CALL = 8
_REFILL = "Run `cache` with this config and table; it redoes only what is needed. All nodes must share its folder."

# The options that decide which entries a table needs.
_CLAIMED_BY = {
    *("video_folder", "video_column", "caption_column", "use_ranges", "bucket_config", "image_size", "num_frames"),
    *("target_fps", "frame_stride", "transform_name", "small_clips", "short_clips", "views_per_clip"),
    *("max_views_per_clip", "data_rules", "video_backend", "image_column", "side_multiple"),
}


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


@dataclass
class FillSummary:
    """This rank's share."""

    texts_written: int = 0
    texts_kept: int = 0
    latents_written: int = 0
    latents_kept: int = 0
    failures: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return (
            f"Embeddings: {self.texts_written} written, {self.texts_kept} up to date. "
            f"Latents: {self.latents_written} written, {self.latents_kept} up to date. "
            f"Clips that could not be read: {len(self.failures)}."
        )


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
            raise UserError(f"{path} is not a cache record of version {CACHE_VERSION}.", _REFILL)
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
            raise UserError(f"The cache {self.folder} lacks the empty caption, for class_dropout_prob.", _REFILL)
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
            "embeddings": [c for c in contents.captioned() if not has_entry(self.folder, contents.text_key(c))],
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
            raise UserError(f"The cache {self.folder} holds no latents.", _REFILL)
        for clip, view, _ in contents.views():
            window = contents.window(clip, view)
            if not isinstance(window, BadClip):
                yield CachedView(
                    dataset.name(clip), dataset.caption(clip), view.shape, window.fps, window.values, view.start
                )


class Contents:
    """The entries that one data set and config call for, under the cache's present encoders."""

    def __init__(
        self, cache: Cache, dataset: Dataset, config: DataConfig, encoders: tuple[str, str] | None = None
    ) -> None:
        self.cache, self.folder, self.dataset, self.config = cache, cache.folder, dataset, config
        self.text_encoder, self.latent_encoder = encoders or map(cache.encoder_digest, ("text", "latent"))
        if not (self.text_encoder or self.latent_encoder):
            raise UserError(f"{self.folder} holds no cache.", _REFILL)
        for kind, encoder in (("text", self.text_encoder), ("latent", self.latent_encoder)):
            if encoder and in_old_files(config, kind):
                raise UserError(
                    f"Both {OLD_FOLDERS[kind]} and the cache {self.folder} would supply the same data.", "Unset one."
                )
        self.buckets = Buckets(dataset.sizes, config)
        self.clips = self.buckets.drawable().tolist()
        clips, threads = self.clips if self.latent_encoder else [], config.num_parallel_workers
        self._digests = cache.clip_digests(dataset, clips, threads) if clips else {}
        cached = {name: each.clips for name, each in dataset.companions.items() if each.is_cached}
        self._companion_digests = {name: cache.clip_digests(files, clips, threads) for name, files in cached.items()}
        is_corrected = self.latent_encoder and config.data_rules > 1
        self._corrections = file_corrections(dataset, self.clips, config, self.folder) if is_corrected else {}

    def text_key(self, clip: int) -> CacheKey:
        return self.cache.text_key(self.dataset.caption(clip), self.text_encoder)

    def text_keys(self) -> list[CacheKey]:
        has_empty = bool(self.text_encoder) and self.cache.needs.drops_captions
        keys = [self.text_key(clip) for clip in self.captioned()]
        return [*keys, self.cache.text_key("", self.text_encoder)] if has_empty else keys

    def claim(self) -> Path:
        keys = [*self.text_keys(), *(key for _, _, key in self.views() if key)]
        options = self.config.model_dump(mode="json", include=_CLAIMED_BY)
        settings = [options, self.cache.needs, self.text_encoder, self.latent_encoder]
        try:
            return claim(self.folder, Path(str(self.config.csv_path)).resolve(), settings, (key.digest for key in keys))
        except OSError as error:
            raise self.cache.unwritable(error) from error

    def latent_key(self, clip: int, view: View) -> CacheKey | None:
        digest, _ = self._digests[clip]
        fields: tuple = (view.shape, view.start, view.stride, view.transform, view.backend)
        if clip in self.dataset.cuts:
            fields = (*fields, view.fps, self.dataset.cuts[clip])
        elif view.fps:
            fields = (*fields, view.fps)
        if clip in self._corrections:  # an entry without them may hold the pixels as they are stored
            fields = (*fields, *self._corrections[clip])
        for name, digests in self._companion_digests.items():
            fields = (*fields, name, digests[clip][0])
        return CacheKey("latent", digest, self.latent_encoder, fields) if digest else None

    def has_changed(self, clip: int) -> bool:
        sources = [(self.dataset, self._digests)]
        sources += [(self.dataset.companions[name].clips, digests) for name, digests in self._companion_digests.items()]
        return any(stamp(files.path(clip)) != digests[clip][1] for files, digests in sources)

    def captioned(self) -> list[int]:
        """One clip for each distinct caption."""
        return list({self.dataset.caption(clip): clip for clip in self.clips}.values()) if self.text_encoder else []

    def views(self) -> Iterator[tuple[int, View, CacheKey | None]]:
        config = self.config
        for clip in self.clips if self.latent_encoder else []:
            total = int(self.dataset.sizes[clip, 0])
            for shape in dict.fromkeys(bucket.shape for bucket in self.buckets.odds(clip)):
                for start in window_starts(total, shape[0], config):
                    view = view_of(config, shape, start, config.frame_stride)
                    yield clip, view, self.latent_key(clip, view)

    def stale(self, kind: str, clips: list[int]) -> UserError:
        names = listing([repr(self.dataset.name(clip)) for clip in clips], 5)
        return UserError(f"In the cache {self.folder}, the {kind} of {names} are missing, stale or damaged.", _REFILL)

    def text(self, clip: int) -> np.ndarray:
        entry = read_entry(self.folder, self.text_key(clip))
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


def _finite(values: Any, name: str, dtype_option: str = "vae_dtype") -> np.ndarray:
    if not np.isfinite(values).all():
        raise UserError(f"The encoder of {name!r} gave values that are not finite.", overflow_remedy(dtype_option))
    return values


def _fill_texts(contents: Contents, encoder: Encoder, mine: Callable[[CacheKey], bool], summary: FillSummary) -> None:
    keys = list(filter(mine, contents.text_keys()))
    due = [key for key in keys if read_entry(contents.folder, key) is None]
    summary.texts_kept, summary.texts_written = len(keys) - len(due), len(due)
    for start in tqdm(range(0, len(due), _CAPTIONS_PER_CALL), "Encoding captions", **SLOW_BAR):
        batch = due[start : start + _CAPTIONS_PER_CALL]
        for key, values in zip(batch, encoder.encode([key.source for key in batch]), strict=True):
            write_entry(contents.folder, key, Entry(_finite(values, key.source[:60], "t5_dtype"), {}))


def _fill_latents(contents: Contents, encoder: Encoder, mine: Callable[[CacheKey], bool], summary: FillSummary) -> None:
    dataset, config = contents.dataset, contents.config
    needed = {}
    for clip, view, key in contents.views():
        if key is None:
            summary.failures[dataset.name(clip)] = "the file does not exist, or cannot be read"
        elif mine(key):
            needed[key] = (clip, view)
    due = [key for key in needed if (entry := read_entry(contents.folder, key)) is None or "failure" in entry.facts]
    summary.latents_kept = len(needed) - len(due)
    with WorkerPool(config.num_parallel_workers, config.decode_timeout) as pool:

        def start(key: CacheKey) -> Any:
            clip, view = needed[key]
            return pool.submit(dataset.name(clip), read_window, dataset.file(clip), view)

        for key, window in tqdm(in_order(due, start, pool.size), "Encoding clips", len(due), **SLOW_BAR):
            clip, view = needed[key]
            name = dataset.name(clip)
            try:
                media = dataset.read_companions(clip, view, pool, cached=True)
            except BadClip as error:
                window = error
            if contents.has_changed(clip):
                raise UserError(f"{name!r} changed while the cache was being filled.", _REFILL)
            if isinstance(window, BadClip):
                # Recorded, so that cached training replaces the clip just as uncached training would.
                summary.failures[name] = window.reason
                write_entry(contents.folder, key, Entry(np.zeros(1), {"failure": window.reason}))
                continue
            moments = _finite(encoder.encode(window.values[None])[0], name)
            media = {label: pixels[None] for label, pixels in (media | {"pixels": window.values}).items()}
            conditions = encoder.conditions(media) if encoder.conditions else {}
            extras = {label: _finite(rows[0], name) for label, rows in conditions.items()}
            facts = {"fps": window.fps, "source_frames": window.source_frames}
            write_entry(contents.folder, key, Entry(moments, facts, extras))
            summary.latents_written += 1


def fill_cache(
    dataset: Dataset,
    config: DataConfig,
    cache: Cache,
    *,
    text: Encoder | None,
    video: Encoder | None,
    rank: int = 0,
    ranks: int = 1,
) -> FillSummary:
    """Write this rank's share of the entries that are missing or damaged. An encoder with none to do is not called."""
    if not (text or video):
        raise UserError("There is nothing to cache.", "Ask for embeddings, latents or both.")

    def mine(key: CacheKey) -> bool:
        return int(key.digest[:8], 16) % ranks == rank

    contents = Contents(cache, dataset, config, (text.digest if text else "", video.digest if video else ""))
    summary = FillSummary()
    contents.claim()
    # Both records come first: an interrupted run then fails `check`, instead of passing with the previous encoder's.
    for kind, encoder in (("text", text), ("latent", video)):
        if encoder:
            cache.record_encoder(kind, encoder)
    if text:
        _fill_texts(contents, text, mine, summary)
    if video:
        _fill_latents(contents, video, mine, summary)
    for name, reason in summary.failures.items():
        logger.warning("No latents for %s: %s.", printable(name), printable(reason))
    return summary
