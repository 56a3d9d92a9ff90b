"""The images that CogVideoX's training is given with its clips."""

import dataclasses

from mindone_opensora.conditioning.images import NoisedImage
from mindone_opensora.data.batching import MicroBatch
from mindone_opensora.data.loader import Loader


def with_start_images(dataset, data):
    """As beside a cache, where they are read apart from the clips."""
    cached = data.model_copy(update={"cache_folder": "cache"})
    return dataclasses.replace(dataset, companions=NoisedImage(None, None).companions(dataset, cached))


def start_images(dataset, data, shape):
    """Those of all clips, as uint8 [B, 1, H, W, 3]."""
    with Loader(with_start_images(dataset, data), data, 0) as loader:
        (batch,) = loader.load([MicroBatch(0, 0, shape, tuple(range(len(dataset))))])
    assert not batch.failures
    return batch.conditions["start_image"]
