"""Writes the entries that a cache lacks."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from mindone_opensora.base.errors import UserError, overflow_remedy
from mindone_opensora.base.waiting import SLOW_BAR
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.cache import REFILL, Cache, Contents, Encoder
from mindone_opensora.data.cache_store import (
    CacheKey,
    Entry,
    read_entry,
    write_entry,
)
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.text_files import printable
from mindone_opensora.data.windows import read_window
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


def fill_texts(folder: Path, keys: Sequence[CacheKey], encoder: Encoder, summary: FillSummary) -> None:
    due = [key for key in keys if read_entry(folder, key) is None]
    summary.texts_kept, summary.texts_written = len(keys) - len(due), len(due)
    for start in tqdm(range(0, len(due), _CAPTIONS_PER_CALL), "Encoding captions", **SLOW_BAR):
        batch = due[start : start + _CAPTIONS_PER_CALL]
        for key, values in zip(batch, encoder.encode([key.source for key in batch]), strict=True):
            write_entry(folder, key, Entry(_finite(values, key.source[:60], "t5_dtype"), {}))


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
                raise UserError(f"{name!r} changed while the cache was being filled.", REFILL)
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
    mine = partial(is_share_of, rank, ranks)
    contents = Contents(cache, dataset, config, (text.digest if text else "", video.digest if video else ""))
    summary = FillSummary()
    contents.claim()
    # Both records come first: an interrupted run then fails `check`, instead of passing with the previous encoder's.
    for kind, encoder in (("text", text), ("latent", video)):
        if encoder:
            cache.record_encoder(kind, encoder)
    if text:
        fill_texts(contents.folder, list(filter(mine, contents.text_keys())), text, summary)
    if video:
        _fill_latents(contents, video, mine, summary)
    for name, reason in summary.failures.items():
        logger.warning("No latents for %s: %s.", printable(name), printable(reason))
    return summary
