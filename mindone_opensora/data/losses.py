"""What of a table is not trained on: its clips, its frames, and the words that the text encoder cannot read."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np

from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.data.buckets import DROP_REASONS, TOO_SHORT, TOO_SMALL, WRONG_KIND, Buckets
from mindone_opensora.data.captions import caption_loss, whole_loss
from mindone_opensora.data.dataset import CaptionFault, Dataset, load_dataset
from mindone_opensora.data.text_files import printable
from mindone_opensora.data.windows import window_starts

log = logging.getLogger(__name__)


_OPTION_THAT_DROPS = {TOO_SMALL: "small_clips", WRONG_KIND: "small_clips", TOO_SHORT: "short_clips"}
REMEDY = "Translate them into English, or train a family whose text encoder is multilingual."
_NAMED = 20


def _dropped_unasked(buckets: Buckets) -> dict[str, int]:
    config = buckets.config
    return {
        DROP_REASONS[reason]: count
        for reason, option in _OPTION_THAT_DROPS.items()
        if not (option in config.model_fields_set and getattr(config, option) == "drop")
        and (count := buckets.never_drawn(reason))
    }


def spare_clips(dataset: Dataset, buckets: Buckets) -> int:
    """Return how many more clips may be lost within max_lost_share. It is negative if too many are lost already."""
    allowed = math.floor(buckets.config.max_lost_share * (len(dataset) + len(dataset.rejected)) + 1e-9)
    return allowed - len(dataset.rejected) - sum(_dropped_unasked(buckets).values())


def require_most_of_the_table(dataset: Dataset, buckets: Buckets) -> None:
    if spare_clips(dataset, buckets) >= 0:
        return
    config, dropped = buckets.config, _dropped_unasked(buckets)
    lost, rows = len(dataset.rejected) + sum(dropped.values()), len(dataset) + len(dataset.rejected)
    causes = [f"{count} are {reason}" for reason, count in dropped.items()]
    if dataset.rejected:
        causes.append(listing([f"{name!r} ({printable(why)})" for name, why in dataset.rejected], 3))
    raise UserError(
        f"{lost} of the {rows} rows of {config.csv_path} cannot be trained on, and max_lost_share is "
        f"{config.max_lost_share:g}: {'; '.join(causes)}.",
        f"Mend or remove those rows, which `scan` lists, or accept the loss with --max_lost_share "
        f"{math.ceil(100 * lost / rows) / 100:g}.",
    )


def _frames_seen(total: int, frames: int, config: DataConfig, is_cached: bool) -> int:
    has_fixed_windows = is_cached or config.views_per_clip or config.image_list
    if config.transform_name == "stretch" or not has_fixed_windows:
        return total
    starts = np.array(window_starts(total, frames, config))
    return int(np.minimum(np.diff(starts, append=total), frames * config.frame_stride).sum())


def footage_share(dataset: Dataset, buckets: Buckets, is_cached: bool) -> float:
    """Return the share of the usable clips' frames that lie in some window that training can take."""
    seen = 0
    _, clips, counts = np.unique(dataset.sizes, axis=0, return_index=True, return_counts=True)
    for clip, count in zip(clips.tolist(), counts.tolist(), strict=True):
        total, lengths = int(dataset.sizes[clip, 0]), {bucket.shape[0] for bucket in buckets.odds(clip)}
        seen += count * max((_frames_seen(total, frames, buckets.config, is_cached) for frames in lengths), default=0)
    return seen / int(dataset.sizes[:, 0].sum(dtype=np.int64))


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
