"""How close two clips of uint8 [T, H, W, 3] are. Each score is a mean over the frames."""

import numpy as np
from skimage import metrics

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
