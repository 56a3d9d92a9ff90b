"""Divides a file into pieces that can be decoded side by side, and decodes one of them."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mindone_opensora.media.movie import Movie
from mindone_opensora.media.transforms import cv2
from mindone_opensora.media.video import open_clip

PIECE_FRAMES = 1000
SMALL = (64, 36)  # width and height at which every frame is scored
_MOTION_SECONDS = 0.2
_LONGEST_LAG = 60

# A frame as small BGR, and a call that makes its full-size RGB, which few frames are asked for.
Frame = tuple[np.ndarray, Callable[[], np.ndarray]]


class Piece(NamedTuple):
    path: Path
    movie: Movie | None  # with the index of these frames alone; an image is opened again instead
    first: int
    times: np.ndarray  # in seconds: of each frame, and of the last one's end
    lag: int  # frames between the two that motion compares
    length: int  # frames to decode, which reach `lag` into the next piece


class Survey(NamedTuple):
    height: int
    width: int
    is_still: bool
    rate: float
    pieces: list[Piece]


def survey(path: Path, piece_frames: int) -> Survey:
    """Pieces begin at keyframes. A file that cannot be sought in is one piece."""
    source = open_clip(path)
    movie = source if isinstance(source, Movie) else None
    total, starts = source.num_frames, [0]
    for key in movie.keyframes() if movie else ():
        if starts[-1] + piece_frames <= key < total:
            starts.append(key)
    times, rate = source.times(), source.rate(0, total - 1)
    times = np.append(times, times[-1] + 1 / rate)
    lag = min(max(round(rate * _MOTION_SECONDS), 1), _LONGEST_LAG)
    pieces = []
    for first, stop in pairwise([*starts, total]):
        reach = min(stop + lag, total)
        part = movie and movie.part(first, reach)
        pieces.append(Piece(path, part, first, times[first : stop + 1], lag, reach - first))
    return Survey(source.height, source.width, source.is_still, float(rate), pieces)


def frames_of(piece: Piece) -> Iterator[Frame]:
    if piece.movie:
        # Pieces fill the cores at less cost than threads do, but a long piece may be all that there is.
        yield from piece.movie.small_frames(SMALL, threads=1 if piece.length < 4 * PIECE_FRAMES else 0)
        return
    for pixels in open_clip(piece.path).frames(range(piece.length)):
        small = cv2.resize(pixels, SMALL, interpolation=cv2.INTER_AREA)
        yield cv2.cvtColor(small, cv2.COLOR_RGB2BGR), partial(np.asarray, pixels)
