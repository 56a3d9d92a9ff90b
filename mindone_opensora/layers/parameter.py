"""Parameters that hold no memory until they are loaded, and know how a new model draws them."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
from mindspore import Parameter, nn
from mindspore.common.initializer import initializer

Draw = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]


class ParameterSet(Protocol):
    """A Cell, or a part of one: its adapters, or all but those."""

    def parameters_and_names(self) -> Iterator[tuple[str, Parameter]]: ...

    def cells_and_names(self) -> Iterator[tuple[str, nn.Cell]]: ...


class Trainable(ParameterSet, Protocol):
    def units(self) -> list[nn.Cell]:
        """Return the blocks, which are the units of recomputation."""


def parameter(shape: tuple[int, ...], dtype: Any, draw: Draw, trainable: bool = True) -> Parameter:
    with nn.no_init_parameters():
        created = Parameter(initializer("zeros", shape, dtype), requires_grad=trainable)
    created.draw = draw
    return created


def named_parameters(network: ParameterSet) -> dict[str, Parameter]:
    """By attribute path, which is PyTorch's name. `Parameter.name` changes when a Cell is wrapped."""
    return dict(network.parameters_and_names())


def constant(value: Any) -> Draw:
    return lambda rng, shape: np.full(shape, value, np.float32)


def normal(deviation: float) -> Draw:
    return lambda rng, shape: rng.standard_normal(shape, np.float32) * np.float32(deviation)


def uniform(bound: float) -> Draw:
    return lambda rng, shape: (rng.random(shape, np.float32) * 2 - 1) * np.float32(bound)


def xavier(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return uniform(math.sqrt(6 / (shape[0] + math.prod(shape[1:]))))(rng, shape)


ZEROS = constant(0)
ONES = constant(1)
