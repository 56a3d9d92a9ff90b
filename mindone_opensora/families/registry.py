"""Names every model family. Each is imported when it is first asked for, and none imports MindSpore until it is opened.

A family that lives outside the package announces itself by an entry point in the group `mindone_opensora.families`.
"""

import pkgutil
from collections.abc import Sequence
from functools import cache
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from mindone_opensora.config.schema import TrainConfig
    from mindone_opensora.data.costs import CostModel
    from mindone_opensora.weights.formats import Format

BUILT_IN = {
    "opensora-v1-2": "mindone_opensora.families.opensora:V1_2",
    "opensora-v1-1": "mindone_opensora.families.opensora:V1_1",
    "cogvideox": "mindone_opensora.families.cogvideox:FAMILY",
    "wan": "mindone_opensora.families.wan:FAMILY",
    "opensora-vae": "mindone_opensora.families.opensora:VAE",
    "causalvae": "mindone_opensora.families.causal_vae:FAMILY",
}
# What the commands take when nothing else is named.
DEFAULT_FAMILY = "opensora-v1-2"
DEFAULT_WEIGHTS = "hpcai-tech/OpenSora-STDiT-v3"
DEFAULT_VAE, DEFAULT_VAE_CLASS = "hpcai-tech/OpenSora-VAE-v1.2", "VideoAutoencoderPipeline"


class Family(NamedTuple):
    options: "type[TrainConfig]"
    formats: "Sequence[Format]"
    cost: "CostModel"
    opener: str  # module:function, of one of the types in commands/recipes.py


@cache
def _homes() -> dict[str, str]:
    return {entry.name: entry.value for entry in entry_points(group="mindone_opensora.families")} | BUILT_IN


def names() -> list[str]:
    return list(dict.fromkeys([*BUILT_IN, *_homes()]))


def family(name: str) -> Family:
    found: Family = pkgutil.resolve_name(BUILT_IN.get(name) or _homes()[name])
    return found


def families() -> list[Family]:
    return [family(name) for name in names()]
