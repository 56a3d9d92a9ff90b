"""Buckets as other trainers choose them: the nearest aspect ratio, and then the longest length that fits."""

import math

import numpy as np

from mindone_opensora.config.data import LEAST_SIDE_STEP, LISTED, DataConfig
from mindone_opensora.data.buckets import OWN_SIZE, TOO_SHORT, Bucket


class ListedBuckets:
    """For bucket_area and size_buckets. It answers as `Buckets` does, and leaves nothing to chance."""

    def __init__(self, sizes: np.ndarray, config: DataConfig) -> None:
        self.config = config
        self._listed = sorted(config.listed_buckets(), key=lambda bucket: -bucket.frames)
        self._ratios = np.array([bucket.size.ratio for bucket in self._listed])
        self._frames = np.array([bucket.frames for bucket in self._listed])
        distinct, places = np.unique(sizes, axis=0, return_inverse=True)
        chosen = [self._choose(*size) for size in distinct.tolist()]
        self.all = list(dict.fromkeys(filter(None, chosen)))
        numbers = {bucket: number for number, bucket in enumerate(self.all)}
        self._numbers = np.array([numbers[each] if each else TOO_SHORT for each in chosen], np.int32)[places.ravel()]

    def _distances(self, ratio: float) -> np.ndarray:
        """musubi-tuner, whose sizes an area alone stands for, compares ratios, and diffusion-pipe their logarithms."""
        if self.config.bucket_area and not self.config.aspect_ratios:
            return np.abs(self._ratios - ratio)
        return np.abs(np.log(self._ratios / ratio))

    def _choose(self, frames: int, height: int, width: int) -> Bucket | None:
        config = self.config
        length = frames // config.frame_stride if frames > 1 else 1
        of_its_kind = (self._frames > 1) == (frames > 1)
        fits = of_its_kind & (self._frames <= length)
        is_kept = config.short_clips == "keep" and length > config.frame_step
        if is_short := not fits.any():
            if not (of_its_kind.any() and (is_kept or config.short_clips == "repeat_last")):
                return None
            fits = self._frames == self._frames[of_its_kind].min()
        listed, size = self._listed[int(np.where(fits, self._distances(width / height), np.inf).argmin())]
        length = config.allowed_length(length if is_short and is_kept else listed)
        if not config.enlarge_clips and height * width <= (config.bucket_area or 0):
            step = math.lcm(config.side_step, LEAST_SIDE_STEP)
            return Bucket(
                OWN_SIZE, (length, max(height // step, 1) * step, max(width // step, 1) * step), config.batch_size
            )
        return Bucket(LISTED, (length, size.height, size.width), config.batch_size)

    def odds(self, clip: int) -> dict[Bucket, float]:
        return {self.all[self._numbers[clip]]: 1.0} if self._numbers[clip] >= 0 else {}

    def refusals(self) -> np.ndarray:
        return np.minimum(self._numbers, 0)

    def draw(self, seed: int, epoch: int, *stream: int) -> np.ndarray:
        return self._numbers
