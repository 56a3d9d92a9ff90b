"""The training loss of the Open-Sora 1.2 autoencoder. Training uses neither chunks nor shift and scale."""

from typing import NamedTuple

from mindspore import Tensor, nn, ops

from mindone_opensora.backend.graph import Field
from mindone_opensora.models.vae.blocks import kl_divergence, posterior
from mindone_opensora.models.vae.opensora import FRAME_LATENT_SCALE, OpenSoraVAE


class LossWeights(NamedTuple):
    """A term of weight 0 is not computed."""

    pixel: float = 0.0  # pixels, through both stages
    feature: float = 0.0  # per-frame latents, through the temporal stage
    identity: float = 0.0  # for images, the temporal latent against the per-frame one
    kl: float = 0.0  # of the temporal posterior
    frame: float = 0.0  # pixels, through the per-frame stage alone


TERMS = LossWeights._fields


def _per_frame(video: Tensor) -> Tensor:
    return video.transpose(0, 2, 1, 3, 4).reshape(-1, video.shape[1], video.shape[3], video.shape[4])


def _as_video(frames: Tensor, batch: int) -> Tensor:
    return frames.reshape(batch, -1, frames.shape[1], frames.shape[2], frames.shape[3]).transpose(0, 2, 1, 3, 4)


class AutoencoderLoss(nn.Cell):
    """The weighted sum, and each weighted term in the order of TERMS."""

    def __init__(self, vae: OpenSoraVAE, weights: LossWeights, squared: bool = False) -> None:
        super().__init__(auto_prefix=False)
        self.architecture = vae.config
        self.spatial, self.temporal = vae.spatial_vae.module, vae.temporal_vae
        self.pixel, self.feature, self.identity, self.kl, self.frame = map(float, weights)
        self.squared = squared
        self.uses_temporal = any(weights._replace(frame=0))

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

    def pixel_distance(self, video: Tensor, features: Tensor) -> Tensor:
        pixels = self.spatial.decode(_per_frame(features) / FRAME_LATENT_SCALE)
        return self.distance(video, _as_video(pixels, video.shape[0]))

    def construct(self, video: Tensor, frame_noise: Tensor, noise: Tensor, is_image: Tensor) -> tuple[Tensor, Tensor]:
        mean, deviation = posterior(_as_video(self.spatial.encode(_per_frame(video)), video.shape[0]))
        features = (mean + deviation * frame_noise) * FRAME_LATENT_SCALE
        pixel = feature = identity = kl = frame = ops.zeros_like(is_image)
        if self.frame > 0:
            frame = self.frame * self.pixel_distance(video, features)
        if self.uses_temporal:
            mean, deviation = posterior(self.temporal.encode(features))
            latents = mean + deviation * noise
            restored = self.temporal.decode(latents)
            restored = restored[:, :, restored.shape[2] - video.shape[2] :]
            if self.pixel > 0:
                pixel = self.pixel * self.pixel_distance(video, restored)
            if self.feature > 0:
                feature = self.feature * self.distance(features, restored)
            if self.identity > 0:
                identity = self.identity * is_image * self.distance(features[:, :, :1], latents[:, :, :1])
            if self.kl > 0:
                kl = self.kl * kl_divergence(mean, deviation).mean()
        terms = ops.stack((pixel, feature, identity, kl, frame))
        return terms.sum(), terms
