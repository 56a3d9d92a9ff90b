"""What a run minimises, with which networks and optimizers. A config names one in `objective`."""

from typing import NamedTuple

from mindone_opensora.config.distillation import DistillationOptions
from mindone_opensora.config.section import Section


class ObjectiveKind(NamedTuple):
    opener: str  # module:function, of the config and of the checkpoint that is resumed
    options: type[Section] | None = None  # which a config gets as a section with the objective's name
    training_set: str | None = None  # module:function, of the config, if it learns from prompts and not from clips


DENOISING = ObjectiveKind(f"{__name__}.expert_pair:open_denoising")
RECONSTRUCTION = ObjectiveKind(f"{__name__}.autoencoder:open_reconstruction")
DISTILLATION = ObjectiveKind(
    f"{__name__}.phased_distillation:open_distillation",
    DistillationOptions,
    "mindone_opensora.training.prompt_sets:open_prompt_set",
)
BUILT_IN = {name: f"{__name__}:{name.upper()}" for name in ("denoising", "reconstruction", "distillation")}
