"""Any of the three kinds of VAE as a function from a clip to its reconstruction."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mindone_opensora.backend import kernels
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.autoencoders import TilingConfig
from mindone_opensora.config.tools import ReconstructConfig
from mindone_opensora.families.causal_vae.formats import CAUSAL_VAE
from mindone_opensora.families.causal_vae.tiling import CausalCodec, Tiling
from mindone_opensora.families.causal_vae.vae import CausalVAEConfig
from mindone_opensora.families.opensora.codec import draw_latents
from mindone_opensora.families.opensora.options import RANDOM_PREFIX
from mindone_opensora.media.transforms import normalise
from mindone_opensora.media.write import to_pixels
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.encoders import VideoEncoder
from mindone_opensora.weights.identify import kind_of
from mindone_opensora.weights.sources import open_weights
from mindone_opensora.weights.store import Weights


class RoundTrip(NamedTuple):
    source: str
    downscale: int
    # uint8 [T, H, W, 3] to as many frames. It takes the posteriors' means, so that a score can be repeated.
    restore: Callable[[np.ndarray], np.ndarray]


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


def _causal(config: ReconstructConfig, weights: Weights) -> RoundTrip:
    if not config.reconstruction.use_temporal_vae:
        raise UserError(
            f"{weights.origin} is a CausalVAE, which has no per-frame half.", "Leave use_temporal_vae True."
        )
    architecture = loading.architecture_of(weights)
    tiling = _tiling(config.tiling, architecture)
    kernel_set = kernels.select("VAE", config.vae.vae_dtype, config.runtime.enable_flash_attention)
    bounds = kernels.Bounds(architecture.whole_length(config.reconstruction.num_frames))
    codec = CausalCodec(loading.load_into(loading.build_network(architecture, kernel_set.within(bounds)), weights))

    def restore(pixels: np.ndarray) -> np.ndarray:
        height, width = (side - side % architecture.downscale for side in pixels.shape[1:3])
        return to_pixels(codec.round_trip(normalise(pixels[None, :, :height, :width]), tiling)[0])

    return RoundTrip(weights.origin, architecture.downscale, restore)


def open_round_trip(config: ReconstructConfig) -> RoundTrip:
    source, weights = config.vae.vae_checkpoint, None
    if not source.startswith(RANDOM_PREFIX):
        weights = open_weights(source, ema=config.reconstruction.use_ema)
        loading.say_which_weights(weights)
    kind = kind_of(weights, {}) if weights else None
    if weights and kind == CAUSAL_VAE:
        return _causal(config, weights)
    vae = VideoEncoder(config.vae, config.runtime.enable_flash_attention, kind)
    if weights:
        vae.weights = weights
    if config.tiling.enable_tiling:
        raise UserError(f"enable_tiling is for a CausalVAE, and {vae.source} is none.", "Leave it False.")
    temporal = config.reconstruction.use_temporal_vae
    if temporal and not vae.is_temporal:
        raise UserError(f"{vae.source} is a per-frame VAE.", "Pass --use_temporal_vae False.")

    def restore(pixels: np.ndarray) -> np.ndarray:
        if temporal:
            return to_pixels(vae.codec.decode(vae.codec.encode(pixels[None]), len(pixels))[0])
        return to_pixels(vae.codec.decode_frames(draw_latents(vae.codec.frame_moments(pixels[None]), None))[0])

    return RoundTrip(vae.source, vae.space.vae_2d.downscale, restore)
