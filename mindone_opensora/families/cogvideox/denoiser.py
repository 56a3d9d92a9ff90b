"""The graphs around CogVideoX's transformer. Latents are [B, C, T, H, W] and scaled, as everywhere outside it."""

import numpy as np
from mindspore import Tensor, nn, ops

from mindone_opensora.backend.graph import Field, dtype_name
from mindone_opensora.families.cogvideox.schedule import Schedule
from mindone_opensora.modeling.diffusion import Loss, Stages, latent_field

Tensors = tuple[Tensor, ...]


class VelocityStages(Stages):
    """The inputs that only some models have follow the text: the image's latent frame, and the position tables.

    `frames` counts latent frames. It only decides whether a model's learned positions apply.
    """

    def __init__(self, denoiser: nn.Cell, frames: int) -> None:
        config = denoiser.config
        inputs = [Field("text", "float32", ("B", config.max_text_seq_length, config.text_embed_dim))]
        if config.takes_image:
            inputs.append(Field("image", "float32", ("B", config.out_channels, 1, "H", "W")))
        inputs += config.table_fields(frames)
        super().__init__(
            denoiser, inputs, Field("tokens", dtype_name(denoiser.compute_dtype), ("B", "N", config.width))
        )
        self.probe_inputs, names = self.inputs, [field.name for field in inputs]
        self.has_image, self.has_positions = "image" in names, "positions" in names
        self.rotation_at = names.index("rotation") if "rotation" in names else None

    def model_input(self, x: Tensor, conditions: Tensors) -> Tensor:
        if self.has_image:
            x = ops.cat((x, ops.cat((conditions[1], ops.zeros_like(x)), 2)[:, :, :-1]), 1)
        return x.transpose(0, 2, 1, 3, 4)

    def embed(self, latents: Tensor, timestep: Tensor, conditions: Tensors) -> tuple[Tensor, Tensors]:
        rotation = None if self.rotation_at is None else conditions[self.rotation_at]
        positions = conditions[-1] if self.has_positions else None
        return self.denoiser.embed(self.model_input(latents, conditions), conditions[0], timestep, rotation, positions)

    def blocks(self, tokens: Tensor, context: Tensors) -> Tensor:
        return self.denoiser.run_blocks(tokens, context)

    def head(self, tokens: Tensor, context: Tensors) -> Tensor:
        return self.denoiser.head(tokens, context).transpose(0, 2, 1, 3, 4)

    def probe(self, latents: Tensor, timestep: Tensor, conditions: Tensors) -> Tensor:
        """Return the video's part of the first attention's input."""
        positions = conditions[-1] if self.has_positions else None
        tokens = self.denoiser.patch_embed(self.model_input(latents, conditions), conditions[0], positions)
        video, modulation = tokens[:, self.denoiser.text_rows :], self.denoiser.transformer_blocks[0].norm1
        shift, scale = modulation(ops.silu(self.denoiser.condition(timestep, None)), video)[:2]
        return modulation.norm(video, shift, scale)


class VelocityLoss(Loss):
    """The batch's loss and each sample's. `latents` are clean, and have been through `pad_frames`.

    Upstream weights the error of the implied clean latents by 1 / (1 - alpha). That equals the plain error of the
    velocity, which loses no digits at small timesteps.
    """

    def __init__(self, denoiser: nn.Cell, frames: int, schedule: Schedule) -> None:
        stages, config = VelocityStages(denoiser, frames), denoiser.config
        drawn = (latent_field("latents", config), latent_field("noise", config), Field("timestep", "int32", ("B",)))
        super().__init__(stages, (*drawn, *stages.inputs))
        self.signal = Tensor(np.sqrt(schedule.alphas).astype(np.float32))
        self.deviation = Tensor(np.sqrt(1 - schedule.alphas).astype(np.float32))

    def construct(self, latents: Tensor, noise: Tensor, timestep: Tensor, *conditions: Tensor) -> tuple[Tensor, Tensor]:
        signal = ops.gather(self.signal, timestep, 0).reshape(-1, 1, 1, 1, 1)
        deviation = ops.gather(self.deviation, timestep, 0).reshape(-1, 1, 1, 1, 1)
        error = self.denoiser(signal * latents + deviation * noise, timestep, *conditions) - (
            signal * noise - deviation * latents
        )
        by_sample = (error * error).reshape(latents.shape[0], -1).mean(1)
        return by_sample.mean(), by_sample
