"""Compares whole networks' results, tensor by tensor."""

import math
import re
from collections.abc import Callable

import numpy as np

from mindone_opensora.backend.kernels.checks import Comparison, Results

# Of a tensor's length. In fp32 a card rounds a convolution's operands to HF32, which is as coarse as fp16.
VALUE_TOLERANCES = {"fp32": 2e-2, "fp16": 2e-2, "bf16": 8e-2}
GRADIENT_TOLERANCES = {"fp32": 5e-2, "fp16": 5e-2, "bf16": 0.15}
_ROUNDINGS = 3  # a card rounds every activation as well as the weights
GRADIENT = "gradient of "  # and a parameter's name


def _magnitude(values: np.ndarray) -> float:
    return math.sqrt(np.square(values).mean(dtype=np.float64))


def distance(name: str, actual: Results, expected: Results) -> float:
    """The length of a tensor's error over its own length, so that a wrong direction shows as well as a wrong size.

    A bias before a norm or a softmax has a gradient of 0, and gets only rounding errors. So a bias's error is set
    against the gradient of its layer's weight, where that is larger.
    """
    if actual[name].shape != expected[name].shape or not np.isfinite([actual[name].sum(), expected[name].sum()]).all():
        return math.inf
    related = (name, re.sub(r"\.bias$", ".weight", name))
    scale = max(_magnitude(expected[each]) for each in related if each in expected)
    error = _magnitude(actual[name] - expected[name])
    return error / scale if scale else math.inf if error else 0.0


def compare_networks(
    actual: Results, expected: Results, rounded: Results, precision_of: Callable[[str], str]
) -> list[Comparison]:
    """Return the value that is nearest to its limit, and likewise the gradient if there are any.

    `rounded` may hold the CPU's results with rounded weights, which show how sensitive each tensor is.
    """
    values: list[Comparison] = []
    gradients: list[Comparison] = []
    for name in expected:
        kind, tolerances = (gradients, GRADIENT_TOLERANCES) if name.startswith(GRADIENT) else (values, VALUE_TOLERANCES)
        sensitivity = distance(name, rounded, expected) if rounded else 0.0
        allowed = tolerances[precision_of(name)] + (_ROUNDINGS * sensitivity if math.isfinite(sensitivity) else 0.0)
        kind.append(Comparison(name, distance(name, actual, expected), allowed))
    return [max(kind, key=lambda each: each.gap / each.tolerance) for kind in (values, gradients) if kind]
