"""The per-frame VAE as a denoiser's autoencoder, by itself or as the first stage of a video VAE."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar, Protocol

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from mindone_opensora.backend import kernels
from mindone_opensora.backend.graph import Field, Graph, Method, to_array
from mindone_opensora.config.autoencoders import TilingConfig
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.tools import ReconstructionConfig
from mindone_opensora.encoders import spatial_vae
from mindone_opensora.encoders.spatial_vae import SpatialConfig, SpatialVAE
from mindone_opensora.encoders.tiles import by_squares
from mindone_opensora.encoders.vae_blocks import posterior
from mindone_opensora.media.write import to_pixels
from mindone_opensora.modeling.autoencoder import Autoencoder, LatentSpace, RoundTrip, draw_latents
from mindone_opensora.modeling.loading import Architecture
from mindone_opensora.parallel.exchange import ONE_RANK, Exchange

FRAME_LATENT_SCALE = 0.18215  # Stable Diffusion 1's, which the released models need even on SDXL's VAE
_BYTES_PER_VALUE = 10  # for each pixel and channel of the first level; fitted to the dry run


class Encode(nn.Cell):
    def __init__(self, vae: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.vae = vae

    def construct(self, x: Tensor) -> Tensor:
        if x.dtype == ms.uint8:  # bytes are a quarter of the transfer, and the device converts them faster
            x = x.astype(ms.float32).transpose(0, 3, 1, 2) / 127.5 - 1.0
        return ops.cat(posterior(self.vae.encode(x)), 1)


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
            Method(spatial, "decode"), [Field("x", "float32", ("N", features, "H", "W"))], title="the VAE's decoder"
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


class ChunkedSpace(LatentSpace, Protocol):
    @property
    def vae_2d(self) -> SpatialConfig: ...

    def chunks(self, frames: int) -> list[int]: ...

    def frames_of_first(self, count: int, frames: int) -> int: ...


@dataclass(frozen=True)
class FrameLatents(LatentSpace):
    """The latents of the per-frame VAE by itself."""

    vae_2d: SpatialConfig

    @property
    def channels(self) -> int:
        return self.vae_2d.latent_channels

    @property
    def downscale(self) -> int:
        return self.vae_2d.downscale

    def chunks(self, frames: int) -> list[int]:
        return [1] * frames

    def latent_frames(self, frames: int) -> int:
        return frames

    def frames_of_first(self, count: int, frames: int) -> int:
        return min(count, frames)

    def normalise(self, latents: np.ndarray) -> np.ndarray:
        return latents * np.float32(FRAME_LATENT_SCALE)


class FrameAutoencoder(Autoencoder):
    flops_per_pixel: ClassVar[float] = 4.7e6  # of encoding with a first level of 128 channels, as in the dry run
    bytes_per_pixel: ClassVar[float] = 25e3
    config_class: ClassVar[type[Architecture]] = SpatialConfig
    presets: ClassVar[Mapping[str, Architecture]] = spatial_vae.PRESETS

    @property
    def space(self) -> ChunkedSpace:
        assert isinstance(self.architecture, SpatialConfig)
        return FrameLatents(self.architecture)

    def _kernels(self) -> kernels.Kernels:
        kernel_set = kernels.select(self.title, self.precision, self.fused_attention)
        return kernel_set.within(kernels.Bounds(self.frames_per_call))

    @cached_property
    def codec(self) -> FrameCodec:
        return FrameCodec(self.load(self._kernels()), self.frames_per_call)

    def moments(self, pixels: np.ndarray, exchange: Exchange = ONE_RANK) -> np.ndarray:
        frames = exchange.share(pixels.reshape(-1, 1, *pixels.shape[2:]), self.codec.frame_moments)
        return frames.reshape(*pixels.shape[:2], -1, *frames.shape[3:]).swapaxes(1, 2)

    def moments_from_frames(self, frame_moments: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return frame_moments

    def frame_latents(self, latents: np.ndarray, frames: int) -> np.ndarray:
        """Turn the denoiser's latents into unscaled per-frame ones."""
        return latents / np.float32(FRAME_LATENT_SCALE)

    def decode(
        self, latent: np.ndarray, frames: int, exchange: Exchange = ONE_RANK, tile_size: int | None = None
    ) -> np.ndarray:
        by_frame, decode = self.frame_latents(latent[None], frames).swapaxes(0, 2), self.codec.decode_frames
        if tile_size:
            side = max(tile_size // self.downscale // 4, 1) * 4  # so that the overlap is whole latents
            if max(by_frame.shape[3:]) > side:
                decode = partial(by_squares, decode, side=side, side_out=side * self.downscale, overlap=0.25)
        rounds = np.split(by_frame, range(0, frames, self.frames_per_call * exchange.group.size)[1:])
        return np.concatenate([to_pixels(exchange.share(part, decode).swapaxes(0, 2)[0]) for part in rounds])

    def _through_frames(self, pixels: np.ndarray) -> np.ndarray:
        return to_pixels(self.codec.decode_frames(draw_latents(self.codec.frame_moments(pixels[None]), None))[0])

    def round_trip(self, settings: ReconstructionConfig, tiling: TilingConfig) -> RoundTrip:
        whole = super().round_trip(settings, tiling)
        return whole if settings.use_temporal_vae and not isinstance(self.space, FrameLatents) else self._through_frames

    def overlap(self, latent_frames: int, frames: int) -> tuple[int, int]:
        """A clip is cut such that the overlap begins a chunk, as it will in the next clip."""
        shared = self.space.frames_of_first(latent_frames, frames)
        return shared, (frames - shared) % self.space.chunks(frames)[0]

    def encoding_work(self, shape: BatchShape) -> tuple[float, float]:
        pixels, width = math.prod(shape), self.space.vae_2d.block_out_channels[0] / 128
        return self.flops_per_pixel * pixels * width**2, self.bytes_per_pixel * pixels * width

    def working_bytes(self, shape: BatchShape, shards: int) -> float:
        frames = min(-(-shape.samples * shape.frames // shards), self.frames_per_call)
        return _BYTES_PER_VALUE * frames * shape.height * shape.width * self.space.vae_2d.block_out_channels[0]
