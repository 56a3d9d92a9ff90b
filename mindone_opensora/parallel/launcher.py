"""Recognises how this process was started."""

import os
from typing import NamedTuple


class Launch(NamedTuple):
    name: str
    ranks: int
    rank: int


def detect() -> Launch | None:
    if "MS_WORKER_NUM" in os.environ:
        return Launch("msrun", int(os.environ["MS_WORKER_NUM"]), int(os.environ.get("MS_NODE_ID", "0")))
    return None


def prepare(launch: Launch) -> None:
    """Nothing is needed under msrun."""
