"""The transformer of CogVideoX 1.0 and 1.5, for text and image to video."""

import math
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, lazy_inline, nn, ops

from mindone_opensora.backend.kernels import Kernels
from mindone_opensora.families.cogvideox.architecture import CogVideoXConfig
from mindone_opensora.layers.blocks import AttentionBlock, Tensors
from mindone_opensora.layers.embeddings import PatchProjection, TimestepEmbedding
from mindone_opensora.layers.linear import DiffusersFeedForward, Linear
from mindone_opensora.layers.norm import LayerNorm
from mindone_opensora.layers.parameter import parameter
from mindone_opensora.layers.rotary import RotatePairs, RotationTables
from mindone_opensora.parallel.sequence import HeadSplit
from mindone_opensora.parallel.topology import ALONE, Group

HEAD_NORM_EPS = 1e-6
OFS = 2.0  # the one value that upstream ever gives the ofs embedding


class _Modulation(nn.Cell):
    """A norm, and the linear layer that makes `count` vectors [B, 1, D] of the condition."""

    def __init__(self, config: CogVideoXConfig, count: int, kernels: Kernels) -> None:
        super().__init__()
        self.linear = Linear(config.time_embed_dim, count * config.width, kernels)
        self.linear.is_sensitive = True
        self.norm = LayerNorm(config.width, kernels, config.norm_eps)
        self.split, self.cast = ops.Split(1, count), ops.Cast()
        self.vectors = (-1, count, config.width)

    def construct(self, condition: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
        # Without `depend` the compiler would run this layer, and fetch its weight, for all blocks at once.
        return self.split(self.cast(self.linear(ops.depend(condition, tokens)), ms.float32).reshape(self.vectors))


class _Attention(nn.Cell):
    def __init__(self, config: CogVideoXConfig, kernels: Kernels, group: Group) -> None:
        super().__init__()
        width, self.heads, self.head_size = config.width, config.num_attention_heads, config.attention_head_dim
        self.norm_q = LayerNorm(self.head_size, kernels, HEAD_NORM_EPS)
        self.norm_k = LayerNorm(self.head_size, kernels, HEAD_NORM_EPS)
        self.to_q = Linear(width, width, kernels)
        self.to_k = Linear(width, width, kernels)
        self.to_v = Linear(width, width, kernels)
        self.to_out = nn.SequentialCell([Linear(width, width, kernels)])
        self.sequence = HeadSplit(group, kernels, self.heads, config.max_text_seq_length)
        # Samples are the only rows, and no batch of them comes near the kernel's limit.
        self.attend = kernels.attention(self.head_size, self.heads)
        self.rotate = RotatePairs(kernels)

    def project(self, x: Tensor, rotation: Tensors, video_length: int) -> tuple[Tensor, Tensor, Tensor]:
        by_head = (x.shape[0], x.shape[1], self.heads, self.head_size)
        query = self.rotate(self.norm_q(self.to_q(x).reshape(by_head)), rotation)
        key = self.rotate(self.norm_k(self.to_k(x).reshape(by_head)), rotation)
        query = self.sequence.to_heads(query, video_length)
        key = self.sequence.to_heads(key, video_length)
        return query, key, self.sequence.to_heads(self.to_v(x).reshape(by_head), video_length)

    def output(self, mixed: Tensor, like: Tensor) -> Tensor:
        return self.to_out(self.sequence.to_tokens(mixed).reshape(like.shape))


class Block(AttentionBlock):
    """Text and video share the weights but not the modulation, so they part for the norms and the gates.

    The block takes and gives one tensor. With two, the compiler recomputes blocks before their turn.
    `others` are the condition, a vector whose length is the whole video's, and any tensors of the rotation.
    """

    @lazy_inline(policy="front")
    def __init__(self, config: CogVideoXConfig, kernels: Kernels, group: Group) -> None:
        super().__init__()
        self.norm1 = _Modulation(config, 6, kernels)
        self.attn1 = _Attention(config, kernels, group)
        self.norm2 = _Modulation(config, 6, kernels)
        self.ff = DiffusersFeedForward(config.width, 4 * config.width, config.width, kernels)
        self.gated, self.add = kernels.gate(False), ops.AddN()
        self.text_rows, self.compute_dtype = config.max_text_seq_length, kernels.dtype

    def attention(self) -> nn.Cell:
        return self.attn1.attend

    def before_attention(self, tokens: Tensor, others: Tensors) -> tuple[Tensor, Tensor, Tensor, Any]:
        (condition, video_rows), (text, video) = others[:2], self.parted(tokens)
        joined, gates = self.enter(self.norm1, text, video, condition)
        query, key, value = self.attn1.project(joined, others[2:], video_rows.shape[0])
        return query, key, value, (tokens, text, video, gates)

    def results(self, mixed: Tensor, carried: Any, condition: Tensor) -> tuple[Tensor, Tensor]:
        tokens, text, video, gates = carried
        text, video = self.leave(self.attn1.output(mixed, tokens), text, video, gates)
        joined, gates = self.enter(self.norm2, text, video, condition)
        return self.leave(self.ff(joined), text, video, gates)

    def after_attention(self, mixed: Tensor, carried: Any, others: Tensors) -> Tensor:
        return ops.cat(self.results(mixed, carried, others[0]), 1)

    def construct(self, tokens: Tensor, *others: Tensor) -> Tensor:
        query, key, value, carried = self.before_attention(tokens, others)
        return ops.cat(self.results(self.attn1.attend(query, key, value, None), carried, others[0]), 1)

    def parted(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """`mint.split` would move fewer bytes, but the compiler keeps what it views instead of recomputing it."""
        return tokens[:, : self.text_rows], tokens[:, self.text_rows :]

    def enter(self, modulation: Any, text: Tensor, video: Tensor, condition: Tensor) -> tuple[Tensor, Any]:
        shift, scale, gate, text_shift, text_scale, text_gate = modulation(condition, video)
        parts = (modulation.norm(text, text_shift, text_scale), modulation.norm(video, shift, scale))
        return ops.cat(parts, 1), (text_gate, gate)

    def leave(self, branch: Tensor, text: Tensor, video: Tensor, gates: Any) -> tuple[Tensor, Tensor]:
        for_text, for_video = self.parted(branch)
        return self.add((text, self.gated(gates[0], for_text))), self.add((video, self.gated(gates[1], for_video)))


class _Tokens(nn.Cell):
    def __init__(self, config: CogVideoXConfig, kernels: Kernels) -> None:
        super().__init__()
        self.side, self.depth, self.channels = config.patch_size, config.patch_frames, config.in_channels
        self.values = self.channels * self.depth * self.side**2
        self.compute_dtype = kernels.dtype
        self.proj: nn.Cell
        if config.patch_size_t:  # these have a bias whatever patch_bias says
            self.proj = Linear(self.values, config.width, kernels)
        else:
            square: Any = (self.side, self.side)
            self.proj = PatchProjection(self.channels, config.width, square, kernels, None)
            if not config.patch_bias:
                self.proj.bias = None
        self.text_proj = Linear(config.text_embed_dim, config.width, kernels)
        rows = config.max_text_seq_length
        self.is_learned = config.use_learned_positional_embeddings
        if self.is_learned:
            self.pos_embedding = parameter(
                (1, rows + math.prod(config.sample_grid), config.width),
                kernels.dtype,
                lambda rng, shape: np.pad(config.additive_table(config.sample_grid), ((rows, 0), (0, 0)))[None],
                trainable=False,
            )

    def construct(self, latents: Tensor, text: Tensor, positions: Tensor | None) -> Tensor:
        batch, _, _, height, width = latents.shape
        x = latents.astype(self.compute_dtype).reshape(-1, self.depth, self.channels, height, width)
        x = x.transpose(0, 2, 1, 3, 4)
        x = x.reshape(-1, self.channels * self.depth, height // self.side, self.side, width // self.side, self.side)
        video = self.proj(x.transpose(0, 2, 4, 1, 3, 5).reshape(batch, -1, self.values))
        text = self.text_proj(text.astype(self.compute_dtype))
        if positions is not None:
            return ops.cat((text, video + positions.astype(self.compute_dtype)), 1)
        tokens = ops.cat((text, video), 1)
        return tokens + self.pos_embedding if self.is_learned else tokens


class CogVideoXTransformer(nn.Cell):
    config_class = CogVideoXConfig

    def __init__(self, config: CogVideoXConfig, kernels: Kernels, group: Group = ALONE) -> None:
        """The ranks of `group` share each sample."""
        super().__init__()
        self.config = config
        self.side, self.depth, self.channels = config.patch_size, config.patch_frames, config.out_channels
        self.heads, self.head_size = config.num_attention_heads, config.attention_head_dim
        self.text_rows = config.max_text_seq_length
        self.is_rotary = config.use_rotary_positional_embeddings
        self.compute_dtype = kernels.dtype
        self.sequence = HeadSplit(group, kernels, self.heads, self.text_rows)
        self.tables = RotationTables(self.heads, self.head_size, kernels, self.sequence)
        self.usual_ofs = Tensor(np.full(1, OFS, np.float32))

        self.patch_embed = _Tokens(config, kernels)
        self.time_embedding = TimestepEmbedding(config.width, config.time_embed_dim, kernels)
        ofs = config.ofs_embed_dim
        self.ofs_embedding = TimestepEmbedding(ofs, ofs, kernels) if ofs else None
        self.transformer_blocks = nn.CellList([Block(config, kernels, group) for _ in range(config.num_layers)])
        self.norm_final = LayerNorm(config.width, kernels, config.norm_eps)
        self.norm_out = _Modulation(config, 2, kernels)
        self.proj_out = Linear(config.width, self.channels * self.depth * self.side**2, kernels)

    def units(self) -> list[nn.Cell]:
        """The blocks, which are the units of recomputation."""
        return list(self.transformer_blocks)

    def construct(
        self,
        latents: Tensor,
        text: Tensor,
        timestep: Tensor,
        rotation: Tensor | None = None,
        positions: Tensor | None = None,
        ofs: Tensor | None = None,
    ) -> Tensor:
        """Latents [B, F, C, H, W], with the frames first as in diffusers, to fp32 predictions in that layout.

        `text` is [B, max_text_seq_length, C]. `rotation` and `positions` come from `config.tables`.
        """
        tokens, for_blocks, for_head = self.embed(latents, text, timestep, rotation, positions, ofs)
        for block in self.transformer_blocks:
            tokens = block(tokens, *for_blocks)
        return self.head(tokens, for_head)

    def embed(
        self,
        latents: Tensor,
        text: Tensor,
        timestep: Tensor,
        rotation: Tensor | None,
        positions: Tensor | None,
        ofs: Tensor | None,
    ) -> tuple[Tensor, Tensors, Any]:
        if (rotation is None) == self.is_rotary or (rotation is None and positions is None):
            raise TypeError("CogVideoX needs the tables that `config.tables` gives.")
        if ops.isconstant(text.shape[1]) and text.shape[1] != self.text_rows:
            raise ValueError("CogVideoX needs text that is padded to max_text_seq_length.")
        tokens = self.patch_embed(latents, text, positions)
        video_rows = ops.zeros((tokens.shape[1] - self.text_rows,), ms.float32)
        condition, turns = ops.silu(self.condition(timestep, ofs)), self.turns(rotation, text)
        return self.sequence.split(tokens), (condition, video_rows) + turns, (latents, condition, video_rows)

    def head(self, tokens: Tensor, for_head: Any) -> Tensor:
        latents, condition, video_rows = for_head
        video = tokens[:, self.text_rows :]
        shift, scale = self.norm_out(condition, video)
        patches = self.proj_out(self.norm_out.norm(self.norm_final(video), shift, scale)).astype(ms.float32)
        patches = self.sequence.join(patches, video_rows.shape[0])

        batch, frames, _, height, width = latents.shape
        x = patches.reshape(
            -1, height // self.side, width // self.side, self.channels * self.depth, self.side, self.side
        )
        x = x.transpose(0, 3, 1, 4, 2, 5).reshape(-1, self.channels, self.depth, height, width)
        return x.transpose(0, 2, 1, 3, 4).reshape(batch, frames, self.channels, height, width)

    def condition(self, timestep: Tensor, ofs: Tensor | None) -> Tensor:
        if self.ofs_embedding is None:
            return self.time_embedding(timestep)
        return self.time_embedding(timestep) + self.ofs_embedding(self.usual_ofs if ofs is None else ofs)

    def turns(self, rotation: Tensor | None, text: Tensor) -> tuple[Tensor, ...]:
        """What every block needs to rotate the joint sequence. The text turns by 0, so nothing is split for it."""
        if rotation is None:
            return ()
        batch, length, _ = text.shape
        zeros = ops.zeros((length, self.head_size), ms.float32)
        cos, sin = ops.cat((zeros + 1, rotation[0])), ops.cat((zeros, rotation[1]))
        return self.tables(cos, sin, batch)
