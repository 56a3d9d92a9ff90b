"""Fills a cache with a model's encoders and conditions, and ties it to them."""

import logging
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mindone_opensora.backend import kernels
from mindone_opensora.backend.graph import Batch
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import file_digest, stamp, value_digest
from mindone_opensora.base.remote import StorageError
from mindone_opensora.config.diffusion import DiffusionConfig
from mindone_opensora.data.cache import Cache, Encoder
from mindone_opensora.data.cache.claims import predates_claims
from mindone_opensora.data.cache.filling import FillSummary, fill_cache, fill_texts, is_share_of
from mindone_opensora.data.cache.footage import Footage, Survey
from mindone_opensora.data.cache.keys import TextNeeds
from mindone_opensora.data.cache.store import Store
from mindone_opensora.data.cache.tables import cache_of
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.items import Items
from mindone_opensora.data.memo import FileMemo
from mindone_opensora.data.old_caches import in_old_files
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.diffusion import DiffusionModel
from mindone_opensora.modeling.encoders import FrozenEncoder
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.topology import Group
from mindone_opensora.parallel.watchdog import SharedError
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.hubs import is_hub_name

log = logging.getLogger(__name__)


def _is_away(encoder: FrozenEncoder) -> bool:
    return not (encoder.is_random or is_hub_name(encoder.source) or Path(encoder.source).exists())


class _Maker(NamedTuple):
    """All that makes one kind of entry. The conditions' encoders and settings count as the VAE's."""

    encoders: list[FrozenEncoder]
    settings: Fields

    @classmethod
    def of(cls, model: DiffusionModel, kind: str) -> "_Maker":
        if kind == "text":
            return cls([model.text], model.text.settings)
        settings = dict(model.vae.settings)
        for condition in model.conditions:
            settings |= condition.cache_key()
        return cls(model.video_encoders(), settings)

    @property
    def main(self) -> FrozenEncoder:
        return self.encoders[0]

    def contents_digest(self, cache: Cache) -> str:
        """Of the architecture, the weights and the tokenizer. A file is hashed again only when it has changed."""
        main = self.main
        digests: list[Any] = [loading.describe_architecture(main.architecture), main.is_random and main.source]
        with FileMemo(cache.files.on_disk / "encoder-digests-v1.jsonl", [main.source]) as memo:
            for path in (path for encoder in self.encoders for path in encoder.files()):
                when = stamp(path)
                if (digest := memo.get(path, when)) is None:
                    memo.put(path, when, digest := file_digest(path))
                digests.append(digest)
        return value_digest(digests)

    def for_cache(self, cache: Cache, encode: Callable, conditions: Callable[[Batch], Batch] | None = None) -> Encoder:
        for encoder in self.encoders:
            encoder.check()
        info = {
            "source": self.main.source,
            "contents": self.contents_digest(cache),
            "architecture": loading.describe_architecture(self.main.architecture),
            "helpers": [loading.describe_architecture(each.architecture) for each in self.encoders[1:]],
            "settings": self.settings,
            "precision": kernels.resolve_precision(self.main.precision),
        }
        return Encoder(value_digest([info["contents"], info["settings"], info["precision"]]), info, encode, conditions)

    def assume(self, info: Fields, cache: Cache) -> None:
        """Give the encoders the recorded architectures, so that their weights need not be there."""
        for encoder, fields in zip(self.encoders, [info["architecture"], *info.get("helpers", [])], strict=False):
            encoder.assume(fields, str(cache.files))

    def difference(self, info: Fields, cache: Cache) -> str | None:
        main = self.main
        settings = {**self.settings, **({} if main.precision == "auto" else {"precision": main.precision})}
        for name, value in settings.items():
            if (before := {**info["settings"], "precision": info["precision"]}.get(name)) != value:
                return f"{name} {before}, not {value}"
        if main.is_random or (Path(main.source).exists() and not any(map(_is_away, self.encoders))):
            same = self.contents_digest(cache) == info["contents"]
        elif is_hub_name(main.source):
            same = Path(main.source).resolve() == Path(info["source"]).resolve()
        else:  # this machine lacks the weights, and may keep its models in another folder than the one that cached
            same = Path(main.source).parts[-2:] == Path(info["source"]).parts[-2:]
        return None if same else f"other weights ({info['source']}) than {main.source} holds now"


def open_cache(model: DiffusionModel, dataset: Dataset, config: DiffusionConfig, claims: bool = True) -> Cache:
    """A cache that is complete and made by the model's encoders. They take their architecture from its record."""
    cache = cache_of(config)
    cache.pin()
    for kind in ("text", "latent"):
        if record := cache.encoder_record(kind):
            maker, (_, info) = _Maker.of(model, kind), record
            if difference := maker.difference(info, cache):
                raise UserError(
                    f"The cache {cache.files} was made by a {maker.main.title} with {difference}.",
                    f"Run `cache` with this config, or give --{maker.main.option} as it was then.",
                )
            maker.assume(info, cache)
    cache.check(dataset, config.data, claims)
    return cache


