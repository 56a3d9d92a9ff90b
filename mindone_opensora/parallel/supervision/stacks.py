"""Reads the main thread's stack from what faulthandler has written, and tells what it may be waiting for."""

import re
import signal
from importlib.util import find_spec
from typing import NamedTuple

from mindone_opensora.parallel.supervision.messages import Place

SIGNAL = signal.SIGURG  # the usual ones stop a run, and this one is harmless where nothing handles it
_FRAME = re.compile(r'  File "(.*)", line (\S+) in (.*)')
_SHOWN_FRAMES = 30
_WITHOUT_TENSORS = ("base", "config", "data", "media")


class Frame(NamedTuple):
    file: str
    line: str
    function: str


def frames_of(dump: str, thread: int) -> list[Frame]:
    """The innermost comes first."""
    for block in dump.split("\n\n"):
        if (found := re.search(r"hread (0x[0-9a-f]+)", block)) and int(found[1], 16) == thread:
            return [Frame(*parts) for parts in _FRAME.findall(block)]
    return []


def as_text(frames: list[Frame]) -> str:
    return "\n".join(f'  File "{file}", line {line}, in {name}' for file, line, name in frames[:_SHOWN_FRAMES][::-1])


def _folder_of(package: str) -> str:
    """As faulthandler spells it."""
    spec = find_spec(package)
    return str(spec and spec.origin).removesuffix("__init__.py").encode("ascii", "backslashreplace").decode()


def place_of(frames: list[Frame]) -> Place:
    mindspore, ours = _folder_of("mindspore"), _folder_of("mindone_opensora")
    if not frames:
        return "helpers"
    if any(frame.file.startswith(mindspore) and frame.function == "compile" for frame in frames):
        return "compiler"
    if any("/concurrent/futures/" in frame.file for frame in frames[:3]):
        return "helpers"
    inner = frames[0].file
    has_tensors = inner.startswith(ours) and not inner.removeprefix(ours).startswith(_WITHOUT_TENSORS)
    return "device" if has_tensors or inner.startswith(mindspore) else "own code"
