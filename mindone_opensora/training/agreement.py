"""Keeps the ranks in agreement: on the clips of a shared sample, and on a failure, so that all can save."""

import json
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import tee

from mindone_opensora.base.errors import UserError
from mindone_opensora.data.batching import MicroBatch
from mindone_opensora.data.loader import LoadedBatch, Loader
from mindone_opensora.parallel.exchange import Exchange


@contextmanager
def failing_together(exchange: Exchange) -> Iterator[None]:
    """As `Exchange.fail_together`, for errors of every kind. No rank may be left in a collective of the block."""
    if exchange.group.size == 1:
        yield
        return
    with exchange.fail_together():
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            traceback.print_exc()
            raise UserError(f"{error!r:.500}.", "That rank's log has the traceback.") from error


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
