"""The resolutions that a bucket may have, and the type of `bucket_config`."""

import json
import math
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, Field

from mindone_opensora.base.errors import suggest

MAX_SIDE = 8192
MAX_BUCKET_FRAMES = 10_000
MAX_BATCH_SIZE = 100_000
_DERIVED_RATIOS = (9 / 16, 3 / 4, 1, 4 / 3, 16 / 9)

Probability = Annotated[float, Field(ge=0, le=1)]
Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
Frames = Annotated[int, Field(ge=1, le=MAX_BUCKET_FRAMES)]
BatchSize = Annotated[int, Field(ge=0, le=MAX_BATCH_SIZE)]
Entry = tuple[Probability | tuple[Probability, Probability], BatchSize | None]


class BatchShape(NamedTuple):
    samples: int
    frames: int
    height: int
    width: int


class Resolution(NamedTuple):
    pixels: int
    sizes: dict[str, tuple[int, int]]  # by height / width

    def rounded(self, step: int) -> "Resolution":
        """Round each side to a multiple of `step`. A tie goes down, so that no clip is enlarged for it."""

        def nearest(side: int) -> int:
            return max((side + (step - 1) // 2) // step, 1) * step

        return self._replace(sizes={ratio: (nearest(h), nearest(w)) for ratio, (h, w) in self.sizes.items()})

    def with_size(self, height: int, width: int) -> "Resolution":
        """Put this size in place of the one with the nearest aspect ratio."""
        ratio = min(self.sizes, key=lambda key: abs(float(key) - height / width))
        return self._replace(sizes=self.sizes | {ratio: (height, width)})


def exact_size(name: str) -> tuple[int, int] | None:
    """Return the height and width of a resolution that is written as in 480x720."""
    found = re.fullmatch(r"([1-9][0-9]{0,3})x([1-9][0-9]{0,3})", name)
    return (int(found[1]), int(found[2])) if found and max(map(int, found.groups())) <= MAX_SIDE else None


@cache
def named_resolutions() -> dict[str, Resolution]:
    """The sizes that the released models were trained on. No formula gives all of them."""
    tables = json.loads(Path(__file__).with_name("resolutions.json").read_text(encoding="utf-8"))
    return {
        name: Resolution(table["pixels"], {key: (h, w) for key, (h, w) in table["sizes"].items()})
        for name, table in tables.items()
    }


def resolution(name: str) -> Resolution:
    """Return a named table, one exact size, or a table derived from the side of a square."""
    name = name.lower()
    if name in named_resolutions():
        return named_resolutions()[name]
    if size := exact_size(name):
        return Resolution(math.prod(size), {f"{size[0] / size[1]:.2f}": size})
    side = int(name) if name.isdecimal() and len(name) < 6 else 0
    if side % 8 or not 8 <= side <= MAX_SIDE // 2:
        raise ValueError(
            f"{name!r} is not a resolution. Use one of {', '.join(named_resolutions())}, height x width as in "
            f"480x720, or the side of a square as a multiple of 8 up to {MAX_SIDE // 2}. "
            f"{suggest(name, named_resolutions())}".rstrip()
        )
    sizes = [(round(side * math.sqrt(r) / 8) * 8, round(side / math.sqrt(r) / 8) * 8) for r in _DERIVED_RATIOS]
    return Resolution(side * side, {f"{h / w:.2f}": (h, w) for h, w in sizes})


class ListedSize(NamedTuple):
    ratio: float  # width / height, before the sides were rounded
    height: int
    width: int


def sizes_at_ratios(area: int, ratios: Sequence[float], step: int) -> list[ListedSize]:
    """The sizes that diffusion-pipe gives these ratios."""

    def nearest(side: float) -> int:
        return max(round(side / step), 1) * step

    widths = {ratio: math.sqrt(area * ratio) for ratio in sorted(ratios)}
    return [ListedSize(ratio, nearest(area / width), nearest(width)) for ratio, width in widths.items()]


def sizes_within(area: int, step: int) -> list[ListedSize]:
    """The sizes that musubi-tuner gives an area: for each side, the longest other one with which it is not exceeded."""
    side = math.isqrt(area)
    shorter = range(max(side // 2 // step, 1) * step, side + step, step)
    pairs = [(each, max(area // each // step, 1) * step) for each in shorter]
    return [ListedSize(width / height, height, width) for width, height in sorted({*pairs, *(p[::-1] for p in pairs)})]


def _check(config: dict[str, dict[int, Entry]]) -> dict[str, dict[int, Entry]]:
    usable = False
    for name, entries in config.items():
        resolution(name)
        for frames, (odds, batch_size) in entries.items():
            if frames == 1 and isinstance(odds, tuple):
                raise ValueError(f"the one-frame entry of {name} takes one probability, not a pair")
            can_be_drawn = (min(odds) if isinstance(odds, tuple) else odds) > 0
            if can_be_drawn and not batch_size:
                raise ValueError(f"the {frames}-frame entry of {name} can be drawn, so it needs a batch size above 0")
            usable |= can_be_drawn
    if not usable:
        raise ValueError("no entry has a probability above 0")
    return config


BucketConfig = Annotated[dict[str, dict[Frames, Entry]], AfterValidator(_check)]
