"""Open-Sora 1.2: STDiT3 trained by rectified flow on the latents of the temporal VAE."""

from typing import Any

import numpy as np

from mindone_opensora.data.windows import Shape
from mindone_opensora.families.opensora import rflow, stdit3
from mindone_opensora.families.opensora.options import FlowConfig, OpenSoraConfig
from mindone_opensora.sampling.sampler import Request
from mindone_opensora.training.diffusion_recipe import STDiTRecipe
from mindone_opensora.weights.released import PIPELINE, STDIT3


class OpenSoraRecipe(STDiTRecipe):
    config: OpenSoraConfig
    kind, vae_kind, presets = STDIT3, PIPELINE, stdit3.PRESETS
    loss_class = rflow.FlowLoss
    temporal_names = r"temporal_blocks\."

    @property
    def denoising(self) -> FlowConfig:
        return self.config.flow

    def _shifted(self, times: np.ndarray, bucket: Shape) -> np.ndarray:
        return rflow.shift_times(times, rflow.shift_ratio(*bucket) if self.denoising.use_timestep_transform else 1.0)

    def draw_times(self, rng: np.random.Generator, count: int, bucket: Shape) -> np.ndarray:
        flow = self.denoising
        return self._shifted(rflow.draw_times(rng, count, flow.sample_method, flow.logit_loc, flow.logit_scale), bucket)

    def time_at(self, share: float, bucket: Shape) -> float:
        return float(self._shifted(np.array(rflow.END_TIME * share), bucket))

    def preview_request(self, request: Request) -> Request:
        return request._replace(shift_times=self.denoising.use_timestep_transform)

    def record(self) -> dict[str, Any]:
        return super().record() | {"use_timestep_transform": self.denoising.use_timestep_transform}
