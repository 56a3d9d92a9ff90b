"""Remembers a fact about each file until the file changes."""

import fcntl
import json
import logging
import os
import zlib
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

from mindone_opensora.base.waiting import doing

logger = logging.getLogger(__name__)


class FileMemo:
    """A journal with one JSON line per file, so that an interrupted pass loses nothing and a torn line only itself.

    Of several ranks that open it for the same `names`, one does the work and the others then find it done. Ranks
    with other names work side by side.
    """

    def __init__(self, journal: Path, names: Sequence[str]) -> None:
        self._journal = journal
        self._lock_place = zlib.crc32("\0".join(names).encode(errors="replace"))
        self._open_files = ExitStack()  # closing any of them ends this process's lock
        self._file: BinaryIO | None = None
        self._facts: dict[str, tuple[str, Any]] = {}

    def __enter__(self) -> "FileMemo":
        try:
            self._journal.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._open_files.enter_context(self._journal.open("ab", buffering=0))
            self._lock(self._file)
        except OSError as error:
            self._give_up(error)
        if os.access(self._journal, os.R_OK):
            for line in self._open_files.enter_context(self._journal.open("rb")):
                with suppress(ValueError, TypeError):
                    name, when, fact = json.loads(line)
                    self._facts[name] = (when, fact)
        return self

    def __exit__(self, *_: object) -> None:
        self._open_files.close()

    def _lock(self, file: BinaryIO) -> None:
        """Lock the one byte that stands for this list of names."""
        try:
            with doing("Waiting for another process that is looking at the same files"):
                fcntl.lockf(file, fcntl.LOCK_EX, 1, self._lock_place)
        except OSError as error:
            logger.info("Cannot lock %s (%s), so ranks may repeat each other's work.", self._journal, error.strerror)

    def _give_up(self, error: OSError) -> None:
        logger.warning("Cannot write %s (%s), so the next run repeats this work.", self._journal, error.strerror)
        self._open_files.close()
        self._file = None

    def get(self, path: object, when: str | None) -> Any:
        remembered, fact = self._facts.get(str(path), (None, None))
        return fact if remembered == when else None

    def put(self, path: object, when: str | None, fact: Any) -> None:
        """Remember a fact. `when` is the stamp from before the file was read."""
        if when is None or not self._file:
            return
        try:
            self._file.write(b"\n" + json.dumps([str(path), when, fact]).encode())
        except OSError as error:
            self._give_up(error)