def assume_encoders(model: DiffusionModel, cache: Cache) -> None:
    for kind in ("text", "latent"):
        if record := cache.encoder_record(kind):
            _Maker.of(model, kind).assume(record[1], cache)


def encode_conditions(model: DiffusionModel, media: Batch) -> Batch:
    return {name: rows for condition in model.conditions for name, rows in condition.encode(media).items()}


def survey_together(dataset: Dataset, config: DiffusionConfig, exchange: Exchange) -> Survey | None:
    """Every rank needs the digests of all files, and reads only its share of them."""
    data, ranks, rank = config.data, exchange.group.size, exchange.group.rank
    if ranks == 1 or in_old_files(data, "latent"):
        return None
    with exchange.fail_together():
        clips = Items(dataset, data).drawable()
        shares = np.array_split(clips, ranks)
        survey = Survey(dataset, clips.tolist(), data, cache_of(config).files.on_disk)
        own = survey.read(shares[rank].tolist())
    if len(set(exchange.texts(dataset.digest))) > 1:
        raise SharedError("The ranks found different clips or captions.", "Check that all nodes read the same files.")
    for digests in own.digests.values():
        padded = np.pad(digests[shares[rank]], ((0, len(shares[0]) - len(shares[rank])), (0, 0)))
        for share, found in zip(shares, exchange.arrays(padded), strict=True):
            digests[share] = found[: len(share)]
    corrections = exchange.gather(list(own.corrections.items()))
    survey.footage = Footage(own.digests, {clip: names for found in corrections for clip, names in found})
    return survey


def fill(
    model: DiffusionModel,
    dataset: Dataset,
    config: DiffusionConfig,
    world: Group,
    verifies: bool = True,
    survey: Survey | None = None,
) -> FillSummary:
    """Write this rank's share of what is missing."""

    def encode_video(pixels: np.ndarray) -> np.ndarray:
        model.text.release()  # captions come first, and T5 is the larger of the two
        return model.vae.moments(pixels)

    cache, text, video = cache_of(config), None, None
    if not in_old_files(config.data, "text"):
        text = _Maker.of(model, "text").for_cache(cache, model.text.embed)
    if not in_old_files(config.data, "latent"):
        video = _Maker.of(model, "latent").for_cache(cache, encode_video, partial(encode_conditions, model))
    return fill_cache(
        dataset,
        config.data,
        cache,
        text=text,
        video=video,
        rank=world.rank,
        ranks=world.size,
        verifies=verifies,
        survey=survey,
    )


def fill_before_training(
    model: DiffusionModel, dataset: Dataset, config: DiffusionConfig, world: Group
) -> Cache | None:
    """Fill it, and leave no encoder on the card. A complete one is returned, and needs no weights or writable folder.

    A family that leaves the filling to `cache` still fills one of an earlier release, or for a run of one.
    """
    data = config.data
    if not data.cache_folder or data.use_recorded_table:
        return None
    if not (config.fills_cache or data.data_rules == 1 or predates_claims(cache_of(config).files)):
        return None
    try:
        found = open_cache(model, dataset, config, claims=world.rank == 0)
        if not config.fills_cache or (found.encoder_record("text") and found.encoder_record("latent")):
            return found
    except StorageError:
        raise
    except UserError as error:
        log.info("Filling the cache first. %s", error.message)
    log.info("%s", fill(model, dataset, config, world, verifies=False))
    for encoder in (model.text, *model.video_encoders()):
        encoder.release()
    return None


class StoredTexts:
    """Embeddings alone, for a run without clips. The text encoder would not fit the card beside its networks."""

    def __init__(self, model: DiffusionModel, folder: str, config: DiffusionConfig) -> None:
        self._model, self._cache = model, Cache(folder, TextNeeds(config.keeps_words()))
        self._encoder = _Maker.of(model, "text").for_cache(self._cache, model.text.embed)

    def fill(self, texts: Iterable[str], world: Group) -> None:
        """Write this rank's share of what is missing, and leave no encoder on the card."""
        keys = (self._cache.needs.key(text, self._encoder.digest) for text in dict.fromkeys(texts))
        store = Store(self._cache.files, may_round=False)
        due = [key for key in keys if is_share_of(world.rank, world.size, key) and store.read(key) is None]
        with store.writer() as writer:
            fill_texts(writer, due, self._encoder)
        self._model.text.release()

    @cached_property
    def _filled(self) -> Store:
        """It is first used when all ranks have written their shares."""
        return Store(self._cache.files, may_round=False)

    def read(self, text: str) -> np.ndarray:
        if entry := self._filled.read(self._cache.needs.key(text, self._encoder.digest)):
            return entry.values
        raise UserError(
            f"In {self._cache.files}, the embedding of {text[:60]!r} is missing or damaged.",
            "Continue with --resume auto, which writes it again. All nodes must share that folder.",
        )
