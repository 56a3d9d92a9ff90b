"""Open-Sora-Plan's CausalVAE."""

from mindone_opensora.data.costs import PIXELS
from mindone_opensora.families import Family
from mindone_opensora.families.causal_vae.formats import CausalVaeFormat
from mindone_opensora.families.causal_vae.options import CausalVaeConfig

FAMILY = Family(CausalVaeConfig, [CausalVaeFormat()], PIXELS, f"{__name__}.objective:CausalVaeReconstruction")
