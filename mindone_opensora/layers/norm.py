"""Norms under PyTorch's parameter names. Their statistics are fp32 whatever the compute type."""

from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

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
        self.normalise, self.cast = kernels.modulated_norm(eps, 0.0), ops.Cast()

    def rows(self) -> tuple[Tensor, Tensor]:
        return self.cast(self.bias, ms.float32).reshape(1, 1, -1), self.cast(self.weight, ms.float32).reshape(1, 1, -1)

    def into(self, x: Tensor, dtype: Any) -> Tensor:
        """Give the result in another type. The cast comes before the reshape, so that it joins the norm's kernel."""
        return self.normalise(x.reshape(1, -1, x.shape[-1]), *self.rows()).astype(dtype).reshape(x.shape)

    def construct(self, x: Tensor, shift: Tensor | None = None, scale: Tensor | None = None) -> Tensor:
        if shift is None or scale is None:
            return self.into(x, x.dtype)
        (offset, gain), factor = self.rows(), self.cast(scale, ms.float32) + 1
        return self.normalise(x, offset * factor + self.cast(shift, ms.float32), gain * factor)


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
