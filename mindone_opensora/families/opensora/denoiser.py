"""The graphs around both of Open-Sora's denoisers: the base of their losses, and their stages for sampling."""

import mindspore as ms
from mindspore import Tensor, nn, ops

from mindone_opensora.backend.graph import Field, dtype_name
from mindone_opensora.families.opensora.stdit import STDiTConfig
from mindone_opensora.modeling.diffusion import Loss, Stages, latent_field, sample_fields

TEXT_MASK, FRAME_MASK = Field("mask", "float32", ("B", "L")), Field("x_mask", "float32", ("B", "T"))
Tensors = tuple[Tensor, ...]


def _caption_field(config: STDiTConfig) -> Field:
    return Field("y", "float32", ("B", 1, "L", config.caption_channels))


class DenoisingLoss(Loss):
    """Frames that `x_mask` marks with 0 are conditions, and are not scored."""

    def __init__(self, denoiser: nn.Cell) -> None:
        config = denoiser.config
        drawn = (latent_field("latents", config), latent_field("noise", config), *sample_fields("timestep"))
        given = (_caption_field(config), TEXT_MASK, FRAME_MASK, *sample_fields("dropped", *config.size_names))
        super().__init__(denoiser, (*drawn, *given))
        self.channels = denoiser.in_channels

    def output(
        self, x: Tensor, timestep: Tensor, captions: tuple[Tensor, ...], x_mask: Tensor, sizes: tuple[Tensor, ...]
    ) -> Tensor:
        y, mask, dropped = captions
        y = self.denoiser.y_embedder.blank(y, dropped)
        return self.denoiser.predict(x, timestep, y, mask, self.denoiser.token_frames(x_mask), sizes)

    def by_sample(self, values: Tensor, x_mask: Tensor) -> Tensor:
        return (values.mean((1, 3, 4)) * x_mask).sum(1) / x_mask.sum(1)


class STDiTStages(Stages):
    """Every block's keys and values are projected once for a batch. The null caption keeps its prompt's mask."""

    def __init__(self, denoiser: nn.Cell) -> None:
        config, dtype, width = denoiser.config, dtype_name(denoiser.compute_dtype), denoiser.width
        text = Field("text", dtype, ("B", "L", denoiser.block_count * 2 * config.num_heads, width // config.num_heads))
        sizes = sample_fields(*config.size_names)
        super().__init__(
            denoiser, (FRAME_MASK, text, TEXT_MASK, *sizes), Field("tokens", dtype, ("B", "F", "S", width))
        )
        self.text_inputs, self.probe_inputs = (_caption_field(config), *sample_fields("dropped")), sizes
        self.by_block = ops.Split(2, denoiser.block_count)

    def project_text(self, y: Tensor, dropped: Tensor) -> Tensor:
        text = self.denoiser.embed_text(self.denoiser.y_embedder.blank(y, dropped))
        return ops.cat(self.denoiser.project_text(text), 2)

    def embed(self, latents: Tensor, timestep: Tensor, conditions: Tensors) -> tuple[Tensor, Tensors]:
        x_mask, text, mask = conditions[:3]
        tokens, positions = self.denoiser.embed(latents, conditions[3:])
        modulations = self.denoiser.conditions(timestep, conditions[3:])
        noisy = self.denoiser.noisy_frames(self.denoiser.token_frames(x_mask))
        return self.denoiser.sequence.split(tokens), (positions, modulations, noisy, text, mask, latents)

    def blocks(self, tokens: Tensor, context: Tensors) -> Tensor:
        positions, modulations, noisy, text, mask, _ = context
        return self.denoiser.transform(tokens, positions, modulations, self.by_block(text), mask, noisy)

    def head(self, tokens: Tensor, context: Tensors) -> Tensor:
        positions, modulations, noisy, _, _, latents = context
        return self.denoiser.finish(tokens, positions, modulations, noisy, latents)

    def probe(self, latents: Tensor, timestep: Tensor, conditions: Tensors) -> Tensor:
        """Return the first attention's input."""
        tokens, block = self.denoiser.embed(latents, conditions)[0], self.denoiser.first_block()
        rows = self.denoiser.conditions(timestep, conditions)[0][:, :, :2] + block.scale_shift_table[:2]
        rows = ops.tile(rows.astype(ms.float32), (1, tokens.shape[1], 1, 1))
        return block.modulate(tokens, rows[:, :, :1], rows[:, :, 1:])
