"""Reads the pickles inside PyTorch files as plain data.

A `pickle.Unpickler` with a restricted `find_class` would still allocate whatever a damaged memo index asks for, and
hash tuples nested deeply enough to crash the process. Here the standard library only splits the stream into
operations. No name in it is ever imported or called.
"""

import io
import pickletools
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from mindone_opensora.base.tensorfile import BFLOAT16, is_count, is_shape

STORAGE_DTYPES: dict[str, np.dtype] = {
    "torch.DoubleStorage": np.dtype("float64"),
    "torch.FloatStorage": np.dtype("float32"),
    "torch.HalfStorage": np.dtype("float16"),
    "torch.BFloat16Storage": BFLOAT16,
    "torch.LongStorage": np.dtype("int64"),
    "torch.IntStorage": np.dtype("int32"),
    "torch.ShortStorage": np.dtype("int16"),
    "torch.CharStorage": np.dtype("int8"),
    "torch.ByteStorage": np.dtype("uint8"),
    "torch.BoolStorage": np.dtype("bool"),
}
_SETS = ("__builtin__.set", "builtins.set")  # in DeepSpeed's files; read as lists, so that nothing is hashed
_ALLOWED = {
    *_SETS,
    "collections.OrderedDict",
    "torch.Size",
    "torch.nn.parameter.Parameter",
    "torch._utils._rebuild_tensor",
    "torch._utils._rebuild_tensor_v2",
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_parameter_with_state",
    *STORAGE_DTYPES,
}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "BINFLOAT"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_MAX_OPERATIONS = 5_000_000  # a tensor takes about 35


class ForbiddenGlobal(Exception):
    """The pickle names a class or function that a state dict does not need."""


@dataclass(frozen=True)
class _Global:
    name: str


@dataclass(frozen=True)
class Storage:
    key: str
    dtype: np.dtype
    size: int  # in elements


@dataclass(frozen=True)
class View:
    """A tensor: a window on a storage, with its offset and strides in elements."""

    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass
class _EarlyParameter:
    """Before PyTorch 0.4, a parameter was made empty and then given its tensor."""

    view: View | None = None


def _view(storage: Storage, offset: Any, shape: Any, strides: Any) -> View:
    if is_count(offset) and is_shape(shape) and isinstance(strides, tuple) and len(strides) == len(shape):
        return View(storage, offset, tuple(shape), strides)
    raise ValueError("a tensor is described wrongly")


def _global(module: Any, name: Any) -> _Global:
    if not (isinstance(module, str) and isinstance(name, str)):
        raise ValueError("a name is not text")
    if f"{module}.{name}" not in _ALLOWED:
        raise ForbiddenGlobal(f"{module}.{name}"[:200])
    return _Global(f"{module}.{name}")


def _call(function: Any, arguments: Any) -> Any:
    """What the call stands for."""
    match function, arguments:
        case _Global("collections.OrderedDict"), ():
            return {}
        case _Global("collections.OrderedDict"), (list(pairs),):  # as Python 2 wrote it; LPIPS's vgg.pth is such a file
            if all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
                items: dict[Any, Any] = {}
                _set_items(items, [part for pair in pairs for part in pair])
                return items
        case _Global(name), (list(members),) if name in _SETS:
            return members
        case _Global("torch.Size"), (sizes,) if is_shape(sizes):
            return tuple(sizes)
        case _Global("torch._utils._rebuild_tensor_v2"), (Storage() as storage, offset, shape, strides, _, _, *flags):
            if any(flags):
                raise ValueError("a tensor is a negated or conjugated view")
            return _view(storage, offset, shape, strides)
        case _Global("torch._utils._rebuild_tensor"), (Storage() as storage, offset, shape, strides):
            return _view(storage, offset, shape, strides)  # before PyTorch 0.4; torchvision's VGG-16 is such a file
        case _Global("torch.nn.parameter.Parameter"), ():
            return _EarlyParameter()
        case _Global(name), (View() as view, _, _, *_) if name.startswith("torch._utils._rebuild_parameter"):
            return view
    raise ValueError("a call has invalid arguments")


