"""CogVideoX's frozen encoders."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from mindspore import nn

from mindone_opensora.backend import kernels
from mindone_opensora.backend.graph import to_array
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.autoencoders import TilingConfig
from mindone_opensora.config.encoders import DecoderConfig, TextConfig, VaeConfig
from mindone_opensora.config.tools import ReconstructionConfig
from mindone_opensora.encoders import tokenizer
from mindone_opensora.encoders.text import TextEncoder
from mindone_opensora.encoders.tiles import Cuts, InChunks, by_tiles
from mindone_opensora.encoders.vae_blocks import LOG_VARIANCE_RANGE
from mindone_opensora.families.cogvideox.options import FRAME_STEP, PipelineConfig
from mindone_opensora.families.cogvideox.vae import PRESETS, CogVideoXVAE, CogVideoXVAEConfig
from mindone_opensora.media.write import to_pixels
from mindone_opensora.modeling.autoencoder import Autoencoder, RoundTrip
from mindone_opensora.parallel.exchange import ONE_RANK, Exchange
from mindone_opensora.weights import pipeline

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


class PromptEncoder(TextEncoder):
    """Prompts are taken as they are, and padded to `max_tokens` with tokens that T5 attends to like any other."""

    def __init__(self, config: PipelineConfig, max_tokens: int) -> None:
        source = config.part("t5_model_name_or_path", "text_encoder")
        super().__init__(TextConfig(t5_model_name_or_path=source, t5_dtype=config.t5_dtype), max_tokens)
        self.settings = {"max_tokens": max_tokens, "attends_to_padding": True}
        self.cleans = False
        self._pipeline, self._is_the_pipelines = config.model_path, not config.t5_model_name_or_path

    @property
    def vocabulary_file(self) -> Path:
        """A single file, as ComfyUI's T5 is, may come without a tokenizer."""
        if self._pipeline and (self._is_the_pipelines or not super().vocabulary_file.is_file()):
            return pipeline.tokenizer_file(self._pipeline)
        return super().vocabulary_file

    def embed(self, captions: Sequence[str]) -> list[np.ndarray]:
        """Return [max_tokens, channels] for each caption."""
        self.warn_of_losses(captions, captions)
        ids, _ = tokenizer.tokenize(self.vocabulary, captions, self.max_tokens, pad_to_max=True)
        return list(to_array(self.codec({"input_ids": ids, "attention_mask": np.ones_like(ids)})))


class ClipAutoencoder(Autoencoder):
    """Each rank does all of the work."""

    architecture: CogVideoXVAEConfig
    config_class, presets = CogVideoXVAEConfig, PRESETS

    def __init__(self, config: VaeConfig, fused_attention: bool | None = None) -> None:
        super().__init__(config, fused_attention)
        self.settings = {"enable_tiling": isinstance(config, DecoderConfig) and config.enable_tiling}

    @property
    def space(self) -> CogVideoXVAEConfig:
        return self.architecture

    @cached_property
    def codec(self) -> CogVideoXCodec:
        return CogVideoXCodec(self.load(kernels.select(self.title, self.precision)), self.settings["enable_tiling"])

    def moments(self, pixels: np.ndarray, exchange: Exchange = ONE_RANK) -> np.ndarray:
        return self.codec.moments(pixels)

    def decode(
        self, latent: np.ndarray, frames: int, exchange: Exchange = ONE_RANK, tile_size: int | None = None
    ) -> np.ndarray:
        if tile_size:
            raise UserError("CogVideoX's VAE has tiles of its own.", "Leave vae_tile_size unset.")
        return to_pixels(self.codec.decode(latent[None] / self.space.scaling_factor, exchange)[0, :, :frames])

    def round_trip(self, settings: ReconstructionConfig, tiling: TilingConfig) -> RoundTrip:
        return self.padded_round_trip(settings, tiling, FRAME_STEP)


def open_autoencoder(config: PipelineConfig) -> ClipAutoencoder:
    source = config.part("vae_checkpoint", "vae")
    return ClipAutoencoder(
        DecoderConfig(vae_checkpoint=source, vae_dtype=config.vae_dtype, enable_tiling=config.enable_tiling)
    )
