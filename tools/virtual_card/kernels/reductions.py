"""Sums, means, maxima and the softmax."""

from collections.abc import Sequence
from typing import Annotated

from torch import Tensor

from virtual_card.contract import (
    FLOATS,
    INDICES,
    TYPES,
    AnyTensor,
    Floats,
    Indices,
    Int32,
    Ints,
    kernel,
    require,
    require_shape,
    same_type,
    takes,
    write,
)


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in FLOATS else x


def _every_axis_if_none(x: Tensor, axes: Sequence[int]) -> list[int]:
    return list(axes or range(x.ndim))


@kernel("aclnnReduceSum")
def reduce_sum(x: AnyTensor, axes: Ints, keep: bool, dtype: Int32, out: AnyTensor) -> None:
    require(TYPES.get(dtype) == out.dtype, "the output must have the type that is asked for")
    write(out, _widened(x.to(out.dtype)).sum(_every_axis_if_none(x, axes), keep).to(out.dtype))


@kernel("aclnnMean")
def mean(x: AnyTensor, axes: Ints, keep: bool, dtype: Int32, out: Floats) -> None:
    require(TYPES.get(dtype) == out.dtype, "the output must have the type that is asked for")
    write(out, x.to(out.dtype).float().mean(_every_axis_if_none(x, axes), keep))


@kernel("aclnnAmax")
def largest(x: Floats, axes: Ints, keep: bool, out: Floats) -> None:
    same_type(x, out)
    write(out, x.amax(_every_axis_if_none(x, axes), keep))


@kernel("ReduceSum")
def sum_over(x: Annotated[Tensor, takes(*FLOATS, *INDICES)], axes: Indices, *, keep_dims: bool) -> Tensor:
    """No axes means no sum. That is how the gradient of a broadcast that changed nothing arrives."""
    return _widened(x).sum(axes.reshape(-1).tolist(), keep_dims).to(x.dtype) if axes.numel() else x


@kernel("ReduceMean")
def mean_over(x: Floats, axes: Indices, *, keep_dims: bool, noop_with_empty_axes: bool = True) -> Tensor:
    if noop_with_empty_axes and not axes.numel():
        return x
    return x.float().mean(_every_axis_if_none(x, axes.reshape(-1).tolist()), keep_dims).to(x.dtype)


@kernel("BiasAddGrad")
def bias_gradient(gradient: Floats, *, data_format: str) -> Tensor:
    require(data_format in ("NCHW", "NCDHW"), "only channels first is implemented")
    return gradient.float().sum([0, *range(2, gradient.ndim)]).to(gradient.dtype)


@kernel("aclnnSoftmax")
def softmax(x: Floats, axis: int, out: Floats) -> None:
    write(out, x.float().softmax(axis))


@kernel("aclnnSoftmaxBackward")
def softmax_backward(gradient: Floats, y: Floats, axis: int, out: Floats) -> None:
    same_type(gradient, y)
    require_shape("the gradient", gradient, y.shape)
    weighted = gradient.float() * y.float()
    write(out, weighted - y.float() * weighted.sum(axis, True))
