"""The graphs around Wan's transformer. They predict data minus noise, as the shared flow code expects."""

from mindspore import Tensor, nn, ops

from mindone_opensora.backend.graph import Field
from mindone_opensora.diffusion import solvers
from mindone_opensora.modeling.diffusion import Loss, Stages, latent_field, sample_fields

Tensors = tuple[Tensor, ...]


class WanStages(Stages):
    """The inputs that only some models have follow the text: the image's mask and latents, and CLIP's tokens.

    With `by_frame` the last input marks the noisy frames. The others are given, and have the time 0.
    """

    def __init__(self, denoiser: nn.Cell, by_frame: bool) -> None:
        config = denoiser.config
        inputs = [Field("text", "float32", ("B", config.text_len, config.text_dim))]
        if config.takes_image:
            inputs.append(Field("image", "float32", ("B", config.in_channels - config.out_channels, "T", "H", "W")))
        if config.image_dim:
            inputs.append(Field("image_tokens", "float32", ("B", "P", config.image_dim)))
        if by_frame:
            inputs.append(Field("x_mask", "float32", ("B", "T")))
        super().__init__(denoiser, inputs, Field("tokens", "float32", ("B", "N", config.width)))
        self.has_image, self.has_clip, self.by_frame = config.takes_image, bool(config.image_dim), by_frame

    def embed(self, latents: Tensor, timestep: Tensor, conditions: Tensors) -> tuple[Tensor, Tensors]:
        x = ops.cat((latents, conditions[1]), 1) if self.has_image else latents
        times, choice = timestep.reshape(-1, 1), None
        if self.by_frame:
            noisy = conditions[-1].expand_dims(2)
            times, choice = ops.cat((times, times * 0), 1), ops.cat((noisy, 1 - noisy), 2)
        return self.denoiser.embed(x, times, conditions[0], conditions[2] if self.has_clip else None, choice)

    def blocks(self, tokens: Tensor, context: Tensors) -> Tensor:
        return self.denoiser.run_blocks(tokens, context)

    def head(self, tokens: Tensor, context: Tensors) -> Tensor:
        return -self.denoiser.head(tokens, context)


class FlowLoss(Loss):
    """The batch's loss and each sample's. `weights` [B, T] say how much each frame counts."""

    def __init__(self, denoiser: nn.Cell, by_frame: bool) -> None:
        stages, config = WanStages(denoiser, by_frame), denoiser.config
        drawn = (latent_field("latents", config), latent_field("noise", config), *sample_fields("timestep"))
        super().__init__(stages, (*drawn, Field("weights", "float32", ("B", "T")), *stages.inputs))
        self.by_frame = by_frame

    def construct(
        self, latents: Tensor, noise: Tensor, timestep: Tensor, weights: Tensor, *conditions: Tensor
    ) -> tuple[Tensor, Tensor]:
        times = timestep.expand_dims(1) * conditions[-1] if self.by_frame else timestep
        error = self.denoiser(solvers.add_noise(latents, noise, times), timestep, *conditions) - (latents - noise)
        weighted = error * error * weights.reshape(latents.shape[0], 1, -1, 1, 1)
        by_sample = weighted.reshape(latents.shape[0], -1).mean(1)
        return by_sample.mean(), by_sample
