"""Wan 2.1 and 2.2, for text and image to video, and VACE."""

from mindone_opensora.data.costs import FULL_ATTENTION
from mindone_opensora.families import Family
from mindone_opensora.families.wan.benchmarks import BENCHMARKS
from mindone_opensora.families.wan.formats import ClipFormat, TransformerFormat, Umt5Format, VaceFormat, VaeFormat
from mindone_opensora.families.wan.options import WanTrainConfig

FORMATS = [VaceFormat(), TransformerFormat(), VaeFormat(), Umt5Format(), ClipFormat()]
FAMILY = Family(WanTrainConfig, FORMATS, FULL_ATTENTION, f"{__name__}.opening:open_model", BENCHMARKS)
