"""Ties a cache to the encoders that filled it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from mindone_opensora.backend import kernels
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import file_digest, stamp, value_digest
from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.diffusion import DiffusionConfig
from mindone_opensora.data.cache import Cache, Encoder, TextNeeds
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.memo import FileMemo
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.encoders import FrozenEncoder


def _contents_digest(encoder: FrozenEncoder, cache: Cache) -> str:
    """Of the architecture, the weights and the tokenizer. A file is hashed again only when it has changed."""
    digests: list[Any] = [loading.describe_architecture(encoder.architecture), encoder.is_random and encoder.source]
    with FileMemo(cache.folder / "encoder-digests-v1.jsonl", [encoder.source]) as memo:
        for path in encoder.files():
            when = stamp(path)
            if (digest := memo.get(path, when)) is None:
                memo.put(path, when, digest := file_digest(path))
            digests.append(digest)
    return value_digest(digests)


def cache_encoder(encoder: FrozenEncoder, encode: Callable, cache: Cache) -> Encoder:
    encoder.check()
    info = {
        "source": encoder.source,
        "contents": _contents_digest(encoder, cache),
        "architecture": loading.describe_architecture(encoder.architecture),
        "settings": encoder.settings,
        "precision": kernels.resolve_precision(encoder.precision),
    }
    return Encoder(value_digest([info["contents"], info["settings"], info["precision"]]), info, encode)


def _difference(encoder: FrozenEncoder, info: dict[str, Any], cache: Cache) -> str | None:
    settings = {**encoder.settings, **({} if encoder.precision == "auto" else {"precision": encoder.precision})}
    for name, value in settings.items():
        if (before := {**info["settings"], "precision": info["precision"]}.get(name)) != value:
            return f"{name} {before}, not {value}"
    if encoder.is_random or Path(encoder.source).exists():
        same = _contents_digest(encoder, cache) == info["contents"]
    else:  # a hub name, or weights that this machine lacks: only the name can be compared
        same = Path(encoder.source).resolve() == Path(info["source"]).resolve()
    return None if same else f"other weights ({info['source']}) than {encoder.source} holds now"


def text_needs(config: DiffusionConfig) -> TextNeeds:
    return TextNeeds(config.keeps_words(), config.empty_caption_share() > 0)


def open_cache(
    data: DataConfig, needs: TextNeeds, dataset: Dataset, text: FrozenEncoder, video: FrozenEncoder
) -> Cache:
    """A cache that is complete and made by these encoders. They take their architecture from its record."""
    cache = Cache(str(data.cache_folder), needs)
    cache.pin()
    for kind, encoder in (("text", text), ("latent", video)):
        if record := cache.encoder_record(kind):
            if difference := _difference(encoder, record[1], cache):
                raise UserError(
                    f"The cache {cache.folder} was made by a {encoder.title} with {difference}.",
                    "Run `cache` with this config.",
                )
            encoder.assume(record[1]["architecture"], str(cache.folder))
    cache.check(dataset, data)
    return cache
