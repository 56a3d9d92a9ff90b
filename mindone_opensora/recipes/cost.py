"""The arithmetic of one STDiT3 training step."""

from typing import NamedTuple

from mindone_opensora.models.stdit3 import STDiT3Config
from mindone_opensora.models.vae.opensora import OpenSoraVAEConfig
from mindone_opensora.recipes.protocol import BatchShape


class Cost(NamedTuple):
    tokens: int
    flops: float


def token_grid(shape: BatchShape, model: STDiT3Config, vae: OpenSoraVAEConfig) -> tuple[int, int]:
    """The frames of one sample, and the sites of one frame, in tokens."""
    frames, rows, columns = (
        -(-size // patch) for size, patch in zip(vae.latent_size(*shape[1:]), model.patch_size, strict=True)
    )
    return frames, rows * columns


def training_flops(shape: BatchShape, model: STDiT3Config, vae: OpenSoraVAEConfig, text_tokens: int) -> Cost:
    """Matrix products of the blocks, forward and backward. Recomputation is not counted, as is usual for MFU."""
    frames, sites = token_grid(shape, model, vae)
    tokens, width = shape.samples * frames * sites, model.hidden_size
    projections = (6 + 2 * model.mlp_ratio) * width * tokens + 2 * width * shape.samples * text_tokens
    attention = 2 * tokens * ((sites + frames) / 2 + text_tokens)
    return Cost(tokens, 3 * 2 * 2 * model.depth * width * (projections + attention))
