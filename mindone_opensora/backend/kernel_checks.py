"""Compares each kernel of a set with its portable form, in values and in gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindone_opensora.backend.graph import from_array, to_array
from mindone_opensora.backend.kernels import Kernels

# Of the largest magnitude. bf16 keeps 8 bits and fp16 11, and a wrong kernel is off by tens of percent.
TOLERANCES = {"fp32": 1e-3, "fp16": 1e-2, "bf16": 4e-2}


class Comparison(NamedTuple):
    name: str
    gap: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.gap <= self.tolerance  # NaN fails


def relative_gap(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(actual - expected).max() / np.abs(expected).max()) if actual.shape == expected.shape else np.inf


class _Call(nn.Cell):
    def __init__(self, function: Callable[..., Tensor], *constants: Any) -> None:
        super().__init__()
        self.function, self.constants = function, constants

    def construct(self, *inputs: Tensor) -> Tensor:
        return self.function(*(inputs + self.constants))


class _GroupNorm(_Call):
    def construct(self, *inputs: Tensor) -> Tensor:
        return self.function(inputs[0], 4, inputs[1].astype(ms.float32), inputs[2].astype(ms.float32), 1e-6)


class _Modulate(_Call):
    def construct(self, *inputs: Tensor) -> Tensor:
        return inputs[0] * self.function(inputs[1], inputs[0])


class _GatedProduct(nn.Cell):
    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.product, self.gate = kernels.product(True), kernels.gate(True)

    def construct(self, x: Tensor, weight: Tensor, bias: Tensor, gate: Tensor) -> Tensor:
        return x + self.gate(gate.astype(ms.float32), self.product(x, weight, bias))


class _ModulatedNorm(nn.Cell):
    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.normalise = kernels.modulated_norm(1e-6, 1.0)

    def construct(self, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
        return self.normalise(x, shift.astype(ms.float32), scale.astype(ms.float32))


class _Both(nn.Cell):
    def __init__(self, cell: nn.Cell) -> None:
        super().__init__()
        self.cell = cell
        self.differentiate = ops.GradOperation(get_all=True)

    def score(self, *inputs: Tensor) -> Tensor:
        # Not a plain sum, whose gradient through a norm is zero.
        return ops.sin(self.cell(*inputs).astype(ms.float32) * 0.5 + 0.3).sum()

    def construct(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return (self.cell(*inputs),) + self.differentiate(self.score)(*inputs)


def _convolution(kernel: tuple[int, ...], stride: tuple[int, ...], padding: Any, kernels: Kernels) -> nn.Cell:
    return kernels.convolution(8, kernel, stride, padding)


_KEEP = np.arange(24) % 3 < np.array([[1], [2]])
_Shapes = list[tuple[int, ...]]
CASES: dict[str, tuple[Callable[[Kernels], nn.Cell], _Shapes]] = {
    "linear": (lambda k: _Call(k.linear), [(2, 3, 5, 8), (24, 8), (24,)]),
    "gelu": (lambda k: _Call(k.gelu), [(8, 64)]),
    "modulation": (lambda k: _Modulate(k.spread), [(2, 3, 5, 64), (2, 3, 1, 64)]),
    "product and gate": (_GatedProduct, [(2, 3, 40, 64), (64, 64), (64,), (2, 3, 1, 64)]),
    "modulated norm": (_ModulatedNorm, [(2, 3, 5, 1152), (2, 3, 1, 1152), (2, 3, 1, 1152)]),
    "layer norm": (lambda k: _Call(k.layer_norm, 1e-6), [(2, 3, 5, 1152)]),
    "RMS norm": (lambda k: _Call(k.rms_norm, 1e-6), [(2, 5, 4, 72), (72,)]),
    "group norm": (lambda k: _GroupNorm(k.group_norm), [(2, 16, 3, 6, 5), (16,), (16,)]),
    "padding": (lambda k: _Call(k.pad, (0, 1, 2, 0)), [(2, 5, 7)]),
    "upsampling": (lambda k: _Call(k.upsample), [(2, 4, 3, 5)]),
    "2D convolution": (partial(_convolution, (3, 3), (2, 2), ((0, 1), (0, 1))), [(2, 2, 8, 7), (8, 2, 3, 3), (8,)]),
    "causal convolution": (
        partial(_convolution, (3, 3, 3), (2, 1, 1), ((1, 0), (1, 1), (1, 1))),
        [(2, 1, 4, 5, 6), (8, 1, 3, 3, 3), (8,)],
    ),
    "attention": (lambda k: _Call(k.attention(72, 0), None), [(2, 50, 4, 72)] * 3),
    "attention with a key mask": (
        lambda k: _Call(k.attention(72, 0), Tensor(_KEEP.astype(np.float32))),
        [(2, 50, 4, 72), (2, 24, 4, 72), (2, 24, 4, 72)],
    ),
    "attention with many heads": (lambda k: _Call(k.attention(72, 0), None), [(2, 5, 300, 72)] * 3),
    "attention split by batch": (lambda k: _Call(k.attention(16, 0), None), [(33000, 2, 16, 16)] * 3),
    "attention of the VAE": (lambda k: _Call(k.attention(512, 0), None), [(2, 40, 1, 512)] * 3),
}


Results = dict[str, np.ndarray]


def run_kernel(name: str, kernels: Kernels) -> Results:
    """The case's value, and its gradient for each input."""
    build, shapes = CASES[name]
    rng = np.random.default_rng(0)
    # Multiples of 1/16 are exact in every type, so every set of kernels gets the same inputs.
    inputs = [np.round(rng.standard_normal(shape, np.float32) * 8) / 16 for shape in shapes]
    value, *gradients = map(to_array, _Both(build(kernels))(*(from_array(array, kernels.dtype) for array in inputs)))
    return {"value": value, **{f"gradient {place}": gradient for place, gradient in enumerate(gradients)}}


def largest_gap(actual: Results, expected: Results) -> float:
    return float(np.max([relative_gap(actual[name], values) for name, values in expected.items()]))


def compare_kernel(name: str, tested: Kernels, expected: Results) -> Comparison:
    return Comparison(name, largest_gap(run_kernel(name, tested), expected), TOLERANCES[tested.precision])
