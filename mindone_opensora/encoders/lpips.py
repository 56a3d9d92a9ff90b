"""LPIPS: its network, its term in a loss, and its score of clips.

It multiplies by reciprocals: with dynamic shapes, MindSpore's Ascend compiler can crash on a division's gradient.
"""

import logging
from collections import OrderedDict
from functools import cached_property

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindone_opensora.backend import kernels
from mindone_opensora.backend.graph import Field, Graph, to_array
from mindone_opensora.backend.kernels import Kernels
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.autoencoders import LpipsConfig
from mindone_opensora.config.encoders import RANDOM_PREFIX
from mindone_opensora.encoders.vae_blocks import Chunks, as_frames, as_video, frame_share, joined, share_of
from mindone_opensora.layers.conv import Conv
from mindone_opensora.layers.parameter import normal, parameter
from mindone_opensora.media import scores
from mindone_opensora.media.transforms import normalise
from mindone_opensora.modeling import loading
from mindone_opensora.weights.lpips import open_lpips
from mindone_opensora.weights.store import Weights

log = logging.getLogger(__name__)


SMALLEST_SIDE = 16
# Each stage's width, and the places of its convolutions among VGG-16's layers.
STAGES = ((64, (0, 2)), (128, (5, 7)), (256, (10, 12, 14)), (512, (17, 19, 21)), (512, (24, 26, 28)))
UNTRAINED = f"{RANDOM_PREFIX}vgg"
_FRAMES_PER_CALL = 4


class _Rectified(Conv):
    def __init__(self, inputs: int, outputs: int, kernels: Kernels) -> None:
        super().__init__(inputs, outputs, (3, 3), kernels, weight_draw=normal((2 / (9 * inputs)) ** 0.5))

    def construct(self, x: Tensor) -> Tensor:
        return ops.relu(self.convolve(x, self.weight, self.bias))


class _Features(nn.Cell):
    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.pool = kernels.max_pool
        inputs = 3
        for stage, (width, places) in enumerate(STAGES, 1):
            layers = [(str(at), _Rectified(inputs if at == places[0] else width, width, kernels)) for at in places]
            setattr(self, f"slice{stage}", nn.SequentialCell(OrderedDict(layers)))
            inputs = width

    def construct(self, x: Tensor) -> tuple[Tensor, ...]:
        features: tuple[Tensor, ...] = (self.slice1(x),)
        for stage in (self.slice2, self.slice3, self.slice4, self.slice5):
            features += (stage(self.pool(features[-1])),)
        return features


def _unit_length(features: Tensor) -> Tensor:
    features = features.astype(ms.float32)
    # The floor keeps the root's gradient finite where all features are 0.
    return features * ops.reciprocal(ops.sqrt((features * features).sum(1, keepdims=True) + 1e-24) + 1e-10)


class _Compare(nn.Cell):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = parameter((1, width, 1, 1), ms.float32, lambda rng, shape: rng.random(shape, np.float32) / 8)

    def construct(self, first: Tensor, second: Tensor) -> Tensor:
        gap = _unit_length(first) - _unit_length(second)
        return ((gap * gap).sum((2, 3)) * self.weight.reshape(1, -1)).sum(1) * share_of(gap.shape[2:])


class _Linear(nn.Cell):
    """Gives the weight the name that it has in LPIPS's file."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.model = nn.CellList([nn.Identity(), _Compare(width)])

    def construct(self, first: Tensor, second: Tensor) -> Tensor:
        return self.model[1](first, second)


class Lpips(nn.Cell):
    """Two batches of pictures [N, 3, H, W] in -1..1 to the distance of each pair."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.compute_dtype = kernels.dtype
        self.shift = Tensor(np.array([-0.030, -0.088, -0.188], np.float32).reshape(1, 3, 1, 1))
        self.gain = Tensor(1 / np.array([0.458, 0.448, 0.450], np.float32).reshape(1, 3, 1, 1))
        self.net = _Features(kernels)
        for stage, (width, _) in enumerate(STAGES):
            setattr(self, f"lin{stage}", _Linear(width))
        for name, weight in self.parameters_and_names():
            weight.name, weight.requires_grad = f"lpips.{name}", False

    def features(self, pictures: Tensor) -> tuple[Tensor, ...]:
        return self.net(((pictures - self.shift) * self.gain).astype(self.compute_dtype))

    def stages(self, first: Tensor, second: Tensor) -> list[Tensor]:
        ours, theirs = self.features(first), self.features(second)
        layers = (self.lin0, self.lin1, self.lin2, self.lin3, self.lin4)
        return [layers[stage](ours[stage], theirs[stage]) for stage in range(len(layers))]

    def construct(self, first: Tensor, second: Tensor) -> Tensor:
        shares = self.stages(first, second)
        return shares[0] + shares[1] + shares[2] + shares[3] + shares[4]


class PerceptualTerm(nn.Cell):
    """The mean distance between the frames of two videos, and its gradient by the second; both are constants.

    Each chunk is differentiated at once, so VGG's activations are neither kept nor computed twice.
    """

    def __init__(self, lpips: Lpips, frames_per_chunk: int | None, kernels: Kernels) -> None:
        super().__init__(auto_prefix=False)
        self.lpips = lpips
        self.chunks = Chunks(frames_per_chunk, kernels)
        self.differentiate = ops.value_and_grad(self.total, 1)

    def total(self, first: Tensor, second: Tensor) -> Tensor:
        return self.lpips(first, second).sum()

    def construct(self, video: Tensor, restored: Tensor) -> tuple[Tensor, Tensor]:
        firsts, seconds = self.chunks(as_frames(video)), self.chunks(as_frames(ops.stop_gradient(restored)))
        total, slope = 0.0, seconds[0]
        slopes: tuple[Tensor, ...] = ()
        for index in range(len(firsts)):
            # Or the compiler starts all chunks together. Blank frames are equal, and add nothing.
            distance, slope = self.differentiate(ops.depend(firsts[index], slope), ops.depend(seconds[index], slope))
            slope = ops.depend(slope, distance)
            total, slopes = total + distance, slopes + (slope,)
        slope = as_video(joined(slopes, video.shape[0] * video.shape[2]), video.shape[0])
        return ops.stop_gradient(total * frame_share(video)), ops.stop_gradient(slope * frame_share(video))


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
