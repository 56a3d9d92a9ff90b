"""Open-Sora 1.2 and 1.1, and the training of 1.2's VAE."""

from mindone_opensora.data import costs
from mindone_opensora.families import Family
from mindone_opensora.families.opensora import formats, options

V1_2 = Family(
    options.OpenSoraConfig,
    [formats.STDiT3Format()],
    costs.DIVIDED_ATTENTION,
    f"{__name__}.v1_2:OpenSoraV12.for_training",
)
V1_1 = Family(
    options.OpenSoraV11Config,
    [formats.STDiT2Format()],
    costs.DIVIDED_ATTENTION_ON_ALL_FRAMES,
    f"{__name__}.v1_1:OpenSoraV11.for_training",
)
VAE = Family(
    options.AutoencoderConfig, [formats.VaeFormat()], costs.PIXELS, f"{__name__}.vae_objective:OpenSoraReconstruction"
)
