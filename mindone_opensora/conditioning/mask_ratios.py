"""How often each pattern of given frames is trained, and the draw of one."""

from collections.abc import Mapping
from typing import Annotated

import numpy as np
from pydantic import AfterValidator

from mindone_opensora.base.errors import suggest
from mindone_opensora.config.buckets import Probability

MASK_KINDS = (
    "identity",
    "quarter_random",
    "quarter_head",
    "quarter_tail",
    "quarter_head_tail",
    "image_random",
    "image_head",
    "image_tail",
    "image_head_tail",
    "interpolate",
    "random",
)
_OTHER_NAMES = {"intepolate": "interpolate", "mask_no": "identity"} | {f"mask_{kind}": kind for kind in MASK_KINDS}
_TOLERANCE = 1e-6


def complete_ratios(ratios: Mapping[str, float]) -> dict[str, float]:
    """The ratios under today's names, with `identity` taking the remainder if it is not listed."""
    complete: dict[str, float] = {}
    for name, ratio in ratios.items():
        kind = _OTHER_NAMES.get(name, name)
        if kind not in MASK_KINDS:
            hint = suggest(name, MASK_KINDS) or f"The kinds are {', '.join(MASK_KINDS)}."
            raise ValueError(f"{name!r} is not a kind of mask. {hint}")
        if kind in complete:
            raise ValueError(f"{kind} is given twice, once as {name!r}")
        complete[kind] = ratio
    total = sum(complete.values())
    if total > 1 + _TOLERANCE or ("identity" in complete and total < 1 - _TOLERANCE):
        raise ValueError(f"the ratios add up to {total:g}, not 1; leave identity out to give it the remainder")
    complete.setdefault("identity", max(0.0, 1 - total))
    return complete


MaskRatios = Annotated[dict[str, Probability], AfterValidator(complete_ratios)]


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
