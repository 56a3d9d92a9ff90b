"""The two objectives of CausalVAE training."""

import math
from typing import NamedTuple

import mindspore as ms
from mindspore import Tensor, nn, ops

from mindone_opensora.backend.graph import Field
from mindone_opensora.encoders.lpips import PerceptualTerm
from mindone_opensora.encoders.vae_blocks import (
    frame_share,
    inner_product,
    kl_divergence,
    posterior,
    values_in_a_frame,
    with_slope,
)
from mindone_opensora.families.causal_vae.discriminator import Discriminator
from mindone_opensora.families.causal_vae.vae import CausalVAE


class GeneratorSettings(NamedTuple):
    loss_type: str
    perceptual_weight: float
    kl_weight: float
    logvar_init: float
    disc_weight: float


def _clip_fields(vae: CausalVAE) -> tuple[Field, ...]:
    noise = Field("noise", "float32", ("B", vae.config.latent_channels, "t", "h", "w"))
    return Field("video", "float32", ("B", 3, "T", "H", "W")), noise


class GeneratorLoss(nn.Cell):
    """The VAE's loss. `disc_factor` is 0 until the discriminator starts, and then 1.

    The adaptive weight compares the gradients of two terms. Each term is differentiated once, by the reconstruction,
    and that slope serves both the weight and the VAE's backward pass.
    """

    details = ("nll_loss", "rec_loss", "kl_loss", "g_loss", "d_weight")

    def __init__(
        self,
        vae: CausalVAE,
        perceptual: PerceptualTerm | None,
        discriminator: Discriminator | None,
        settings: GeneratorSettings,
    ) -> None:
        super().__init__(auto_prefix=False)
        self.vae, self.perceptual, self.discriminator = vae, perceptual, discriminator
        self.squared = settings.loss_type == "l2"
        self.perceptual_weight, self.kl_weight, self.logvar, self.disc_weight = map(float, settings[1:])
        self.precision = math.exp(-self.logvar)
        self.fooling_and_slope = ops.value_and_grad(self.fooling)
        self.by_last_kernel = ops.grad(self.through_last_layer)

    def fields(self) -> tuple[Field, ...]:
        return (*_clip_fields(self.vae), Field("disc_factor", "float32", ()))

    def fooling(self, restored: Tensor) -> Tensor:
        return -self.discriminator(restored).mean()  # type: ignore[misc]

    def through_last_layer(self, kernel: Tensor, features: Tensor, slope: Tensor) -> Tensor:
        return inner_product(self.vae.decoder.conv_out.conv.convolve(features, kernel, None).astype(ms.float32), slope)

    def pull(self, features: Tensor, slope: Tensor) -> Tensor:
        """The norm of a term's gradient by the last kernel."""
        layer = self.vae.decoder.conv_out.conv
        gradient = self.by_last_kernel(ops.stop_gradient(layer.fetch(layer.weight)), features, slope).astype(ms.float32)
        return ops.sqrt((gradient * gradient).sum())

    def likelihood(self, video: Tensor, restored: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mean error; the loss, which sums it over each frame; and the loss's slope."""
        gap = restored - video
        error = (gap * gap if self.squared else ops.abs(gap)).mean((3, 4)).mean()
        slope = (2 * gap if self.squared else ops.sign(gap)) * frame_share(video)
        values = values_in_a_frame(video)
        if self.perceptual is not None:  # upstream adds a frame's distance to each of its values
            distance, distance_slope = self.perceptual(video, restored)
            error = error + self.perceptual_weight * distance
            slope = slope + distance_slope * self.perceptual_weight * values
        return error, (error * self.precision + self.logvar) * values, slope * self.precision

    def construct(self, video: Tensor, noise: Tensor, disc_factor: Tensor) -> tuple[Tensor, Tensor]:
        mean, deviation = posterior(self.vae.encode(video))
        features = self.vae.last_features(mean + deviation * noise)
        restored = self.vae.pixels(features)
        fixed = ops.stop_gradient(restored)
        error, nll, slope = self.likelihood(video, fixed)
        fooling = weight = ops.zeros_like(disc_factor)
        if self.discriminator is not None:
            fooling, fooling_slope = self.fooling_and_slope(fixed)
            inputs = self.vae.decoder.conv_out.lengthened(ops.stop_gradient(features))
            ratio = self.pull(inputs, slope) / (self.pull(inputs, fooling_slope) + 1e-4)
            fooling, weight = disc_factor * fooling, disc_factor * self.disc_weight * ops.clamp(ratio, 0.0, 1e4)
            slope = slope + weight * fooling_slope
        kl = kl_divergence(mean, deviation).mean()
        loss = with_slope(nll + weight * fooling, restored, slope) + self.kl_weight * kl
        return loss, ops.stop_gradient(ops.stack((nll, error, kl, fooling, weight)))


class DiscriminatorLoss(nn.Cell):
    """Real and reconstructed clips take separate passes, so that each has its own batch statistics."""

    details = ("logits_real", "logits_fake")

    def __init__(self, vae: CausalVAE, discriminator: Discriminator, kind: str) -> None:
        super().__init__(auto_prefix=False)
        self.vae, self.discriminator = vae, discriminator
        self.hinge = kind == "hinge"

    def fields(self) -> tuple[Field, ...]:
        return _clip_fields(self.vae)

    def penalty(self, wrongness: Tensor) -> Tensor:
        return (ops.relu(1 + wrongness) if self.hinge else ops.softplus(wrongness)).mean()

    def construct(self, video: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        mean, deviation = posterior(self.vae.encode(video))
        restored = ops.stop_gradient(self.vae.decode(mean + deviation * noise))
        real, fake = self.discriminator(video), self.discriminator(restored)
        return 0.5 * (self.penalty(-real) + self.penalty(fake)), ops.stack((real.mean(), fake.mean()))
