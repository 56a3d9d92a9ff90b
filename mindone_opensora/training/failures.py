"""Lets all ranks learn of a failure on one, so that they can save before the job ends."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from mindone_opensora.base.errors import UserError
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
