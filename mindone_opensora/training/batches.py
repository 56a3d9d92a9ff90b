"""Keeps the ranks that share a sample on the same clips."""

import json
from collections.abc import Iterable, Iterator
from itertools import tee

from mindone_opensora.data.batching import MicroBatch
from mindone_opensora.data.loader import LoadedBatch, Loader
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.training.failures import failing_together


def load_in_agreement(loader: Loader, planned: Iterable[MicroBatch], sequence: Exchange) -> Iterator[LoadedBatch]:
    """Each rank reads the clips by itself, and a read can fail on one alone. Then all of the group replace that clip.

    Replacements follow from the plan and from which clips failed, so ranks with the same failures hold the same batch.
    """
    to_load, to_check = tee(planned)
    loaded = loader.load(to_load)
    for micro in to_check:
        with failing_together(sequence):
            batch = next(loaded)
        while True:
            reports = sequence.texts(json.dumps(batch.failures) if batch.failures else "")
            failures = [dict(json.loads(report or "[]")) for report in reports]
            if all(own.keys() == failures[0].keys() for own in failures):
                break
            with failing_together(sequence):
                batch = loader.load_without(micro, {name: why for own in failures for name, why in own.items()})
        yield batch
