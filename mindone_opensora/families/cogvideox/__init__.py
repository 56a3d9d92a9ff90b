"""CogVideoX 1.0 and 1.5, for text and image to video."""

from mindone_opensora.data.costs import FULL_ATTENTION
from mindone_opensora.families import Family
from mindone_opensora.families.cogvideox.formats import TransformerFormat, VaeFormat
from mindone_opensora.families.cogvideox.options import CogVideoXTrainConfig

FAMILY = Family(
    CogVideoXTrainConfig, [TransformerFormat(), VaeFormat()], FULL_ATTENTION, f"{__name__}.model:CogVideoX.for_training"
)
