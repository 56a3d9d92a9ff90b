"""STDiT3, the denoiser of Open-Sora 1.2."""

from dataclasses import dataclass

import mindspore as ms
from mindspore import Tensor, lazy_inline, nn, ops

from mindone_opensora.backend.kernels import Kernels
from mindone_opensora.layers.attention import CrossAttention, SelfAttention
from mindone_opensora.layers.embeddings import (
    CaptionEmbedder,
    PatchEmbedder,
    Rotary,
    ScalarEmbedder,
    SpatialPositions,
    unpatchify,
)
from mindone_opensora.layers.linear import FeedForward, Linear, SiLU
from mindone_opensora.layers.norm import ModulatedNorm
from mindone_opensora.layers.parameter import ZEROS, normal, parameter, xavier
from mindone_opensora.parallel.sequence import SequenceSplit
from mindone_opensora.parallel.topology import ALONE, Group


@dataclass(frozen=True)
class STDiT3Config:
    """Upstream's fields. The defaults are XL/2."""

    hidden_size: int = 1152
    depth: int = 28
    num_heads: int = 16
    patch_size: tuple[int, int, int] = (1, 2, 2)
    in_channels: int = 4
    mlp_ratio: float = 4.0
    caption_channels: int = 4096
    model_max_length: int = 300
    input_sq_size: float = 512
    qk_norm: bool = True
    pred_sigma: bool = True

    def __post_init__(self) -> None:
        if min(self.hidden_size, self.depth, self.num_heads, self.in_channels, *self.patch_size) < 1:
            raise ValueError("every size must be at least 1")
        if self.hidden_size % 4 or self.hidden_size % (2 * self.num_heads):
            raise ValueError(
                f"hidden_size {self.hidden_size} must be a multiple of 4 and of twice num_heads {self.num_heads}"
            )


PRESETS = {
    "XL/2": STDiT3Config(),
    "3B/2": STDiT3Config(hidden_size=1872, num_heads=26),
    "tiny": STDiT3Config(hidden_size=64, depth=2, num_heads=2, model_max_length=32),
}


class Block(nn.Cell):
    @lazy_inline(policy="front")
    def __init__(self, config: STDiT3Config, temporal: bool, kernels: Kernels, group: Group) -> None:
        super().__init__()
        width = config.hidden_size
        output_draw = ZEROS if temporal else xavier  # a new temporal block is the identity
        self.scale_shift_table = parameter((6, width), kernels.dtype, normal(width**-0.5))
        self.attn = SelfAttention(width, config.num_heads, config.qk_norm, temporal, kernels, output_draw)
        self.cross_attn = CrossAttention(width, config.num_heads, kernels, output_draw)
        self.mlp = FeedForward(width, int(width * config.mlp_ratio), width, kernels, output_draw)
        self.modulate = ModulatedNorm(kernels)
        self.spread = kernels.spread
        self.split = ops.Split(2, 6)
        self.sequence = SequenceSplit(ALONE if temporal else group, kernels)

    def construct(
        self, x: Tensor, modulation: Tensor, text: Tensor, keep: Tensor | None, rotation: Tensor, positions: Tensor
    ) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.split(modulation + self.scale_shift_table)
        whole_frames = self.sequence.to_frames(self.modulate(x, shift, scale), positions.shape[0])
        x = x + self.spread(gate, x) * self.sequence.to_sites(self.attn(whole_frames, rotation), x)
        x = x + self.cross_attn(x, text, keep)
        return x + self.spread(mlp_gate, x) * self.mlp(self.modulate(x, mlp_shift, mlp_scale))


class FinalLayer(nn.Cell):
    def __init__(self, width: int, outputs: int, kernels: Kernels) -> None:
        super().__init__()
        self.scale_shift_table = parameter((2, width), kernels.dtype, normal(width**-0.5))
        self.linear = Linear(width, outputs, kernels)
        self.modulate = ModulatedNorm(kernels)
        self.split = ops.Split(2, 2)

    def construct(self, x: Tensor, condition: Tensor, clean_condition: Tensor, noisy: Tensor | None) -> Tensor:
        x = self.modulated(x, condition)
        if noisy is None:
            return self.linear(x)
        # The released weights were trained with clean frames modulated twice: by the real time, then by time 0.
        return self.linear(x) * noisy + self.linear(self.modulated(x, clean_condition)) * (1 - noisy)

    def modulated(self, x: Tensor, condition: Tensor) -> Tensor:
        shift, scale = self.split(ops.tile(condition + self.scale_shift_table, (1, x.shape[1], 1, 1)))
        return self.modulate(x, shift, scale)


