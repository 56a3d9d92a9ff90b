"""The arithmetic of one STDiT training step."""

from typing import NamedTuple

from mindone_opensora.families.opensora.stdit import STDiTConfig
from mindone_opensora.families.opensora.vae import LatentSpace
from mindone_opensora.training.recipe import BatchShape


class Cost(NamedTuple):
    tokens: int
    flops: float


def token_grid(shape: BatchShape, model: STDiTConfig, vae: LatentSpace) -> tuple[int, int]:
    """The frames of one sample, and the sites of one frame, in tokens."""
    frames, rows, columns = (
        -(-size // patch) for size, patch in zip(vae.latent_size(*shape[1:]), model.patch_size, strict=True)
    )
    return frames, rows * columns


def training_flops(shape: BatchShape, model: STDiTConfig, vae: LatentSpace, text_tokens: int) -> Cost:
    """Matrix products of the blocks, forward and backward. Recomputation is not counted, as is usual for MFU."""
    frames, sites = token_grid(shape, model, vae)
    tokens, width = shape.samples * frames * sites, model.hidden_size
    self_attentions = 8 * width * tokens + 2 * tokens * (sites + frames)
    cross_attention = 2 * width * (tokens + shape.samples * text_tokens) + 2 * tokens * text_tokens
    level = self_attentions + model.blocks_per_level * (cross_attention + 2 * model.mlp_ratio * width * tokens)
    return Cost(tokens, 3 * 2 * model.depth * width * level)
