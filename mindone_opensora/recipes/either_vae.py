"""For jobs that take Open-Sora 1.2's VAE or a per-frame VAE by itself."""

from mindone_opensora.config.families import VaeConfig
from mindone_opensora.models.vae.codec import FrameCodec
from mindone_opensora.models.vae.spatial import SpatialConfig
from mindone_opensora.recipes.encoders import VideoEncoder


class EitherVae(VideoEncoder):
    def __init__(self, config: VaeConfig, fused_attention: bool | None = None) -> None:
        super().__init__(config, fused_attention, kind=None)

    @property
    def spatial(self) -> SpatialConfig:
        return self.space.vae_2d

    @property
    def frames(self) -> FrameCodec:
        return self.codec
