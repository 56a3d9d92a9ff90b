"""Wan's transformer, under diffusers' names.

As in the original, the time's layers, the modulation, the norms, the residual stream and the head are fp32.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import mindspore as ms
import numpy as np
from mindspore import Tensor, lazy_inline, nn, ops

from mindone_opensora.backend.kernels import Kernels
from mindone_opensora.layers.blocks import AttentionBlock, Tensors
from mindone_opensora.layers.embeddings import PatchProjection, TimestepEmbedding, frequencies, unpatchify
from mindone_opensora.layers.linear import DiffusersFeedForward, Linear
from mindone_opensora.layers.norm import LayerNorm, RMSNorm
from mindone_opensora.layers.parameter import ZEROS, normal, parameter
from mindone_opensora.layers.rotary import RotatePairs, RotationTables
from mindone_opensora.parallel.sequence import HeadSplit
from mindone_opensora.parallel.topology import ALONE, Group

_IMAGE_NORM_EPS = 1e-5
_batch_matmul, _add = ops.BatchMatMul(), ops.AddN()
# For the stream. An `astype` with the same types and shapes as one in a block would keep that from being recomputed.
_cast = ops.Cast()


@dataclass(frozen=True)
class WanConfig:
    """The defaults are diffusers', which are the 14B's."""

    kind: ClassVar[str] = "WanTransformer3DModel"

    patch_size: tuple[int, int, int] = (1, 2, 2)
    num_attention_heads: int = 40
    attention_head_dim: int = 128
    in_channels: int = 16
    out_channels: int = 16
    text_dim: int = 4096
    freq_dim: int = 256
    ffn_dim: int = 13824
    num_layers: int = 40
    cross_attn_norm: bool = True
    eps: float = 1e-6
    image_dim: int | None = None
    added_kv_proj_dim: int | None = None
    rope_max_seq_len: int = 1024
    text_len: int = 512
    pos_embed_seq_len: int | None = None  # the tokens of a first and a last image

    def __post_init__(self) -> None:
        sizes = (*self.patch_size, self.num_attention_heads, self.out_channels, self.ffn_dim, self.num_layers)
        if min(*sizes, self.text_dim, self.freq_dim, self.text_len) < 1 or self.patch_size[0] != 1:
            raise ValueError("every size must be positive, and a patch must hold one frame")
        if self.attention_head_dim % 2 or self.attention_head_dim < 6 or self.freq_dim % 2:
            raise ValueError("attention_head_dim and freq_dim must be even, and the former at least 6")
        if self.takes_image and self.in_channels <= 2 * self.out_channels:
            raise ValueError("in_channels must equal out_channels, or hold the latents, a mask and an image's latents")
        if self.added_kv_proj_dim != (self.width if self.image_dim else None) or (
            self.image_dim and not self.takes_image
        ):
            raise ValueError("image_dim needs channels for an image, and added_kv_proj_dim equal to the width")
        if self.pos_embed_seq_len and not self.image_dim:
            raise ValueError("pos_embed_seq_len needs image_dim")

    @property
    def width(self) -> int:
        return self.num_attention_heads * self.attention_head_dim

    @property
    def depth(self) -> int:
        """The blocks that a pass goes through."""
        return self.num_layers

    @property
    def takes_image(self) -> bool:
        return self.in_channels != self.out_channels

    @property
    def latent_channels(self) -> int:
        return self.out_channels

    @property
    def caption_channels(self) -> int:
        return self.text_dim

    @property
    def model_max_length(self) -> int:
        return self.text_len


def _in_fp32(kernels: Kernels) -> Kernels:
    return replace(kernels, precision="fp32")


class _Modulated(nn.Cell):
    """Gives each token its row of a modulation [B, K, D].

    K is 1 or the number of tokens, unless `choice` [B, tokens, K] marks each token's row. The 5B has only two times
    in a sample, so it stores no modulation for each token.
    """

    def __init__(self, config: WanConfig, count: int, kernels: Kernels) -> None:
        super().__init__()
        self.scale_shift_table = parameter((1, count, config.width), ms.float32, normal(config.width**-0.5))
        self.normalise, self.eps, self.width = kernels.layer_norm, config.eps, config.width
        self.modulate, self.gate = kernels.modulated_norm(config.eps, 1.0), kernels.gate(False)

    def is_shared(self, rows: Tensor) -> bool:
        return ops.isconstant(rows.shape[1]) and rows.shape[1] == 1

    def for_tokens(self, rows: Tensor, choice: Tensors) -> Tensor:
        return _batch_matmul(choice[0], rows) if choice else rows

    def modulated_norm(self, x: Tensor, shift: Tensor, scale: Tensor, choice: Tensors) -> Tensor:
        if self.is_shared(scale):
            return self.modulate(x, shift, scale)
        return self.normalise(x, self.eps) * self.for_tokens(scale + 1, choice) + self.for_tokens(shift, choice)

    def gated(self, x: Tensor, rows: Tensor, choice: Tensors) -> Tensor:
        wide = x.astype(ms.float32)
        return self.gate(rows, wide) if self.is_shared(rows) else wide * self.for_tokens(rows, choice)


class _Attention(nn.Cell):
    def __init__(self, config: WanConfig, kernels: Kernels) -> None:
        super().__init__()
        width, self.heads, self.head_size = config.width, config.num_attention_heads, config.attention_head_dim
        self.to_q = Linear(width, width, kernels)
        self.to_k = Linear(width, width, kernels)
        self.to_v = Linear(width, width, kernels)
        self.to_out = nn.SequentialCell([Linear(width, width, kernels)])
        self.norm_q = RMSNorm(width, kernels, config.eps)
        self.norm_k = RMSNorm(width, kernels, config.eps)
        # Samples are the only rows, and no batch of them comes near the kernel's limit.
        self.attend = kernels.attention(self.head_size, self.heads)

    def by_head(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], x.shape[1], self.heads, self.head_size)


class _SelfAttention(_Attention):
    """The norms span all heads, so they come before the ranks divide the heads."""

    def __init__(self, config: WanConfig, kernels: Kernels, group: Group) -> None:
        super().__init__(config, kernels)
        self.sequence, self.rotate = HeadSplit(group, kernels, self.heads, 0), RotatePairs(kernels)

    def project(self, x: Tensor, rotation: Tensors, length: int) -> tuple[Tensor, Tensor, Tensor]:
        query = self.sequence.to_heads(self.rotate(self.by_head(self.norm_q(self.to_q(x))), rotation), length)
        key = self.sequence.to_heads(self.rotate(self.by_head(self.norm_k(self.to_k(x))), rotation), length)
        return query, key, self.sequence.to_heads(self.by_head(self.to_v(x)), length)

    def output(self, mixed: Tensor, like: Tensor) -> Tensor:
        return self.to_out(self.sequence.to_tokens(mixed).reshape(like.shape))


class _CrossAttention(_Attention):
    def __init__(self, config: WanConfig, kernels: Kernels) -> None:
        super().__init__(config, kernels)
        self.attend.is_long = False
        if config.image_dim:
            self.add_k_proj = Linear(config.width, config.width, kernels)
            self.add_v_proj = Linear(config.width, config.width, kernels)
            self.norm_added_k = RMSNorm(config.width, kernels, config.eps)

    def construct(self, x: Tensor, text: Tensor, image: Tensors) -> Tensor:
        # Without `depend` the compiler would project the text, and fetch the weights, for all blocks at once.
        query, text = self.by_head(self.norm_q(self.to_q(x))), ops.depend(text, x)
        mixed = self.attend(query, self.by_head(self.norm_k(self.to_k(text))), self.by_head(self.to_v(text)), None)
        if image:
            tokens = ops.depend(image[0], x)
            key, value = self.norm_added_k(self.add_k_proj(tokens)), self.add_v_proj(tokens)
            mixed = _add((mixed, self.attend(query, self.by_head(key), self.by_head(value), None)))
        return self.to_out(mixed.reshape(x.shape))


class Block(_Modulated, AttentionBlock):
    """Reads the stream in the compute type, and gives what to add to it, in fp32.

    So the stream itself is never rounded, while recomputation keeps only half as many bytes for each block.
    `others` are the modulation, a vector whose length is the whole video's, the text, the three tensors of the
    rotation, any image tokens, and any choice among the times.
    """

    gives_change = True

    @lazy_inline(policy="front")
    def __init__(self, config: WanConfig, kernels: Kernels, group: Group) -> None:
        super().__init__(config, 6, kernels)
        self.attn1 = _SelfAttention(config, kernels, group)
        self.attn2 = _CrossAttention(config, kernels)
        self.norm2 = LayerNorm(config.width, _in_fp32(kernels), config.eps) if config.cross_attn_norm else None
        self.ffn = DiffusersFeedForward(config.width, config.ffn_dim, config.width, kernels)
        self.compute_dtype, self.images = kernels.dtype, int(bool(config.image_dim))
        self.split = ops.Split(2, 6)

    def attention(self) -> nn.Cell:
        return self.attn1.attend

    def before_attention(self, tokens: Tensor, others: Tensors) -> tuple[Tensor, Tensor, Tensor, Any]:
        (modulation, rows), rotation, choice = others[:2], others[3:6], others[6 + self.images :]
        parts = self.split(modulation + self.scale_shift_table.reshape(1, 1, -1))
        x = tokens.astype(ms.float32)
        inner = self.modulated_norm(x, parts[0], parts[1], choice).astype(self.compute_dtype)
        query, key, value = self.attn1.project(inner, rotation, rows.shape[0])
        return query, key, value, (x, parts)

    def changes(self, mixed: Tensor, carried: Any, others: Tensors) -> tuple[Tensor, Tensor]:
        """Return what the attentions add to the stream, and what the feed-forward adds."""
        (x, parts), text, image, choice = carried, others[2], others[6 : 6 + self.images], others[6 + self.images :]
        change = self.gated(self.attn1.output(mixed, x), parts[2], choice)
        inner = _add((x, change))
        inner = inner.astype(self.compute_dtype) if self.norm2 is None else self.norm2.into(inner, self.compute_dtype)
        change = _add((change, self.attn2(inner, text, image).astype(ms.float32)))
        inner = self.modulated_norm(_add((x, change)), parts[3], parts[4], choice).astype(self.compute_dtype)
        return change, self.gated(self.ffn(inner), parts[5], choice)

    def after_attention(self, mixed: Tensor, carried: Any, others: Tensors) -> Tensor:
        return _add(self.changes(mixed, carried, others))

    def construct(self, tokens: Tensor, *others: Tensor) -> Tensor:
        query, key, value, carried = self.before_attention(tokens, others)
        return _add(self.changes(self.attn1.attend(query, key, value, None), carried, others))


class _TextEmbedder(nn.Cell):
    def __init__(self, config: WanConfig, kernels: Kernels) -> None:
        super().__init__()
        self.linear_1 = Linear(config.text_dim, config.width, kernels)
        self.linear_2 = Linear(config.width, config.width, kernels)
        self.gelu, self.compute_dtype = kernels.gelu, kernels.dtype

    def construct(self, text: Tensor) -> Tensor:
        return self.linear_2(self.gelu(self.linear_1(text.astype(self.compute_dtype))))


class _ImageEmbedder(nn.Cell):
    def __init__(self, channels: int, width: int, positions: int | None, kernels: Kernels) -> None:
        super().__init__()
        self.pos_embed = parameter((1, positions, channels), ms.float32, ZEROS) if positions else None
        self.norm1 = LayerNorm(channels, _in_fp32(kernels), _IMAGE_NORM_EPS)
        self.ff = DiffusersFeedForward(channels, channels, width, _in_fp32(kernels), exact=True)
        self.norm2 = LayerNorm(width, _in_fp32(kernels), _IMAGE_NORM_EPS)
        self.compute_dtype = kernels.dtype

    def construct(self, tokens: Tensor) -> Tensor:
        tokens = tokens.astype(ms.float32)
        if self.pos_embed is not None:  # diffusers gives the two images as rows of their own
            tokens = tokens.reshape(-1, self.pos_embed.shape[1], self.pos_embed.shape[2]) + self.pos_embed
        return self.norm2(self.ff(self.norm1(tokens))).astype(self.compute_dtype)


class _Conditions(nn.Cell):
    def __init__(self, config: WanConfig, kernels: Kernels) -> None:
        super().__init__()
        self.time_embedder = TimestepEmbedding(config.freq_dim, config.width, _in_fp32(kernels))
        self.time_proj = Linear(
            config.width, 6 * config.width, _in_fp32(kernels), draw=normal(0.1 * config.width**-0.5)
        )
        self.text_embedder = _TextEmbedder(config, kernels)
        self.image_embedder = (
            _ImageEmbedder(config.image_dim, config.width, config.pos_embed_seq_len, kernels)
            if config.image_dim
            else None
        )


def _rotary_table(config: WanConfig) -> np.ndarray:
    """Return the cosines and sines as [2, axis, position, channel]. Each is 0 outside its own axis's channels."""
    size = config.attention_head_dim
    widths = (size - 4 * (size // 6), 2 * (size // 6), 2 * (size // 6))
    table = np.zeros((2, 3, config.rope_max_seq_len, size), np.float32)
    for axis, width in enumerate(widths):
        angles = np.outer(np.arange(config.rope_max_seq_len), frequencies(width)).repeat(2, axis=1)
        start = sum(widths[:axis])
        table[:, axis, :, start : start + width] = np.cos(angles), np.sin(angles)
    return table


class _Positions(nn.Cell):
    def __init__(self, table: np.ndarray) -> None:
        super().__init__()
        self.by_frame, self.by_row, self.by_column = (Tensor(np.ascontiguousarray(axis)) for axis in table)
        self.size = table.shape[-1]

    def construct(self, frames: int, rows: int, columns: int) -> Tensor:
        sites = self.by_row[:rows].expand_dims(1) + self.by_column[:columns].expand_dims(0)
        return (self.by_frame[:frames].expand_dims(1) + sites.reshape(1, -1, self.size)).reshape(-1, self.size)


class WanTransformer(_Modulated):
    config_class = WanConfig

    def __init__(self, config: WanConfig, kernels: Kernels, group: Group = ALONE) -> None:
        """The ranks of `group` share each sample."""
        super().__init__(config, 2, kernels)
        self.config, self.patch, self.compute_dtype = config, config.patch_size, kernels.dtype
        self.in_channels, self.out_channels = config.in_channels, config.out_channels
        self.sequence = HeadSplit(group, kernels, config.num_attention_heads, 0)
        self.cos, self.sin = (_Positions(table) for table in _rotary_table(config))
        self.tables = RotationTables(config.num_attention_heads, config.attention_head_dim, kernels, self.sequence)
        self.rows_of_table = ops.Split(1, 2)

        self.patch_embedding = PatchProjection(config.in_channels, config.width, config.patch_size, kernels, None)
        self.condition_embedder = _Conditions(config, kernels)
        self.blocks = nn.CellList([Block(config, kernels, group) for _ in range(config.num_layers)])
        self.proj_out = Linear(config.width, config.out_channels * math.prod(config.patch_size), _in_fp32(kernels))

    def units(self) -> list[nn.Cell]:
        """The blocks, which are the units of recomputation."""
        return list(self.blocks)

    def construct(
        self,
        hidden_states: Tensor,
        timestep: Tensor,
        encoder_hidden_states: Tensor,
        encoder_hidden_states_image: Tensor | None = None,
    ) -> Tensor:
        """Predict noise minus data, in fp32, from latents [B, C, T, H, W] and a time for each sample or each token."""
        if (encoder_hidden_states_image is None) != (self.condition_embedder.image_embedder is None):
            raise TypeError("encoder_hidden_states_image is for a model that has image_dim, and that one needs it.")
        times = timestep.reshape(-1, 1) if timestep.ndim < 2 else timestep
        times = times.astype(ms.float32) + ops.zeros((hidden_states.shape[0], 1), ms.float32)
        return self.predict(hidden_states, times, encoder_hidden_states, encoder_hidden_states_image, None)

    def predict(
        self, latents: Tensor, times: Tensor, text: Tensor, image: Tensor | None, choice: Tensor | None
    ) -> Tensor:
        """`times` is [B, K], and `choice` [B, T, K] marks the one of each frame."""
        tokens, for_blocks, for_head = self.embed(latents, times, text, image, choice)
        for block in self.blocks:
            tokens = _add((tokens, block(_cast(tokens, self.compute_dtype), *for_blocks)))
        return self.head(tokens, for_head)

    def patches(self, latents: Tensor, channels: int) -> Tensor:
        batch, _, _, height, width = latents.shape
        x = latents.astype(self.compute_dtype).transpose(0, 2, 1, 3, 4)
        x = x.reshape(-1, channels, height // self.patch[1], self.patch[1], width // self.patch[2], self.patch[2])
        return x.transpose(0, 2, 4, 1, 3, 5).reshape(batch, -1, channels * self.patch[1] * self.patch[2])

    def embed(
        self, latents: Tensor, times: Tensor, text: Tensor, image: Tensor | None, choice: Tensor | None
    ) -> tuple[Tensor, Tensors, Any]:
        batch, _, frames, height, width = latents.shape
        rows, columns = height // self.patch[1], width // self.patch[2]
        patches = self.patches(latents, self.in_channels)

        embedder = self.condition_embedder
        time = embedder.time_embedder(times).reshape(batch, times.shape[1], self.width)
        every_token = ops.zeros((patches.shape[1],), ms.float32)
        for_blocks = (embedder.time_proj(ops.silu(time)), every_token, embedder.text_embedder(text))
        for_blocks += self.tables(self.cos(frames, rows, columns), self.sin(frames, rows, columns), batch)
        if embedder.image_embedder is not None:
            for_blocks += (embedder.image_embedder(image),)
        choices: Tensors = ()
        if choice is not None:
            by_site = choice.expand_dims(2) + ops.zeros((1, 1, rows * columns, 1), ms.float32)
            choices = (self.sequence.split(by_site.reshape(batch, -1, times.shape[1])),)

        tokens = _cast(self.patch_embedding(self.sequence.split(patches)), ms.float32)
        return tokens, for_blocks + choices, (latents, time, every_token, choices)

    def head(self, tokens: Tensor, for_head: Any) -> Tensor:
        latents, time, every_token, choices = for_head
        shift, scale = self.rows_of_table(self.scale_shift_table)
        patches = self.proj_out(self.modulated_norm(tokens, time + shift, time + scale, choices))
        return unpatchify(self.sequence.join(patches, every_token.shape[0]), self.patch, self.out_channels, latents)
