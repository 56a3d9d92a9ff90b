"""Finds families and objectives by name, so that no package has to import one.

The package hands over its own when it is imported. Another package announces its own by entry points. Each is imported
when it is first asked for, and none imports MindSpore until it is opened.
"""

import pkgutil
from functools import cached_property
from importlib.metadata import entry_points
from typing import Any


class Registry:
    def __init__(self, group: str) -> None:
        self.group = group  # of the entry points
        self.built_in: dict[str, str] = {}  # module:attribute, by name

    @cached_property
    def _announced(self) -> dict[str, str]:
        return {entry.name: entry.value for entry in entry_points(group=self.group)}

    def names(self) -> list[str]:
        return list(self.built_in | self._announced)

    def __getitem__(self, name: str) -> Any:
        return pkgutil.resolve_name(self.built_in.get(name) or self._announced[name])

    def values(self) -> list[Any]:
        return [self[name] for name in self.names()]


FAMILIES = Registry("mindone_opensora.families")
OBJECTIVES = Registry("mindone_opensora.objectives")
DEFAULTS: dict[str, str] = {}  # what the commands take when nothing else is named
