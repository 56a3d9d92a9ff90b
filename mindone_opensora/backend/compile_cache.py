"""Keeps one compiled graph on disk, so that a restarted run skips most of its compilation.

MindSpore's own cache knows a graph only by its place in the order of compilation. Switched on for a whole process,
it silently runs the old graph after a change of settings. So it is switched on for one compilation, in a folder
whose name covers the settings, the source code and the versions.
"""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import mindspore as ms

from mindone_opensora.backend import device
from mindone_opensora.base.files import file_digest, value_digest

log = logging.getLogger(__name__)

_uses = count()


def _file_digests(folder: Path, pattern: str) -> list[str]:
    return [file_digest(path) for path in sorted(folder.rglob(pattern)) if path.is_file()]


@contextmanager
def cached_compilation(root: Path, settings: Any) -> Iterator[None]:
    """The block must compile exactly one graph, which `settings` and this package's code determine."""
    if next(_uses):  # MindSpore keeps the first folder for the life of the process
        yield
        return
    key = value_digest([settings, ms.__version__, device.current(), _file_digests(Path(__file__).parents[1], "*.py")])
    with tempfile.TemporaryDirectory(prefix="compile-") as name:
        working = Path(name, "cache")
        # An entry's name ends in its checksum, so one that is cut short or damaged is never loaded.
        for entry in root.glob(f"{key[:32]}-*"):
            if entry.name.endswith(value_digest(_file_digests(entry, "*"))[:16]) and not working.exists():
                shutil.copytree(entry, working)
                log.info("Reusing the compiled graph in %s", root)
        os.environ.update(MS_COMPILER_CACHE_ENABLE="1", MS_COMPILER_CACHE_PATH=str(working))
        try:
            yield
        finally:
            del os.environ["MS_COMPILER_CACHE_ENABLE"], os.environ["MS_COMPILER_CACHE_PATH"]
        entry = root / f"{key[:32]}-{value_digest(_file_digests(working, '*'))[:16]}"
        try:
            if working.exists() and not entry.exists():
                for outdated in root.glob("*"):
                    shutil.rmtree(outdated)
                shutil.copytree(working, entry)
        except OSError as error:
            log.warning("Cannot keep the compiled graph in %s: %s", root, error)
