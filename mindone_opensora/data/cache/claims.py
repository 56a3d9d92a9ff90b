"""What each job uses of a cache, so that pruning spares it and training can start from it.

A claim is `claims/JOB.json`, which describes the job, and the .npz file that it names. In format 1 it was a text file:
a line of JSON that names the table, and then the name of one entry on each line.
"""

import io
import json
import logging
import time
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.data.cache.entries import number_of
from mindone_opensora.data.cache.files import CacheFiles
from mindone_opensora.data.cache.store import loose_files
from mindone_opensora.data.text_files import printable

log = logging.getLogger(__name__)

CLAIM_VERSION = 2
ENTRY_KINDS = ("embeddings", "latents", "pictures")
_CLAIMS, _UNCLAIMED = "claims", "unclaimed.txt"

Arrays = Mapping[str, np.ndarray]


class Claim(NamedTuple):
    table: str
    clips: int
    encoders: list[str]  # of the text and of the latents; one that the job does not cache is empty
    keeps_words: bool
    options: dict[str, Any]  # with which the table was read
    tables: list[dict[str, Any]]  # the same for each dataset
    windows: list[dict[str, Any]]  # for each dataset, the options that decide its entries
    fingerprint: str  # of the table's rows and its files' stamps
    arrays: str = ""
    written: float = 0.0


class DamagedClaim(UserError):
    def __init__(self, files: CacheFiles, name: str) -> None:
        super().__init__(
            f"{files / name} is not a claim that this release can read, so it is unknown which entries are in use.",
            "Delete it, and run `cache` for that job again. Nothing was deleted.",
        )


def _parse(files: CacheFiles, name: str) -> Claim | None:
    if (text := files.read(name)) is None:
        return None
    try:
        fields = json.loads(text)
        if fields.pop("version") == CLAIM_VERSION and Path(fields["arrays"]).name == fields["arrays"]:
            return Claim(**fields)
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise DamagedClaim(files, name)


def read_claim(files: CacheFiles, job: str) -> Claim | None:
    return _parse(files, f"{_CLAIMS}/{job}.json")


def all_claims(files: CacheFiles) -> dict[str, Claim]:
    """Return them by the names of their files, the newest first."""
    names = [f"{_CLAIMS}/{name}" for name in files.sizes(_CLAIMS) if name.endswith(".json")]
    claims = [(name, claim) for name in names if (claim := _parse(files, name))]
    return dict(sorted(claims, key=lambda each: -each[1].written))


@contextmanager
def arrays_of(files: CacheFiles, claim: Claim) -> Iterator[Arrays]:
    """Each is unpacked when it is asked for."""
    name = f"{_CLAIMS}/{claim.arrays}"
    try:
        with np.load(io.BytesIO(files.read(name) or b""), allow_pickle=False) as arrays:
            yield arrays
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, TypeError) as error:
        raise DamagedClaim(files, name) from error


def predates_claims(files: CacheFiles) -> bool:
    """Whether a release that kept no claims has filled this cache."""
    is_filled = any(files.sizes(kind) for kind in ("text", "latent"))
    return files.read(_UNCLAIMED) is not None or (is_filled and not files.sizes(_CLAIMS))


def write_claim(files: CacheFiles, job: str, claim: Claim, arrays: Iterator[tuple[str, np.ndarray]]) -> None:
    """It takes the place of what the same job claimed before."""
    is_first = predates_claims(files) and files.read(_UNCLAIMED) is None
    if is_first and (older := [Path(name).stem for _, name in loose_files(files)]):
        with files.writing(_UNCLAIMED) as path:
            path.write_text("\n".join([json.dumps({"version": 1, "table": None}), *older, ""]))
    with files.writing(f"{_CLAIMS}/{claim.arrays}") as path:
        np.savez_compressed(path, **dict(arrays))
    with files.writing(f"{_CLAIMS}/{job}.json") as path:
        fields = {"version": CLAIM_VERSION, **claim._asdict(), "written": time.time()}
        path.write_text(json.dumps(fields, indent=2))
    for name in files.sizes(_CLAIMS):
        if name.startswith(f"{job}-") and name != claim.arrays:
            files.delete(f"{_CLAIMS}/{name}")


def _listed_claim(files: CacheFiles, name: str) -> tuple[Path | None, np.ndarray]:
    try:
        first, *entries = (files.read(name) or b"").decode().splitlines()
        header = json.loads(first)
        if header["version"] == 1:
            return header["table"] and Path(header["table"]), np.array(list(map(number_of, entries)), np.uint64)
    except (ValueError, KeyError, TypeError):
        pass
    raise DamagedClaim(files, name)


def claimed_entries(files: CacheFiles, own: np.ndarray) -> np.ndarray:
    """Return the numbers of this job's entries and of all others'."""
    found: dict[str, tuple[object, np.ndarray]] = {}
    for name, claim in all_claims(files).items():
        with arrays_of(files, claim) as arrays:
            found[name.replace(".json", "*")] = claim.table, np.concatenate([arrays[kind] for kind in ENTRY_KINDS])
    lists = [f"{_CLAIMS}/{name}" for name in sorted(files.sizes(_CLAIMS)) if name.endswith(".txt")]
    for name in lists + [_UNCLAIMED] * (files.read(_UNCLAIMED) is not None):
        table, numbers = _listed_claim(files, name)
        # A table whose whole folder is away may lie on another machine.
        if table and table.parent.exists() and not table.exists():
            log.info("%s is gone, so its entries are no longer kept.", printable(str(table)))
            files.delete(name)
        else:
            found[name] = table, numbers
    for name, (user, numbers) in found.items():
        if further := len(np.setdiff1d(numbers, own)):
            user = f"a job on {printable(str(user))}" if user else "the unknown jobs of an earlier release"
            log.info("Keeping %d entries for %s. Delete %s if they may go.", further, user, files / name)
    return np.concatenate([own, *(numbers for _, numbers in found.values())])
