"""Both of Open-Sora's networks as denoisers. The null caption keeps its prompt's mask."""

from mindspore import Tensor, nn, ops

from mindone_opensora.backend.graph import Field, dtype_name
from mindone_opensora.diffusion.loss import NOISY_FRAMES, Denoiser, sample_fields
from mindone_opensora.families.opensora.stdit import STDiTConfig

_TEXT_MASK = Field("mask", "float32", ("B", "L"))


def _caption_fields(config: STDiTConfig) -> tuple[Field, ...]:
    return Field("y", "float32", ("B", 1, "L", config.caption_channels)), *sample_fields("dropped")


class STDiTDenoiser(Denoiser):
    def __init__(self, network: nn.Cell) -> None:
        config = network.config
        super().__init__(
            network, (*_caption_fields(config), _TEXT_MASK, NOISY_FRAMES, *sample_fields(*config.size_names))
        )
        self.predicts_variance = config.pred_sigma

    def predict(self, noisy: Tensor, timestep: Tensor, conditions: tuple[Tensor, ...]) -> Tensor:
        (y, dropped, mask, x_mask), sizes = conditions[:4], conditions[4:]
        y = self.network.y_embedder.blank(y, dropped)
        return self.network.predict(noisy, timestep, y, mask, self.network.token_frames(x_mask), sizes)


class ProjectedTextDenoiser(Denoiser):
    """For sampling, where every block's keys and values are projected once for a batch."""

    def __init__(self, network: nn.Cell) -> None:
        config, head_size = network.config, network.width // network.config.num_heads
        rows = ("B", "L", network.block_count * 2 * config.num_heads, head_size)
        text = Field("text", dtype_name(network.compute_dtype), rows)
        super().__init__(network, (text, _TEXT_MASK, NOISY_FRAMES, *sample_fields(*config.size_names)))
        self.text_inputs, self.predicts_variance = _caption_fields(config), config.pred_sigma
        self.by_block = ops.Split(2, network.block_count)

    def project_text(self, *inputs: Tensor) -> Tensor:
        text = self.network.embed_text(self.network.y_embedder.blank(*inputs))
        return ops.cat(
            [self.network.block_at(index).cross_attn.project(text) for index in range(self.network.block_count)], 2
        )

    def predict(self, noisy: Tensor, timestep: Tensor, conditions: tuple[Tensor, ...]) -> Tensor:
        (text, mask, x_mask), sizes = conditions[:3], conditions[3:]
        return self.network.denoise(
            noisy, timestep, self.by_block(text), mask, self.network.token_frames(x_mask), sizes
        )
