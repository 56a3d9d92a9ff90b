"""Norms under PyTorch's parameter names. Their statistics are fp32 whatever the compute type."""

import mindspore as ms
from mindspore import Tensor, nn

from mindone_opensora.backend.kernels import Kernels
from mindone_opensora.layers.parameter import ONES, ZEROS, parameter


class RMSNorm(nn.Cell):
    def __init__(self, width: int, kernels: Kernels, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = parameter((width,), kernels.dtype, ONES)
        self.eps = eps
        self.normalise = kernels.rms_norm

    def construct(self, x: Tensor) -> Tensor:
        return self.normalise(x, self.weight, self.eps)


class GroupNorm(nn.Cell):
    def __init__(self, groups: int, channels: int, kernels: Kernels, eps: float) -> None:
        super().__init__()
        self.weight = parameter((channels,), ms.float32, ONES)
        self.bias = parameter((channels,), ms.float32, ZEROS)
        self.groups = groups
        self.eps = eps
        self.normalise = kernels.group_norm

    def construct(self, x: Tensor) -> Tensor:
        return self.normalise(x, self.groups, self.weight, self.bias, self.eps)


class ModulatedNorm(nn.Cell):
    """Layer norm of [B, T, S, D] with a shift and scale for each frame, shaped [B, T, 1, D]."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.normalise = kernels.layer_norm
        self.spread = kernels.spread

    def construct(self, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
        return self.normalise(x, 1e-6) * self.spread(scale + 1, x) + self.spread(shift, x)
