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
_COLOURS = (1, 3, 4)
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
    if values.ndim not in (3, 4) or values.shape[-1] not in _COLOURS or not values.size:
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


def is_one_frame(given: Any) -> bool:
    if isinstance(given, np.ndarray):
        return given.ndim == 2 or (given.ndim == 3 and given.shape[-1] in _COLOURS)
    return isinstance(given, Image.Image)


def as_mask(given: Any) -> np.ndarray:
    """As `as_frames`, which would take [T, H, W] for one picture. Booleans count as 0 and 1."""
    if isinstance(given, list | tuple):
        return as_frames([as_mask(frame) for frame in given], "mask")
    values = np.asarray(given.convert("RGBA") if isinstance(given, Image.Image) else given)
    values = values.astype(np.float32) if values.dtype == bool else values
    values = values[..., None] if values.ndim == 3 and not is_one_frame(values) else values
    if values.ndim > 2 and values.shape[-1] == 4 and values[..., 3].min() < (255 if values.dtype == np.uint8 else 1):
        raise UserError("mask has transparent pixels, which may mean either.", "Give it in black and white alone.")
    if values.dtype == np.uint8 and values.size and values.max() == 1:
        raise UserError("mask holds only 0 and 1, and as uint8 that is all black.", "Give 255 where to generate.")
    return as_frames(values, "mask")


def save_video(frames: Any, path: str | Path, fps: float = 24) -> Path:
    """Write one video, as a Pipeline returns it or as a list of PIL images, to an .mp4 or a .gif; one frame to a .png.

    The folder is made if need be, and a file of that name is replaced.
    """
    target = Path(path).expanduser()
    write_clip(target, as_frames(frames, "frames"), fps)
    return target
