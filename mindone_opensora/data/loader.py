"""Turns planned micro-batches into arrays, ahead of their use. A batch depends only on the seed and its plan."""

import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import NamedTuple, Protocol

import numpy as np

from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.base.remote import give_up_when
from mindone_opensora.base.rng import generator
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.batching import MicroBatch
from mindone_opensora.data.cache import Cache, Contents, open_stores
from mindone_opensora.data.cache.recorded import RecordedDataset
from mindone_opensora.data.columns import USUAL
from mindone_opensora.data.dataset import Dataset, stacked
from mindone_opensora.data.items import ANY_START, Items
from mindone_opensora.data.losses import spare_clips
from mindone_opensora.data.old_caches import OldTexts
from mindone_opensora.data.text_files import printable
from mindone_opensora.data.windows import View, Window, covers_clips, last_start, read_window, view_of, window_starts
from mindone_opensora.data.workers import WorkerPool, in_order
from mindone_opensora.media.movie import require_decord
from mindone_opensora.media.source import BadClip

logger = logging.getLogger(__name__)

Failures = list[tuple[str, str]]


class Preserved(NamedTuple):
    """The captions under which a LoRA is held to its model. A sample that has none keeps its own, with the weight 0."""

    captions: list[str]
    text: list[np.ndarray] | None
    weights: np.ndarray


@dataclass(frozen=True)
class LoadedBatch:
    """Clips have exactly one of `pixels` and `moments`. Moments are the mean, then the deviation."""

    micro: MicroBatch  # as planned, unless no clip of its bucket could be read
    clips: tuple[int, ...]  # those really used
    names: list[str]
    captions: list[str]
    fps: np.ndarray  # float32 [B]
    pixels: np.ndarray | None = None  # uint8 [B, T, H, W, 3]
    moments: np.ndarray | None = None  # float32 [B, 2C, t, h, w]
    is_by_frame: bool = False  # whether the moments are those of the per-frame VAE, as in the old port's files
    text: list[np.ndarray] | None = None  # float32 [tokens, channels] each
    conditions: dict[str, np.ndarray] = field(default_factory=dict)  # what is cached of them, or companions' pixels
    failures: Failures = field(default_factory=list)
    weights: np.ndarray | float = 1.0  # of each sample's loss
    preserved: Preserved | None = None


class BatchSource(Protocol):
    """What the training loop needs of a loader."""

    def load(self, micro_batches: Iterable[MicroBatch]) -> Iterator[LoadedBatch]: ...

    def load_without(self, micro: MicroBatch, failed: dict[str, str]) -> LoadedBatch: ...


class _Sample(NamedTuple):
    clip: int
    window: Window
    caption: str
    conditions: dict[str, np.ndarray]


