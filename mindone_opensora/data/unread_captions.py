"""Finds the captions that a family's text encoder will not read whole."""

import logging
from collections.abc import Sequence
from functools import lru_cache, partial

from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.data.captions import caption_loss
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.text_files import printable

log = logging.getLogger(__name__)

REMEDY = "Translate them into English, or train a family whose text encoder is multilingual."
_NAMED = 20


def caption_losses(captions: Sequence[str], config: TrainConfig) -> dict[int, str]:
    if not config.needs_captions or config.is_multilingual or config.data.text_embed_folder:
        return {}
    loss_of = lru_cache(1 << 14)(partial(caption_loss, cleans=config.cleans_captions()))
    return {row: loss for row, caption in enumerate(captions) if (loss := loss_of(caption))}


def warn_of_caption_losses(dataset: Dataset, config: TrainConfig) -> None:
    losses = caption_losses(dataset.captions, config)
    for clip in list(losses)[:_NAMED]:
        log.warning("The caption of %s: %s.", printable(dataset.name(clip)), losses[clip])
    if losses:
        log.warning("%d of %d captions are not read whole; `scan` lists them. %s", len(losses), len(dataset), REMEDY)
