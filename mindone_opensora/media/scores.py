"""Scores of clips of uint8 [T, H, W, 3]. Each is a mean over the frames."""

from collections.abc import Sequence
from itertools import combinations, pairwise

import numpy as np
from skimage import metrics

from mindone_opensora.media.transforms import cv2

_FLOW_SIDE, _THUMBNAIL_SIDE = 128, 16
_PEAK = 255
SSIM_WINDOW = 7


def psnr(first: np.ndarray, second: np.ndarray) -> float:
    """The PSNR in dB. Identical frames count as if one value were off by one, so that the mean stays finite."""
    errors = [np.square(a.astype(np.float64) - b).mean() for a, b in zip(first, second, strict=True)]
    return float(np.mean(10 * np.log10(_PEAK**2 / np.maximum(errors, 1 / first[0].size))))


def ssim(first: np.ndarray, second: np.ndarray) -> float:
    """The structural similarity, over uniform 7x7 windows of each channel."""
    options = {"win_size": SSIM_WINDOW, "data_range": _PEAK, "channel_axis": -1}
    return float(np.mean([metrics.structural_similarity(a, b, **options) for a, b in zip(first, second, strict=True)]))


def flicker(clip: np.ndarray) -> float:
    """Return the mean difference of neighbouring frames, in grey levels. A frozen video has none."""
    return float(np.mean([cv2.absdiff(*pair).mean() for pair in pairwise(clip)])) if len(clip) > 1 else 0.0


def motion(clip: np.ndarray) -> float:
    """Return the mean optical flow between neighbouring frames, in percent of the shorter side."""
    scale = _FLOW_SIDE / min(clip.shape[1:3])
    grey = (
        cv2.resize(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        for frame in clip
    )
    flows = (cv2.calcOpticalFlowFarneback(*pair, None, 0.5, 3, 15, 3, 5, 1.2, 0) for pair in pairwise(grey))
    speeds = [np.linalg.norm(flow, axis=-1).mean() for flow in flows]
    return float(100 * np.mean(speeds) / _FLOW_SIDE) if speeds else 0.0


def saturation(clip: np.ndarray) -> float:
    """Return the mean gap between a pixel's strongest and weakest colour, in percent of the whole range."""
    return float(100 * np.mean([np.ptp(frame, axis=-1).mean() for frame in clip]) / _PEAK)


def thumbnail(clip: np.ndarray) -> np.ndarray:
    """Return what is where in each frame, without grain or detail."""
    side = (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE)
    return np.stack([cv2.resize(frame, side, interpolation=cv2.INTER_AREA) for frame in clip]).astype(np.float32)


def variety(thumbnails: Sequence[np.ndarray]) -> float:
    """Return the mean difference between two of these clips, in grey levels."""
    return float(np.mean([np.abs(first - second).mean() for first, second in combinations(thumbnails, 2)]))
