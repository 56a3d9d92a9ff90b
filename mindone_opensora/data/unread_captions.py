"""Finds the captions that a family's text encoder will not read whole."""

import logging
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.data.captions import caption_loss, whole_loss
from mindone_opensora.data.dataset import CaptionFault, Dataset, load_dataset
from mindone_opensora.data.text_files import printable

log = logging.getLogger(__name__)

REMEDY = "Translate them into English, or train a family whose text encoder is multilingual."
_NAMED = 20


def _is_read_by_english_t5(config: TrainConfig) -> bool:
    return config.needs_captions and not config.is_multilingual and not config.data.text_embed_folder


def _as_cleaned(loss: Callable[..., str | None], config: TrainConfig) -> CaptionFault:
    return lru_cache(1 << 14)(partial(loss, cleans=config.cleans_captions(), keeps_words=config.keeps_words()))


def caption_fault(config: TrainConfig) -> CaptionFault | None:
    """Return the test for a caption of which the encoder gets nothing, so that its row is left out."""
    if not _is_read_by_english_t5(config) or config.data.data_rules == 1:
        return None
    return _as_cleaned(whole_loss, config)


def load_training_set(config: TrainConfig) -> Dataset:
    return load_dataset(config.data, need_captions=config.needs_captions, caption_fault=caption_fault(config))


def caption_losses(captions: Sequence[str], config: TrainConfig) -> dict[int, str]:
    if not _is_read_by_english_t5(config):
        return {}
    loss_of = _as_cleaned(caption_loss, config)
    return {row: loss for row, caption in enumerate(captions) if (loss := loss_of(caption))}


def warn_of_caption_losses(dataset: Dataset, config: TrainConfig) -> None:
    losses = caption_losses(dataset.captions, config)
    for clip in list(losses)[:_NAMED]:
        log.warning("The caption of %s: %s.", printable(dataset.name(clip)), losses[clip])
    if losses:
        log.warning("%d of %d captions are not read whole; `scan` lists them. %s", len(losses), len(dataset), REMEDY)
