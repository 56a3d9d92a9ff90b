"""Train and run open video-diffusion models on Ascend NPUs. Only the names in `__all__` are public."""

from importlib import import_module
from typing import Any

from mindone_opensora import families
from mindone_opensora.base import registry
from mindone_opensora.training import objectives

__version__ = "0.1.0"

# Imported on first use, so that `--help` and the loader processes never load MindSpore.
_HOMES = {
    "Pipeline": "api",
    "UserError": "base.errors",
    "load_model": "modeling.loading",
    "read_clip": "media.video",
    "save_video": "media.frames",
}
__all__ = list(_HOMES)

registry.FAMILIES.built_in |= families.BUILT_IN
registry.OBJECTIVES.built_in |= objectives.BUILT_IN
registry.DEFAULTS |= families.DEFAULTS


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
