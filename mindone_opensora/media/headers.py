"""What a file's header says of its size and length. That is quick to read, and may be wrong."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import av
from PIL import Image

from mindone_opensora.media.container import open_video
from mindone_opensora.media.source import MAX_FRAMES

_COMMON_IMAGES = ("JPEG", "PNG", "WEBP", "BMP", "TIFF")


class Header(NamedTuple):
    pixels: int  # of a frame
    frames: int  # 0 if it does not say


def read_header(path: Path) -> Header:
    with suppress(Exception), Image.open(path, formats=_COMMON_IMAGES) as image:  # its parsers raise many types
        return Header(image.width * image.height, 1)
    with open_video(path) as (container, stream):
        frames = stream.frames or round((container.duration or 0) / av.time_base * (stream.guessed_rate or 0))
        return Header(
            stream.codec_context.width * stream.codec_context.height, frames if 0 < frames <= MAX_FRAMES else 0
        )


def begins_interlaced(path: Path) -> bool:
    with open_video(path) as (container, stream):
        first = next(container.decode(stream), None)
        return bool(first and first.interlaced_frame)
