"""What Pillow alone does not tell of HEIF and AVIF photos."""

import struct
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image

from mindone_opensora.media.colours import HDR_CURVES, conversion, to_srgb

pillow_heif.register_heif_opener()


def is_photo(path: Path) -> bool:
    """FFmpeg would take one tile of such a photo for a video. It does read the sequences of these formats."""
    return pillow_heif.get_file_mimetype(path) in ("image/heic", "image/heif", "image/avif")


def is_cut_short(path: Path) -> bool:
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


def colour_tags(path: Path) -> dict | None:
    return pillow_heif.open_heif(path).info.get("nclx_profile")


def deep_pixels(path: Path, image: Image.Image) -> np.ndarray | None:
    """Return an HDR photo as uint16 [H, W, 3], since Pillow's 8 bits are too few for it. None for any other."""
    transfer = (image.info.get("nclx_profile") or {}).get("transfer_characteristics")
    if image.format != "HEIF" or image.mode != "RGB" or image.info["bit_depth"] <= 8 or transfer not in HDR_CURVES:
        return None
    photo = pillow_heif.open_heif(path, convert_hdr_to_8bit=False)
    return np.array(photo)  # a view would outlive the photo's memory


def by_colour_tags(image: Image.Image, remarks: list[str], deep: np.ndarray | None) -> Image.Image | None:
    """Return the picture in sRGB, or None unless tags alone say that it is HDR or of a wide gamut."""
    if not (tags := image.info.get("nclx_profile")) or image.info.get("icc_profile"):
        return None
    transfer, primaries = tags["transfer_characteristics"], tags["color_primaries"]
    if not (remark := conversion(transfer, primaries)):
        return None
    remarks.append(remark)
    pixels = np.asarray(image.convert("RGB")) * np.uint16(257) if deep is None else deep
    return Image.fromarray(to_srgb(pixels, transfer, primaries))
