"""STDiT2, the denoiser of Open-Sora 1.1."""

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
class STDiT2Config(STDiTConfig):
    kind = "STDiT2"
    blocks_per_level = 1
    size_names = ("fps", "height", "width", "num_frames", "ar")

    model_max_length: int = 200
    qk_norm_legacy: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hidden_size % 12:
            raise ValueError(f"hidden_size {self.hidden_size} must be a multiple of 12")
        if not self.pred_sigma:
            raise ValueError("pred_sigma must be true, since Open-Sora 1.1 learns its variance")


PRESETS = {"XL/2": STDiT2Config(), "tiny": STDiT2Config(hidden_size=72, depth=2, num_heads=2, model_max_length=32)}


class Block(nn.Cell):
    @lazy_inline(policy="front")
    def __init__(self, config: STDiT2Config, kernels: Kernels, group: Group) -> None:
        super().__init__()
        width, heads = config.hidden_size, config.num_heads
        self.scale_shift_table = parameter((6, width), kernels.dtype, normal(width**-0.5))
        self.scale_shift_table_temporal = parameter((3, width), kernels.dtype, normal(width**-0.5))
        self.attn = SelfAttention(width, heads, config.qk_norm, False, kernels)
        self.attn_temp = SelfAttention(width, heads, config.qk_norm, True, kernels, ZEROS, config.qk_norm_legacy)
        self.cross_attn = CrossAttention(width, heads, kernels, ZEROS)
        self.mlp = FeedForward(width, int(width * config.mlp_ratio), width, kernels)
        self.modulate = kernels.modulated_norm(NORM_EPS, 1.0)
        self.add = ops.AddN()  # under dynamic shapes, the gradient of `+` would copy both ways in case it broadcast
        self.gated, self.last_gated, self.cast = kernels.gate(False), kernels.gate(True), ops.Cast()
        self.split = ops.Split(2, 9).recompute(False)  # the rows are small
        self.sequence = SequenceSplit(group, kernels)

    def construct(
        self, x: Tensor, modulation: Tensor, text: Tensor, keep: Tensor | None, rotation: Tensor, positions: Tensor
    ) -> Tensor:
        tables = ops.cat((self.scale_shift_table, self.scale_shift_table_temporal))
        rows = self.split(modulation + self.cast(tables, ms.float32))
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate, time_shift, time_scale, time_gate = rows
        whole_frames = self.sequence.to_frames(self.modulate(x, shift, scale), positions.shape[0])
        x = self.add((x, self.gated(gate, self.sequence.to_sites(self.attn(whole_frames, rotation), x))))
        x = self.add((x, self.gated(time_gate, self.attn_temp(self.modulate(x, time_shift, time_scale), rotation))))
        x = self.add((x, self.cross_attn(x, text, keep)))
        return self.add((x, self.last_gated(mlp_gate, self.mlp(self.modulate(x, mlp_shift, mlp_scale)))))


class STDiT2(STDiT):
    config_class = STDiT2Config

    def __init__(self, config: STDiT2Config, kernels: Kernels, group: Group = ALONE) -> None:
        super().__init__(config, kernels, group, xavier)
        width, small = config.hidden_size, normal(0.02)
        self.t_embedder = ScalarEmbedder(width, kernels, (small, small))
        self.csize_embedder = ScalarEmbedder(width // 3, kernels)
        self.ar_embedder = ScalarEmbedder(width // 3, kernels)
        self.fl_embedder = ScalarEmbedder(width, kernels)
        self.fps_embedder = ScalarEmbedder(width, kernels)
        self.t_block = nn.SequentialCell([SiLU(), Linear(width, 6 * width, kernels, draw=small)])
        self.t_block_temp = nn.SequentialCell([SiLU(), Linear(width, 3 * width, kernels, draw=small)])
        self.y_embedder = CaptionEmbedder(config.caption_channels, width, config.model_max_length, kernels, small)
        self.blocks = nn.CellList([Block(config, kernels, group) for _ in range(config.depth)])
        self.final_layer = FinalLayer(config, kernels, ZEROS)

    def units(self) -> list[nn.Cell]:
        return list(self.blocks)

    def conditions(self, timestep: Tensor, sizes: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        fps, height, width, frames, ratio = [repeat_to(size.astype(ms.float32), timestep.shape[0]) for size in sizes]
        space = ops.cat((self.csize_embedder(height), self.csize_embedder(width), self.ar_embedder(ratio)), 1)
        time = self.fl_embedder(frames) + self.fps_embedder(fps)
        now, clean = self.t_embedder(timestep), self.t_embedder(ops.zeros_like(timestep))
        modulations = self.modulation(now, space, time), self.modulation(clean, space, time)
        # The released weights' final layer knows the size at time 0 only.
        return modulations + (now.reshape(-1, 1, 1, self.width), (clean + space).reshape(-1, 1, 1, self.width))

    def modulation(self, level: Tensor, space: Tensor, time: Tensor) -> Tensor:
        return ops.cat((self.t_block(level + space), self.t_block_temp(level + time)), 1).reshape(-1, 1, 9, self.width)

    def block_at(self, index: int) -> nn.Cell:
        return self.blocks[index]

    def construct(
        self,
        x: Tensor,
        timestep: Tensor,
        y: Tensor,
        mask: Tensor | None = None,
        x_mask: Tensor | None = None,
        num_frames: Tensor | None = None,
        height: Tensor | None = None,
        width: Tensor | None = None,
        ar: Tensor | None = None,
        fps: Tensor | None = None,
    ) -> Tensor:
        """As STDiT3's. The first half of the result's channels is the noise, and the second decides the variance."""
        if fps is None or height is None or width is None or num_frames is None or ar is None:
            raise TypeError("STDiT2 needs num_frames, height, width, ar and fps.")
        return self.predict(x, timestep, y, mask, x_mask, (fps, height, width, num_frames, ar))
