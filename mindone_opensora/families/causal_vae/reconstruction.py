"""The CausalVAE for `reconstruct`, on whole clips or in tiles."""

from dataclasses import dataclass

import numpy as np

from mindone_opensora.backend import kernels
from mindone_opensora.backend.graph import Field, Graph, Method, to_array
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.autoencoders import TilingConfig
from mindone_opensora.config.tools import ReconstructionConfig
from mindone_opensora.encoders.tiles import by_squares
from mindone_opensora.families.causal_vae.vae import PRESETS, CausalVAE, CausalVAEConfig
from mindone_opensora.media.transforms import normalise
from mindone_opensora.media.write import to_pixels
from mindone_opensora.modeling.autoencoder import RoundTrip, Vae


@dataclass(frozen=True)
class Tiling:
    """The side and the length of a tile, in pixels and in latents. Names and defaults are upstream's."""

    tile_sample_min_size: int = 256
    tile_latent_min_size: int = 32
    tile_sample_min_size_t: int = 33
    tile_latent_min_size_t: int = 16
    tile_overlap_factor: float = 0.125


def time_chunks(frames: int, length: int) -> list[tuple[int, int]]:
    """Neighbours share one frame."""
    return [(start, min(start + length, frames)) for start in range(0, max(frames - 1, 1), length - 1)]


def _converted(graph: Graph, x: np.ndarray, tiling: Tiling | None, encodes: bool) -> np.ndarray:
    def whole(part: np.ndarray) -> np.ndarray:
        return to_array(graph({"x": part}))

    if tiling is None:
        return whole(x)
    pixels, latents = tiling.tile_sample_min_size, tiling.tile_latent_min_size
    side, side_out = (pixels, latents) if encodes else (latents, pixels)
    length = tiling.tile_sample_min_size_t if encodes else tiling.tile_latent_min_size_t
    if x.shape[2] <= length and max(x.shape[3:]) <= side:
        return whole(x)
    parts = [
        by_squares(whole, x[:, :, start:stop], side, side_out, tiling.tile_overlap_factor)[:, :, 1 if start else 0 :]
        for start, stop in time_chunks(x.shape[2], length)
    ]
    return np.concatenate(parts, 2)


class CausalCodec:
    """Videos and latents are [B, C, T, H, W]. One graph for each direction serves every size."""

    def __init__(self, vae: CausalVAE) -> None:
        self.config = vae.config
        video = Field("x", "float32", ("B", 3, "T", "H", "W"))
        latents = Field("x", "float32", ("B", self.config.latent_channels, "T", "H", "W"))
        self._encode = Graph(Method(vae, "encode"), [video], title="the VAE's encoder")
        self._decode = Graph(Method(vae, "decode"), [latents], title="the VAE's decoder")

    def encode(self, video: np.ndarray, tiling: Tiling | None = None) -> np.ndarray:
        """The mean and the unclamped log-variance, joined on axis 1."""
        return _converted(self._encode, video, tiling, encodes=True)

    def decode(self, latents: np.ndarray, tiling: Tiling | None = None) -> np.ndarray:
        return _converted(self._decode, latents, tiling, encodes=False)

    def round_trip(self, video: np.ndarray, tiling: Tiling | None = None) -> np.ndarray:
        """Through the posterior's mean. The last frame is repeated up to a length that the decoder can give."""
        frames = video.shape[2]
        padded = video[:, :, np.minimum(np.arange(self.config.whole_length(frames)), frames - 1)]
        return self.decode(self.encode(padded, tiling)[:, : self.config.latent_channels], tiling)[:, :, :frames]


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
