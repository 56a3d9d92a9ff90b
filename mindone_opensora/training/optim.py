"""AdamW with PyTorch's arithmetic, on the flat fp32 parts of the buffers that this rank owns."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mindspore as ms
import numpy as np
from mindspore import Parameter, ParameterTuple, Tensor, nn, ops

from mindone_opensora.backend import device
from mindone_opensora.backend.graph import device_parameter, from_array, to_array, without_waiting
from mindone_opensora.base.stopwatch import spent_on
from mindone_opensora.config.schema import OptimizerConfig

SLOTS = ("weights", "exp_avg", "exp_avg_sq")
CLIP_EPS = 1e-6
HOST_BLOCK = 1 << 16  # elements; few enough to stay in the processor's cache through all the passes


class Coefficients(NamedTuple):
    """Bias correction is folded into these, because the fused kernel has none."""

    gradient_scale: float  # before clipping
    max_norm: float
    rate: float
    beta1: float
    beta2: float
    eps: float
    decay: float

    @classmethod
    def of_update(cls, config: OptimizerConfig, number: int, rate: float, gradient_scale: float) -> "Coefficients":
        beta1, beta2 = config.betas
        first, second = 1 - beta1**number, math.sqrt(1 - beta2**number)
        eps, decay = config.optim_eps * second, config.weight_decay * first / second
        return cls(gradient_scale, config.max_grad_norm or math.inf, rate * second / first, beta1, beta2, eps, decay)


class Update(NamedTuple):
    norm: Tensor  # of the gradient before clipping; if it is not finite, the weights are the old ones
    weights: Sequence[Tensor]  # in the network's types


class Part(NamedTuple):
    """One buffer's state, in the order of SLOTS; moments that are None start at zero."""

    values: tuple[np.ndarray, np.ndarray | None, np.ndarray | None]
    dtype: Any  # of the network's copy
    decays: bool
    shaped: Callable[[np.ndarray], np.ndarray]  # turns a flat part into the form in which gradients come


class _Update(nn.Cell):
    """It clips, and skips, without asking the host: a skipped update has no gradient, no rate, and betas of 1."""

    def __init__(self, state: dict[str, list[Parameter]], dtypes: Sequence[Any], decays: Sequence[bool]) -> None:
        super().__init__(auto_prefix=False)
        self.masters, self.means, self.squares = (ParameterTuple(state[slot]) for slot in SLOTS)
        self.dtypes, self.decays = tuple(dtypes), tuple(decays)
        self.adam = ops.AdamWeightDecay()
        self.zeroing_product = ops.MulNoNan() if device.current() == "CPU" else None  # where a selection is slow

    def construct(self, given: Tensor, squares: Tensor, *gradients: Tensor) -> tuple[Tensor, ...]:
        scale, max_norm, rate, beta1, beta2, eps, decay = ops.split(given, 1)
        norm = ops.sqrt(squares.sum(0, keepdims=True)) * scale
        finite, one = norm < math.inf, ops.ones_like(norm)
        scale = ops.select(finite, scale * ops.minimum(one, max_norm / (norm + CLIP_EPS)), 0 * one)
        rate, beta1, beta2 = (
            ops.select(finite, rate, 0 * one),
            ops.select(finite, beta1, one),
            ops.select(finite, beta2, one),
        )
        results: tuple[Tensor, ...] = (norm,)
        for i in range(len(self.dtypes)):
            gradient = ops.depend(gradients[i], results[-1]).astype(ms.float32)  # one scaled copy at a time
            if self.zeroing_product is None:
                gradient = ops.where(finite, gradient * scale, 0 * one)
            else:
                gradient = self.zeroing_product(gradient, scale)
            own_decay = decay if self.decays[i] else 0 * one
            self.adam(self.masters[i], self.means[i], self.squares[i], rate, beta1, beta2, eps, own_decay, gradient)
            results += (self.masters[i].astype(self.dtypes[i]),)
        return results


class DeviceAdamW:
    """`update` reads nothing back from the device. `state` is read-only, and valid until the next update."""

    def __init__(self) -> None:
        self._state: dict[str, list[Parameter]] = {slot: [] for slot in SLOTS}
        self._dtypes: list[Any] = []
        self._decays: list[bool] = []
        self._graph: Callable[..., Any] | None = None

    def add(self, part: Part) -> None:
        for slot, values in zip(SLOTS, part.values, strict=True):
            # Untouched zeros take no host memory.
            array = np.zeros(len(part.values[0]), np.float32) if values is None else values
            self._state[slot].append(device_parameter(part.shaped(array), f"{slot}.{len(self._dtypes)}"))
        self._dtypes.append(part.dtype)
        self._decays.append(part.decays)

    def update(self, gradients: Sequence[Tensor], squares: Tensor, coefficients: Coefficients) -> Update:
        if self._graph is None:
            self._graph = without_waiting(_Update(self._state, self._dtypes, self._decays))
        norm, *weights = self._graph(Tensor(np.array(coefficients, np.float32)), squares, *gradients)
        return Update(norm, weights)

    def leave_the_card(self) -> None:
        """The next update brings the state back."""
        device.move_to_host([parameter for parameters in self._state.values() for parameter in parameters])

    def rows(self, slot: str, buffer: int, place: slice) -> Tensor:
        values = self._state[slot][buffer]
        start, stop = (index // (values.size // len(values)) for index in place.indices(values.size)[:2])
        return values if stop - start == len(values) else values[start:stop]

    def state(self, slot: str, buffer: int, place: slice = slice(None)) -> np.ndarray:
        return self.rows(slot, buffer, place).asnumpy().reshape(-1)


class HostAdamW:
    """The same update with its state in host memory: gradients come down, and new weights go up."""

    def __init__(self) -> None:
        self._parts: list[Part] = []
        self._state: dict[str, list[np.ndarray]] = {slot: [] for slot in SLOTS}

    def add(self, part: Part) -> None:
        self._parts.append(part)
        for slot, values in zip(SLOTS, part.values, strict=True):
            self._state[slot].append(np.zeros_like(part.values[0]) if values is None else values)

    def update(self, gradients: Sequence[Tensor], squares: Tensor, coefficients: Coefficients) -> Update:
        scale, max_norm, rate, beta1, beta2, eps, decay = map(np.float32, coefficients)
        with np.errstate(over="ignore"):
            one, norm = np.float32(1), np.sqrt(to_array(squares).sum(keepdims=True)) * scale
        scale *= min(one, max_norm / (norm[0] + np.float32(CLIP_EPS))) if np.isfinite(norm) else 0
        with spent_on("work"):
            for index, part in enumerate(self._parts if np.isfinite(norm) else ()):
                vectors = (to_array(gradients[index]).reshape(-1), *(self._state[slot][index] for slot in SLOTS))
                for start in range(0, len(vectors[0]), HOST_BLOCK):
                    gradient, weight, mean, square = (vector[start : start + HOST_BLOCK] for vector in vectors)
                    gradient *= scale
                    mean += (gradient - mean) * (one - beta1)
                    square += (gradient * gradient - square) * (one - beta2)
                    direction = mean / (np.sqrt(square) + eps)
                    weight -= rate * (direction + decay * weight if part.decays and decay else direction)
        pairs = zip(self._state["weights"], self._parts, strict=True)
        return Update(Tensor(norm), [from_array(part.shaped(weights), part.dtype) for weights, part in pairs])

    def state(self, slot: str, buffer: int, place: slice = slice(None)) -> np.ndarray:
        return self._state[slot][buffer][place]

    def leave_the_card(self) -> None:
        """It has nothing there."""
