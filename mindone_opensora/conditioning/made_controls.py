"""Controls that are made from a clip itself."""

from typing import NamedTuple

import cv2
import numpy as np

from mindone_opensora.media.transforms import normalise

GENERATE = 255  # in a mask
_EDGE_THRESHOLDS = (100, 200)  # of Canny's detector
_FRAME_STEP = 4  # known frames fill whole latent frames


class Control(NamedTuple):
    video: np.ndarray  # float32 [3, T, H, W] in -1..1, where grey is 0
    mask: np.ndarray  # uint8 [T, H, W]

    @classmethod
    def blank(cls, frames: int, height: int, width: int) -> "Control":
        return cls(
            np.zeros((3, frames, height, width), np.float32), np.full((frames, height, width), GENERATE, np.uint8)
        )

    @classmethod
    def of(cls, pixels: np.ndarray, mask: np.ndarray | None = None) -> "Control":
        """Without a mask, all is generated."""
        return cls(normalise(pixels), np.full(pixels.shape[:3], GENERATE, np.uint8) if mask is None else mask)

    @property
    def generated(self) -> np.ndarray:
        return self.mask > GENERATE / 2

    def greyed(self) -> "Control":
        """Hide what is to be generated, which the model would otherwise copy."""
        return self._replace(video=self.video * ~self.generated)

    def keep(self, start: int, pixels: np.ndarray) -> None:
        """Make these frames known ones."""
        self.video[:, start : start + len(pixels)], self.mask[start : start + len(pixels)] = normalise(pixels), 0


def filtered(pixels: np.ndarray, kind: str) -> np.ndarray:
    """Return a clip in grey, or its edges in white on black."""
    frames = [cv2.cvtColor(np.ascontiguousarray(frame), cv2.COLOR_RGB2GRAY) for frame in pixels]
    if kind == "edges":
        frames = [cv2.Canny(frame, *_EDGE_THRESHOLDS) for frame in frames]
    return np.stack(frames)[..., None].repeat(3, -1)


def _region(shape: tuple[int, ...], rng: np.random.Generator, shares: tuple[float, float], moves: bool) -> np.ndarray:
    """A box whose sides are within these shares of the picture's."""
    frames, sides = shape[0], np.array(shape[1:3])
    size = np.maximum(sides * rng.uniform(*shares, 2), 1).astype(int)
    first, last = rng.integers(sides - size + 1, size=(2, 2))
    inside = np.zeros(shape[:3], bool)
    for frame, (top, left) in zip(inside, np.linspace(first, last if moves else first, frames, dtype=int), strict=True):
        frame[top : top + size[0], left : left + size[1]] = True
    return inside


def _to_generate(shape: tuple[int, ...], kind: str, rng: np.random.Generator) -> np.ndarray:
    if kind == "inpaint":
        return _region(shape, rng, (0.2, 0.7), moves=rng.random() < 0.5)
    if kind == "outpaint":
        return ~_region(shape, rng, (0.4, 0.9), moves=False)
    later = np.ones(shape[:3], bool)
    if shape[0] > 1:  # an opening of up to half of the clip is known, and in half of the clips the last frame too
        later[: 1 + _FRAME_STEP * rng.integers(shape[0] // (2 * _FRAME_STEP) + 1)] = False
        later[-1] = rng.random() < 0.5
    return later


def made_control(pixels: np.ndarray, kind: str, rng: np.random.Generator) -> Control:
    if kind in ("edges", "grey"):
        return Control.of(filtered(pixels, kind))
    return Control.of(pixels, _to_generate(pixels.shape, kind, rng) * np.uint8(GENERATE)).greyed()
