"""Runs Wan's VAE on whole clips."""

from functools import cached_property, partial

import numpy as np

from mindone_opensora.backend import card, device, kernels
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.autoencoders import TilingConfig
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.encoders import VaeConfig
from mindone_opensora.config.tools import ReconstructionConfig
from mindone_opensora.encoders.tiles import Convert, Cuts, InChunks, by_tiles
from mindone_opensora.families.wan.releases import FRAME_STEP
from mindone_opensora.families.wan.vae import PRESETS, Crops, Half, WanVAE, WanVAEConfig
from mindone_opensora.media.write import to_pixels
from mindone_opensora.modeling.autoencoder import Autoencoder, RoundTrip
from mindone_opensora.parallel.exchange import ONE_RANK, Exchange

_TILE_SIZE = 256  # as in diffusers
_ENCODING_SET = 9.4  # activations of a chunk at the first level's width, fitted to the dry run
_DECODING_SET = 20  # likewise, but an upper bound
_STRIP_MARGINS = 128  # pixels, which stand for the margins at all levels


class WanCodec:
    """Videos and latents are [1, C, T, H, W]. Chunks change no value; tiles, as diffusers lays them, do."""

    def __init__(self, vae: WanVAE) -> None:
        self.patch, self.downscale = vae.config.patch, vae.config.downscale
        self._encoder = InChunks(Half(vae, encodes=True), lambda length: range(1, length, FRAME_STEP))
        self._vae, self._decoders = vae, dict[Crops, InChunks]()

    def _encode(self, video: np.ndarray) -> np.ndarray:
        _, colours, frames, height, width = video.shape
        side = self.patch
        patches = video.reshape(colours, frames, height // side, side, width // side, side).transpose(0, 5, 3, 1, 2, 4)
        return self._encoder(patches.reshape(1, -1, frames, height // side, width // side))

    def _decode(self, latents: np.ndarray, crops: Crops = ()) -> np.ndarray:
        if crops not in self._decoders:
            self._decoders[crops] = InChunks(Half(self._vae, False, crops), lambda length: range(1, length))
        patches, side = self._decoders[crops](latents), self.patch
        frames, rows, columns = patches.shape[2:]
        video = patches.reshape(-1, side, side, frames, rows, columns).transpose(0, 3, 4, 2, 5, 1)
        return video.reshape(1, -1, frames, rows * side, columns * side)

    def encode(self, video: np.ndarray, tile_size: int | None = None) -> np.ndarray:
        """Return the mean and the log-variance of uint8 pixels, or of floats in [-1, 1]."""
        return self._tiled(self._encode, video, tile_size, self.downscale, 1)

    def decode(self, latents: np.ndarray, tile_size: int | None = None, exchange: Exchange = ONE_RANK) -> np.ndarray:
        return self._tiled(self._decode, latents, tile_size, 1, self.downscale, exchange)

    def decode_columns(self, latents: np.ndarray, start: int, stop: int) -> np.ndarray:
        """Return the strip of the whole video's pixels that these columns of the latents stand for."""
        return self._decode(latents, self._vae.config.crops_for(start, stop, latents.shape[4]))

    def _tiled(
        self,
        run: Convert,
        clip: np.ndarray,
        tile_size: int | None,
        scale_in: int,
        scale_out: int,
        exchange: Exchange = ONE_RANK,
    ) -> np.ndarray:
        """The scales are the lines, going in and coming out, for each line of the latents."""
        side = max((tile_size or 0) // self.downscale, 2)
        if not tile_size or max(clip.shape[3:]) <= side * scale_in:
            return run(clip)
        stride = 3 * side // 4
        cuts = Cuts(side * scale_in, stride * scale_in, (side - stride) * scale_out, stride * scale_out)
        return by_tiles(run, clip, cuts, cuts, exchange)


class WanAutoencoder(Autoencoder):
    """Ranks share decoding, by tiles or by strips. `auto` encodes in fp32, and on a card decodes in bf16."""

    architecture: WanVAEConfig
    config_class, presets = WanVAEConfig, PRESETS

    def __init__(self, config: VaeConfig, fused_attention: bool | None = None) -> None:
        super().__init__(config, fused_attention)
        self._is_auto = self.precision == "auto"
        self.precision = "fp32" if self._is_auto else self.precision
        chosen = config.model_dump(exclude_unset=True)  # tiles are off unless they are asked for
        self.tile_size = chosen.get("vae_tile_size") or (_TILE_SIZE if chosen.get("enable_tiling") else None)
        self.settings = {"vae_tile_size": self.tile_size}

    @property
    def space(self) -> WanVAEConfig:
        return self.architecture

    @property
    def decoding_precision(self) -> str:
        return "bf16" if self._is_auto and device.current() == "Ascend" and card.is_910b_or_later() else self.precision

    @cached_property
    def codec(self) -> WanCodec:
        select = partial(kernels.select, fused_attention=False)
        encoding, decoding = select("VAE's encoder", self.precision), select("VAE's decoder", self.decoding_precision)
        return WanCodec(self.load(encoding, decoding))

    def check_size(self, height: int, width: int) -> None:
        check_sides(height, width, self.downscale)

    def moments(self, pixels: np.ndarray, exchange: Exchange = ONE_RANK) -> np.ndarray:
        """Wan was trained on the posterior's mean, so the deviation is 0."""
        videos = pixels.transpose(0, 4, 1, 2, 3) if pixels.dtype == np.uint8 else pixels
        self.check_size(*videos.shape[3:])
        moments = np.concatenate([self.codec.encode(video[None], self.tile_size) for video in videos])
        means = moments[:, : self.space.z_dim]
        return np.concatenate((means, np.zeros_like(means)), 1)

    def decode(
        self, latent: np.ndarray, frames: int, exchange: Exchange = ONE_RANK, tile_size: int | None = None
    ) -> np.ndarray:
        latents, tile_size = self.space.denormalise(latent[None]), tile_size or self.tile_size
        ranks, rank, columns = exchange.group.size, exchange.group.rank, latent.shape[3]
        if tile_size or not 1 < ranks <= columns:
            return to_pixels(self.codec.decode(latents, tile_size, exchange)[0])
        cuts = [columns * place // ranks for place in range(ranks + 1)]
        with exchange.fail_together():
            strip = to_pixels(self.codec.decode_columns(latents, cuts[rank], cuts[rank + 1])[0])
        return exchange.side_by_side(strip, np.diff(cuts) * self.downscale)

    def overlap(self, latent_frames: int, frames: int) -> tuple[int, int]:
        return self.space.frames_of_first(latent_frames, frames), 0

    def decoding_bytes(self, height: int, width: int, ranks: int, tile_size: int | None) -> float:
        if side := tile_size or self.tile_size:
            height, width = min(height, side), min(width, side)
        else:
            width = min(width, width // ranks + _STRIP_MARGINS)
        values = FRAME_STEP * self.space.decoder_base_dim * height * width / self.space.patch**2
        return _DECODING_SET * values * (4 if self.decoding_precision == "fp32" else 2)

    def round_trip(self, settings: ReconstructionConfig, tiling: TilingConfig) -> RoundTrip:
        return self.padded_round_trip(settings, tiling, FRAME_STEP)

    def working_bytes(self, shape: BatchShape, shards: int) -> float:
        height, width = (min(side, self.tile_size or side) // self.space.patch for side in shape[2:])
        return _ENCODING_SET * 4 * FRAME_STEP * self.space.base_dim * height * width


def check_sides(height: int, width: int, step: int) -> None:
    if height % step or width % step:
        nearest = "x".join(str(max(round(side / step), 1) * step) for side in (height, width))
        raise UserError(
            f"This Wan model needs sides that are multiples of {step}, not {height}x{width}.",
            f"Use {nearest}. For a bucket_config, set side_multiple to {step}.",
        )
