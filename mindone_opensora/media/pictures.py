"""Still and animated images, through Pillow."""

import io
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, ImageOps

from mindone_opensora.media.colours import HDR_CURVES, TRANSPARENCY, conversion, on_white, to_srgb
from mindone_opensora.media.source import (
    COLOURS,
    MAX_PIXELS,
    WHOLE_HEIF,
    BadClip,
    check_limits,
    measured_rate,
    report_progress,
)

pillow_heif.register_heif_opener()
# Pillow knows more formats, but one of them (EPS) starts an interpreter and another (MPEG) is video.
_STILL_FORMATS = ("JPEG", "BMP", "TIFF", "PPM")
_ANIMATED_FORMATS = ("PNG", "GIF", "WEBP", "AVIF")
_UNTIMED_FRAME_MS = 100  # what browsers show a frame without a delay for
_UNUSABLE_PROFILE = "its ICC profile cannot be used, so its colours are taken as sRGB"


def _is_heif(path: Path) -> bool:
    """FFmpeg would take one tile of a HEIF or AVIF photo for a video. It does read the sequences of these formats."""
    return pillow_heif.get_file_mimetype(path) in ("image/heic", "image/heif", "image/avif")


def _is_cut_short(path: Path) -> bool:
    """Whether the file ends within its box of pixels. libheif paints the missing tiles green, without an error."""
    start, end = 0, path.stat().st_size
    with path.open("rb") as file:
        while start + 16 <= end:
            file.seek(start)
            size, kind, long_size = struct.unpack(">I4sQ", file.read(16))
            size = long_size if size == 1 else size
            if kind == b"mdat" or size < 8:
                return start + size > end
            start += size
    return False


def _deep_pixels(path: Path, image: Image.Image) -> np.ndarray | None:
    """Return an HDR photo as uint16 [H, W, 3], since Pillow's 8 bits are too few for it. None for any other."""
    transfer = (image.info.get("nclx_profile") or {}).get("transfer_characteristics")
    if image.format != "HEIF" or image.mode != "RGB" or image.info["bit_depth"] <= 8 or transfer not in HDR_CURVES:
        return None
    photo = pillow_heif.open_heif(path, convert_hdr_to_8bit=False)
    return np.array(photo)  # a view would outlive the photo's memory


def _by_colour_tags(image: Image.Image, remarks: list[str], deep: np.ndarray | None) -> Image.Image | None:
    """Return the picture in sRGB, or None unless tags alone say that it is HDR or of a wide gamut."""
    if not (tags := image.info.get("nclx_profile")) or image.info.get("icc_profile"):
        return None
    transfer, primaries = tags["transfer_characteristics"], tags["color_primaries"]
    if not (remark := conversion(transfer, primaries)):
        return None
    remarks.append(remark)
    pixels = np.asarray(image.convert("RGB")) * np.uint16(257) if deep is None else deep
    return Image.fromarray(to_srgb(pixels, transfer, primaries))


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    Image.init()
    formats = [name for name in _STILL_FORMATS + _ANIMATED_FORMATS if name in Image.OPEN]
    is_heif = _is_heif(path)
    if is_heif and _is_cut_short(path):
        raise BadClip(path, "the image is damaged (its end is missing)")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # check_limits is stricter
            image = Image.open(path, formats=[*formats, "HEIF"] if is_heif else formats)
        with image:
            check_limits(path, image.height, image.width)
            if image.format == "TIFF" and image.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1:
                raise BadClip(path, "it begins with a preview, as a camera's raw file does; export it as JPEG")
            if image.format == "AVIF" and is_heif:  # Pillow does not pass on its colour tags
                image.info["nclx_profile"] = pillow_heif.open_heif(path).info.get("nclx_profile")
            yield image
    except Image.UnidentifiedImageError as error:
        if is_heif:
            raise BadClip(path, "the HEIF or AVIF image is damaged") from error
        raise
    except (BadClip, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise BadClip(path, f"it is above the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Pillow's parsers raise many types on damaged files
        raise BadClip(path, f"the image is damaged ({error})") from error


@lru_cache(16)
def _foreign_profile(stored: bytes) -> ImageCms.ImageCmsProfile | None:
    """Return None for sRGB, whose pixels stay exactly as they are."""
    profile = ImageCms.ImageCmsProfile(io.BytesIO(stored))
    return None if "srgb" in ImageCms.getProfileDescription(profile).casefold() else profile


def _in_srgb(image: Image.Image, remarks: list[str], deep: np.ndarray | None = None) -> Image.Image:
    if tagged := _by_colour_tags(image, remarks, deep):
        return tagged
    plain = image.convert("RGB")
    try:
        if not image.info.get("icc_profile") or not (profile := _foreign_profile(image.info["icc_profile"])):
            return plain
        stored = {"CMYK": image, "L": image, "LA": plain.getchannel(0)}.get(image.mode, plain)
        converted = ImageCms.profileToProfile(stored, profile, ImageCms.createProfile("sRGB"), outputMode="RGB")
        remarks.append(f"its colours are converted from the profile {ImageCms.getProfileDescription(profile).strip()}")
        return converted or plain
    except (ImageCms.PyCMSError, OSError):
        remarks.append(_UNUSABLE_PROFILE)
        return plain


def upright_rgb(image: Image.Image, remarks: list[str] | None = None, deep: np.ndarray | None = None) -> np.ndarray:
    """Return the picture as it is displayed on a white page, and add to `remarks` what that took."""
    remarks = [] if remarks is None else remarks
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":  # convert() would clip these instead of scaling them
        grey = np.asarray(image, np.float32) * (255 if image.mode == "F" else 255 / 65535)
        return np.repeat(np.rint(grey.clip(0, 255)).astype(np.uint8)[..., None], 3, axis=2)
    if not image.has_transparency_data:
        return np.asarray(_in_srgb(image, remarks, deep))
    whole = image.convert("RGBA")
    pixels, alpha = np.asarray(_in_srgb(image if image.mode == "LA" else whole, remarks)), np.asarray(whole)[..., 3]
    if alpha.min() == 255:
        return pixels
    remarks.append(TRANSPARENCY)
    return on_white(np.dstack([pixels, alpha]))


class Picture:
    """Raises `PIL.UnidentifiedImageError` for a file that is not an image."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._starts_ms = [0.0]
        self.remarks: list[str] = []
        with _opened(path) as image:
            self._first = upright_rgb(image, self.remarks, _deep_pixels(path, image))
            self.corrections = [COLOURS] if set(self.remarks) - {_UNUSABLE_PROFILE} else []
            self.corrections += [WHOLE_HEIF] if image.format == "HEIF" else []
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
                frame = upright_rgb(image)
                if frame.shape != self._first.shape:
                    raise BadClip(self.path, f"frame {index} has another size than the first")
                report_progress()
                yield frame

    def times(self) -> np.ndarray:
        return np.array(self._starts_ms[: self.num_frames]) / 1000

    def rate(self, first: int, last: int) -> float:
        return measured_rate(last - first, (self._starts_ms[last] - self._starts_ms[first]) / 1000, self._tick, ())
