"""Splits a list of independent files between the ranks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from tqdm import tqdm

from mindone_opensora.backend import device
from mindone_opensora.config.tools import ToolConfig
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.topology import Group, join
from mindone_opensora.parallel.watchdog import failure_ends_the_job

Item = TypeVar("Item")


@contextmanager
def all_ranks(config: ToolConfig) -> Iterator[Group]:
    """No rank leaves before the others have finished, and all hear of one that failed."""
    device.start(config.runtime)
    world = join(config.parallel).world
    with failure_ends_the_job(), Exchange(world).fail_together():
        yield world


def own_share(items: Sequence[Item], world: Group, unit: str) -> Iterator[Item]:
    yield from tqdm(items[world.rank :: world.size], unit=unit, disable=None if world.rank == 0 else True)
