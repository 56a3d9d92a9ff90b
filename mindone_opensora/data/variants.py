"""The captions among which a clip's samples draw. They follow from the text alone, so that all runs share a cache."""

import re
import zlib
from collections.abc import Sequence

from mindone_opensora.base.rng import generator
from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.datasets import MAX_CAPTIONS
from mindone_opensora.data.trigger import with_trigger

_COMMA = r"，|,(?!\d)|(?<!\d),"  # but not that of 1,000


def _shuffles(text: str, config: DataConfig) -> list[str]:
    separator = _COMMA if config.tag_separator.strip() == "," else re.escape(config.tag_separator)
    tags = [tag.strip() for tag in re.split(separator, text) if tag.strip()]
    kept, others = tags[: config.keep_tags], tags[config.keep_tags :]
    rng = generator(0, "tags", zlib.crc32(text.encode(errors="replace")))
    orders = (rng.permutation(len(others)) for _ in range(config.tag_shuffles))
    return [config.tag_separator.join([*kept, *(others[place] for place in order)]) for order in orders]


def caption_variants(texts: Sequence[str], config: DataConfig) -> Sequence[str]:
    """Split, shuffle, add the prefix and then the trigger word. Raise a ValueError if that gives too many."""
    if config.caption_separator:
        parts = (part.strip() for text in texts for part in text.split(config.caption_separator))
        texts = [part for part in parts if part] or [""]
    if not texts[0]:
        own = config.caption_prefix.strip() if config.keep_uncaptioned else ""
        return [with_trigger(own, config.trigger_word) or (config.keep_uncaptioned and config.trigger_word) or ""]
    if len(texts) * max(config.tag_shuffles, 1) > MAX_CAPTIONS:
        raise ValueError(f"with tag_shuffles it has more than {MAX_CAPTIONS:,} captions")
    if config.tag_shuffles:
        texts = [order for text in texts for order in _shuffles(text, config)]
    return [with_trigger(config.caption_prefix + text, config.trigger_word) for text in texts]
