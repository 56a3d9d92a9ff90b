"""Pictures that a Python program holds in memory: PIL images and arrays."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mindone_opensora.base.errors import UserError
from mindone_opensora.media.colours import on_white
from mindone_opensora.media.pictures import upright_rgb
from mindone_opensora.media.write import write_clip

_FORMS = "Give a PIL image, or an array [H, W], [H, W, 3] or [T, H, W, 3] of uint8, or of floats from 0 to 1."
_FLOAT_SLACK = 0.01  # resampling overshoots a little


def as_frames(given: Any, name: str) -> np.ndarray:
    """Return uint8 [T, H, W, 3] for an image, an array, or a list of frames."""
    if isinstance(given, list | tuple) and given:
        frames = [as_frames(frame, name) for frame in given]
        if any(frame.shape != (1, *frames[0].shape[1:]) for frame in frames):
            raise UserError(f"{name} is a list, and not of single frames of one size.", "Give one video at a time.")
        return np.concatenate(frames)
    values = upright_rgb(given) if isinstance(given, Image.Image) else np.asarray(given)
    described = f"{name} is {values.dtype} of shape {values.shape}"
    values = values[..., None] if values.ndim == 2 else values
    if values.ndim not in (3, 4) or values.shape[-1] not in (1, 3, 4) or not values.size:
        raise UserError(f"{described}.", "Give one video at a time." if values.ndim == 5 else _FORMS)
    if values.dtype.kind == "f":
        if not -_FLOAT_SLACK <= values.min() <= values.max() <= 1 + _FLOAT_SLACK:
            raise UserError(f"{described}, with values from {values.min():g} to {values.max():g}.", _FORMS)
        values = np.rint(values.astype(np.float32).clip(0, 1) * 255).astype(np.uint8)
    if values.dtype != np.uint8:
        raise UserError(f"{described}.", _FORMS)
    if values.shape[-1] != 3:
        values = values.repeat(3, -1) if values.shape[-1] == 1 else on_white(values)
    return values[None] if values.ndim == 3 else values


def save_video(frames: Any, path: str | Path, fps: float = 24) -> Path:
    """Write one video, as a Pipeline returns it or as a list of PIL images, to an .mp4 or a .gif; one frame to a .png.

    The folder is made if need be, and a file of that name is replaced.
    """
    target = Path(path).expanduser()
    write_clip(target, as_frames(frames, "frames"), fps)
    return target
