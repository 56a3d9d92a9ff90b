"""Open-Sora 1.1's process: the network predicts the noise, and where the variance lies between its two bounds."""

import math

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindone_opensora.diffusion.loss import by_sample
from mindone_opensora.diffusion.process import VariancePreserving
from mindone_opensora.diffusion.solvers import Posterior, Schedule

TRAINING_STEPS = 1000
_KEPT = np.cumprod(1 - np.linspace(1e-4, 0.02, TRAINING_STEPS))  # the data's share of the variance
POSTERIOR = Posterior.of(_KEPT)
PROCESS = VariancePreserving(POSTERIOR.kept, "noise")  # the released weights were trained with its rounding
SAMPLING_PROCESS = VariancePreserving(_KEPT, "noise")


def schedule(steps: int) -> Schedule:
    """Summed step by step, since a product rounds some halves the other way than upstream does."""
    times = np.round(np.cumsum([0.0] + [(TRAINING_STEPS - 1) / (steps - 1)] * (steps - 1)))
    return Schedule.through(np.append(times[::-1], -1))


def _normal_cdf(x: Tensor) -> Tensor:
    """The CPU's own tanh is too coarse in the tails, where the logarithm magnifies it."""
    tanh = 2 * ops.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)) - 1
    return 0.5 * (1 + tanh)


def log_likelihood(x: Tensor, mean: Tensor, log_variance: Tensor) -> Tensor:
    """Of 8-bit pixels in -1..1. Upstream applies it to latents, at the last of the 1000 steps."""
    sharpness = ops.exp(-0.5 * log_variance)
    above, below = _normal_cdf((x - mean + 1 / 255) * sharpness), _normal_cdf((x - mean - 1 / 255) * sharpness)
    mass = ops.select(x < -0.999, above, ops.select(x > 0.999, 1 - below, above - below))
    return ops.log(ops.clamp(mass, min=1e-12))


class VarianceTerm(nn.Cell):
    """Each sample's variational bound, which trains the variance alone."""

    def __init__(self) -> None:
        super().__init__()
        kept, *others = POSTERIOR
        columns = [np.sqrt(kept), np.sqrt(1 / kept - 1), *others]
        self.table = Tensor(np.stack(columns, 1).reshape(TRAINING_STEPS, -1, 1, 1, 1))
        self.columns = ops.Split(1, len(columns))

    def construct(
        self, noise: Tensor, share: Tensor, clean: Tensor, noisy: Tensor, timestep: Tensor, weights: Tensor
    ) -> Tensor:
        row = ops.gather(self.table, timestep.astype(ms.int32), 0)
        signal, ratio, clean_weight, noisy_weight, least, most = self.columns(row)
        estimate = noisy / signal - ratio * ops.stop_gradient(noise)
        log_variance = 0.5 * ((1 + share) * most + (1 - share) * least)
        gap = clean_weight * (clean - estimate)
        divergence = log_variance - least - 1 + ops.exp(least - log_variance) + gap * gap * ops.exp(-log_variance)
        last = -log_likelihood(clean, clean_weight * estimate + noisy_weight * noisy, log_variance)
        bound = ops.select(timestep == 0, by_sample(last, weights), by_sample(0.5 * divergence, weights))
        return bound / math.log(2)
