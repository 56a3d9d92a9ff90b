"""The outcome of a trial of the fast kernels: how it is reached in another process, and how it is kept."""

import logging
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import read_json, user_cache_folder, value_digest, write_json
from mindone_opensora.commands.diagnosis.processes import Helper, helper_process

log = logging.getLogger(__name__)

TRIAL_SECONDS = 1200
# What the trial's process leaves in its folder: a mark once the usual kernels have done their part, and its verdict.
BEGAN_FAST_KERNELS, VERDICT = "began-fast-kernels", "verdict.json"
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)  # others come from outside


class Verdict(NamedTuple):
    passed: bool
    reason: str  # a clause for the log
    is_final: bool = True  # False if another trial might end otherwise, as when the card was busy
    is_unexpected: bool = False  # and so worth a warning


def not_tried(reason: str) -> Verdict:
    return Verdict(False, reason)


def undecided(cause: str) -> Verdict:
    return Verdict(
        False, f"the trial of the fast ones reached no verdict ({cause})", is_final=False, is_unexpected=True
    )


def failed(fault: str) -> Verdict:
    return Verdict(False, f"the fast ones failed their trial ({fault})", is_unexpected=True)


def _outcome(helper: Helper) -> Verdict:
    try:
        status = helper.process.wait(TRIAL_SECONDS)
    except subprocess.TimeoutExpired:
        return undecided(f"it did not end in {TRIAL_SECONDS} s")
    if -status in _CRASHES and (helper.folder / BEGAN_FAST_KERNELS).exists():
        return failed(f"its process crashed with {signal.Signals(-status).name}")
    if status == 0 and (helper.folder / VERDICT).exists():
        return Verdict(**read_json(helper.folder / VERDICT))
    ending = f"by signal {-status}" if status < 0 else f"with status {status}"
    return undecided(f"its process ended {ending}: {' '.join(helper.last_output(300).split())}".rstrip(": "))


def run_trial(module: str, request: dict[str, Any], card: int) -> Verdict:
    """Return only when the trial's process has left the card."""
    try:
        with helper_process(module, request, os.environ | {"DEVICE_ID": str(card)}) as helper:
            return _outcome(helper)
    except OSError as error:
        return undecided(str(error))


def _path(facts: dict[str, Any], passed: bool) -> Path:
    """Nodes may share the folder. With a file for each outcome, one card's pass never replaces another's failure."""
    return user_cache_folder() / "fast-kernels" / f"{value_digest(facts)[:32]}-{'passed' if passed else 'failed'}.json"


def kept(facts: dict[str, Any]) -> Verdict | None:
    """`facts` are all that a verdict depends on. A damaged file holds none."""
    for passed in (False, True):
        with suppress(UserError, KeyError):
            path = _path(facts, passed)
            return Verdict(passed, f"{read_json(path)['reason']}, as kept in {path}", is_unexpected=not passed)
    return None


def keep(facts: dict[str, Any], verdict: Verdict) -> None:
    if verdict.is_final:
        try:
            write_json(_path(facts, verdict.passed), {"reason": verdict.reason, "facts": facts})
        except OSError as error:
            log.warning("The next job will repeat the trial, as its verdict cannot be kept: %s", error)
