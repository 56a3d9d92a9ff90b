"""Arithmetic, comparisons and activations."""

import math
from collections.abc import Callable
from typing import Annotated

import torch
from torch import Tensor
from torch.nn import functional

from virtual_card.contract import (
    FLOATS,
    INDICES,
    TYPES,
    AnyTensor,
    Floats,
    Int32,
    Mask,
    Scalar,
    kernel,
    require,
    same_type,
    takes,
    write,
)

Numbers = Annotated[Tensor, takes(*FLOATS, *INDICES)]
Real = Annotated[Tensor, takes(*FLOATS, torch.float64)]
_backward = torch.ops.aten


def _promoted(*tensors: Tensor) -> list[Tensor]:
    """Unlike PyTorch, CANN lets a tensor without axes decide the type too."""
    dtype = tensors[0].dtype
    for tensor in tensors[1:]:
        dtype = torch.promote_types(dtype, tensor.dtype)
    return [tensor.to(dtype) for tensor in tensors]


def _of_any_number(name: str, function: Callable[[Tensor], Tensor]) -> None:
    @kernel(name)
    def run(x: AnyTensor, out: Real) -> None:
        write(out, function(x))


def _keeping_the_type(name: str, function: Callable[[Tensor], Tensor], accepted: tuple[torch.dtype, ...]) -> None:
    @kernel(name)
    def run(x: AnyTensor, out: AnyTensor) -> None:
        require(x.dtype in accepted, f"{x.dtype} is not supported")
        same_type(x, out)
        write(out, function(x))


