"""Keeps a second job out of the output folder, also where the file system's locks do not reach the other hosts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import SoftFileLease, Timeout

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import lock_folder
from mindone_opensora.base.waiting import doing

LEASE_FILE = ".lease"
# A lease that is not renewed for so long is a dead job's. That of a dead process on the same host is taken at once.
LEASE_SECONDS = 60.0
_RENEWALS = 30


@contextmanager
def holding(output: Path) -> Iterator[Callable[[], None]]:
    """Yields a check that the folder is still this job's: one that stood still for long may have lost it."""
    lease = SoftFileLease(
        output / LEASE_FILE, lease_duration=LEASE_SECONDS, heartbeat_interval=LEASE_SECONDS / _RENEWALS
    )

    def check() -> None:
        if lease.compromise:
            raise UserError(
                f"This job has lost its hold on {output}, and another may be writing there.",
                "Run it again when that one has ended; the analysis is kept.",
            )

    with lock_folder(output):
        try:
            with doing(f"Waiting a minute or so to see whether the last job in {output} still runs"):
                lease.acquire(timeout=1.5 * LEASE_SECONDS, poll_interval=LEASE_SECONDS / _RENEWALS)
        except Timeout:
            raise UserError(f"Another job is writing to {output}.", "Stop it, or choose another output_path.") from None
        try:
            yield check
        finally:
            lease.release()