def _repeat_to(rows: Tensor, batch: int) -> Tensor:
    """[a, b] becomes [a, b, a, b], so that both halves of a guided batch share their conditions."""
    return ops.tile(rows, (batch // rows.shape[0],) + (1,) * (rows.ndim - 1))


class STDiT3(nn.Cell):
    def __init__(self, config: STDiT3Config, kernels: Kernels, group: Group = ALONE) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size
        self.width, self.patch, self.base_size = width, config.patch_size, float(config.input_sq_size)
        self.in_channels = config.in_channels
        self.out_channels = config.in_channels * (2 if config.pred_sigma else 1)
        self.compute_dtype = kernels.dtype

        self.rope = Rotary(width // config.num_heads, kernels)
        self.positions = SpatialPositions(width)
        self.x_embedder = PatchEmbedder(config.in_channels, width, config.patch_size, kernels)
        self.t_embedder = ScalarEmbedder(width, kernels)
        self.fps_embedder = ScalarEmbedder(width, kernels, (normal(0.02), ZEROS))
        self.t_block = nn.SequentialCell([SiLU(), Linear(width, 6 * width, kernels)])
        self.y_embedder = CaptionEmbedder(config.caption_channels, width, config.model_max_length, kernels)
        self.spatial_blocks = nn.CellList([Block(config, False, kernels, group) for _ in range(config.depth)])
        self.temporal_blocks = nn.CellList([Block(config, True, kernels, group) for _ in range(config.depth)])
        patch_values = self.patch[0] * self.patch[1] * self.patch[2] * self.out_channels
        self.final_layer = FinalLayer(width, patch_values, kernels)
        self.sequence = SequenceSplit(group, kernels)

    def blocks(self) -> list[nn.Cell]:
        """The units of recomputation."""
        return [*self.spatial_blocks, *self.temporal_blocks]

    def construct(
        self,
        x: Tensor,
        timestep: Tensor,
        y: Tensor,
        mask: Tensor | None = None,
        x_mask: Tensor | None = None,
        fps: Tensor | None = None,
        height: Tensor | None = None,
        width: Tensor | None = None,
    ) -> Tensor:
        """Latents [B, C, T, H, W] to fp32 predictions of that size.

        `y` is [B, 1, L, C] and `mask` marks its real tokens. `x_mask` [B, T] is False on clean frames. `height` and
        `width` are in pixels, and those of the first sample count for all.
        """
        if fps is None or height is None or width is None:
            raise TypeError("STDiT3 needs fps, height and width.")
        tokens = self.x_embedder(x)
        batch, frames, rows, columns, _ = tokens.shape
        scale = ops.sqrt(height[:1].astype(ms.float32) * width[:1].astype(ms.float32)) / self.base_size
        positions = ops.stop_gradient(self.positions(rows, columns, scale)).reshape(-1, self.width)
        tokens = tokens.reshape(batch, frames, -1, self.width) + positions.astype(self.compute_dtype)

        rate = self.fps_embedder(_repeat_to(fps.astype(ms.float32), batch))
        condition = (self.t_embedder(timestep) + rate).reshape(-1, 1, 1, self.width)
        clean_condition = (self.t_embedder(ops.zeros_like(timestep)) + rate).reshape(-1, 1, 1, self.width)
        modulation = self.t_block(condition).reshape(-1, 1, 6, self.width)
        noisy = None
        if x_mask is None:
            modulation = ops.tile(modulation, (1, frames, 1, 1))
        else:
            # Chosen once for each frame, so no block has to modulate twice and select.
            noisy = x_mask.astype(self.compute_dtype).reshape(batch, frames, 1, 1)
            modulation = modulation * noisy + self.t_block(clean_condition).reshape(-1, 1, 6, self.width) * (1 - noisy)

        text = self.y_embedder(y.reshape(batch, y.shape[2], y.shape[3]))
        keep = None if mask is None else _repeat_to((mask != 0).astype(ms.float32), batch)
        rotation = self.rope(batch, frames)

        tokens = self.sequence.split(tokens)
        for index in range(len(self.spatial_blocks)):
            tokens = self.spatial_blocks[index](tokens, modulation, text, keep, rotation, positions)
            tokens = self.temporal_blocks[index](tokens, modulation, text, keep, rotation, positions)
        tokens = self.final_layer(tokens, condition, clean_condition, noisy).astype(ms.float32)
        return unpatchify(self.sequence.join(tokens, rows * columns), self.patch, self.out_channels, x)
