"""Wan 2.1 and 2.2, for text and image to video."""

from mindone_opensora.data.costs import FULL_ATTENTION
from mindone_opensora.families import Family
from mindone_opensora.families.wan.benchmarks import BENCHMARKS
from mindone_opensora.families.wan.formats import ClipFormat, TransformerFormat, Umt5Format, VaeFormat
from mindone_opensora.families.wan.options import WanTrainConfig

FORMATS = [TransformerFormat(), VaeFormat(), Umt5Format(), ClipFormat()]
FAMILY = Family(WanTrainConfig, FORMATS, FULL_ATTENTION, f"{__name__}.model:Wan.for_training", BENCHMARKS)
