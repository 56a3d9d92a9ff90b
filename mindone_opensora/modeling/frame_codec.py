"""Runs the per-frame VAE on host arrays, a few frames at a time. One graph serves every size and length."""

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindone_opensora.backend.graph import Field, Graph, to_array
from mindone_opensora.modeling.spatial_vae import SpatialVAE
from mindone_opensora.modeling.vae_blocks import posterior


class _Stage(nn.Cell):
    def __init__(self, vae: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.vae = vae


class Encode(_Stage):
    def construct(self, x: Tensor) -> Tensor:
        if x.dtype == ms.uint8:  # bytes are a quarter of the transfer, and the device converts them faster
            x = x.astype(ms.float32).transpose(0, 3, 1, 2) / 127.5 - 1.0
        return ops.cat(posterior(self.vae.encode(x)), 1)


class Decode(_Stage):
    def construct(self, x: Tensor) -> Tensor:
        return self.vae.decode(x)


def _as_frames(video: np.ndarray) -> np.ndarray:
    return video.swapaxes(1, 2).reshape(-1, video.shape[1], *video.shape[3:])


def _as_video(frames: np.ndarray, batch: int) -> np.ndarray:
    return frames.reshape(batch, -1, *frames.shape[1:]).swapaxes(1, 2)


class FrameCodec:
    """Videos and latents are [B, C, T, H, W]; `frames_per_call` only limits memory."""

    def __init__(self, spatial: SpatialVAE, frames_per_call: int) -> None:
        self.frames_per_call = frames_per_call
        colours, features = spatial.config.in_channels, spatial.config.latent_channels
        self._encode_floats = Graph(
            Encode(spatial), [Field("x", "float32", ("N", colours, "H", "W"))], title="the VAE's encoder"
        )
        self._encode_bytes = Graph(
            Encode(spatial), [Field("x", "uint8", ("N", "H", "W", colours))], title="the VAE's encoder"
        )
        self._decode_frames = Graph(
            Decode(spatial), [Field("x", "float32", ("N", features, "H", "W"))], title="the VAE's decoder"
        )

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
