"""Lets a job that launch.sh has restarted know its own run, which it resumes whatever its command line says."""

from contextlib import suppress
from pathlib import Path

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import read_json, write_json
from mindone_opensora.parallel.supervision.messages import Contact

FILE = ".launch.json"
_VERSION = 1


def sign(output: Path) -> None:
    """Note which job trains there now. Every job that takes the folder replaces or removes the note."""
    if (contact := Contact.given()) and contact.job:
        write_json(output / FILE, {"version": _VERSION, "job": contact.job})
    else:
        (output / FILE).unlink(missing_ok=True)


def is_own(output: Path) -> bool:
    """Whether the last job that trained there was an earlier attempt of this one."""
    with suppress(UserError):
        if (contact := Contact.given()) and contact.attempt:
            return read_json(output / FILE) == {"version": _VERSION, "job": contact.job}
    return False
