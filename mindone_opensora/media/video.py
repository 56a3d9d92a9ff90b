"""Opens any clip, video or image, by its content rather than its suffix."""

import math
import stat
import weakref
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import UnidentifiedImageError

from mindone_opensora.base.addresses import is_remote
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.places import Stored
from mindone_opensora.base.stored_files import local_copy
from mindone_opensora.media.excerpt import ClipFile, CutSource, Excerpt
from mindone_opensora.media.frame_folder import FrameFolder
from mindone_opensora.media.movie import DecordMovie, Movie
from mindone_opensora.media.pictures import Picture
from mindone_opensora.media.source import BadClip, Source, report_progress, wait_listeners
from mindone_opensora.media.transforms import fit_frames

_SLACK = 1e-6  # for times that are equal but for rounding
MAX_CLIP_BYTES = 16 << 30


def resampled_length(frames: int, ratio: float) -> int:
    """`ratio` is the new rate over the old."""
    return max(math.floor((frames - 1) * ratio + _SLACK) + 1, math.floor(frames * ratio + _SLACK))


class _Resampled:
    """Each frame is the source's that is nearest in time. So frames are dropped or repeated, and never blended."""

    def __init__(self, source: Source, fps: float, source_fps: float | None) -> None:
        self.source, self.fps, self.source_fps = source, fps, source_fps
        self.height, self.width, self.is_still = source.height, source.width, source.is_still
        self.remarks, self.corrections = source.remarks, source.corrections
        self.num_frames = resampled_length(
            source.num_frames, fps / (source_fps or source.rate(0, source.num_frames - 1))
        )

    def _time_of(self, index: int) -> float:
        return index / (self.source_fps or self.source.rate(0, index))

    def _nearest(self, time: float) -> int:
        after = bisect_right(range(self.source.num_frames), time, key=self._time_of)
        if after == self.source.num_frames or time - self._time_of(after - 1) < self._time_of(after) - time + _SLACK:
            return after - 1
        return after

    def frames(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        repeats = Counter(self._nearest(index / self.fps) for index in indices)
        for frame, count in zip(self.source.frames(list(repeats)), repeats.values(), strict=True):
            yield from [frame] * count

    def times(self) -> np.ndarray:
        return np.arange(self.num_frames) / self.fps

    def rate(self, first: int, last: int) -> float:
        return self.fps


class _Retimed:
    """Tools that make a video of poses or depths often write it at a rate of their own."""

    def __init__(self, source: Source, leader: Source) -> None:
        self.frames, self.times, self.rate = source.frames, leader.times, leader.rate
        self.num_frames, self.height, self.width = source.num_frames, source.height, source.width
        self.is_still, self.remarks, self.corrections = source.is_still, source.remarks, source.corrections


class ClipSize(NamedTuple):
    num_frames: int
    height: int
    width: int


def open_clip(
    file: ClipFile,
    backend: str = "av",
    fps: float | None = None,
    deinterlaces: bool = True,
    source_fps: float | None = None,
) -> Source:
    """With `fps`, a video is resampled to that rate. It counts as having `source_fps`, and then gains no frames."""
    fps = min(fps or source_fps, source_fps) if source_fps else fps
    source = _open(file.path, backend, keeps_index=True) if isinstance(file, Excerpt) else _open(file, backend)
    if isinstance(source, Movie) and not deinterlaces:
        source.keep_fields_woven()
    if isinstance(file, Excerpt) and file.timed_by:
        source = _Retimed(source, _open(file.timed_by, backend, keeps_index=True))
    if isinstance(file, Excerpt):
        source = CutSource(source, file)
    return _Resampled(source, fps, source_fps) if fps and source.num_frames > 1 else source


def _open_copy(file: Stored, backend: str, keeps_index: bool) -> Source:
    """The local cache keeps the copy for as long as the source lives."""
    with ExitStack() as held:
        try:
            with ExitStack() as waits:
                for listener in wait_listeners if is_remote(str(file)) else ():
                    waits.enter_context(listener(f"Waiting for the storage, to read {str(file)!r}"))
                copy = held.enter_context(local_copy(file, report_progress))
            source = _open(copy, backend, keeps_index)
        except FileNotFoundError:
            raise BadClip(file, "the file does not exist", lasting=False) from None
        except OSError as error:
            raise BadClip(file, f"it cannot be read ({error.strerror})", lasting=False) from error
        except BadClip as error:
            raise BadClip(file, error.reason, error.lasting) from error
        weakref.finalize(source, held.pop_all().close)
    return source


def _open(path: Stored, backend: str, keeps_index: bool = False) -> Source:
    if not isinstance(path, Path):
        return _open_copy(path, backend, keeps_index)
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            return FrameFolder(path)
        if not stat.S_ISREG(status.st_mode):
            raise BadClip(path, "it is not a regular file")
        path.open("rb").close()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        is_address = any(part.endswith(":") and len(part) > 2 for part in path.parts)
        reason = "only local files are read, not addresses" if is_address else "the file does not exist"
        raise BadClip(path, reason, lasting=False) from None
    except OSError as error:
        raise BadClip(path, f"it cannot be read ({error.strerror})", lasting=False) from error
    if not status.st_size:
        raise BadClip(path, "the file is empty")
    try:
        return Picture(path)
    except UnidentifiedImageError:
        pass
    return (DecordMovie if backend == "decord" else Movie)(path, keeps_index)


def probe_clip(
    file: ClipFile,
    every_frame: bool = False,
    backend: str = "av",
    fps: float | None = None,
    source_fps: float | None = None,
) -> ClipSize:
    """The displayed size and the true length. The first and last frames are decoded, or else all of them."""
    source = open_clip(file, backend, fps, source_fps=source_fps)
    for _ in source.frames(range(source.num_frames) if every_frame else [source.num_frames - 1]):
        pass
    return ClipSize(source.num_frames, source.height, source.width)


def remarks_on(file: ClipFile) -> list[str]:
    return open_clip(file).remarks


def corrections_to(file: ClipFile) -> list[str]:
    """Name what is done to this file's pixels and not to every file's. The list is empty for most."""
    return open_clip(file).corrections


def read_clip(path: Path | str, size: tuple[int, int] | None = None) -> np.ndarray:
    """Every frame of a video or image, upright, as uint8 [T, H, W, 3]. `size` applies `resize_crop` on the way."""
    source = open_clip(Path(path))
    height, width = size or (source.height, source.width)
    if source.num_frames * height * width * 3 > MAX_CLIP_BYTES:
        raise UserError(
            f"The {source.num_frames} frames of {path} at {height}x{width} need more than {MAX_CLIP_BYTES >> 30} GiB.",
            "Cut or shrink the clip.",
        )
    frames = source.frames(range(source.num_frames))
    return fit_frames(frames, source.num_frames, (height, width), "resize_crop", source.is_still)
