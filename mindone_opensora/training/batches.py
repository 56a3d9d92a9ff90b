"""Keeps the ranks that share a sample on the same clips."""

import json
from collections.abc import Iterable, Iterator
from itertools import tee

from mindone_opensora.data.batching import MicroBatch
from mindone_opensora.data.loader import LoadedBatch, Loader
from mindone_opensora.parallel.exchange import Exchange


def load_in_agreement(loader: Loader, planned: Iterable[MicroBatch], sequence: Exchange) -> Iterator[LoadedBatch]:
    """Each rank reads the clips by itself, and a read can fail on one alone. Then all of the group replace that clip.

    Replacements follow from the plan and from which clips failed, so ranks with the same failures hold the same batch.
    """
    to_load, to_check = tee(planned)
    for micro, batch in zip(to_check, loader.load(to_load), strict=True):
        while True:
            reports = sequence.texts(json.dumps(batch.failures) if batch.failures else "")
            failures = [dict(json.loads(report or "[]")) for report in reports]
            if all(own.keys() == failures[0].keys() for own in failures):
                break
            batch = loader.load_without(micro, {name: why for own in failures for name, why in own.items()})
        yield batch