def _of_two(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @kernel(name)
    def run(x: AnyTensor, other: AnyTensor, out: AnyTensor) -> None:
        write(out, function(*_promoted(x, other)))


def _with_scalar(name: str, function: Callable[[Tensor, Scalar], Tensor]) -> None:
    @kernel(name)
    def run(x: AnyTensor, other: Scalar, out: AnyTensor) -> None:
        write(out, function(x, other))


def _gradient(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @kernel(name)
    def run(gradient: Floats, saved: Floats, out: Floats) -> None:
        same_type(gradient, saved, out)
        write(out, function(gradient, saved))


for _name in ("Cos", "Erf", "Exp", "Log", "Reciprocal", "Rsqrt", "Sin", "Sqrt", "Tanh"):
    _of_any_number(f"aclnn{_name}", getattr(torch, _name.lower()))
for _name in ("Eq", "Ne", "Ge", "Gt", "Le", "Lt"):
    _of_two(f"aclnn{_name}Tensor", getattr(torch, _name.lower()))
    _with_scalar(f"aclnn{_name}Scalar", getattr(torch, _name.lower()))

_keeping_the_type("aclnnAbs", torch.abs, (*FLOATS, *INDICES, torch.float64))
_keeping_the_type("aclnnNeg", torch.neg, (*FLOATS, *INDICES, torch.float64))
_keeping_the_type("aclnnSign", torch.sign, (*FLOATS, *INDICES, torch.float64))
_keeping_the_type("aclnnSquare", torch.square, (*FLOATS, *INDICES))
_keeping_the_type("aclnnRelu", torch.relu, (*FLOATS, *INDICES))
_keeping_the_type("aclnnSigmoid", torch.sigmoid, FLOATS)
_keeping_the_type("aclnnSilu", functional.silu, FLOATS)
_keeping_the_type("aclnnGelu", lambda x: functional.gelu(x, approximate="tanh"), FLOATS)
_of_two("aclnnMul", torch.mul)
_of_two("aclnnDiv", torch.true_divide)
_of_two("aclnnMaximum", torch.maximum)
_of_two("aclnnMinimum", torch.minimum)
_of_two("aclnnPowTensorTensor", torch.pow)
_of_two("aclnnLogicalAnd", torch.logical_and)
_of_two("aclnnLogicalOr", torch.logical_or)
_with_scalar("aclnnMuls", torch.mul)
_with_scalar("aclnnDivs", torch.true_divide)
_with_scalar("aclnnPowTensorScalar", torch.pow)
_gradient("aclnnSigmoidBackward", _backward.sigmoid_backward)
_gradient("aclnnSiluBackward", _backward.silu_backward)
_gradient("aclnnTanhBackward", _backward.tanh_backward)
_gradient("aclnnGeluBackward", lambda gradient, x: _backward.gelu_backward(gradient, x, approximate="tanh"))


@kernel("aclnnAdd")
def add(x: AnyTensor, other: AnyTensor, alpha: Scalar, out: AnyTensor) -> None:
    write(out, torch.add(*_promoted(x, other), alpha=alpha))


@kernel("aclnnSub")
def subtract(x: AnyTensor, other: AnyTensor, alpha: Scalar, out: AnyTensor) -> None:
    write(out, torch.sub(*_promoted(x, other), alpha=alpha))


@kernel("aclnnAdds")
def add_scalar(x: AnyTensor, other: Scalar, alpha: Scalar, out: AnyTensor) -> None:
    write(out, x + alpha * other)


@kernel("aclnnSubs")
def subtract_scalar(x: AnyTensor, other: Scalar, alpha: Scalar, out: AnyTensor) -> None:
    write(out, x - alpha * other)


@kernel("aclnnLogicalNot")
def logical_not(x: AnyTensor, out: AnyTensor) -> None:
    write(out, torch.logical_not(x))


@kernel("aclnnCast")
def cast(x: AnyTensor, dtype: Int32, out: AnyTensor) -> None:
    require(TYPES.get(dtype) == out.dtype, "the output must have the type that is asked for")
    write(out, x.to(out.dtype))


@kernel("aclnnClamp")
def clamp(x: AnyTensor, least: Scalar | None, most: Scalar | None, out: AnyTensor) -> None:
    write(out, x.clamp(least, most))


@kernel("aclnnRoundDecimals")
def round_decimals(x: Numbers, decimals: int, out: Numbers) -> None:
    same_type(x, out)
    write(out, x.round(decimals=decimals) if decimals else x.round())


@kernel("aclnnSWhere")
def where(condition: Mask, x: AnyTensor, other: AnyTensor, out: AnyTensor) -> None:
    x, other = _promoted(x, other)
    write(out, torch.where(condition.bool(), x, other))


@kernel("aclnnThresholdBackward")
def threshold_backward(gradient: Numbers, x: Numbers, threshold: Scalar, out: Numbers) -> None:
    same_type(gradient, x, out)
    write(out, _backward.threshold_backward(gradient, x, threshold))


@kernel("aclnnArange")
def arange(start: Scalar, end: Scalar, step: Scalar, out: Numbers) -> None:
    require(step and (end - start) / step >= 0, "the step must lead from the start to the end")
    write(out, (start + step * torch.arange(math.ceil((end - start) / step), dtype=torch.float64)).to(out.dtype))


@kernel("AddN")
def add_all(*addends: Numbers, N: int) -> Tensor:
    same_type(*addends)
    require(len(addends) == N and len({addend.shape for addend in addends}) == 1, "it takes N tensors of one shape")
    return sum(addends[1:], addends[0])


@kernel("Add")
def add_pair(x: Numbers, other: Numbers) -> Tensor:
    """In PyNative mode MindSpore launches this for an AddN of two."""
    same_type(x, other)
    return x + other


@kernel("Sub")
def difference(x: Numbers, other: Numbers) -> Tensor:
    same_type(x, other)
    return x - other


@kernel("RealDiv")
def divide(x: Floats, other: Floats) -> Tensor:
    same_type(x, other)
    return x / other


@kernel("RsqrtGrad")
def rsqrt_gradient(y: Floats, gradient: Floats) -> Tensor:
    same_type(y, gradient)
    return (-0.5 * gradient.float() * y.float() ** 3).to(y.dtype)


@kernel("SqrtGrad")
def sqrt_gradient(y: Floats, gradient: Floats) -> Tensor:
    same_type(y, gradient)
    return (0.5 * gradient.float() / y.float()).to(y.dtype)


@kernel("Softplus")
def softplus(x: Floats) -> Tensor:
    return functional.softplus(x)


@kernel("SoftplusGrad")
def softplus_gradient(gradient: Floats, x: Floats) -> Tensor:
    same_type(gradient, x)
    return (gradient.float() * x.float().sigmoid()).to(x.dtype)


@kernel("BiasAdd")
def bias_add(x: Floats, bias: Floats, *, data_format: str) -> Tensor:
    same_type(x, bias)
    require(data_format in ("NCHW", "NCDHW") and bias.shape == x.shape[1:2], "the bias must run along the second axis")
    return x + bias.reshape(-1, *[1] * (x.ndim - 2))
