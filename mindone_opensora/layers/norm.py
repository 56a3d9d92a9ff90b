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


class LayerNorm(nn.Cell):
    """Over the last axis of [B, S, D]. A further scale and shift, each [B, 1, D], cost no further pass."""

    def __init__(self, width: int, kernels: Kernels, eps: float) -> None:
        super().__init__()
        self.weight = parameter((width,), kernels.dtype, ONES)
        self.bias = parameter((width,), kernels.dtype, ZEROS)
        self.eps = eps
        self.normalise = kernels.layer_norm
        self.spread = kernels.spread

    def construct(self, x: Tensor, shift: Tensor | None = None, scale: Tensor | None = None) -> Tensor:
        gain, offset = self.weight.reshape(1, 1, -1), self.bias.reshape(1, 1, -1)
        if shift is None or scale is None:
            rows = x.reshape(1, -1, x.shape[-1])
        else:
            rows, factor = x, scale.astype(ms.float32) + 1
            gain = (gain.astype(ms.float32) * factor).astype(x.dtype)
            offset = (offset.astype(ms.float32) * factor + shift.astype(ms.float32)).astype(x.dtype)
        rows = self.normalise(rows, self.eps) * self.spread(gain, rows) + self.spread(offset, rows)
        return rows.reshape(x.shape)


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
