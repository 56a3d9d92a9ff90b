"""A diffusion family that is as small as one can be. An entry point registers it, so it edits no shared file."""

from mindone_opensora.config.diffusion import StandardDiffusionConfig
from mindone_opensora.data.costs import FULL_ATTENTION
from mindone_opensora.families import Family
from mindone_opensora.weights.formats import Format


class ToyOptions(StandardDiffusionConfig):
    """The shared options are all that it needs."""


class ToyFormat(Format):
    name, network, runner = "Toy", f"{__name__}.model:ToyNetwork", f"{__name__}.model:Toy"
    released = {"depth": 2, "heads": 3, "latent_channels": 4, "caption_channels": 64, "model_max_length": 8}  # noqa: RUF012

    def recognises(self, names):
        return "toy_blocks.0.qkv.weight" in names


FAMILY = Family(ToyOptions, [ToyFormat()], FULL_ATTENTION, f"{__name__}.model:Toy.for_training")
