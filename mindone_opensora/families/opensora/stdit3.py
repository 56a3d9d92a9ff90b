"""STDiT3, the denoiser of Open-Sora 1.2."""

from dataclasses import dataclass

import mindspore as ms
from mindspore import Tensor, lazy_inline, nn, ops

from mindone_opensora.backend.kernels import Kernels
from mindone_opensora.families.opensora.stdit import NORM_EPS, FinalLayer, STDiT, STDiTConfig, repeat_to
from mindone_opensora.layers.attention import CrossAttention, SelfAttention
from mindone_opensora.layers.embeddings import CaptionEmbedder, ScalarEmbedder
from mindone_opensora.layers.linear import FeedForward, Linear, SiLU
from mindone_opensora.layers.parameter import ZEROS, normal, parameter, xavier
from mindone_opensora.parallel.sequence import SequenceSplit
from mindone_opensora.parallel.topology import ALONE, Group


@dataclass(frozen=True)
class STDiT3Config(STDiTConfig):
    kind = "STDiT3"
    blocks_per_level = 2
    size_names = ("fps", "height", "width")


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
        self.modulate = kernels.modulated_norm(NORM_EPS, 1.0)
        self.add = ops.AddN()  # under dynamic shapes, the gradient of `+` would copy both ways in case it broadcast
        self.gated, self.last_gated, self.cast = kernels.gate(False), kernels.gate(True), ops.Cast()
        self.split = ops.Split(2, 6).recompute(False)  # the rows are small
        self.sequence = SequenceSplit(ALONE if temporal else group, kernels)

    def construct(
        self, x: Tensor, modulation: Tensor, text: Tensor, keep: Tensor | None, rotation: Tensor, positions: Tensor
    ) -> Tensor:
        rows = modulation + self.cast(self.scale_shift_table, ms.float32)
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.split(rows)
        whole_frames = self.sequence.to_frames(self.modulate(x, shift, scale), positions.shape[0])
        x = self.add((x, self.gated(gate, self.sequence.to_sites(self.attn(whole_frames, rotation), x))))
        x = self.add((x, self.cross_attn(x, text, keep)))
        return self.add((x, self.last_gated(mlp_gate, self.mlp(self.modulate(x, mlp_shift, mlp_scale)))))


class STDiT3(STDiT):
    config_class = STDiT3Config

    def __init__(self, config: STDiT3Config, kernels: Kernels, group: Group = ALONE) -> None:
        super().__init__(config, kernels, group)
        width = config.hidden_size
        self.t_embedder = ScalarEmbedder(width, kernels)
        self.fps_embedder = ScalarEmbedder(width, kernels, (normal(0.02), ZEROS))
        self.t_block = nn.SequentialCell([SiLU(), Linear(width, 6 * width, kernels)])
        self.y_embedder = CaptionEmbedder(config.caption_channels, width, config.model_max_length, kernels)
        self.spatial_blocks = nn.CellList([Block(config, False, kernels, group) for _ in range(config.depth)])
        self.temporal_blocks = nn.CellList([Block(config, True, kernels, group) for _ in range(config.depth)])
        self.final_layer = FinalLayer(config, kernels)

    def units(self) -> list[nn.Cell]:
        return [*self.spatial_blocks, *self.temporal_blocks]

    def conditions(self, timestep: Tensor, sizes: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        rate = self.fps_embedder(repeat_to(sizes[0].astype(ms.float32), timestep.shape[0]))
        now = (self.t_embedder(timestep) + rate).reshape(-1, 1, 1, self.width)
        clean = (self.t_embedder(ops.zeros_like(timestep)) + rate).reshape(-1, 1, 1, self.width)
        rows = (-1, 1, 6, self.width)
        return self.t_block(now).reshape(rows), self.t_block(clean).reshape(rows), now, clean

    def block_at(self, index: int) -> nn.Cell:
        return self.temporal_blocks[index // 2] if index % 2 else self.spatial_blocks[index // 2]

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
        return self.predict(x, timestep, y, mask, x_mask, (fps, height, width))