class Loader:
    def __init__(self, dataset: Dataset, config: DataConfig, seed: int, cache: Cache | None = None) -> None:
        self.dataset, self.config, self.seed = dataset, config, seed
        self.bad_clips: dict[str, str] = {}
        self._texts, self._latents = open_stores(cache, dataset, config)
        self._is_cached = isinstance(self._latents, Contents)
        if config.video_backend == "decord" and not self._latents:
            require_decord()
        self._drawn = lru_cache(2)(lambda epoch: self._items.draw(seed, epoch))
        self._preserves = any(part.config.preservation_weight for part in dataset.parts_under(config))
        self.pool = WorkerPool(config.num_parallel_workers, config.decode_timeout)
        self._closed = threading.Event()
        self._assemblers = ThreadPoolExecutor(config.prefetch_size + 1, "assemble", give_up_when, (self._closed,))
        self._readers = ThreadPoolExecutor(config.num_parallel_workers, "read", give_up_when, (self._closed,))

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self.pool.close()
        self._readers.shutdown(cancel_futures=True)
        self._assemblers.shutdown(cancel_futures=True)

    def load(self, micro_batches: Iterable[MicroBatch]) -> Iterator[LoadedBatch]:
        """The batches in order. No more than `prefetch_size` are taken from the iterable ahead of their use."""

        def start(micro: MicroBatch) -> "Future[LoadedBatch]":
            # Clips are queued from here, not from the assembling thread, so that the next batch is decoded first.
            return self._assemblers.submit(self._assemble, micro, self._start_all(micro), [])

        for _, batch in in_order(micro_batches, start, self.config.prefetch_size):
            yield self._report_failures(batch)

    def load_without(self, micro: MicroBatch, failed: dict[str, str]) -> LoadedBatch:
        """The batch as it would be had these clips failed here, for these reasons."""
        return self._report_failures(self._assemble(micro, self._start_all(micro), list(failed.items())))

    def _start_all(self, micro: MicroBatch) -> list[Future]:
        return [self._start(micro, slot, clip) for slot, clip in enumerate(micro.clips)]

    def _report_failures(self, batch: LoadedBatch) -> LoadedBatch:
        for name, reason in batch.failures:
            if name not in self.bad_clips:
                logger.warning("Replacing %s: %s.", printable(name), printable(reason))
                self.bad_clips[name] = reason
        self._check_limit(self.bad_clips)
        return batch

    def _check_limit(self, bad_clips: dict[str, str]) -> None:
        if bad_clips and len(bad_clips) > self._limit:
            problem = f"{len(bad_clips)} clips have failed, and max_bad_clips is {self._limit}"
            raise self._too_many(problem, bad_clips, "a higher --max_bad_clips accepts them")

    @cached_property
    def _limit(self) -> int:
        if self.config.max_bad_clips is not None:
            return self.config.max_bad_clips
        return min(max(10, len(self.dataset) // 100), max(0, spare_clips(self._items)))

    @staticmethod
    def _too_many(problem: str, bad_clips: dict[str, str], remedy: str) -> UserError:
        examples = listing([f"{name!r} ({printable(reason)})" for name, reason in bad_clips.items()], 3)
        return UserError(f"{problem}: {examples}.", f"`scan` finds bad files, and {remedy}.")

    @cached_property
    def _items(self) -> Items:
        return Items(self.dataset, self.config)

    def _view(self, micro: MicroBatch, slot: int, clip: int) -> View:
        config, total, frames = (
            self.dataset.options_of(clip, self.config),
            int(self.dataset.sizes[clip, 0]),
            micro.bucket[0],
        )
        rng = generator(self.seed, "window", micro.epoch, micro.index, slot)
        stride = int(rng.integers(config.frame_stride)) + 1 if config.random_stride else config.frame_stride
        if micro.start_of(slot) != ANY_START:
            start = micro.start_of(slot)
        elif self._is_cached and covers_clips(config) and not self._items.is_repeated(clip):
            starts = window_starts(total, frames, config)  # by turns, so that a few epochs see all of the clip
            start = generator(self.seed, "turns", clip).permutation(starts)[micro.epoch % len(starts)]
        elif config.views_per_clip or config.image_list or self._is_cached:
            start = rng.choice(window_starts(total, frames, config))
        else:
            start = rng.integers(last_start(total, frames, stride) + 1)
        return view_of(config, micro.bucket, int(start), stride)

    def _caption(self, micro: MicroBatch, slot: int, clip: int) -> str:
        captions = self.dataset.captions_of(clip)
        if len(captions) == 1:
            return captions[0]
        return captions[generator(self.seed, "caption", micro.epoch, micro.index, slot).integers(len(captions))]

    def _start(self, micro: MicroBatch, slot: int, clip: int) -> "Future[Window | BadClip]":
        name, view = self.dataset.name(clip), self._view(micro, slot, clip)
        if self._latents:
            return self._readers.submit(self._latents.window, clip, view)
        return self.pool.submit(name, read_window, self.dataset.file(clip), view)

    def _conditions(self, clip: int, view: View, window: Window) -> dict[str, np.ndarray]:
        read = partial(self.dataset.read_companions, clip, view, self.pool)
        if isinstance(self._latents, Contents) and isinstance(self.dataset, RecordedDataset):
            return self._latents.pictures(clip, view) | (window.conditions or {})
        return read(cached=False) | ((window.conditions or {}) if self._is_cached else read(cached=True))

    def _finish(self, micro: MicroBatch, slot: int, clip: int, read: Future, failures: Failures) -> _Sample | None:
        name, frames, config = self.dataset.name(clip), micro.bucket[0], self.dataset.options_of(clip, self.config)
        if name in dict(failures):
            return None
        try:
            window = read.result()
            if isinstance(window, BadClip):
                raise window
            needed = frames * config.frame_stride if frames > 1 else 1
            if window.source_frames < needed and config.short_clips != "repeat_last":
                raise BadClip(
                    name, f"it has {window.source_frames} frames, not the table's {self.dataset.sizes[clip, 0]}"
                )
            conditions = self._conditions(clip, self._view(micro, slot, clip), window)
            if isinstance(self._texts, OldTexts):
                self._texts.text(clip)  # a damaged file makes a bad clip
            return _Sample(clip, window, self._caption(micro, slot, clip), conditions)
        except BadClip as error:
            failures.append((name, error.reason))
        self._check_limit(dict(failures))
        return None

    def _replacements(self, micro: MicroBatch, slot: int, same_bucket: bool) -> Iterator[tuple[int, MicroBatch]]:
        """This epoch's clips of the batch's own bucket, or of all others, in a seeded order."""
        drawn, buckets = self._drawn(micro.epoch), self._items.all
        numbers = [n for n, bucket in enumerate(buckets) if (bucket.shape == micro.bucket) == same_bucket]
        rng = generator(self.seed, "replacement", micro.epoch, micro.index, slot)
        candidates = rng.permutation(np.flatnonzero(np.isin(drawn.buckets, numbers)))
        # A clip that the batch has already is the last resort.
        for item in candidates[np.argsort(np.isin(drawn.clips[candidates], micro.clips), kind="stable")]:
            starts = () if drawn.starts[item] == ANY_START else (int(drawn.starts[item]),) * len(micro.clips)
            yield int(drawn.clips[item]), micro._replace(bucket=buckets[drawn.buckets[item]].shape, starts=starts)

    def _replace(
        self, micro: MicroBatch, slot: int, failures: Failures, same_bucket: bool
    ) -> tuple[_Sample, MicroBatch] | None:
        for clip, moved in self._replacements(micro, slot, same_bucket):
            if self.dataset.name(clip) in dict(failures):
                continue
            if sample := self._finish(moved, slot, clip, self._start(moved, slot, clip), failures):
                return sample, moved
        return None

    def _assemble(self, micro: MicroBatch, reads: list[Future], failures: Failures) -> LoadedBatch:
        found = [self._finish(micro, slot, micro.clips[slot], read, failures) for slot, read in enumerate(reads)]
        for slot in range(len(found)):
            if found[slot] is None and (replacement := self._replace(micro, slot, failures, same_bucket=True)):
                found[slot] = replacement[0]
        samples = [sample for sample in found if sample]
        if not samples:
            # The other ranks are waiting for this step, so even a bucket of only bad clips has to yield a batch.
            replacement = self._replace(micro, 0, failures, same_bucket=False)
            if replacement is None:
                raise self._too_many("No clip of this epoch can be read", dict(failures), "filter_data leaves them out")
            samples, micro = [replacement[0]], replacement[1]
        values = np.stack([sample.window.values for sample in samples])
        clips, captions = tuple(sample.clip for sample in samples), [sample.caption for sample in samples]
        return LoadedBatch(
            micro=micro,
            clips=clips,
            names=[self.dataset.name(sample.clip) for sample in samples],
            captions=captions,
            fps=np.array([sample.window.fps for sample in samples], np.float32),
            pixels=None if self._latents else values,
            moments=values if self._latents else None,
            is_by_frame=bool(self._latents) and not self._is_cached,
            text=self._embeddings(clips, captions),
            conditions={name: stacked([each.conditions[name] for each in samples]) for name in samples[0].conditions},
            failures=failures,
            weights=np.array([self._weight(clip) for clip in clips], np.float32),
            preserved=self._preserved(clips, captions) if self._preserves else None,
        )

    def _embeddings(self, clips: Sequence[int], captions: Sequence[str]) -> list[np.ndarray] | None:
        if isinstance(self._texts, Contents):
            return list(map(self._texts.text, clips, captions))
        return list(map(self._texts.text, clips)) if self._texts else None

    def _weight(self, clip: int) -> float:
        return self.dataset.details.get(clip, USUAL).weight * self.dataset.options_of(clip, self.config).loss_weight

    def _preserved(self, clips: Sequence[int], own_captions: Sequence[str]) -> Preserved:
        captions, weights = [], []
        for clip, own in zip(clips, own_captions, strict=True):
            caption = self.dataset.class_caption(clip, own, self.config)
            captions.append(own if caption is None else caption)
            weights.append(0 if caption is None else self.dataset.options_of(clip, self.config).preservation_weight)
        return Preserved(captions, self._embeddings(clips, captions), np.array(weights, np.float32))
