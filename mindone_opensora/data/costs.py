"""What one sample of a bucket costs to train on. Only the order of costs matters: like batches share an update."""

import math
from collections.abc import Callable
from typing import NamedTuple

from mindone_opensora.data.windows import Shape

_PIXELS_PER_TOKEN = 16  # along each side


class CostModel(NamedTuple):
    """Checkpoints keep the name, since another formula would reorder the epoch. So a changed one needs a new name."""

    name: str
    cost: Callable[[Shape], float]


def _sites(shape: Shape) -> int:
    return math.ceil(shape[1] / _PIXELS_PER_TOKEN) * math.ceil(shape[2] / _PIXELS_PER_TOKEN)


def _divided_attention(shape: Shape) -> float:
    """A 1B transformer that attends along space and along time in turn, on a VAE that turns 17 frames into 5."""
    width, text, frames, sites = 1152, 300, shape[0] // 17 * 5 + math.ceil(shape[0] % 17 / 4), _sites(shape)
    return frames * sites * (14 * width + sites + frames + 2 * text) + 2 * width * text


def _divided_attention_on_all_frames(shape: Shape) -> float:
    """A 0.7B one, on a VAE that keeps every frame."""
    width, text, frames, sites = 1152, 200, shape[0], _sites(shape)
    return frames * sites * (9 * width + sites + frames + text) + width * text


def _full_attention(shape: Shape) -> float:
    """A 5B transformer in which every token attends to all others, on a VAE that keeps one frame in four."""
    width, text = 3072, 226
    tokens = (1 + math.ceil((shape[0] - 1) / 4)) * _sites(shape) + text
    return tokens * (6 * width + tokens)


DIVIDED_ATTENTION = CostModel("divided attention", _divided_attention)  # also of every checkpoint that names none
DIVIDED_ATTENTION_ON_ALL_FRAMES = CostModel("divided attention on all frames", _divided_attention_on_all_frames)
FULL_ATTENTION = CostModel("full attention", _full_attention)
PIXELS = CostModel("pixels", math.prod)
