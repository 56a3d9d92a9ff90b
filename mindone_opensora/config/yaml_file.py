"""Reads YAML as plain data, with the scalars of YAML 1.2: `1e-15` is a number, and `9:16` and `010` are text."""

import codecs
import re
from pathlib import Path
from typing import Any

import yaml

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import read_config_bytes

MAX_BYTES = 1 << 20
MAX_DEPTH = 20
MAX_VALUES = 100_000  # with aliases expanded
_SCALARS = {
    "null": r"~|null|Null|NULL|None|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]{0,30})",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, list[Any]] = {}  # noqa: RUF012
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(None, None, f"it nests deeper than {MAX_DEPTH} levels", self.get_mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


for _kind, _pattern in _SCALARS.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_kind}", re.compile(f"(?:{_pattern})$"), None)


def _check(root: yaml.Node) -> None:
    """Refuse a key given twice, and aliases that multiply or contain themselves."""
    waiting = [root]
    for _ in range(MAX_VALUES):
        if not waiting:
            return
        node = waiting.pop()
        if isinstance(node, yaml.SequenceNode):
            waiting += node.value
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise yaml.MarkedYAMLError(None, None, "a key must be a single value", key.start_mark)
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"the key '{key.value}' is given twice", key.start_mark)
                seen.add(key.value)
                waiting.append(value)
        if len(waiting) > MAX_VALUES:
            break
    raise yaml.MarkedYAMLError(None, None, f"it holds more than {MAX_VALUES} values", root.start_mark)


def parse_yaml(text: str, origin: str) -> Any:
    try:
        loader = _Loader(text)
        if (root := loader.get_single_node()) is None:
            return None
        _check(root)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        remedy = "Indent with spaces, not tabs." if "\\t" in str(error.problem) else "Correct it there."
        raise UserError(f"{origin}{line}: {error.problem}.", remedy) from error
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:
        raise UserError(
            f"{origin} is not valid YAML: {str(error).splitlines()[0]}.", "Save it as plain text."
        ) from error


def read_yaml(path: Path) -> dict[str, Any]:
    data = read_config_bytes(path, MAX_BYTES)
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise UserError(f"{path}, line {line}: the text is not UTF-8.", "Save the file as UTF-8.") from error
    settings = parse_yaml(text, str(path))
    if not isinstance(settings, dict):
        raise UserError(f"{path} holds no settings.", "Write them as `name: value` lines.")
    return settings
