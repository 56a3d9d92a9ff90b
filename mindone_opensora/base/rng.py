"""Random numbers as a pure function of the seed and a position, so that resuming needs no generator state."""

import zlib

import numpy as np


def generator(seed: int, purpose: str, *position: int) -> np.random.Generator:
    # The length keeps (1,) apart from (1, 0): NumPy pads short seeds with zeros.
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), len(position), *position])
