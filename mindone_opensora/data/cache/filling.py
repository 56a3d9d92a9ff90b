"""Writes the entries that a cache lacks."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tqdm import tqdm

from mindone_opensora.base.errors import UserError, overflow_remedy
from mindone_opensora.base.waiting import SLOW_BAR
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.cache import REFILL, UNREADABLE, Cache, Contents, Encoder
from mindone_opensora.data.cache.entries import CacheKey, Entry
from mindone_opensora.data.cache.footage import Survey
from mindone_opensora.data.cache.store import ShardWriter, Store, publish_leftovers
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.text_files import printable
from mindone_opensora.data.windows import View, read_window
from mindone_opensora.data.workers import WorkerPool, in_order
from mindone_opensora.media.source import BadClip

logger = logging.getLogger(__name__)

_CAPTIONS_PER_CALL = 8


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


def _finite(values: Any, name: str, dtype_option: str = "vae_dtype") -> np.ndarray:
    if not np.isfinite(values).all():
        raise UserError(f"The encoder of {name!r} gave values that are not finite.", overflow_remedy(dtype_option))
    return values


def is_share_of(rank: int, ranks: int, key: CacheKey) -> bool:
    return int(key.digest[:8], 16) % ranks == rank


def _lacking(store: Store, keys: Iterable[CacheKey], verifies: bool) -> list[CacheKey]:
    """A clip that failed is tried again."""
    return [
        key
        for key in tqdm(keys, "Checking entries", **SLOW_BAR)
        if (verifies or not store.holds_values(key)) and ((entry := store.read(key)) is None or entry.is_failure)
    ]


def fill_texts(writer: ShardWriter, keys: Sequence[CacheKey], encoder: Encoder) -> None:
    for start in tqdm(range(0, len(keys), _CAPTIONS_PER_CALL), "Encoding captions", **SLOW_BAR):
        batch = keys[start : start + _CAPTIONS_PER_CALL]
        for key, values in zip(batch, encoder.encode([key.source for key in batch]), strict=True):
            writer.write(key, Entry(_finite(values, key.source[:60], "t5_dtype"), {}))


class _Filling:
    """One rank's share."""

    def __init__(self, contents: Contents, writer: ShardWriter, rank: int, ranks: int, verifies: bool) -> None:
        self.contents, self.dataset, self.writer, self.summary = contents, contents.dataset, writer, FillSummary()
        self._rank, self._ranks, self._verifies = rank, ranks, verifies

    def _is_own(self, key: CacheKey) -> bool:
        return is_share_of(self._rank, self._ranks, key)

    def texts(self, encoder: Encoder) -> None:
        keys = list(filter(self._is_own, self.contents.keys.text_keys()))
        due = _lacking(self.contents.store, keys, self._verifies)
        self.summary.texts_kept, self.summary.texts_written = len(keys) - len(due), len(due)
        fill_texts(self.writer, due, encoder)

    def clips(self, encoder: Encoder) -> None:
        contents, config = self.contents, self.contents.config
        latents, pictures = {}, {}
        for clip, view, key in tqdm(contents.keys.views(), "Listing entries", **SLOW_BAR):
            if key is None:
                self.summary.failures[self.dataset.name(clip)] = UNREADABLE
            elif self._is_own(key):
                latents[key] = (clip, view)
            if (key := contents.keys.picture_key(clip, view)) and self._is_own(key):
                pictures[key] = (clip, view)
        with WorkerPool(config.num_parallel_workers, config.decode_timeout) as pool:
            self._latents(latents, encoder, pool)
            for key in tqdm(_lacking(contents.store, pictures, self._verifies), "Storing pictures", **SLOW_BAR):
                clip, view = pictures[key]
                try:
                    pixels = self.dataset.read_companions(clip, view, pool, cached=False)
                except BadClip as error:
                    self._note_failure(key, clip, error)
                else:
                    self._require_unchanged(clip)
                    self.writer.write(key, Entry(np.zeros(1), {}, pixels))

    def _require_unchanged(self, clip: int) -> None:
        if self.contents.survey and self.contents.survey.has_changed(clip):
            raise UserError(f"{self.dataset.name(clip)!r} changed while the cache was being filled.", REFILL)

    def _note_failure(self, key: CacheKey, clip: int, error: BadClip) -> None:
        """Record it, so that cached training replaces the clip just as uncached training would."""
        self._require_unchanged(clip)
        self.summary.failures[self.dataset.name(clip)] = error.reason
        if self.contents.store.read(key) is None:
            self.writer.write(key, Entry(np.zeros(1), {"failure": error.reason}))

    def _latents(self, needed: dict[CacheKey, tuple[int, View]], encoder: Encoder, pool: WorkerPool) -> None:
        dataset, due = self.dataset, _lacking(self.contents.store, needed, self._verifies)
        self.summary.latents_kept = len(needed) - len(due)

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
            if isinstance(window, BadClip):
                self._note_failure(key, clip, window)
                continue
            self._require_unchanged(clip)
            moments = _finite(encoder.encode(window.values[None])[0], name)
            media = {label: pixels[None] for label, pixels in (media | {"pixels": window.values}).items()}
            conditions = encoder.conditions(media) if encoder.conditions else {}
            extras = {label: _finite(rows[0], name) for label, rows in conditions.items()}
            facts = {"fps": window.fps, "source_frames": window.source_frames}
            self.writer.write(key, Entry(moments, facts, extras))
            self.summary.latents_written += 1


def fill_cache(
    dataset: Dataset,
    config: DataConfig,
    cache: Cache,
    *,
    text: Encoder | None,
    video: Encoder | None,
    rank: int = 0,
    ranks: int = 1,
    verifies: bool = True,
    survey: Survey | None = None,
) -> FillSummary:
    """Write this rank's share of the entries that are missing, or, if it `verifies` each, damaged.

    An encoder with none to do is not called.
    """
    if not (text or video):
        raise UserError("There is nothing to cache.", "Ask for embeddings, latents or both.")
    contents = Contents(cache, dataset, config, (text.digest if text else "", video.digest if video else ""), survey)
    contents.require_some_footage()
    if rank == 0:
        contents.claim()
        # These come first: an interrupted run then fails `check`, instead of passing with the previous encoder's.
        for kind, encoder in (("text", text), ("latent", video)):
            if encoder:
                cache.record_encoder(kind, encoder)
    publish_leftovers(cache.files)
    with contents.store.writer() as writer:
        filling = _Filling(contents, writer, rank, ranks, verifies)
        if text:
            filling.texts(text)
        if video:
            filling.clips(video)
    for name, reason in filling.summary.failures.items():
        logger.warning("No latents for %s: %s.", printable(name), printable(reason))
    return filling.summary
