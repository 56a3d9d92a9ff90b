"""Runs a causal encoder or decoder on a clip, a chunk of frames at a time.

Such a half of a VAE takes a chunk and the caches of the chunk before, and gives its result and new caches. It has two
graphs with dynamic shapes, for a clip's first chunk and for the later ones. The caches stay on the device.
"""

from collections.abc import Callable, Sequence

import numpy as np
from mindspore import Tensor, nn

from mindone_opensora.backend import device
from mindone_opensora.backend.graph import Field, Graph, dtype_name, to_array


class _Call(nn.Cell):
    """A Cell has one signature, so each graph of a half needs a Cell of its own."""

    def __init__(self, half: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.half = half

    def construct(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.half(*inputs)


class InChunks:
    def __init__(self, half: nn.Cell, cuts: Callable[[int], Sequence[int]]) -> None:
        """`cuts` gives the frames at which the later chunks of a clip of some length begin."""
        self.half, self.cuts = half, cuts
        self._graphs: dict[int, Graph] = {}  # by the number of caches

    def _run(self, x: np.ndarray, caches: list[Tensor]) -> tuple[Tensor, ...]:
        named = {f"cache {n}": cache for n, cache in enumerate(caches)}
        if len(caches) not in self._graphs:
            fields = [Field(n, dtype_name(c.dtype), (*c.shape[:3], f"{n} H", f"{n} W")) for n, c in named.items()]
            clip = Field("x", "float32", (*x.shape[:2], "T", "H", "W"))
            self._graphs[len(caches)] = Graph(_Call(self.half), [clip, *fields], title="a part of the VAE")
        return self._graphs[len(caches)]({"x": x, **named})

    def __call__(self, clip: np.ndarray) -> np.ndarray:
        """Convert [1, C, T, H, W], which may be uint8 pixels."""
        results: list[np.ndarray] = []
        caches: list[Tensor] = []
        for batch in np.split(clip, self.cuts(clip.shape[2]), axis=2):
            if batch.dtype == np.uint8:  # here, so that a whole clip never exists as floats
                batch = batch.astype(np.float32) / 127.5 - 1
            result, *later = self._run(batch, caches)
            results.append(to_array(result))
            device.discard(caches)
            caches = later
        device.discard(caches)
        return np.concatenate(results, axis=2)
