"""The boundary between named host arrays and a graph's positional tensors."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import mindspore as ms
import ml_dtypes
import numpy as np
from mindspore import Parameter, Tensor, nn
from mindspore.common.initializer import initializer

from mindone_opensora.backend import device, interrupts, transfers
from mindone_opensora.backend.compile_cache import CompileCache, cached_compilation
from mindone_opensora.base import pulse
from mindone_opensora.base.stopwatch import spent_on
from mindone_opensora.base.waiting import note_compilation

Batch = dict[str, np.ndarray]
_HOST_TYPES = {ms.float32: np.float32, ms.float16: np.float16, ms.bfloat16: ml_dtypes.bfloat16, ms.int8: np.int8}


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
    return Tensor(np.ascontiguousarray(array, _HOST_TYPES[dtype]), dtype)


def to_device(tensor: Tensor) -> Tensor:
    """Move a tensor now. MindSpore would keep a host copy until the first graph that uses it has run."""
    return tensor if device.current() == "CPU" else tensor.move_to(device.current())


def uploaded(array: np.ndarray, dtype: Any) -> Tensor:
    """A floating-point array on the device. If it has that type already, it reaches a card without a copy."""
    if device.current() == "CPU":
        return from_array(array, dtype)
    return to_device(Tensor.from_numpy(np.ascontiguousarray(array, _HOST_TYPES[dtype])))


def page_locked(array: np.ndarray, dtype: Any) -> Tensor:
    """A copy on the host, from which it can travel beside the card's work."""
    return transfers.page_locked(from_array(array, dtype))


def device_parameter(values: np.ndarray, name: str) -> Parameter:
    """An fp32 parameter that no gradient reaches. The constructor alone would copy its values back to the host."""
    with nn.no_init_parameters():
        created = Parameter(initializer("zeros", values.shape, ms.float32), name, requires_grad=False)
    return created.set_data(to_device(Tensor.from_numpy(values)))


def _as_tensor(value: np.ndarray | Tensor, dtype: str) -> Tensor:
    return value if isinstance(value, Tensor) else Tensor(np.array(value, dtype, order="C", copy=False))


def host_type(dtype: Any) -> np.dtype:
    """NumPy's type for one of MindSpore's floating-point types. The name bfloat16 may mean MindSpore's own."""
    return np.dtype(_HOST_TYPES[dtype])


def dtype_name(dtype: Any) -> str:
    """MindSpore's floating-point type as a Field names it."""
    return host_type(dtype).name


def without_waiting(cell: nn.Cell) -> Callable[..., Any]:
    """A Cell's call ends by waiting for the card. This one does not, so the next graph is launched meanwhile."""
    if device.current() == "CPU" or ms.get_context("mode") != ms.GRAPH_MODE or device.version() < (2, 10):
        return cell
    compiled: Callable[..., Any] = ms.jit(cell.construct, jit_level=ms.context.get_jit_config()["jit_level"])
    return compiled


class Outermost(nn.Cell):
    """For a large graph. At every call, MindSpore would tell each of its thousands of cells the same phase again."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "compile_phase" or getattr(self, name, None) != value:
            super().__setattr__(name, value)


class Method(nn.Cell):
    """One method of a Cell. A Cell has one signature, so each further graph of it needs a Cell of its own."""

    def __init__(self, cell: nn.Cell, name: str = "construct") -> None:
        super().__init__(auto_prefix=False)
        self.cell, self.method = cell, name

    def construct(self, *inputs: Tensor) -> Any:
        return self.cell(*inputs) if self.method == "construct" else getattr(self.cell, self.method)(*inputs)


class Graph:
    """A Cell that is compiled once for all shapes (`dynamic`), or once for each shape."""

    def __init__(self, cell: nn.Cell, fields: Sequence[Field], dynamic: bool = True, title: str | None = None) -> None:
        """A graph that takes seconds to compile has a `title`, under which that is announced."""
        self.cell, self.title = cell, title
        self._compiled: set[tuple[int, ...]] = set()
        self.fields = tuple(fields)
        self.dynamic = dynamic
        self.cache: CompileCache | None = None  # serves the next call
        if dynamic and ms.get_context("mode") == ms.GRAPH_MODE:
            cell.set_inputs(*self._signature())

    def _signature(self) -> list[Tensor]:
        symbols = {axis: ms.Symbol(unique=True) for f in self.fields for axis in f.shape if isinstance(axis, str)}
        signature = []
        for field in self.fields:
            shape: list[Any] = [symbols[axis] if isinstance(axis, str) else axis for axis in field.shape]
            if symbols.keys() & set(field.shape):
                signature.append(Tensor(shape=shape, dtype=Tensor(np.zeros(1, field.dtype)).dtype))
            else:
                signature.append(Tensor(np.zeros(shape, field.dtype)))
        return signature

    def uploaded(self, batch: Mapping[str, np.ndarray | Tensor]) -> dict[str, Tensor]:
        """Return its inputs on the device. A call that uploads them by itself first waits for the whole card."""
        return {field.name: to_device(_as_tensor(batch[field.name], field.dtype)) for field in self.fields}

    def __call__(self, batch: Mapping[str, np.ndarray | Tensor]) -> Any:
        """Check the shapes and run. A Tensor, such as another graph's result, stays on the device."""
        lengths: dict[str, int] = {}
        for field in self.fields:
            shape = tuple(batch[field.name].shape)
            expected = tuple(
                lengths.setdefault(axis, length) if isinstance(axis, str) else axis
                for axis, length in zip(field.shape, shape, strict=False)
            )
            if len(shape) != len(field.shape) or shape != expected:
                raise ValueError(f"{field.name} has the shape {shape}, which is not {field.shape} with {lengths}.")
        inputs = [_as_tensor(batch[field.name], field.dtype) for field in self.fields]
        interrupts.raise_if_interrupted()
        device.free_spent()
        pulse.note_launch((id(self), *lengths.values()))
        with spent_on("graph"), ExitStack() as stack:
            if (key := () if self.dynamic else tuple(lengths.values())) not in self._compiled:
                note_compilation(self.title and (f"{self.title} for another size" if self._compiled else self.title))
                stack.enter_context(pulse.working(f"Compiling {self.title or 'a graph'}", compiles=True))
                self._compiled.add(key)
            if self.cache:
                cache, self.cache = self.cache, None
                stack.enter_context(cached_compilation(cache, self.dynamic or lengths))
            return self.cell(*inputs)
