"""Faults that `--fault` plants in one card. They show only with the fast kernels, and only on thousands of tokens."""

import os
import signal
from typing import Any

from virtual_card.contract import KERNELS

_ATTENTION, _LONG = "aclnnFlashAttentionScore", 2048
_VALUE, _HEADS, _LAYOUT = 2, 12, 13  # among its arguments


def _is_affected(arguments: tuple[Any, ...]) -> bool:
    """Whether there are thousands of keys, in heads of a size that MindSpore does not allow."""
    value, layout = arguments[_VALUE], arguments[_LAYOUT]
    size = value.shape[-1] // (arguments[_HEADS] if len(layout) == 3 else 1)
    return value.shape[layout.index("S")] > _LONG and size % 16 != 0


def plant(card: str) -> None:
    fault, kernel = os.environ["VIRTUAL_CARD_FAULT"], KERNELS[_ATTENTION]
    if not fault or card != os.environ["VIRTUAL_CARD_FAULTY_CARD"]:
        return
    attend = kernel.function

    def faulty(*arguments: Any) -> None:
        if _is_affected(arguments):
            if fault == "crash":
                os.kill(os.getppid(), signal.SIGSEGV)
            value, axis = arguments[_VALUE].clone(), arguments[_LAYOUT].index("S")
            value.narrow(axis, _LONG, value.shape[axis] - _LONG).zero_()  # the later keys' values are lost
            arguments = (*arguments[:_VALUE], value, *arguments[_VALUE + 1 :])
        attend(*arguments)

    kernel.function = faulty
