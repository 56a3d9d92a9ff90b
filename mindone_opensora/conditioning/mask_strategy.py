"""Mask strategies: which latent frames of a sample are taken from references, and how far they may change."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mindone_opensora.base.errors import UserError

logger = logging.getLogger(__name__)

_FORM = "A group is loop[,reference[,reference start[,target start[,length[,edit ratio]]]]]; ';' separates groups."


class Group(NamedTuple):
    """Positions and lengths count latent frames; a negative start counts from the end."""

    loop: int
    reference: int = 0
    reference_start: int = 0
    target_start: int = 0
    length: int = 1
    edit_ratio: float = 0.0


def parse_strategy(strategy: str) -> list[Group]:
    return [_parse_group(text) for text in strategy.split(";") if text.strip()]


def _parse_group(text: str) -> Group:
    fields = text.split(",")
    try:
        group = Group._make([*map(int, fields[:5]), *map(float, fields[5:]), *Group(0)[len(fields) :]])
    except (TypeError, ValueError):
        raise UserError(f"The mask strategy {text!r} is not up to five integers and a ratio.", _FORM) from None
    if min(group.loop, group.reference) < 0 or group.length < 1 or not 0 <= group.edit_ratio <= 1:
        raise UserError(
            f"The mask strategy {text!r} is out of range.",
            "The loop and the reference start at 0, the length at 1, and the edit ratio lies between 0 and 1.",
        )
    return group


def _position(start: int, frames: int, align: int | None) -> int:
    start += frames if start < 0 else 0
    if not align:
        return start
    block, rest = divmod(start, align)
    return align * (block + (rest > align / 2 and block < frames // align - 1))


def apply_strategy(
    noise: np.ndarray,
    references: Sequence[np.ndarray],
    strategy: str,
    loop: int = 0,
    align: int | None = None,
    repeats_one_frame: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Copy reference frames into `noise`, all [C, T, H, W]. Also returns the edit ratio of each frame, [T].

    A length is cut to fit both clips. With `repeats_one_frame` a single frame is repeated to that length instead.
    """
    latent, mask = noise.copy(), np.ones(noise.shape[1], np.float32)
    for group in parse_strategy(strategy):
        if group.loop != loop:
            continue
        if group.reference >= len(references):
            raise UserError(
                f"The mask strategy {strategy!r} uses reference {group.reference}, but there are {len(references)}.",
                "References count from 0; list them in reference_path, separated by ';'.",
            )
        reference = references[group.reference]
        source = _position(group.reference_start, reference.shape[1], align)
        target = _position(group.target_start, len(mask), align)
        length = min(group.length, reference.shape[1] - source, len(mask) - target)
        taken = reference[:, source : source + length]
        is_repeated = repeats_one_frame and source == reference.shape[1] - 1
        place = slice(target, target + (group.length if is_repeated else length))
        lengths = f"Reference {group.reference} has {reference.shape[1]} latent frames, and the sample {len(mask)}."
        if taken.shape[1] not in (1, len(mask[place])):
            raise UserError(f"The mask strategy {strategy!r} starts outside a clip.", lengths)
        if not len(mask[place]):
            logger.warning(
                "A group of the mask strategy %r starts outside a clip and has no effect. %s", strategy, lengths
            )
        latent[:, place] = taken
        mask[place] = group.edit_ratio
    return latent, mask


def continue_strategy(strategy: str, loop: int, reference: int, frames: int, edit_ratio: float = 0.0) -> str:
    """Add the group that starts `loop` with the last `frames` latent frames of the clip before it."""
    group = f"{loop},{reference},{-frames},0,{frames},{edit_ratio}"
    return f"{strategy};{group}" if strategy else group
