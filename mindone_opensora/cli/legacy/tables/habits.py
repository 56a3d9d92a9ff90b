"""What the other tools do without having an option for it, where our defaults differ."""

from typing import Any

from mindone_opensora.cli.legacy.tables.families import V1_1, V1_2, VAE

BUCKET_RULES = {"small_clips": "drop", "short_clips": "drop"}
CLEANING = {"keep_words": False}
_AVERAGE = {"ema_warmup": False}
_OPEN_SORA = _AVERAGE | BUCKET_RULES | CLEANING | {"class_dropout_prob": 0.1}
_COGVIDEO = {"transform_name": "stretch", "short_clips": "repeat_last", "views_per_clip": 1}
_COGVIDEO |= {"invert_image_scale": False, "class_dropout_prob": 0.0}

TRAINERS: dict[str, dict[str, Any]] = {
    V1_1: _OPEN_SORA,
    V1_2: _OPEN_SORA,
    VAE: _AVERAGE | BUCKET_RULES,
    "causalvae": _AVERAGE,
    "cogvideox": _AVERAGE | _COGVIDEO,
}
