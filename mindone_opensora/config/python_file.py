"""Upstream's Python configs, read by parsing. Nothing in them is run."""

import ast
import math
import operator
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mindone_opensora.base.errors import UserError, suggest
from mindone_opensora.base.files import read_config_bytes

MAX_BYTES = 1 << 16  # upstream's configs have about 3 kB
MAX_DEPTH = 32
MAX_ITEMS = 200_000  # values and characters made in all, copies included
MAX_MAGNITUDE_BITS = 128

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_SCALAR = str | int | float | None
_SEQUENCE = str | list | tuple
_ALLOWED = "A config may only assign literals, dict(...), earlier names and simple arithmetic to names."


def read_python_config(path: str | Path) -> dict[str, Any]:
    """The names that the file assigns, with the values that Python would give them. No two values share a part."""
    path = Path(path)
    reader = _Reader(path)
    for statement in _parse(path).body:
        reader.assign(statement)
    return reader.names


def _parse(path: Path) -> ast.Module:
    source = read_config_bytes(path, MAX_BYTES)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about odd escapes and literals, which Python accepts
            return ast.parse(source, path.name)
    except SyntaxError as error:
        where = f"{path}, line {error.lineno}" if error.lineno else path
        raise UserError(f"{where}: not valid Python ({error.msg}).", "Correct the file.") from error
    except (ValueError, RecursionError, MemoryError) as error:  # the parser reports deep nesting as MemoryError
        raise UserError(f"{path} is not text, or is nested too deeply.", "Check that it is a config.") from error


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.names: dict[str, Any] = {}
        self._items_left = MAX_ITEMS

    def assign(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Expr(ast.Constant(str())) | ast.Pass():
                pass
            case ast.Assign(targets, value):
                self._bind(targets, value)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._bind([target], value)
            case _:
                raise self._error(statement, "this statement is not an assignment")

    def _bind(self, targets: list[ast.expr], expression: ast.expr) -> None:
        value = self._evaluate(expression, 0)
        for target in targets:
            if not isinstance(target, ast.Name) or target.id == "dict":
                raise self._error(target, "this cannot be assigned to")
            if target.id == "_base_":
                raise self._error(target, "_base_ is not supported", "Copy the base config's settings into this file.")
            self.names[target.id] = self._copy(value, target, 0)

    def _error(self, node: ast.stmt | ast.expr, problem: str, remedy: str = _ALLOWED) -> UserError:
        return UserError(f"{self.path}, line {node.lineno}: {problem}.", remedy)

    def _spend(self, items: int, depth: int, node: ast.expr) -> None:
        self._items_left -= items
        if self._items_left < 0:
            raise self._error(node, f"the config grows beyond {MAX_ITEMS} values", "Make it smaller.")
        if depth > MAX_DEPTH:
            raise self._error(node, f"this is nested more than {MAX_DEPTH} deep", "Make it simpler.")

    def _copy(self, value: Any, node: ast.expr, depth: int) -> Any:
        """Every use of a value pays for its size, so doubling through names soon runs out."""
        self._spend(1 + len(value) if isinstance(value, str) else 1, depth, node)
        if isinstance(value, dict):
            return {self._copy(k, node, depth + 1): self._copy(v, node, depth + 1) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self._copy(item, node, depth + 1) for item in value)
        return value

    def _evaluate(self, node: ast.expr, depth: int) -> Any:
        self._spend(1, depth, node)
        depth += 1
        match node:
            case ast.Constant(value) if isinstance(value, _SCALAR):
                return self._bounded(value, node)
            case ast.Name(name):
                if name not in self.names:
                    raise self._error(node, f"'{name}' is not assigned above", suggest(name, self.names) or _ALLOWED)
                return self._copy(self.names[name], node, 0)
            case ast.List(items):
                return [self._evaluate(item, depth) for item in items]
            case ast.Tuple(items):
                return tuple(self._evaluate(item, depth) for item in items)
            case ast.Dict(keys, values):
                return self._dict(list(zip(keys, values, strict=True)), depth)
            case ast.Call(ast.Name("dict"), [] | [_] as bases, keywords):
                names = [keyword.arg for keyword in keywords if keyword.arg]
                if repeated := next((name for index, name in enumerate(names) if name in names[:index]), None):
                    raise self._error(node, f"dict(...) is given '{repeated}' twice", "Remove one of them.")
                return self._dict([(None, base) for base in bases] + [(k.arg, k.value) for k in keywords], depth)
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                number = self._evaluate(operand, depth)
                if not isinstance(number, int | float):
                    raise self._error(node, "only a number can have a sign")
                return -number if isinstance(sign, ast.USub) else +number
            case ast.BinOp(left, operation, right) if type(operation) in _ARITHMETIC:
                return self._calculate(node, self._evaluate(left, depth), self._evaluate(right, depth))
            case ast.Subscript(container, index):
                return self._look_up(node, self._evaluate(container, depth), self._evaluate(index, depth))
            case ast.Call():
                raise self._error(node, "nothing but dict(...) can be called, since the file is not run")
        raise self._error(node, f"this kind of expression ({type(node).__name__}) is not supported")

    def _dict(self, entries: list[tuple[ast.expr | str | None, ast.expr]], depth: int) -> dict[Any, Any]:
        """An entry without a key is unpacked, as after `**`."""
        result = {}
        for key, node in entries:
            value = self._evaluate(node, depth)
            if key is None:
                if not isinstance(value, dict):
                    raise self._error(node, "only a dict can be unpacked")
                result.update(value)
                continue
            name = key if isinstance(key, str) else self._evaluate(key, depth)
            if not isinstance(name, _SCALAR):
                raise self._error(node, "a key must be text or a number")
            result[name] = value
        return result

    def _look_up(self, node: ast.expr, container: Any, index: Any) -> Any:
        try:
            return container[index]
        except (LookupError, TypeError) as error:
            raise self._error(node, "there is no such item", "Correct the index or key.") from error

    def _calculate(self, node: ast.BinOp, left: Any, right: Any) -> Any:
        operation = type(node.op)
        if isinstance(left, int | float) and isinstance(right, int | float):
            if operation is ast.Pow and abs(left) > 1 and right * math.log2(abs(left)) > MAX_MAGNITUDE_BITS:
                raise self._error(node, "this number is too large", "Make it smaller.")
            try:
                return self._bounded(_ARITHMETIC[operation](left, right), node)
            except ArithmeticError as error:
                raise self._error(node, "this divides by zero or overflows", "Correct the arithmetic.") from error
        if operation is ast.Add and isinstance(left, _SEQUENCE) and type(left) is type(right):
            return operator.add(left, right)
        sequence, times = (right, left) if isinstance(left, int) else (left, right)
        if operation is ast.Mult and isinstance(sequence, _SEQUENCE) and isinstance(times, int):
            self._spend(max(times, 0) * max(len(sequence), 1), 0, node)
            return self._copy(sequence * max(times, 0), node, 0)
        raise self._error(node, f"this operator does not combine {type(left).__name__} and {type(right).__name__}")

    def _bounded(self, value: Any, node: ast.expr) -> Any:
        if isinstance(value, complex):
            raise self._error(node, "the result is not a real number", "Correct the arithmetic.")
        if isinstance(value, int | float) and not abs(value) <= 2**MAX_MAGNITUDE_BITS:
            raise self._error(node, "this number is too large", "Make it smaller.")
        return value
