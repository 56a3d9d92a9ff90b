"""Still and animated images, through Pillow."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from mindone_opensora.media.source import MAX_PIXELS, BadClip, check_limits, measured_rate, report_progress

# Pillow knows more formats, but one of them (EPS) starts an interpreter and another (MPEG) is video.
_STILL_FORMATS = ("JPEG", "BMP", "TIFF", "PPM")
_ANIMATED_FORMATS = ("PNG", "GIF", "WEBP", "AVIF")
_UNTIMED_FRAME_MS = 100  # what browsers show a frame without a delay for


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    Image.init()
    formats = [name for name in _STILL_FORMATS + _ANIMATED_FORMATS if name in Image.OPEN]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # check_limits is stricter
            image = Image.open(path, formats=formats)
        with image:
            check_limits(path, image.height, image.width)
            yield image
    except (BadClip, Image.UnidentifiedImageError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise BadClip(path, f"it is above the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Pillow's parsers raise many types on damaged files
        raise BadClip(path, f"the image is damaged ({error})") from error


def _rgb(image: Image.Image) -> np.ndarray:
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":  # convert() would clip these instead of scaling them
        grey = np.asarray(image, np.float32) * (255 if image.mode == "F" else 255 / 65535)
        return np.repeat(np.rint(grey.clip(0, 255)).astype(np.uint8)[..., None], 3, axis=2)
    return np.asarray((image.convert("RGBA") if image.mode == "P" else image).convert("RGB"))


class Picture:
    """Raises `PIL.UnidentifiedImageError` for a file that is not an image."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._starts_ms = [0.0]
        with _opened(path) as image:
            self._first = _rgb(image)
            self.num_frames = getattr(image, "n_frames", 1) if image.format in _ANIMATED_FORMATS else 1
            check_limits(path, frames=self.num_frames)
            self._tick = 0.01 if image.format == "GIF" else 0.001
            for index in range(self.num_frames if self.num_frames > 1 else 0):
                image.seek(index)
                image.load()
                self._starts_ms.append(self._starts_ms[-1] + (image.info.get("duration") or _UNTIMED_FRAME_MS))
                report_progress()
        self.height, self.width = self._first.shape[:2]
        self.is_still = self.num_frames == 1

    def frames(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        if self.is_still:
            yield self._first
            return
        with _opened(self.path) as image:
            for index in indices:
                image.seek(index)
                frame = _rgb(image)
                if frame.shape != self._first.shape:
                    raise BadClip(self.path, f"frame {index} has another size than the first")
                report_progress()
                yield frame

    def rate(self, first: int, last: int) -> float:
        return measured_rate(last - first, (self._starts_ms[last] - self._starts_ms[first]) / 1000, self._tick, ())
