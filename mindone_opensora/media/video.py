"""Opens any clip, video or image, by its content rather than its suffix."""

import stat
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import UnidentifiedImageError

from mindone_opensora.base.errors import UserError
from mindone_opensora.media.decord_movie import DecordMovie
from mindone_opensora.media.excerpt import ClipFile, CutSource, Excerpt
from mindone_opensora.media.frame_folder import FrameFolder
from mindone_opensora.media.movie import Movie
from mindone_opensora.media.pictures import Picture
from mindone_opensora.media.resampled import Resampled
from mindone_opensora.media.source import BadClip, Source
from mindone_opensora.media.transforms import fit_frames

MAX_CLIP_BYTES = 16 << 30


class ClipSize(NamedTuple):
    num_frames: int
    height: int
    width: int


def open_clip(file: ClipFile, backend: str = "av", fps: float | None = None, deinterlaces: bool = True) -> Source:
    """With `fps`, a video is resampled to that rate."""
    source = _open(file.path, backend, keeps_index=True) if isinstance(file, Excerpt) else _open(file, backend)
    if isinstance(source, Movie) and not deinterlaces:
        source.keep_fields_woven()
    if isinstance(file, Excerpt):
        source = CutSource(source, file)
    return Resampled(source, fps) if fps and source.num_frames > 1 else source


def _open(path: Path, backend: str, keeps_index: bool = False) -> Source:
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


def probe_clip(file: ClipFile, every_frame: bool = False, backend: str = "av", fps: float | None = None) -> ClipSize:
    """The displayed size and the true length. The first and last frames are decoded, or else all of them."""
    source = open_clip(file, backend, fps)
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
