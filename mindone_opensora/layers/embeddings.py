"""Embeddings of scalars, patches, positions and captions. Angles are computed in fp32."""

import math

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindone_opensora.backend.kernels import Kernels
from mindone_opensora.layers.linear import FeedForward, Linear, SiLU
from mindone_opensora.layers.parameter import Draw, constant, normal, parameter, uniform, xavier

SCALAR_FEATURES = 256
# Indices are sliced from a table of this length, because `arange` has a shape that depends on a value.
MAX_POSITIONS = 4096
_batch_matmul = ops.BatchMatMul()
Patch = tuple[int, int, int]


def frequencies(width: int) -> np.ndarray:
    """One for each pair of `width` channels."""
    return 10000.0 ** (-np.arange(0, width, 2) / width)


def _frequencies(count: int) -> np.ndarray:
    return frequencies(2 * count).astype(np.float32)


class Sinusoid(nn.Cell):
    """[N] to [N, features], cosines first."""

    def __init__(self, features: int = SCALAR_FEATURES) -> None:
        super().__init__()
        self.frequencies = Tensor(_frequencies(features // 2)[None])

    def construct(self, values: Tensor) -> Tensor:
        angles = values.astype(ms.float32).reshape(-1, 1) * self.frequencies
        return ops.cat((ops.cos(angles), ops.sin(angles)), 1)


class ScalarEmbedder(nn.Cell):
    def __init__(self, width: int, kernels: Kernels, draws: tuple[Draw, Draw] = (xavier, xavier)) -> None:
        super().__init__()
        self.features = Sinusoid()
        self.compute_dtype = kernels.dtype
        first = Linear(SCALAR_FEATURES, width, kernels, draw=draws[0])
        self.mlp = nn.SequentialCell([first, SiLU(), Linear(width, width, kernels, draw=draws[1])])

    def construct(self, values: Tensor) -> Tensor:
        return self.mlp(self.features(values).astype(self.compute_dtype))


class TimestepEmbedding(Sinusoid):
    """The same under diffusers' names."""

    def __init__(self, features: int, width: int, kernels: Kernels) -> None:
        super().__init__(features)
        self.linear_1 = Linear(features, width, kernels)
        self.linear_2 = Linear(width, width, kernels)
        self.compute_dtype = kernels.dtype

    def construct(self, values: Tensor) -> Tensor:
        return self.linear_2(ops.silu(self.linear_1(super().construct(values).astype(self.compute_dtype))))


class PatchProjection(nn.Cell):
    """A convolution whose stride is its kernel, stored as one and computed as a matrix product."""

    def __init__(self, channels: int, width: int, patch: Patch, kernels: Kernels, draw: Draw | None) -> None:
        super().__init__()
        usual = uniform((channels * math.prod(patch)) ** -0.5)
        self.weight = parameter((width, channels, *patch), kernels.dtype, draw or usual)
        self.bias = parameter((width,), kernels.dtype, usual)
        self.linear = kernels.linear

    def construct(self, patches: Tensor) -> Tensor:
        return self.linear(patches.astype(self.weight.dtype), self.weight.reshape(self.weight.shape[0], -1), self.bias)


class PatchEmbedder(nn.Cell):
    """[B, C, T, H, W], padded at the end of each axis, to tokens [B, T', H', W', D]."""

    def __init__(self, channels: int, width: int, patch: Patch, kernels: Kernels, draw: Draw | None = None) -> None:
        super().__init__()
        self.channels, self.patch = channels, patch
        self.proj = PatchProjection(channels, width, patch, kernels, draw)
        self.pad = kernels.pad

    def construct(self, x: Tensor) -> Tensor:
        batch, _, frames, height, width = x.shape
        pt, ph, pw = self.patch
        steps, rows, columns = (frames + pt - 1) // pt, (height + ph - 1) // ph, (width + pw - 1) // pw
        x = self.pad(x, (0, columns * pw - width, 0, rows * ph - height, 0, steps * pt - frames))
        x = x.reshape(batch, self.channels, steps, pt, rows * ph * columns * pw).transpose(0, 2, 1, 3, 4)
        x = x.reshape(batch * steps, self.channels * pt, rows, ph, columns, pw).transpose(0, 2, 4, 1, 3, 5)
        return self.proj(x.reshape(batch, steps, rows, columns, self.channels * pt * ph * pw))


def unpatchify(tokens: Tensor, patch: Patch, channels: int, like: Tensor) -> Tensor:
    """[B, T', H' x W', values with the channel last] to [B, channels, T, H, W], cropped to the size of `like`."""
    batch, _, frames, height, width = like.shape
    pt, ph, pw = patch
    steps, rows, columns = (frames + pt - 1) // pt, (height + ph - 1) // ph, (width + pw - 1) // pw
    x = tokens.reshape(batch * steps, rows, columns, pt, ph, pw * channels).transpose(0, 3, 1, 4, 2, 5)
    x = x.reshape(batch, steps * pt, rows * ph, columns * pw, channels).transpose(0, 4, 1, 2, 3)
    return x[:, :, :frames, :height, :width]


class SpatialPositions(nn.Cell):
    """The table [rows, columns, width]. Columns come first, and sines before cosines, as the weights expect."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.frequencies = Tensor(_frequencies(width // 4)[None])
        self.indices = Tensor(np.arange(MAX_POSITIONS, dtype=np.float32)[:, None])

    def construct(self, rows: int, columns: int, scale: Tensor) -> Tensor:
        down, across = self.indices[:rows], self.indices[:columns]
        row_count, column_count = down[-1:] + 1, across[-1:] + 1
        extent = ops.round(ops.sqrt(row_count * column_count)) / scale
        u, v = across * (extent / column_count) * self.frequencies, down * (extent / row_count) * self.frequencies
        by_column = ops.cat((ops.sin(u), ops.cos(u), ops.zeros_like(u), ops.zeros_like(u)), 1)
        by_row = ops.cat((ops.zeros_like(v), ops.zeros_like(v), ops.sin(v), ops.cos(v)), 1)
        return by_row.expand_dims(1) + by_column.expand_dims(0)


class Rotary(nn.Cell):
    """For each frame, the matrix that turns adjacent channel pairs; `rotate` then costs one kernel."""

    def __init__(self, head_size: int, kernels: Kernels) -> None:
        super().__init__()
        pairs = head_size // 2
        self.freqs = parameter((pairs,), ms.float32, constant(_frequencies(pairs)), trainable=False)
        self.indices = Tensor(np.arange(MAX_POSITIONS, dtype=np.float32)[:, None])
        self.keep = Tensor(np.eye(head_size, dtype=np.float32))
        self.turn = Tensor(np.kron(np.eye(pairs), [[0, 1], [-1, 0]]).astype(np.float32))
        self.head_size = head_size
        self.compute_dtype = kernels.dtype
        self.joins_samples = kernels.lenient_attention  # temporal attention then sees a batch as one sample

    def construct(self, batch: int, frames: int) -> Tensor:
        angles = (self.indices[:frames] * self.freqs).expand_dims(2)
        angles = ops.cat((angles, angles), 2).reshape(1, -1, 1, self.head_size)
        matrices = ops.cos(angles) * self.keep + ops.sin(angles) * self.turn
        matrices = matrices.astype(self.compute_dtype)
        return ops.stop_gradient(matrices if self.joins_samples else ops.tile(matrices, (batch, 1, 1, 1)))


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Apply `Rotary`'s matrices to [batch, frames, heads, size]."""
    return _batch_matmul(x, rotation)


class CaptionEmbedder(nn.Cell):
    def __init__(self, channels: int, width: int, length: int, kernels: Kernels, draw: Draw = xavier) -> None:
        super().__init__()
        self.y_embedding = parameter((length, channels), ms.float32, normal(channels**-0.5), trainable=False)
        self.y_proj = FeedForward(channels, width, width, kernels, draw, draw)
        self.compute_dtype = kernels.dtype

    def construct(self, y: Tensor) -> Tensor:
        return self.y_proj(y.astype(self.compute_dtype))

    def blank(self, y: Tensor, dropped: Tensor) -> Tensor:
        """Put the null caption in place of the samples of [B, 1, L, C] that `dropped` marks with 1."""
        dropped = dropped.reshape(-1, 1, 1, 1)
        is_whole = ops.isconstant(y.shape[2]) and y.shape[2] == self.y_embedding.shape[0]  # the CPU slices all slowly
        return y * (1 - dropped) + (self.y_embedding if is_whole else self.y_embedding[: y.shape[2]]) * dropped
