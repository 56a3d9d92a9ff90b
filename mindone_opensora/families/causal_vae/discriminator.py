"""Open-Sora-Plan's discriminator, which judges patches of space and time."""

from dataclasses import dataclass

import mindspore as ms
from mindspore import Tensor, nn, ops

from mindone_opensora.backend.kernels import Kernels
from mindone_opensora.layers.conv import Conv
from mindone_opensora.layers.parameter import ZEROS, normal, parameter

_SMALL = normal(0.02)


@dataclass(frozen=True)
class DiscriminatorConfig:
    input_nc: int = 3
    ndf: int = 64
    n_layers: int = 3


class _BatchNorm(nn.Cell):
    """Training always takes the statistics of this rank's batch, so no running ones are kept."""

    def __init__(self, channels: int, kernels: Kernels) -> None:
        super().__init__()
        self.weight = parameter((channels,), ms.float32, lambda rng, shape: 1 + _SMALL(rng, shape))
        self.bias = parameter((channels,), ms.float32, ZEROS)
        self.normalise = kernels.batch_norm

    def construct(self, x: Tensor) -> Tensor:
        return self.normalise(x, self.weight, self.bias, 1e-5)


class _LeakyReLU(nn.Cell):
    def construct(self, x: Tensor) -> Tensor:
        return ops.relu(x) - 0.2 * ops.relu(-x)


class Discriminator(nn.Cell):
    """Video [B, C, T, H, W] to one fp32 logit for each patch."""

    def __init__(self, config: DiscriminatorConfig, kernels: Kernels) -> None:
        super().__init__()

        def convolution(inputs: int, outputs: int, stride: tuple[int, int, int], bias: bool) -> Conv:
            return Conv(inputs, outputs, (3, 3, 3), kernels, stride, bias=bias, weight_draw=_SMALL)

        self.compute_dtype = kernels.dtype
        widths = [config.ndf * min(2**layer, 8) for layer in range(config.n_layers + 1)]
        layers = [convolution(config.input_nc, widths[0], (2, 2, 2), True), _LeakyReLU()]
        for layer in range(1, config.n_layers + 1):
            stride = (1, 1, 1) if layer == config.n_layers else (2, 2, 2) if layer == 1 else (1, 2, 2)
            width = widths[layer]
            layers += [convolution(widths[layer - 1], width, stride, False), _BatchNorm(width, kernels), _LeakyReLU()]
        self.main = nn.SequentialCell([*layers, convolution(widths[-1], 1, (1, 1, 1), True)])

    def construct(self, video: Tensor) -> Tensor:
        return self.main(video.astype(self.compute_dtype)).astype(ms.float32)

    def units(self) -> list[nn.Cell]:
        """Its activations are too small to be worth recomputing."""
        return []
