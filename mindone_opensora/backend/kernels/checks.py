"""Compares each kernel of a set with its portable form, in values and in gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindone_opensora.backend import transfers
from mindone_opensora.backend.graph import device_parameter, from_array, to_array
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


class _SharpAttention(_Call):
    """Among thousands of keys small scores would give every query the mean of all values."""

    def construct(self, *inputs: Tensor) -> Tensor:
        return self.function(inputs[0] * 8, inputs[1], inputs[2], *self.constants)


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


class _Band(nn.Cell):
    """The sums of the softmax count too, since sparse attention merges by them."""

    def __init__(self, length: int, reach: int, kernels: Kernels) -> None:
        super().__init__()
        self.attend = kernels.attention(128, 0).part(length, reach)

    def construct(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        mixed, log_total = self.attend(query * 8, key, value, None)
        return mixed.astype(ms.float32) + 0.2 * ops.stop_gradient(log_total)


class _Int8Product(nn.Cell):
    def __init__(self, outputs: int, inputs: int, kernels: Kernels) -> None:
        super().__init__()
        rng, self.product = np.random.default_rng(0), kernels.int8_product()
        self.weight = Tensor(rng.integers(-127, 128, (outputs, inputs), np.int8))
        self.scale = Tensor(rng.uniform(0.5, 2, outputs).astype(np.float32) / (127 * inputs**0.5))
        self.bias = from_array(rng.integers(-4, 5, outputs) / 8, kernels.dtype)

    def construct(self, x: Tensor) -> Tensor:
        return self.product(x, self.weight, self.bias, self.scale)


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
_KEEP_OF_300 = np.arange(300) < np.array([[77], [260]])
Case = tuple[Callable[[Kernels], nn.Cell], list[tuple[int, ...]]]  # a cell's maker, and the shapes of its inputs
CASES: dict[str, Case] = {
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
    # CANN picks its code by shape. These lengths also leave a last tile that is not full.
    "attention among 4,680 tokens": (lambda k: _SharpAttention(k.attention(128, 0), None), [(1, 4680, 1, 128)] * 3),
    "attention among 2,926 tokens": (lambda k: _SharpAttention(k.attention(64, 0), None), [(1, 2926, 2, 64)] * 3),
    "attention of 3,600 tokens to masked text": (
        lambda k: _SharpAttention(k.attention(72, 0), Tensor(_KEEP_OF_300.astype(np.float32))),
        [(2, 3600, 2, 72), (2, 300, 2, 72), (2, 300, 2, 72)],
    ),
    "attention within a band": (partial(_Band, 2926, 585), [(1, 2926, 1, 128)] * 3),
    "int8 product": (partial(_Int8Product, 384, 256), [(2, 150, 256)]),
}


Results = dict[str, np.ndarray]


def run_kernel(case: Case, kernels: Kernels) -> Results:
    """The case's value, and its gradient for each input."""
    build, shapes = case
    rng = np.random.default_rng(0)
    # Multiples of 1/16 are exact in every type, so every set of kernels gets the same inputs.
    inputs = [np.round(rng.standard_normal(shape, np.float32) * 8) / 16 for shape in shapes]
    value, *gradients = map(to_array, _Both(build(kernels))(*(from_array(array, kernels.dtype) for array in inputs)))
    return {"value": value, **{f"gradient {place}": gradient for place, gradient in enumerate(gradients)}}


def largest_gap(actual: Results, expected: Results) -> float:
    return float(np.max([relative_gap(actual[name], values) for name, values in expected.items()]))


class _CompiledOperators(nn.Cell):
    """CANN has no ready kernels for these two, and compiles them when a job first calls them."""

    def __init__(self, weights: np.ndarray) -> None:
        super().__init__()
        self.weights = device_parameter(weights.copy(), "doctor.weights")
        self.mean, self.square = (device_parameter(0 * weights, f"doctor.{name}") for name in ("mean", "square"))
        self.adam, self.split = ops.AdamWeightDecay(), ops.Split(0, 5)

    def construct(self, coefficients: Tensor, gradient: Tensor) -> Tensor:
        rate, beta1, beta2, eps, decay = self.split(coefficients)
        self.adam(self.weights, self.mean, self.square, rate, beta1, beta2, eps, decay, gradient)
        return self.weights * 1


def compiled_operators_gap() -> float:
    weights, gradient = np.random.default_rng(0).standard_normal((2, 64), np.float32)
    rate, beta1, beta2, eps, decay = coefficients = np.array([0.5, 0.9, 0.99, 1e-3, 0.1], np.float32)
    direction = (1 - beta1) * gradient / (np.sqrt((1 - beta2) * gradient**2) + eps)
    found = to_array(_CompiledOperators(weights)(Tensor(coefficients), Tensor(gradient)))
    return relative_gap(found, weights - rate * (direction + decay * weights))


def transfers_gap() -> float:
    """To the card and back, in the way that offloading and the moving average copy."""
    values = np.random.default_rng(0).standard_normal(2**22, np.float32)
    on_host = transfers.page_locked(Tensor(values))
    on_card = transfers.to_card([on_host])
    (returned,) = transfers.to_host(on_card)
    transfers.wait()
    return relative_gap(to_array(returned), values)
