"""A folder of numbered images, as one clip."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import UnidentifiedImageError

from mindone_opensora.media.pictures import Picture
from mindone_opensora.media.source import DEFAULT_RATE, BadClip, check_limits, report_progress

_IMAGE = re.compile(r"[^.].*\.(png|jpe?g|webp|bmp|tiff?|avif|hei[cf]|hif)", re.I | re.S)


def frame_names(names: Iterable[str]) -> list[str]:
    """Return the images in numeric order, so frame_2 before frame_10."""

    def order(name: str) -> list[str | int]:
        return [int(part) if place % 2 else part.casefold() for place, part in enumerate(re.split(r"(\d+)", name))]

    return sorted(filter(_IMAGE.fullmatch, names), key=order)


def frame_files(folder: Path) -> list[Path]:
    return [folder / name for name in frame_names(path.name for path in folder.iterdir())]


class FrameFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._files = path, frame_files(path)
        if not self._files:
            raise BadClip(path, "it is a folder that holds no images")
        check_limits(path, frames=len(self._files))
        first = self._picture(0)
        self.num_frames, self.height, self.width = len(self._files), first.height, first.width
        self.is_still = self.num_frames == 1
        self.remarks = [f"it is a folder of frames, which is read at {DEFAULT_RATE:g} fps", *first.remarks]
        self.corrections = first.corrections

    def _picture(self, index: int) -> Picture:
        try:
            return Picture(self._files[index])
        except (BadClip, UnidentifiedImageError) as error:
            reason = error.reason if isinstance(error, BadClip) else "it is not an image"
            raise BadClip(self.path, f"its frame {self._files[index].name} cannot be used: {reason}") from error

    def frames(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        for index in indices:
            frame = next(self._picture(index).frames([0]))
            if frame.shape[:2] != (self.height, self.width):
                raise BadClip(self.path, f"its frame {self._files[index].name} has another size than the first")
            report_progress()
            yield frame

    def times(self) -> np.ndarray:
        return np.arange(self.num_frames) / DEFAULT_RATE

    def rate(self, first: int, last: int) -> float:
        return DEFAULT_RATE
