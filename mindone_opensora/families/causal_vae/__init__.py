"""Open-Sora-Plan's CausalVAE."""

from mindone_opensora.data.costs import PIXELS
from mindone_opensora.families.causal_vae.formats import CausalVaeFormat
from mindone_opensora.families.causal_vae.options import CausalVaeConfig
from mindone_opensora.families.registry import Family

FAMILY = Family(CausalVaeConfig, [CausalVaeFormat()], PIXELS, f"{__name__}.objective:CausalVaeRecipe")
