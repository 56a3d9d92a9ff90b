"""Keeps one compiled graph on disk, so that a restarted run skips most of its compilation.

MindSpore's own cache knows a graph only by its place in the order of compilation. Switched on for a whole process,
it silently runs the old graph after a change of settings. So it is switched on for one compilation, in a folder
whose name covers the settings, the source code and the versions.
"""

import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import mindspore as ms

from mindone_opensora.backend import card, device, fast_kernels
from mindone_opensora.base.files import file_digest, value_digest

log = logging.getLogger(__name__)

_uses = count()


class CompileCache(NamedTuple):
    folder: Path
    settings: Any  # all that the graph was built from, as JSON
    # A loaded graph and a fresh one might order their collectives differently, so all ranks reuse theirs or none does.
    on_every_rank: Callable[[bool], bool]


def _file_digests(folder: Path) -> list[str]:
    return [file_digest(path) for path in sorted(folder.rglob("*")) if path.is_file()]


@contextmanager
def _switched_on(folder: Path) -> Iterator[None]:
    """Switch MindSpore's cache on for the block."""
    # MindSpore would also read and hash the program's file, which `python -c` lacks. Our key covers the source.
    compiler = vars(sys.modules[ms.jit.__module__])
    program = compiler.get("entry_script_path")
    compiler["entry_script_path"] = str(Path(__file__).with_name("__init__.py"))
    os.environ.update(MS_COMPILER_CACHE_ENABLE="1", MS_COMPILER_CACHE_PATH=str(folder))
    try:
        yield
    finally:
        del os.environ["MS_COMPILER_CACHE_ENABLE"], os.environ["MS_COMPILER_CACHE_PATH"]
        compiler["entry_script_path"] = program


def _working_copy(stack: ExitStack, entry: Path | None) -> Path | None:
    """Return a folder for MindSpore to use, which holds the entry if there is one; None if there is no room."""
    try:
        working = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="compile-")), "cache")
        if entry:
            shutil.copytree(entry, working)
        return working
    except OSError as error:
        log.warning(
            "Compiling anew, as the temporary folder cannot take the compile cache (%.200s). TMPDIR moves it.", error
        )
        return None


@contextmanager
def cached_compilation(cache: CompileCache, shapes: Any) -> Iterator[None]:
    """Reuse or keep the graph that the block compiles. It must compile exactly one."""
    if next(_uses):  # MindSpore keeps the first folder for the life of the process
        yield
        return
    root, code = cache.folder, [card.source_digest(), ms.__version__, card.cann_version()]
    # The chip and the trial of its kernels decide on the graph's operators, whatever the settings are.
    hardware = [card.chip(), fast_kernels.in_use()] if device.current() == "Ascend" else device.current()
    key = value_digest([cache.settings, shapes, code, hardware])
    # An entry's name ends in its checksum, so one that is cut short or damaged is never loaded.
    whole = [e for e in root.glob(f"{key[:32]}-*") if e.name.endswith(value_digest(_file_digests(e))[:16])]
    with ExitStack() as stack:
        working = _working_copy(stack, whole[0] if whole else None)
        if cache.on_every_rank(bool(whole and working)):
            log.info("Reusing the compiled graph in %s", root)
        elif working and whole:
            shutil.rmtree(working)
        if working is None:
            yield
            return
        with _switched_on(working):
            yield
        entry = root / f"{key[:32]}-{value_digest(_file_digests(working))[:16]}"
        try:
            if working.exists() and entry not in whole:
                for outdated in root.glob("*"):
                    shutil.rmtree(outdated)
                for file in filter(Path.is_file, working.rglob("*")):  # without MindSpore's modes, so the umask holds
                    (copy := entry / file.relative_to(working)).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(file, copy)
        except OSError as error:
            log.warning("Cannot keep the compiled graph in %s: %s", root, error)