def _with_state(target: Any, state: Any) -> Any:
    match target, state:
        case dict(), _:  # a state dict's `_metadata` attribute, which holds only module versions
            return target
        case _EarlyParameter(), (View() as view, _, _, _, _):
            target.view = view  # for a second name of the same parameter
            return view
    raise ValueError("attributes are set on something other than a dict or a parameter")


def _set_items(target: Any, items: list[Any]) -> None:
    if not isinstance(target, dict):
        raise ValueError("items are set on something other than a dict")
    for key, value in zip(items[::2], items[1::2], strict=True):
        if not (key is None or isinstance(key, str | bytes | float) or (isinstance(key, int) and abs(key) < 2**63)):
            raise ValueError("a key is neither text nor a number")
        target[key] = value


class Unpickler:
    """Reads one pickle after another. Raises ValueError on damage, and ForbiddenGlobal."""

    def __init__(self, data: bytes) -> None:
        self.stream = io.BytesIO(data)
        self.storages: dict[str, Storage] = {}
        self._stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def load(self) -> Any:
        """The next object in the stream."""
        self._stack, self._below_marks, self._memo = [], [], {}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # about escapes in damaged text
                for count, (operation, argument, _) in enumerate(pickletools.genops(self.stream)):
                    if count > _MAX_OPERATIONS:
                        raise ValueError("it is far longer than any state dict")
                    self._apply(operation.name, argument)
            (result,) = self._stack
        except LookupError as error:
            raise ValueError("it refers to an object that it does not hold") from error
        return result

    def _apply(self, operation: str, argument: Any) -> None:
        stack = self._stack
        match operation:
            case "BINPUT" | "LONG_BINPUT":
                self._memo[argument] = stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                item = self._memo[argument]
                stack.append(item.view if isinstance(item, _EarlyParameter) else item)
            case _ if operation in _LITERALS:
                stack.append(argument)
            case _ if operation in _CONSTANTS:
                stack.append(_CONSTANTS[operation])
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "MARK":
                self._below_marks.append(stack)
                self._stack = []
            case "TUPLE":
                items = self._pop_to_mark()
                self._stack.append(tuple(items))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop(int(operation[-1]))))
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if operation == "SETITEM" else self._pop_to_mark()
                _set_items(self._stack[-1], items)
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1) if operation == "APPEND" else self._pop_to_mark()
                if not isinstance(self._stack[-1], list):
                    raise ValueError("items are appended to something other than a list")
                self._stack[-1].extend(items)
            case "GLOBAL" | "INST":
                module, _, name = argument.partition(" ")
                stack.append(_global(module, name))
                if operation == "INST":
                    raise ValueError("it builds an instance")
            case "STACK_GLOBAL":
                stack.append(_global(*self._pop(2)))
            case "REDUCE" | "NEWOBJ":
                stack.append(_call(*self._pop(2)))
            case "BINPERSID":
                stack.append(self._storage(stack.pop()))
            case "BUILD":
                stack.append(_with_state(*self._pop(2)))
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"it uses the operation {operation}, which torch.save does not write for tensors")

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        items, self._stack = self._stack, self._below_marks.pop()
        return items

    def _storage(self, identifier: Any) -> Storage:
        match identifier:
            # The older format adds a sixth entry, which has been None since PyTorch 0.4.
            case ("storage", _Global(kind), str(key), _, size) | ("storage", _Global(kind), str(key), _, size, None):
                if kind in STORAGE_DTYPES and is_count(size):
                    storage = Storage(key, STORAGE_DTYPES[kind], size)
                    if self.storages.setdefault(key, storage) == storage:
                        return storage
        raise ValueError("a storage is described wrongly")
