"""The type of `mask_ratios`: how often each pattern of conditioning frames is trained."""

from collections.abc import Mapping
from typing import Annotated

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
