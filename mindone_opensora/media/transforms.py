"""Fits frames to a size the way the released models saw them. Videos and stills differ, as they did in training."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image

from mindone_opensora.base.errors import UserError

try:
    import cv2
except ImportError as error:
    raise UserError(
        f"OpenCV cannot be loaded ({error}).",
        "Install its system libraries: `apt install libgl1 libglib2.0-0` or `yum install mesa-libGL`.",
    ) from error

Size = tuple[int, int]


def _covering_size(source: Size, target: Size) -> Size:
    (h, w), (height, width) = source, target
    return (height, round(w * (height / h))) if height / h > width / w else (round(h * (width / w)), width)


def _crop(frame: np.ndarray, top: int, left: int, size: Size) -> np.ndarray:
    return frame[top : top + size[0], left : left + size[1]]


def crop_to_shape(frame: np.ndarray, size: Size) -> np.ndarray:
    """Keep the largest middle part that has the aspect ratio of `size`."""
    (h, w), (height, width) = frame.shape[:2], size
    kept = max(1, min(h, round(w * height / width))), max(1, min(w, round(h * width / height)))
    return _crop(frame, (h - kept[0]) // 2, (w - kept[1]) // 2, kept)


def _fit_video_frame(frame: np.ndarray, size: Size, transform: str) -> np.ndarray:
    """Resize and crop; bilinear and without antialiasing, except that `area_crop` averages as it shrinks."""
    h, w = frame.shape[:2]
    if transform == "center":
        scale = max(size[0] / h, size[1] / w)
        spare = [max(0, math.floor(side * scale) - wanted) for side, wanted in zip((h, w), size, strict=True)]
        resized = cv2.resize(frame, None, fx=scale, fy=scale, interpolation=cv2.INTER_LINEAR)
        return _crop(resized, round(spare[0] / 2), round(spare[1] / 2), size)
    height, width = _covering_size((h, w), size)
    averages = transform == "area_crop" and height < h
    resized = cv2.resize(frame, (width, height), interpolation=cv2.INTER_AREA if averages else cv2.INTER_LINEAR)
    return _crop(resized, (height - size[0]) // 2, (width - size[1]) // 2, size)


def _fit_still(frame: np.ndarray, size: Size, transform: str) -> np.ndarray:
    """Resize and crop; bicubic, antialiased."""
    image = Image.fromarray(frame)
    while transform == "center" and image.height >= 2 * size[0] and image.width >= 2 * size[1]:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    height, width = _covering_size((image.height, image.width), size)
    resized = np.asarray(image.resize((width, height), Image.Resampling.BICUBIC))
    offset = math.floor if transform == "center" else round
    return _crop(resized, offset((height - size[0]) / 2), offset((width - size[1]) / 2), size)


def place_within(source: Sequence[int], target: Size) -> tuple[Size, Size]:
    """Return the corner and the size of a picture that is scaled to lie whole in the middle of another."""
    scale = min(target[0] / source[0], target[1] / source[1])
    height, width = (max(int(side * scale), 1) for side in source)
    return ((target[0] - height) // 2, (target[1] - width) // 2), (height, width)


def on_white_canvas(frame: np.ndarray, size: Size) -> np.ndarray:
    """Return float32 from 0 to 255. As in diffusers, the sides first shrink to multiples of 8."""
    sides = [side // 8 * 8 or side for side in frame.shape[:2]]
    picture = np.asarray(Image.fromarray(frame).resize((sides[1], sides[0]), Image.Resampling.LANCZOS), np.float32)
    (top, left), (height, width) = place_within(sides, size)
    canvas = np.full((*size, 3), 255, np.float32)
    canvas[top : top + height, left : left + width] = cv2.resize(
        picture, (width, height), interpolation=cv2.INTER_LINEAR
    )
    return canvas


def fit_frame(frame: np.ndarray, size: Size, transform: str = "resize_crop", still: bool = False) -> np.ndarray:
    """Scale [H, W, 3] until it covers `size`, and keep the middle. Video frames may also be float32.

    `crop` scales only a frame that is too small, and `canvas` keeps all of it.
    """
    if transform == "canvas":
        return np.rint(on_white_canvas(frame, size)).astype(np.uint8)
    if frame.shape[:2] == size:
        return frame
    if transform == "stretch":
        return cv2.resize(frame, size[::-1], interpolation=cv2.INTER_LINEAR)
    spare = frame.shape[0] - size[0], frame.shape[1] - size[1]
    if transform == "crop" and min(spare) >= 0:
        return _crop(frame, round(spare[0] / 2), round(spare[1] / 2), size)
    return (_fit_still if still else _fit_video_frame)(frame, size, transform)


def fit_frames(frames: Iterable[np.ndarray], count: int, size: Size, transform: str, still: bool) -> np.ndarray:
    """Shrink each frame as it arrives, so that only one is ever held at full size."""
    clip = np.empty((count, *size, 3), np.uint8)
    for position, frame in zip(range(count), frames, strict=True):
        clip[position] = fit_frame(frame, size, transform, still)
    return clip


def resize_crop(frames: np.ndarray, size: Size, still: bool = False) -> np.ndarray:
    """uint8 [T, H, W, 3] to uint8 [T, *size, 3]."""
    return fit_frames(frames, len(frames), size, "resize_crop", still)


def normalise(frames: np.ndarray) -> np.ndarray:
    """uint8 [..., T, H, W, 3] to float32 [..., 3, T, H, W] in -1..1."""
    values = np.moveaxis(frames, -1, -4).astype(np.float32, order="C")
    values /= 127.5
    values -= 1
    return values
