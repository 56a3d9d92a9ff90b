"""Open-Sora 1.1: STDiT2 trained by IDDPM on the latents of the per-frame VAE."""

import numpy as np

from mindone_opensora.data.windows import Shape
from mindone_opensora.families.opensora import iddpm, stdit2
from mindone_opensora.families.opensora.options import DenoisingConfig, OpenSoraV11Config
from mindone_opensora.sampling.sampler import Request
from mindone_opensora.training.diffusion_recipe import STDiTRecipe
from mindone_opensora.weights.released import SPATIAL_VAE, STDIT2

GUIDED_CHANNELS = 3  # of the four; the released settings leave the last unguided


class OpenSoraV11Recipe(STDiTRecipe):
    config: OpenSoraV11Config
    kind, vae_kind, presets = STDIT2, SPATIAL_VAE, stdit2.PRESETS
    loss_class = iddpm.VarianceLoss
    temporal_names = r"blocks\.\d+\.attn_temp\."

    @property
    def denoising(self) -> DenoisingConfig:
        return self.config.diffusion

    def draw_times(self, rng: np.random.Generator, count: int, bucket: Shape) -> np.ndarray:
        return rng.integers(0, iddpm.TRAINING_STEPS, count)

    def time_at(self, share: float, bucket: Shape) -> float:
        return int(iddpm.TRAINING_STEPS * share)

    def preview_request(self, request: Request) -> Request:
        return request._replace(sampler="ddpm", guided_channels=GUIDED_CHANNELS)
