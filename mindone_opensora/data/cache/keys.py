"""The keys of the entries that a table calls for."""

from array import array
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from mindone_opensora.base.waiting import SLOW_BAR
from mindone_opensora.data.cache.entries import CacheKey
from mindone_opensora.data.cache.footage import CLIPS, Footage
from mindone_opensora.data.cache.recorded import Inventory, Needed
from mindone_opensora.data.captions import has_words_at_risk
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.items import Items
from mindone_opensora.data.windows import View, view_of


class TextNeeds(NamedTuple):
    """What a job needs of the embeddings, besides their encoder."""

    keeps_words: bool = False
    drops_captions: bool = False  # for the empty text

    def key(self, caption: str, encoder: str) -> CacheKey:
        differs = self.keeps_words and has_words_at_risk(caption)
        return CacheKey("text", caption, encoder, ("all words",) if differs else ())


def _captions_of(items: Items, clip: int) -> Iterator[str]:
    for caption in items.dataset.captions_of(clip):
        yield caption
        if (as_class := items.dataset.class_caption(clip, caption, items.config)) is not None:
            yield as_class


def distinct_captions(items: Items) -> dict[str, int]:
    """Return each caption that training can draw, with one of its clips."""
    return {caption: clip for clip in items.drawable().tolist() for caption in _captions_of(items, clip)}


def pictured(dataset: Dataset) -> list[str]:
    """Name the companions that no encoder can stand in for, so that their pixels are stored."""
    return [name for name, each in dataset.companions.items() if not each.is_cached]


def _needed(keys: Iterable[tuple[CacheKey | None, int]]) -> Needed:
    numbers, clips = array("Q"), array("i")
    for key, clip in tqdm(keys, "Listing entries", **SLOW_BAR):
        if key:
            numbers.append(key.number)
            clips.append(clip)
    return Needed(np.array(numbers, np.uint64), np.array(clips, np.int32))


class Keys:
    """The digest of an encoder is empty if its kind of entry is not cached."""

    def __init__(
        self, items: Items, footage: Footage, text_encoder: str, latent_encoder: str, needs: TextNeeds
    ) -> None:
        self.items, self.dataset, self.config, self.footage = items, items.dataset, items.config, footage
        self.text_encoder, self.latent_encoder, self.needs = text_encoder, latent_encoder, needs
        self.drawable, self._pictured = items.drawable(), pictured(items.dataset)
        self._views: dict[tuple[int, bytes], list[View]] = {}  # by dataset and size

    def text_key(self, caption: str) -> CacheKey:
        return self.needs.key(caption, self.text_encoder)

    def text_keys(self) -> dict[CacheKey, int]:
        """Return each with one of its clips, or with -1."""
        if not self.text_encoder:
            return {}
        empty = {"": -1} if self.needs.drops_captions else {}
        return {self.text_key(caption): clip for caption, clip in (empty | distinct_captions(self.items)).items()}

    def _key(self, kind: str, clip: int, view: View, encoder: str, cached: bool) -> CacheKey | None:
        fields: tuple = (view.shape, view.start, view.stride, view.transform, view.backend)
        if clip in self.dataset.cuts:
            fields = (*fields, view.fps, self.dataset.cuts[clip])
        elif view.fps:
            fields = (*fields, view.fps)
        if view.source_fps:
            fields = (*fields, "source_fps", view.source_fps)
        # An entry without them may hold the pixels as they are stored.
        fields = (*fields, *self.footage.corrections.get(clip, ()))
        for name, each in self.dataset.companions.items():
            if each.is_cached == cached:
                fields = (*fields, name, self.footage.digest(name, clip) if each.clips.names[clip] else "white")
        digest = self.footage.digest(CLIPS, clip)
        return CacheKey(kind, digest, encoder, fields) if digest else None

    def latent_key(self, clip: int, view: View) -> CacheKey | None:
        return self._key("latent", clip, view, self.latent_encoder, cached=True)

    def picture_key(self, clip: int, view: View) -> CacheKey | None:
        return self._key("pictures", clip, view, "", cached=False) if self._pictured else None

    def _views_of(self, clip: int) -> list[View]:
        """Of a clip that can be drawn."""
        kind = (self.dataset.part_number(clip), self.dataset.sizes[clip].tobytes())
        if kind not in self._views:
            config, windows = self.dataset.options_of(clip, self.config), self.items.windows(clip)
            self._views[kind] = [view_of(config, shape, start, config.frame_stride) for shape, start in windows]
        return self._views[kind]

    def views(self) -> Iterator[tuple[int, View, CacheKey | None]]:
        for clip in self.drawable.tolist() if self.latent_encoder else []:
            for view in self._views_of(clip):
                yield clip, view, self.latent_key(clip, view)

    def inventory(self) -> Inventory:
        pictures = ((self.picture_key(clip, view), clip) for clip, view, _ in (self.views() if self._pictured else ()))
        needed = {
            "embeddings": _needed(self.text_keys().items()),
            "latents": _needed((key, clip) for clip, _, key in self.views()),
            "pictures": _needed(pictures),
        }
        return Inventory(self.footage, self.drawable, needed)

    def are_within(self, recorded: Inventory) -> bool:
        """Whether a record of the table under other options has them all. Clips of one size need the same."""
        if not np.isin(self.drawable, recorded.drawable).all():
            return False
        keys: list[tuple[CacheKey | None, int]] = []
        for clip, *_ in self.items.alike():
            keys += [(self.latent_key(clip, view), clip) for view in self._views_of(clip)]
            keys += [(self.text_key(caption), clip) for caption in _captions_of(self.items, clip)]
        return bool(np.isin(_needed(keys).numbers, recorded.numbers()).all())
