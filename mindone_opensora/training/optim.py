"""AdamW with PyTorch's arithmetic, on the flat fp32 parts of the buffers that this rank owns."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from mindspore import Parameter, ParameterTuple, Tensor, nn, ops

from mindone_opensora.backend.graph import device_parameter, from_array, scalar, to_array
from mindone_opensora.config.schema import OptimizerConfig

SLOTS = ("weights", "exp_avg", "exp_avg_sq")
HOST_BLOCK = 1 << 16  # elements; few enough to stay in the processor's cache through all the passes


class Coefficients(NamedTuple):
    """Bias correction is folded into these, because the fused kernel has none."""

    gradient_scale: float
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
        return cls(gradient_scale, rate * second / first, beta1, beta2, eps, decay)


class Part(NamedTuple):
    """One buffer's state, in the order of SLOTS; moments that are None start at zero."""

    values: tuple[np.ndarray, np.ndarray | None, np.ndarray | None]
    dtype: Any  # of the network's copy
    decays: bool


class _Update(nn.Cell):
    def __init__(self, state: dict[str, list[Parameter]], dtypes: Sequence[Any], decays: Sequence[bool]) -> None:
        super().__init__(auto_prefix=False)
        self.masters, self.means, self.squares = (ParameterTuple(state[slot]) for slot in SLOTS)
        self.dtypes, self.decays = tuple(dtypes), tuple(decays)
        self.adam = ops.AdamWeightDecay()

    def construct(
        self, scale: Tensor, rate: Tensor, beta1: Tensor, beta2: Tensor, eps: Tensor, decay: Tensor, *gradients: Tensor
    ) -> tuple[Tensor, ...]:
        results: tuple[Tensor, ...] = ()
        for i in range(len(self.dtypes)):
            own_decay = decay if self.decays[i] else ops.zeros_like(decay)
            self.adam(
                self.masters[i],
                self.means[i],
                self.squares[i],
                rate,
                beta1,
                beta2,
                eps,
                own_decay,
                gradients[i] * scale,
            )
            results += (self.masters[i].astype(self.dtypes[i]),)
        return results


class DeviceAdamW:
    """`update` gives the new weights in the network's types; `state` is read-only, and valid until the next update."""

    def __init__(self) -> None:
        self._state: dict[str, list[Parameter]] = {slot: [] for slot in SLOTS}
        self._dtypes: list[Any] = []
        self._decays: list[bool] = []
        self._graph: nn.Cell | None = None

    def add(self, part: Part) -> None:
        for slot, values in zip(SLOTS, part.values, strict=True):
            # Untouched zeros take no host memory.
            array = np.zeros(len(part.values[0]), np.float32) if values is None else values
            self._state[slot].append(device_parameter(array, f"{slot}.{len(self._dtypes)}"))
        self._dtypes.append(part.dtype)
        self._decays.append(part.decays)

    def update(self, gradients: Sequence[Tensor], coefficients: Coefficients) -> Sequence[Tensor]:
        if self._graph is None:
            self._graph = _Update(self._state, self._dtypes, self._decays)
        return self._graph(*map(scalar, coefficients), *gradients)

    def state(self, slot: str, buffer: int, place: slice = slice(None)) -> np.ndarray:
        values = self._state[slot][buffer]
        is_whole = place.indices(len(values)) == (0, len(values), 1)
        return (values if is_whole else values[place]).asnumpy()


class HostAdamW:
    """The same update with its state in host memory: gradients come down, and new weights go up."""

    def __init__(self) -> None:
        self._parts: list[Part] = []
        self._state: dict[str, list[np.ndarray]] = {slot: [] for slot in SLOTS}

    def add(self, part: Part) -> None:
        self._parts.append(part)
        for slot, values in zip(SLOTS, part.values, strict=True):
            self._state[slot].append(np.zeros_like(part.values[0]) if values is None else values)

    def update(self, gradients: Sequence[Tensor], coefficients: Coefficients) -> Sequence[Tensor]:
        scale, rate, beta1, beta2, eps, decay = map(np.float32, coefficients)
        one = np.float32(1)
        for index, part in enumerate(self._parts):
            vectors = (to_array(gradients[index]), *(self._state[slot][index] for slot in SLOTS))
            for start in range(0, len(vectors[0]), HOST_BLOCK):
                gradient, weight, mean, square = (vector[start : start + HOST_BLOCK] for vector in vectors)
                gradient *= scale
                mean += (gradient - mean) * (one - beta1)
                square += (gradient * gradient - square) * (one - beta2)
                direction = mean / (np.sqrt(square) + eps)
                weight -= rate * (direction + decay * weight if part.decays and decay else direction)
        return [
            from_array(weights, part.dtype) for weights, part in zip(self._state["weights"], self._parts, strict=True)
        ]

    def state(self, slot: str, buffer: int, place: slice = slice(None)) -> np.ndarray:
        return self._state[slot][buffer][place]
