"""The boundary between named host arrays and a graph's positional tensors."""

import gc
from collections.abc import Sequence
from typing import Any, NamedTuple

import mindspore as ms
import ml_dtypes
import numpy as np
from mindspore import Tensor, nn

Batch = dict[str, np.ndarray]


class Field(NamedTuple):
    """One argument of `construct`. Strings are axes that may vary; equal strings have equal lengths."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]


def to_array(tensor: Tensor) -> np.ndarray:
    """A float32 copy: on the CPU `asnumpy` is a view of memory that MindSpore may reuse."""
    return np.array(tensor.asnumpy(), dtype=np.float32)


def from_array(array: np.ndarray, dtype: Any) -> Tensor:
    """A copy of a floating-point array, rounded on the host so that the device never holds a wider one."""
    host_dtype = {ms.float32: np.float32, ms.float16: np.float16, ms.bfloat16: ml_dtypes.bfloat16}[dtype]
    return Tensor(np.ascontiguousarray(array, host_dtype), dtype)


def scalar(value: float) -> Tensor:
    """A Python number as a graph's argument would compile a new graph for each value."""
    return Tensor(np.float32(value))


def compiled_count() -> int:
    """How many graphs the living Cells of this process hold."""
    return sum(len(cell.compile_cache) for cell in gc.get_objects() if issubclass(type(cell), nn.Cell))


class Graph:
    """A Cell that is compiled once for all shapes (`dynamic`), or once for each shape."""

    def __init__(self, cell: nn.Cell, fields: Sequence[Field], dynamic: bool = True) -> None:
        self.cell = cell
        self.fields = tuple(fields)
        if dynamic and ms.get_context("mode") == ms.GRAPH_MODE:
            cell.set_inputs(*self._signature())

    def _signature(self) -> list[Tensor]:
        symbols = {axis: ms.Symbol(unique=True) for f in self.fields for axis in f.shape if isinstance(axis, str)}
        return [
            Tensor(shape=[symbols.get(axis, axis) for axis in f.shape], dtype=Tensor(np.zeros(1, f.dtype)).dtype)  # type: ignore[arg-type]
            if symbols.keys() & set(f.shape)
            else Tensor(np.zeros(f.shape, f.dtype))  # type: ignore[type-var]
            for f in self.fields
        ]

    def __call__(self, batch: Batch) -> Any:
        lengths: dict[str, int] = {}
        for field in self.fields:
            shape = batch[field.name].shape
            expected = tuple(
                lengths.setdefault(axis, length) if isinstance(axis, str) else axis
                for axis, length in zip(field.shape, shape, strict=False)
            )
            if len(shape) != len(field.shape) or shape != expected:
                raise ValueError(f"{field.name} has the shape {shape}, which is not {field.shape} with {lengths}.")
        return self.cell(*(Tensor(np.array(batch[f.name], f.dtype, order="C", copy=False)) for f in self.fields))
