"""Runs CogVideoX's autoencoder on host arrays: one sample, one tile and one batch of frames at a time."""

import numpy as np
from mindspore import nn

from mindone_opensora.base.errors import UserError
from mindone_opensora.families.cogvideox.vae import CogVideoXVAE
from mindone_opensora.modeling.causal_chunks import InChunks
from mindone_opensora.modeling.tiles import Cuts, by_tiles
from mindone_opensora.modeling.vae_blocks import LOG_VARIANCE_RANGE
from mindone_opensora.parallel.exchange import ONE_RANK, Exchange

ENCODED_FRAMES, DECODED_FRAMES = 8, 2  # in a batch; the first also takes the remainder
OVERLAPS = (1 / 6, 1 / 5)  # of a tile's height and width


def _batched(half: nn.Cell, frames: int) -> InChunks:
    return InChunks(half, lambda length: range(frames + length % frames, length, frames))


class CogVideoXCodec:
    """Videos and latents are [B, C, T, H, W], without the scaling factor. `tiling` saves memory and changes values."""

    def __init__(self, vae: CogVideoXVAE, tiling: bool) -> None:
        self.vae, self.config, self.tiling = vae, vae.config, tiling
        self._encode = _batched(vae.encoder, ENCODED_FRAMES)
        self._decode = _batched(vae.decoder, DECODED_FRAMES)

    def raw_moments(self, video: np.ndarray) -> np.ndarray:
        """The mean and log-variance, joined on axis 1, of floats in [-1, 1] or of uint8 pixels [B, T, H, W, 3]."""
        video = video.transpose(0, 4, 1, 2, 3) if video.dtype == np.uint8 else video
        step = self.config.downscale
        if any(side % step for side in video.shape[3:]):
            nearest = "x".join(str(max(1, round(side / step)) * step) for side in video.shape[3:])
            raise UserError(
                f"The VAE cannot encode frames of {video.shape[3]}x{video.shape[4]}.",
                f"Use multiples of {step}, such as {nearest}.",
            )
        return self._apply(self._encode, video, step, 1)

    def moments(self, video: np.ndarray) -> np.ndarray:
        """The posterior's mean and deviation, as `draw_latents` takes them."""
        mean, log_variance = np.split(self.raw_moments(video), 2, axis=1)
        return np.concatenate((mean, np.exp(np.clip(log_variance, *LOG_VARIANCE_RANGE) / 2)), axis=1)

    def decode(self, latents: np.ndarray, exchange: Exchange = ONE_RANK) -> np.ndarray:
        return self._apply(self._decode, latents, 1, self.config.downscale, exchange)

    def _apply(
        self, half: InChunks, clips: np.ndarray, scale_in: int, scale_out: int, exchange: Exchange = ONE_RANK
    ) -> np.ndarray:
        """The scales are the lines, going in and coming out, for each line of the latents."""
        config = self.config
        sizes = [side // 2 // config.downscale for side in (config.sample_height, config.sample_width)]
        down, across = (Cuts.of(n * scale_in, n * scale_out, o) for n, o in zip(sizes, OVERLAPS, strict=True))
        if not self.tiling or (clips.shape[3] <= down.size and clips.shape[4] <= across.size):
            return np.concatenate([half(clip[None]) for clip in clips])
        if any(not axis.stride or axis.stride * scale_out != axis.keep * scale_in for axis in (down, across)):
            raise UserError(
                f"Tiles of half the VAE's sample size, {config.sample_height}x{config.sample_width}, do not join up.",
                f"Turn tiling off, or make sample_height a multiple of {12 * config.downscale} and sample_width of "
                f"{10 * config.downscale} in its config.json.",
            )
        return np.concatenate([by_tiles(half, clip[None], down, across, exchange) for clip in clips])
