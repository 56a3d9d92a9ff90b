"""Which frames of a clip are used, and reading them at a bucket's size."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mindone_opensora.config.data import DataConfig
from mindone_opensora.media.excerpt import ClipFile
from mindone_opensora.media.transforms import fit_frames
from mindone_opensora.media.video import open_clip

STILL_RATE = 120.0
_ENOUGH = 0.95  # of a clip; a further window for the rest would be nearly a copy

Shape = tuple[int, int, int]  # frames, height, width


class View(NamedTuple):
    """With the file itself, this is all that decides a sample's pixels."""

    shape: Shape
    start: int
    stride: int
    transform: str
    backend: str
    fps: float | None = None  # that the clip is resampled to; `start` and `stride` count those frames
    deinterlaces: bool = True
    source_fps: float | None = None
    is_fixed: bool = False  # by frame_extraction, which may also take the clip's last frame


class Window(NamedTuple):
    values: np.ndarray  # pixels, or latents made from them
    fps: float
    source_frames: int  # the file's true length, whatever the table says
    conditions: dict[str, np.ndarray] | None = None  # what a cache holds besides the latents


def has_fixed_windows(config: DataConfig) -> bool:
    return config.frame_extraction != "random"


def view_of(config: DataConfig, shape: Shape, start: int, stride: int) -> View:
    how = (config.transform_name, config.video_backend, config.target_fps)
    return View(shape, start, stride, *how, config.data_rules > 1, config.source_fps, has_fixed_windows(config))


def opening_view(config: DataConfig, shape: Shape) -> View:
    return view_of(config, shape, 0, config.frame_stride)


def last_start(total: int, frames: int, stride: int) -> int:
    return max(0, total - frames * stride - 1)


def fixed_starts(total: int, frames: int, stride: int, views: int) -> list[int]:
    """The middles of `views` equal stretches of the possible starts."""
    choices = last_start(total, frames, stride) + 1
    views = min(views, choices)
    return [(2 * view + 1) * choices // (2 * views) for view in range(views)]


def covering_starts(total: int, frames: int, stride: int, most: int) -> list[int]:
    """The starts of the fewest windows that cover the clip, or of `most` that are spread over it."""
    last = last_start(total, frames, stride)
    count = min(math.ceil(_ENOUGH * total / (frames * stride)), most, last + 1)
    if count == 1:
        return fixed_starts(total, frames, stride, 1)
    return [view * last // (count - 1) for view in range(count)]


def covers_clips(config: DataConfig) -> bool:
    """Whether a cache holds windows that cover each clip."""
    has_one = config.transform_name == "stretch" or config.image_list or config.data_rules == 1
    return not (has_one or config.views_per_clip)


def _extracted_starts(total: int, frames: int, config: DataConfig) -> Sequence[int]:
    span = frames * config.frame_stride if frames > 1 else 1
    last, count = max(total - span, 0), config.window_count or 1
    match config.frame_extraction:
        case "middle":
            return [last // 2]
        case "chunk":
            return range(0, last + 1, span)
        case "slide":
            return range(0, last + 1, config.window_step or 1)
        case "uniform" if count > 1:
            return sorted({place * last // (count - 1) for place in range(count)})
    return [0]


def window_starts(total: int, frames: int, config: DataConfig) -> Sequence[int]:
    """The starts of the windows that a cache holds of a clip."""
    if has_fixed_windows(config):
        return _extracted_starts(total, frames, config)
    if covers_clips(config):
        return covering_starts(total, frames, config.frame_stride, config.max_views_per_clip)
    if config.image_list and config.transform_name != "stretch" and config.data_rules > 1:
        return [0]  # where the listed image belongs
    return fixed_starts(total, frames, config.frame_stride, config.views_per_clip or 1)


def frame_indices(total: int, frames: int, stride: int, start: int, is_fixed: bool = False) -> np.ndarray:
    """Indices spread over `frames * stride` frames, or over a shorter clip. A still shorter one repeats its last."""
    if total < frames:
        return np.minimum(np.arange(frames), total - 1)
    # A table may overstate the length.
    start = min(start, total - frames if is_fixed else last_start(total, frames, stride))
    return np.linspace(start, min(start + frames * stride, total) - 1, frames).astype(np.int64)


def stretched_indices(total: int, frames: int) -> np.ndarray:
    """Frames from the first one on, with the largest whole stride that fits."""
    return np.minimum(np.arange(frames) * max(total // frames, 1), total - 1)


def conditioning_rate(source_rate: float, total: int, frames: int, stride: int) -> float:
    """The rate of the frames used, rounded down as upstream does, where 29.97 counts as 29."""
    if min(frames, total) == 1:
        return STILL_RATE
    return float(max(1, math.floor(source_rate / min(stride, max(1, total / frames)) + 1e-6)))


def read_window(file: ClipFile, view: View) -> Window:
    source = open_clip(file, view.backend, view.fps, view.deinterlaces, view.source_fps)
    frames, height, width = view.shape
    if view.transform == "stretch":
        view = view._replace(stride=max(source.num_frames // frames, 1))
        chosen = stretched_indices(source.num_frames, frames)
    else:
        chosen = frame_indices(source.num_frames, frames, view.stride, view.start, view.is_fixed)
    distinct, order = np.unique(chosen, return_inverse=True)
    indices = distinct.tolist()
    pixels = fit_frames(source.frames(indices), len(indices), (height, width), view.transform, source.is_still)
    fps = conditioning_rate(source.rate(indices[0], indices[-1]), source.num_frames, frames, view.stride)
    return Window(pixels if len(indices) == frames else pixels[order], fps, source.num_frames)
