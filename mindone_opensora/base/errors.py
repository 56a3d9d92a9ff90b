"""Errors that the user can put right."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches


def overflow_remedy(option: str) -> str:
    """For a network whose results are not finite. `option` sets its compute type."""
    return f"If it computes in fp16, which can overflow, pass --{option} bf16 or fp32. Otherwise check its weights."


class UserError(Exception):
    """A mistake in the input or the environment. The command line prints it without a traceback and exits with 2."""

    may_pass = False  # by itself, so that launch.sh may restart the job

    def __init__(self, message: str, remedy: str = "") -> None:
        super().__init__(message, remedy)
        self.message = message
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.message} {self.remedy}".rstrip()


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or an empty string if none is near."""
    near = get_close_matches(word, list(choices), n=3, cutoff=0.5)
    nearest = sorted(near, key=lambda choice: not choice.startswith(word))  # a word is often a name cut short
    return f"Did you mean '{nearest[0]}'?" if nearest else ""


def listing(items: Sequence[str], limit: int = 10) -> str:
    """The first `limit` items, and how many more there are."""
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + rest


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the error reports a lack of memory. MindSpore has no exception class for that."""
    signs = ("memory not enough", "memory isn't enough", "out of memory", "alloc failed", "bad_alloc")
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)


@contextmanager
def logging_only_errors(package: str = "mindone_opensora") -> Iterator[None]:
    log = logging.getLogger(package)
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
