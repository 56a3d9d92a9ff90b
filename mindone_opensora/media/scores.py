"""How close two clips of uint8 [T, H, W, 3] are. Each score is a mean over the frames."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_PEAK = 255
SSIM_WINDOW = 7


def psnr(first: np.ndarray, second: np.ndarray) -> float:
    """In dB. Identical frames count as if one value were off by one, so that the mean stays finite."""
    errors = [np.square(a.astype(np.float64) - b).mean() for a, b in zip(first, second, strict=True)]
    return float(np.mean(10 * np.log10(_PEAK**2 / np.maximum(errors, 1 / first[0].size))))


def _local_mean(frame: np.ndarray) -> np.ndarray:
    for axis in (0, 1):
        frame = sliding_window_view(frame, SSIM_WINDOW, axis).mean(-1)
    return frame


def _frame_ssim(a: np.ndarray, b: np.ndarray) -> float:
    mean_a, mean_b = _local_mean(a), _local_mean(b)
    unbiased = SSIM_WINDOW**2 / (SSIM_WINDOW**2 - 1)
    variances = unbiased * (_local_mean(a * a + b * b) - mean_a**2 - mean_b**2)
    covariance = unbiased * (_local_mean(a * b) - mean_a * mean_b)
    c1, c2 = (0.01 * _PEAK) ** 2, (0.03 * _PEAK) ** 2
    brightness = (2 * mean_a * mean_b + c1) / (mean_a**2 + mean_b**2 + c1)
    return float(np.mean(brightness * (2 * covariance + c2) / (variances + c2)))


def ssim(first: np.ndarray, second: np.ndarray) -> float:
    """Over uniform 7x7 windows of each channel."""
    pairs = zip(first, second, strict=True)
    return float(np.mean([_frame_ssim(a.astype(np.float64), b.astype(np.float64)) for a, b in pairs]))
