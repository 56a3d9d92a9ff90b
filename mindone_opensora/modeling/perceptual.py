"""LPIPS with its weights, as a loss and as a score. Nothing is read or allocated before it is needed."""

import logging
from functools import cached_property

import numpy as np

from mindone_opensora.backend import kernels
from mindone_opensora.backend.graph import Field, Graph, to_array
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.autoencoders import LpipsConfig
from mindone_opensora.config.encoders import RANDOM_PREFIX
from mindone_opensora.media import scores
from mindone_opensora.media.transforms import normalise
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.lpips import SMALLEST_SIDE, Lpips
from mindone_opensora.weights.lpips import open_lpips
from mindone_opensora.weights.store import Weights

log = logging.getLogger(__name__)

UNTRAINED = f"{RANDOM_PREFIX}vgg"
_FRAMES_PER_CALL = 4


class Perceptual:
    def __init__(self, config: LpipsConfig, precision: str) -> None:
        self.config, self.precision = config, precision
        self.kernels: kernels.Kernels | None = None  # a loss sets its own, since it differentiates the network

    @cached_property
    def weights(self) -> Weights:
        source, network = self.config.vgg_checkpoint, Lpips(kernels.PORTABLE)
        if not source.startswith(RANDOM_PREFIX):
            return loading.completed(open_lpips(self.config, loading.network_shapes(network)), network)
        if source != UNTRAINED:
            raise UserError(f"There is no VGG-16 called {source}.", f"Use {UNTRAINED}, or real weights.")
        log.warning("LPIPS is randomly initialised, as the config asks (%s). Its values are not LPIPS scores.", source)
        return loading.random_weights(network, 0)

    def check(self) -> None:
        """Find a wrong path or file before any card time is spent."""
        log.info("LPIPS uses %s", self.weights.origin)

    @cached_property
    def network(self) -> Lpips:
        return loading.load_into(
            Lpips(self.kernels or kernels.select("LPIPS network", self.precision, False)), self.weights
        )

    @cached_property
    def _graph(self) -> Graph:
        return Graph(self.network, [Field(name, "float32", ("N", 3, "H", "W")) for name in ("first", "second")])

    def distance(self, first: np.ndarray, second: np.ndarray) -> float:
        """The mean over the frames of two clips of uint8 [T, H, W, 3]."""
        total = 0.0
        for start in range(0, len(first), _FRAMES_PER_CALL):
            ours, theirs = (
                normalise(clip[start : start + _FRAMES_PER_CALL]).swapaxes(0, 1) for clip in (first, second)
            )
            total += float(to_array(self._graph({"first": ours, "second": theirs})).sum())
        return total / len(first)


def check_side(size: tuple[int, ...], downscale: int, by_ssim: bool, by_lpips: bool) -> None:
    """A decoder gives whole multiples of its factor, and each score needs some room."""
    needed = SMALLEST_SIDE if by_lpips else scores.SSIM_WINDOW if by_ssim else 1
    if min(size) < (least := -(-needed // downscale) * downscale):
        raise UserError(f"{size[0]}x{size[1]} is too small for the VAE.", f"Use sides of at least {least}.")


def clip_scores(pixels: np.ndarray, restored: np.ndarray, perceptual: Perceptual | None) -> dict[str, float]:
    found = {"psnr": scores.psnr(pixels, restored), "ssim": scores.ssim(pixels, restored)}
    return found | {"lpips": perceptual.distance(pixels, restored)} if perceptual else found
