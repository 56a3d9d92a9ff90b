"""CogVideoX's frozen encoders."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from mindone_opensora.backend import kernels
from mindone_opensora.backend.graph import to_array
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.autoencoders import TilingConfig
from mindone_opensora.config.encoders import DecoderConfig, TextConfig, VaeConfig
from mindone_opensora.config.tools import ReconstructionConfig
from mindone_opensora.families.cogvideox.codec import CogVideoXCodec
from mindone_opensora.families.cogvideox.options import FRAME_STEP, PipelineConfig
from mindone_opensora.families.cogvideox.vae import PRESETS, CogVideoXVAEConfig
from mindone_opensora.media.write import to_pixels
from mindone_opensora.modeling import tokenizer
from mindone_opensora.modeling.autoencoder import Autoencoder, RoundTrip, sample_latents
from mindone_opensora.modeling.encoders import TextEncoder
from mindone_opensora.parallel.exchange import ONE_RANK, Exchange
from mindone_opensora.weights import pipeline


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

    def image_latents(self, images: np.ndarray, rng: np.random.Generator, sampling: bool) -> np.ndarray:
        """Turn clips of one frame into the transformer's `image`."""
        return sample_latents(self.moments(images), rng) * self.space.image_scale(sampling)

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
