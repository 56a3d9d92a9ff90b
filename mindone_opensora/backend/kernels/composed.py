"""Enlargement from slices and sums. With dynamic shapes, the dry run cannot follow the gradients of the kernels."""

from mindspore import Tensor, ops


def _interleave(even: Tensor, odd: Tensor, axis: int) -> Tensor:
    batch, channels, height, width = even.shape
    if axis == 2:
        return ops.cat((even, odd), 3).reshape(batch, channels, 2 * height, width)
    pairs = ops.cat((even.reshape(-1, width, 1), odd.reshape(-1, width, 1)), 2)
    return pairs.reshape(batch, channels, height, 2 * width)


def upsample(x: Tensor) -> Tensor:
    wide = _interleave(x, x, 3)
    return _interleave(wide, wide, 2)


def stretch(x: Tensor, factors: tuple[int, int]) -> Tensor:
    """Each factor is 1 or 2."""
    if factors[1] == 2:
        edged = ops.cat((x[:, :, :, :1], x, x[:, :, :, -1:]), 3)
        x = _interleave(0.75 * x + 0.25 * edged[:, :, :, :-2], 0.75 * x + 0.25 * edged[:, :, :, 2:], 3)
    if factors[0] == 2:
        edged = ops.cat((x[:, :, :1], x, x[:, :, -1:]), 2)
        x = _interleave(0.75 * x + 0.25 * edged[:, :, :-2], 0.75 * x + 0.25 * edged[:, :, 2:], 2)
    return x
