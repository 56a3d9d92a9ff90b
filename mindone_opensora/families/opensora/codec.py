"""Runs the Open-Sora 1.2 autoencoder on host arrays, a few frames at a time.

Each of its graphs has dynamic shapes, so one compilation serves every size and length.
"""

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindone_opensora.backend.graph import Field, Graph, to_array
from mindone_opensora.families.opensora.vae import FRAME_LATENT_SCALE, OpenSoraVAE
from mindone_opensora.modeling.spatial_vae import SpatialVAE
from mindone_opensora.modeling.vae_blocks import posterior


class _Stage(nn.Cell):
    def __init__(self, vae: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.vae = vae


class _Encode(_Stage):
    def construct(self, x: Tensor) -> Tensor:
        if x.dtype == ms.uint8:  # bytes are a quarter of the transfer, and the device converts them faster
            x = x.astype(ms.float32).transpose(0, 3, 1, 2) / 127.5 - 1.0
        return ops.cat(posterior(self.vae.encode(x)), 1)


class _Decode(_Stage):
    def construct(self, x: Tensor) -> Tensor:
        return self.vae.decode(x)


def draw_latents(moments: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
    """A sample of the posterior whose mean and deviation are joined on axis 1; its mean if there is no noise."""
    mean, deviation = np.split(moments, 2, axis=1)
    return mean if noise is None else mean + deviation * noise


def _as_frames(video: np.ndarray) -> np.ndarray:
    return video.swapaxes(1, 2).reshape(-1, video.shape[1], *video.shape[3:])


def _as_video(frames: np.ndarray, batch: int) -> np.ndarray:
    return frames.reshape(batch, -1, *frames.shape[1:]).swapaxes(1, 2)


class FrameCodec:
    """Videos and latents are [B, C, T, H, W]; `frames_per_call` only limits memory."""

    def __init__(self, spatial: SpatialVAE, frames_per_call: int) -> None:
        self.frames_per_call = frames_per_call
        colours, features = spatial.config.in_channels, spatial.config.latent_channels
        self._encode_floats = Graph(_Encode(spatial), [Field("x", "float32", ("N", colours, "H", "W"))])
        self._encode_bytes = Graph(_Encode(spatial), [Field("x", "uint8", ("N", "H", "W", colours))])
        self._decode_frames = Graph(_Decode(spatial), [Field("x", "float32", ("N", features, "H", "W"))])

    def _per_frame(self, graph: Graph, frames: np.ndarray) -> np.ndarray:
        starts = range(0, len(frames), self.frames_per_call)
        return np.concatenate([to_array(graph({"x": frames[at : at + self.frames_per_call]})) for at in starts])

    def frame_moments(self, video: np.ndarray) -> np.ndarray:
        """The per-frame posterior of floats in [-1, 1], or of uint8 pixels shaped [B, T, H, W, 3]."""
        if video.dtype == np.uint8:
            return _as_video(self._per_frame(self._encode_bytes, video.reshape(-1, *video.shape[2:])), len(video))
        return _as_video(self._per_frame(self._encode_floats, _as_frames(video)), len(video))

    def decode_frames(self, frame_latents: np.ndarray) -> np.ndarray:
        """The video of unscaled per-frame latents."""
        return _as_video(self._per_frame(self._decode_frames, _as_frames(frame_latents)), len(frame_latents))


class VideoCodec(FrameCodec):
    def __init__(self, vae: OpenSoraVAE, frames_per_call: int) -> None:
        super().__init__(vae.spatial_vae.module, frames_per_call)
        self.config, temporal = vae.config, vae.temporal_vae
        features, latents = self.config.vae_2d.latent_channels, self.config.vae_temporal.embed_dim
        self._shorten = Graph(_Encode(temporal), [Field("x", "float32", ("B", features, "T", "H", "W"))])
        self._lengthen = Graph(_Decode(temporal), [Field("x", "float32", ("B", latents, "T", "H", "W"))])

    def moments(self, frame_latents: np.ndarray) -> np.ndarray:
        """The temporal posterior, before shift and scale, of unscaled per-frame latents."""
        edges = np.cumsum(self.config.chunks(frame_latents.shape[2]))[:-1]
        chunks = np.split(frame_latents * np.float32(FRAME_LATENT_SCALE), edges, axis=2)
        return np.concatenate([to_array(self._shorten({"x": chunk})) for chunk in chunks], axis=2)

    def encode(
        self, video: np.ndarray, frame_noise: np.ndarray | None = None, noise: np.ndarray | None = None
    ) -> np.ndarray:
        frame_latents = draw_latents(self.frame_moments(video), frame_noise)
        return self.config.normalise(draw_latents(self.moments(frame_latents), noise))

    def decode(self, latents: np.ndarray, frames: int) -> np.ndarray:
        return self.decode_frames(self.frame_latents(latents, frames))

    def frame_latents(self, latents: np.ndarray, frames: int) -> np.ndarray:
        """The temporal half of `decode`."""
        if latents.shape[2] != self.config.latent_frames(frames):
            raise ValueError(f"{frames} frames need {self.config.latent_frames(frames)} latent frames.")
        lengths = self.config.chunks(frames)
        edges = np.cumsum([self.config.latent_frames(length) for length in lengths])[:-1]
        chunks = np.split(self.config.denormalise(latents), edges, axis=2)
        features = [to_array(self._lengthen({"x": z}))[:, :, -n:] for z, n in zip(chunks, lengths, strict=True)]
        return np.concatenate(features, axis=2) / np.float32(FRAME_LATENT_SCALE)
