"""Training masks: True for the latent frames that are noised and predicted, False for those that condition."""

from collections.abc import Mapping

import numpy as np

from mindone_opensora.families.opensora.masks import complete_ratios


def draw_frame_mask(rng: np.random.Generator, latent_frames: int, ratios: Mapping[str, float]) -> np.ndarray:
    """At least one frame is always True, or the loss would be a mean over nothing."""
    odds = complete_ratios(ratios)
    bounds = np.cumsum(list(odds.values()))
    kind = list(odds)[np.searchsorted(bounds, rng.random() * bounds[-1], side="right")]
    mask = np.ones(latent_frames, bool)
    if latent_frames == 1 or kind == "identity":
        return mask
    if kind == "interpolate":
        mask[rng.integers(2) :: 2] = False
    elif kind == "random":
        mask = rng.random(latent_frames) > rng.uniform(0.1, 0.9)
    else:
        extent, place = kind.split("_", 1)
        count = int(rng.integers(max(1, latent_frames // 4))) + 1 if extent == "quarter" else 1
        if place == "random":
            start = rng.integers(latent_frames - count + 1)
            mask[start : start + count] = False
        if "head" in place:
            mask[:count] = False
        if "tail" in place:
            mask[-count:] = False
    if not mask.any():
        mask[-1] = True
    return mask
