"""What of a table is not trained on: its clips, its frames, and the words that the text encoder cannot read."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np

from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.data.buckets import DROP_REASONS, TOO_SHORT, TOO_SMALL, WRONG_KIND
from mindone_opensora.data.captions import caption_loss, whole_loss
from mindone_opensora.data.dataset import Dataset, Part
from mindone_opensora.data.inspection import CaptionFault, load_dataset
from mindone_opensora.data.items import Items
from mindone_opensora.data.text_files import printable
from mindone_opensora.data.windows import has_fixed_windows, window_starts

log = logging.getLogger(__name__)


_OPTION_THAT_DROPS = {TOO_SMALL: "small_clips", WRONG_KIND: "small_clips", TOO_SHORT: "short_clips"}
REMEDY = "Translate them into English, or train a family whose text encoder is multilingual."
_NAMED = 20


def _dropped_unasked(part: Part, items: Items) -> dict[str, int]:
    config, refusals = part.config, items.refusals[part.clips.start : part.clips.stop]
    return {
        DROP_REASONS[reason]: count
        for reason, option in _OPTION_THAT_DROPS.items()
        if not (option in config.model_fields_set and getattr(config, option) == "drop")
        and (count := int((refusals == reason).sum()))
    }


def _spare_clips(part: Part, items: Items) -> int:
    allowed = math.floor(part.config.max_lost_share * (len(part.clips) + len(part.rejected)) + 1e-9)
    return allowed - len(part.rejected) - sum(_dropped_unasked(part, items).values())


def spare_clips(items: Items) -> int:
    """Return how many more clips may be lost within max_lost_share. It is negative if too many are lost already."""
    return sum(_spare_clips(part, items) for part in items.parts)


def require_most_of_each_table(items: Items) -> None:
    for part in items.parts:
        config, refusals = part.config, items.refusals[part.clips.start : part.clips.stop]
        if _spare_clips(part, items) < 0:
            raise _too_many_lost(part, _dropped_unasked(part, items))
        if not len(refusals):
            raise UserError(f"{config.csv_path} has no clip that can be used.", "Check its path and its `media`.")
        if (refusals < 0).all():
            raise UserError(
                f"No clip of {config.csv_path} gets a bucket: they are {DROP_REASONS[int(refusals[0])]}.",
                "Change that dataset's lengths or sizes, or leave it out.",
            )


def _too_many_lost(part: Part, dropped: dict[str, int]) -> UserError:
    config, rejected = part.config, part.rejected
    lost, rows = len(rejected) + sum(dropped.values()), len(part.clips) + len(rejected)
    causes = [f"{count} are {reason}" for reason, count in dropped.items()]
    if rejected:
        causes.append(listing([f"{name!r} ({printable(why)})" for name, why in rejected], 3))
    return UserError(
        f"{lost} of the {rows} rows of {config.csv_path} cannot be trained on, and max_lost_share is "
        f"{config.max_lost_share:g}: {'; '.join(causes)}.",
        f"Mend or remove those rows, which `scan` lists, or accept the loss with --max_lost_share "
        f"{math.ceil(100 * lost / rows) / 100:g}.",
    )


def _frames_seen(total: int, frames: int, config: DataConfig, is_cached: bool) -> int:
    has_few_windows = is_cached or config.views_per_clip or config.image_list or has_fixed_windows(config)
    if config.transform_name == "stretch" or not has_few_windows:
        return total
    starts = np.array(window_starts(total, frames, config))
    return int(np.minimum(np.diff(starts, append=total), frames * config.frame_stride).sum())


def footage_share(items: Items, is_cached: bool) -> float:
    """Return the share of the usable clips' frames that lie in some window that training can take."""
    seen, sizes = 0, items.dataset.sizes
    for clip, count, config in items.alike():
        lengths = {bucket.shape[0] for bucket in items.odds(clip)}
        seen += count * max(_frames_seen(int(sizes[clip, 0]), frames, config, is_cached) for frames in lengths)
    return seen / int(sizes[:, 0].sum(dtype=np.int64))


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
