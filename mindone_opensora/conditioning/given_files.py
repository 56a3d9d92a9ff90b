"""Reads the images and videos of a request at the size of its sample."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from mindone_opensora.base.errors import UserError
from mindone_opensora.media.transforms import Size, crop_to_shape
from mindone_opensora.media.video import open_clip, probe_clip
from mindone_opensora.modeling.request import SampleRequest, SampleSettings

log = logging.getLogger(__name__)


def only_file(request: SampleRequest, key: str) -> Path | None:
    paths = request.files.get(key, ())
    if len(paths) > 1:
        raise UserError(f"This model takes one file in {key}, not {len(paths)}.", "Keep one.")
    return paths[0] if paths else None


def require_image(path: Path, key: str) -> None:
    if (frames := probe_clip(path).num_frames) > 1:
        raise UserError(f"{path} has {frames} frames, and {key} takes images.", "Save the one frame that you mean.")


def require_length(path: Path, needed: int) -> None:
    """Of a video that lies over all of the sample."""
    frames = probe_clip(path).num_frames
    if frames < needed:
        raise UserError(
            f"The video {path} has {frames} frame(s), and the sample has {needed}.",
            "Lower num_frames or loop, or give a longer video.",
        )
    if frames > needed:
        log.warning("Only the first %d of the %d frames of %s are used, as num_frames says.", needed, frames, path)


def cropped(frame: np.ndarray, settings: SampleSettings) -> np.ndarray:
    return frame if settings.stretches_images else crop_to_shape(frame, settings.size)


def resized(frame: np.ndarray, size: Size) -> np.ndarray:
    """As diffusers fits a picture to a size."""
    return np.asarray(Image.fromarray(frame).resize(size[::-1], Image.Resampling.LANCZOS))


def frames_in(path: Path, start: int = 0, count: int = 1) -> Iterator[np.ndarray]:
    """They are taken one by one, whatever the file's rate."""
    return open_clip(path).frames(range(start, start + count))


def fitted_frames(path: Path, settings: SampleSettings, start: int = 0, count: int = 1) -> np.ndarray:
    """Return uint8 [count, H, W, 3]."""
    return np.stack([resized(cropped(frame, settings), settings.size) for frame in frames_in(path, start, count)])
