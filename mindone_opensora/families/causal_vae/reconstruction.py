"""The CausalVAE for `reconstruct`."""

import numpy as np

from mindone_opensora.backend import kernels
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.autoencoders import TilingConfig
from mindone_opensora.config.tools import ReconstructionConfig
from mindone_opensora.families.causal_vae.tiling import CausalCodec, Tiling
from mindone_opensora.families.causal_vae.vae import PRESETS, CausalVAEConfig
from mindone_opensora.media.transforms import normalise
from mindone_opensora.media.write import to_pixels
from mindone_opensora.modeling.autoencoder import RoundTrip, Vae


def _tiling(config: TilingConfig, vae: CausalVAEConfig) -> Tiling | None:
    """Tiles join up only if they begin and end at whole latents."""
    if not config.enable_tiling:
        return None
    size, frames, overlap = config.tile_size, config.tile_frames, config.tile_overlap_factor
    if size % vae.downscale or size * overlap % vae.downscale:
        raise UserError(
            f"tile_size {size} and its overlap of {size * overlap:g} must be multiples of {vae.downscale}.",
            "Change tile_size or tile_overlap_factor.",
        )
    if vae.whole_length(frames) != frames:
        raise UserError(f"tile_frames must be {vae.time_downscale}k + 1.", f"Use {vae.whole_length(frames)}.")
    latent_frames, latent_size, _ = vae.latent_size(frames, size, size)
    return Tiling(size, latent_size, frames, latent_frames, overlap)


class CausalReconstructor(Vae):
    architecture: CausalVAEConfig
    config_class, presets = CausalVAEConfig, PRESETS

    @property
    def downscale(self) -> int:
        return self.architecture.downscale

    def round_trip(self, settings: ReconstructionConfig, tiling: TilingConfig) -> RoundTrip:
        if not settings.use_temporal_vae:
            raise UserError(
                f"{self.source} is a CausalVAE, which has no per-frame half.", "Leave use_temporal_vae True."
            )
        tiles = _tiling(tiling, self.architecture)
        bounds = kernels.Bounds(self.architecture.whole_length(settings.num_frames))
        codec = CausalCodec(self.load(kernels.select(self.title, self.precision, self.fused_attention).within(bounds)))

        def restore(pixels: np.ndarray) -> np.ndarray:
            height, width = (side - side % self.downscale for side in pixels.shape[1:3])
            return to_pixels(codec.round_trip(normalise(pixels[None, :, :height, :width]), tiles)[0])

        return restore
