"""The training loss of the Open-Sora 1.2 autoencoder. Training uses neither chunks nor shift and scale."""

from typing import NamedTuple

from mindspore import Tensor, nn, ops

from mindone_opensora.backend.graph import Field
from mindone_opensora.encoders.frame_autoencoder import FRAME_LATENT_SCALE
from mindone_opensora.encoders.lpips import PerceptualTerm
from mindone_opensora.encoders.spatial_vae import SpatialVAE
from mindone_opensora.encoders.vae_blocks import (
    Chunks,
    as_frames,
    as_video,
    joined,
    kl_divergence,
    posterior,
    values_in_a_frame,
    with_slope,
)
from mindone_opensora.families.opensora.vae import OpenSoraVAE


class LossWeights(NamedTuple):
    """A term of weight 0 is not computed."""

    pixel: float = 0.0  # pixels, through both stages
    feature: float = 0.0  # per-frame latents, through the temporal stage
    identity: float = 0.0  # for images, the temporal latent against the per-frame one
    kl: float = 0.0  # of the temporal posterior
    frame: float = 0.0  # pixels, through the per-frame stage alone
    perceptual: float = 0.0  # LPIPS through both stages, counted once for each value of a frame
    thumbnail: float = 0.0  # the first channels of the per-frame latents, against the frame shrunk to their size

    @property
    def uses_temporal(self) -> bool:
        return any(self._replace(frame=0, thumbnail=0))


TERMS = LossWeights._fields
_UNSCALE = 1 / FRAME_LATENT_SCALE  # with dynamic shapes, the Ascend compiler can crash on a division's gradient


class InChunks(nn.Cell):
    """The per-frame VAE on videos [B, C, T, H, W], one chunk of frames after another."""

    def __init__(self, spatial: SpatialVAE, chunks: Chunks | None = None) -> None:
        super().__init__(auto_prefix=False)
        self.spatial, self.chunks = spatial, chunks

    def construct(self, video: Tensor, encodes: bool) -> Tensor:
        frames = as_frames(video)
        results: tuple[Tensor, ...] = ()
        for chunk in (frames,) if self.chunks is None else self.chunks(frames):
            if results:  # or the compiler starts all chunks together
                chunk = ops.depend(chunk, results[-1])
            results += (self.spatial.encode(chunk) if encodes else self.spatial.decode(chunk * _UNSCALE),)
        return as_video(joined(results, frames.shape[0]), video.shape[0])


class AutoencoderLoss(nn.Cell):
    """The weighted sum, and each weighted term in the order of TERMS."""

    def __init__(
        self,
        vae: OpenSoraVAE,
        weights: LossWeights,
        squared: bool = False,
        lpips: PerceptualTerm | None = None,
        chunks: Chunks | None = None,
    ) -> None:
        super().__init__(auto_prefix=False)
        self.architecture, self.downscale = vae.config, vae.config.vae_2d.downscale
        self.per_frame, self.temporal, self.lpips = InChunks(vae.spatial_vae.module, chunks), vae.temporal_vae, lpips
        self.pixel, self.feature, self.identity, self.kl, self.frame, self.perceptual = map(float, weights[:-1])
        self.thumbnail = float(weights.thumbnail)
        self.squared = squared
        self.uses_temporal = weights.uses_temporal

    def fields(self) -> tuple[Field, ...]:
        spatial, temporal = self.architecture.vae_2d, self.architecture.vae_temporal
        return (
            Field("video", "float32", ("B", spatial.in_channels, "T", "H", "W")),
            Field("frame_noise", "float32", ("B", spatial.latent_channels, "T", "h", "w")),
            Field("noise", "float32", ("B", temporal.embed_dim, "t", "h", "w")),
            Field("is_image", "float32", ()),
        )

    def distance(self, first: Tensor, second: Tensor) -> Tensor:
        """Summed over channels and pixels, and averaged over frames."""
        error = first - second
        return (error * error if self.squared else ops.abs(error)).sum((1, 3, 4)).mean()

    def shrunk(self, video: Tensor) -> Tensor:
        """Return each frame at the size of its latents, less its mean."""
        batch, colours, frames, _, width = video.shape
        cells = video.reshape(-1, self.downscale, width // self.downscale, self.downscale).mean((1, 3))
        cells = cells.reshape(batch, colours, frames, -1, width // self.downscale)
        return cells - cells.mean((3, 4), keep_dims=True)

    def construct(self, video: Tensor, frame_noise: Tensor, noise: Tensor, is_image: Tensor) -> tuple[Tensor, Tensor]:
        mean, deviation = posterior(self.per_frame(video, True))
        features = (mean + deviation * frame_noise) * FRAME_LATENT_SCALE
        pixel = feature = identity = kl = frame = perceptual = thumbnail = ops.zeros_like(is_image)
        if self.frame > 0:
            frame = self.frame * self.distance(video, self.per_frame(features, False))
        if self.thumbnail > 0:
            thumbnail = self.thumbnail * self.distance(self.shrunk(video), features[:, :3])
        if self.uses_temporal:
            mean, deviation = posterior(self.temporal.encode(features))
            latents = mean + deviation * noise
            restored = self.temporal.decode(latents)
            restored = restored[:, :, restored.shape[2] - video.shape[2] :]
            if self.pixel > 0 or self.lpips is not None:
                pixels = self.per_frame(restored, False)
                pixel = self.pixel * self.distance(video, pixels)
                if self.lpips is not None:
                    distance, slope = self.lpips(video, pixels)
                    perceptual = with_slope(distance, pixels, slope) * values_in_a_frame(video) * self.perceptual
            if self.feature > 0:
                feature = self.feature * self.distance(features, restored)
            if self.identity > 0:
                identity = self.identity * is_image * self.distance(features[:, :, :1], latents[:, :, :1])
            if self.kl > 0:
                kl = self.kl * kl_divergence(mean, deviation).mean()
        terms = ops.stack((pixel, feature, identity, kl, frame, perceptual, thumbnail))
        return terms.sum(), terms


class RoundTrip(nn.Cell):
    """A video through the means of the stages that `loss` trains."""

    def __init__(self, loss: AutoencoderLoss) -> None:
        super().__init__(auto_prefix=False)
        self.per_frame, self.temporal, self.uses_temporal = loss.per_frame, loss.temporal, loss.uses_temporal

    def construct(self, video: Tensor) -> Tensor:
        features = posterior(self.per_frame(video, True))[0] * FRAME_LATENT_SCALE
        if self.uses_temporal:
            features = self.temporal.decode(posterior(self.temporal.encode(features))[0])
            features = features[:, :, features.shape[2] - video.shape[2] :]
        return self.per_frame(features, False)
