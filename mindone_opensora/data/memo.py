"""Remembers a fact about each file until the file changes."""

import fcntl
import json
import logging
import os
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

logger = logging.getLogger(__name__)


class FileMemo:
    """A journal with one JSON line per file, so that an interrupted pass loses nothing and a torn line only itself.

    Of several ranks that open it for the same `names`, one does the work and the others then find it done. Ranks
    with other names work side by side.
    """

    def __init__(self, journal: Path, names: Sequence[str]) -> None:
        self._journal = journal
        self._lock_place = zlib.crc32("\0".join(names).encode(errors="replace"))
        self._file: BinaryIO | None = None
        self._facts: dict[str, tuple[str, Any]] = {}

    def __enter__(self) -> "FileMemo":
        try:
            self._journal.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._journal.open("ab", buffering=0)
        except OSError as error:
            self._give_up(error)
        self._lock()
        if os.access(self._journal, os.R_OK):
            with self._journal.open("rb") as lines:
                for line in lines:
                    try:
                        name, when, fact = json.loads(line)
                        self._facts[name] = (when, fact)
                    except (ValueError, TypeError):
                        continue
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()

    def _lock(self) -> None:
        if not self._file:
            return
        # One byte stands for this list of names. Unlike lockf's, this kind of lock lasts until our own file closes.
        byte = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, self._lock_place, 1, 0)
        try:
            try:
                fcntl.fcntl(self._file, fcntl.F_OFD_SETLK, byte)
            except BlockingIOError:
                logger.info("Waiting for another process that is looking at the same files.")
                fcntl.fcntl(self._file, fcntl.F_OFD_SETLKW, byte)
        except OSError as error:
            logger.info("Cannot lock %s (%s), so ranks may repeat each other's work.", self._journal, error.strerror)

    def _give_up(self, error: OSError) -> None:
        logger.warning("Cannot write %s (%s), so the next run repeats this work.", self._journal, error.strerror)
        self.__exit__()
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
