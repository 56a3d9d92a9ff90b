"""Winograd's F(4, 3) along the height: a 3x3 convolution in half the multiplications, for wide layers on the CPU.

Six combinations of rows are each convolved along the width with a combination of the kernel's rows, and their results
combine into four rows of output. The points are 0, 1, -1, 2, -2 and infinity (Lavin and Gray, arXiv 1509.09308).
"""

import numpy as np
from mindspore import Tensor, nn, ops

NARROWEST = 128  # with fewer channels the transforms cost more than they save
_POINTS, _ROWS = np.array([0.0, 1, -1, 2, -2]), 4


def _powers(count: int) -> np.ndarray:
    """Evaluates a polynomial of `count` coefficients at the points; at infinity, that is its leading one."""
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


@ops.constexpr
def _by_combination(channels: int) -> Tensor:
    return Tensor(np.arange(6 * channels, dtype=np.int32).reshape(channels, 6).T.flatten())


class Winograd(nn.Cell):
    """For a stride of 1 and a padding of 1."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.of_input = Tensor(np.linalg.inv(_powers(6)).T.reshape(6, 1, 6, 1).astype(np.float32))
        self.of_kernel = Tensor(_powers(3).astype(np.float32))
        self.of_output = Tensor(np.ascontiguousarray(_powers(_ROWS).T, np.float32))
        self.combine = ops.Conv2D(6, (6, 1), stride=(_ROWS, 1), pad_mode="pad", pad=(1, _ROWS, 0, 0))
        self.convolve = ops.Conv2D(6 * outputs, (1, 3), pad_mode="pad", pad=(0, 0, 1, 1), group=6)
        self.by_row = ops.Split(1, _ROWS)
        self.product, self.batched_product = ops.MatMul(), ops.BatchMatMul()

    def construct(self, x: Tensor, weight: Tensor) -> Tensor:
        batch, _, height, width = x.shape
        outputs, inputs = weight.shape[:2]
        rows = self.combine(x.reshape(-1, 1, height, width), self.of_input)
        # Here and below a transpose would do, but under dynamic shapes it lists every element anew in each call.
        rows = ops.gather(rows.reshape(batch, 6 * inputs, -1, width), _by_combination(inputs), 1)
        kernel = self.product(self.of_kernel, weight.transpose(2, 0, 1, 3).reshape(3, -1))
        products = self.convolve(rows, kernel.reshape(6 * outputs, inputs, 1, 3)).reshape(batch, 6, -1)
        tiles = self.batched_product(ops.tile(self.of_output, (batch, 1, 1)), products).reshape(batch, _ROWS, -1, width)
        whole = ops.cat(self.by_row(tiles), 3).reshape(batch, outputs, -1, width)
        return ops.slice(whole, (0, 0, 0, 0), (batch, outputs, height, width))
