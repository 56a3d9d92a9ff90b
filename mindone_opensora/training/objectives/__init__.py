"""What a run minimises, with which networks and optimizers. A config names one in `objective`."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from mindone_opensora.config.section import Section


class ObjectiveKind(NamedTuple):
    opener: str  # module:function, of the config and of the checkpoint that is resumed
    options: "type[Section] | None" = None  # which a config gets as a section with the objective's name


DENOISING = ObjectiveKind(f"{__name__}.expert_pair:open_denoising")
RECONSTRUCTION = ObjectiveKind(f"{__name__}.autoencoder:open_reconstruction")
BUILT_IN = {"denoising": f"{__name__}:DENOISING", "reconstruction": f"{__name__}:RECONSTRUCTION"}
