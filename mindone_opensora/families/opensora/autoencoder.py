"""Runs the Open-Sora 1.2 autoencoder on host arrays, chunk by chunk."""

from functools import cached_property

import numpy as np

from mindone_opensora.backend.graph import Field, Graph, Method, to_array
from mindone_opensora.encoders.frame_autoencoder import FRAME_LATENT_SCALE, Encode, FrameAutoencoder, FrameCodec
from mindone_opensora.families.opensora.vae import PRESETS, OpenSoraVAE, OpenSoraVAEConfig
from mindone_opensora.modeling.autoencoder import draw_latents, sample_latents
from mindone_opensora.parallel.exchange import ONE_RANK, Exchange


class VideoCodec(FrameCodec):
    def __init__(self, vae: OpenSoraVAE, frames_per_call: int) -> None:
        super().__init__(vae.spatial_vae.module, frames_per_call)
        self.config, temporal = vae.config, vae.temporal_vae
        features, latents = self.config.vae_2d.latent_channels, self.config.vae_temporal.embed_dim
        self._shorten = Graph(
            Encode(temporal), [Field("x", "float32", ("B", features, "T", "H", "W"))], title="the temporal encoder"
        )
        self._lengthen = Graph(
            Method(temporal, "decode"),
            [Field("x", "float32", ("B", latents, "T", "H", "W"))],
            title="the temporal decoder",
        )

    def moments(self, frame_latents: np.ndarray) -> np.ndarray:
        """The temporal posterior, before shift and scale, of unscaled per-frame latents."""
        edges = np.cumsum(self.config.chunks(frame_latents.shape[2]))[:-1]
        chunks = np.split(frame_latents * np.float32(FRAME_LATENT_SCALE), edges, axis=2)
        return np.concatenate([to_array(self._shorten({"x": chunk})) for chunk in chunks], axis=2)

    def frame_latents(self, latents: np.ndarray, frames: int) -> np.ndarray:
        """Turn the denoiser's latents into unscaled per-frame ones."""
        if latents.shape[2] != self.config.latent_frames(frames):
            raise ValueError(f"{frames} frames need {self.config.latent_frames(frames)} latent frames.")
        lengths = self.config.chunks(frames)
        edges = np.cumsum([self.config.latent_frames(length) for length in lengths])[:-1]
        chunks = np.split(self.config.denormalise(latents), edges, axis=2)
        features = [to_array(self._lengthen({"x": z}))[:, :, -n:] for z, n in zip(chunks, lengths, strict=True)]
        return np.concatenate(features, axis=2) / np.float32(FRAME_LATENT_SCALE)


class TemporalAutoencoder(FrameAutoencoder):
    architecture: OpenSoraVAEConfig
    config_class, presets = OpenSoraVAEConfig, PRESETS
    flops_per_pixel = 6.7e6

    @property
    def space(self) -> OpenSoraVAEConfig:
        return self.architecture

    @cached_property
    def codec(self) -> VideoCodec:
        return VideoCodec(self.load(self._kernels()), self.frames_per_call)

    def moments(self, pixels: np.ndarray, exchange: Exchange = ONE_RANK) -> np.ndarray:
        """The per-frame stage gives its mean, so that a clip has one posterior and a cache can hold it."""
        means = draw_latents(super().moments(pixels, exchange), None)
        if exchange.group.size == 1:
            return self.codec.moments(means)
        by_frame, size = means.swapaxes(1, 2), self.architecture.chunks(pixels.shape[1])[0]
        whole = pixels.shape[1] // size * size
        results = []
        for part, length in ((by_frame[:, :whole], size), (by_frame[:, whole:], pixels.shape[1] - whole)):
            if length:
                chunks = exchange.share(part.reshape(-1, length, *part.shape[2:]).swapaxes(1, 2), self.codec.moments)
                results += list(chunks.reshape(len(pixels), -1, *chunks.shape[1:]).swapaxes(0, 1))
        return np.concatenate(results, axis=2)

    def moments_from_frames(self, frame_moments: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.codec.moments(sample_latents(frame_moments, rng))

    def frame_latents(self, latents: np.ndarray, frames: int) -> np.ndarray:
        return self.codec.frame_latents(latents, frames)
