"""Attention over video tokens, which are shaped [batch, frames, sites, width]."""

from mindspore import Tensor, nn, ops

from mindone_opensora.backend.kernels import Kernels
from mindone_opensora.layers.embeddings import rotate
from mindone_opensora.layers.linear import Linear, StackedLinear
from mindone_opensora.layers.norm import RMSNorm
from mindone_opensora.layers.parameter import Draw, xavier


class SelfAttention(nn.Cell):
    """Among the sites of each frame, or (`temporal`) among the frames at each site, with rotary positions."""

    def __init__(
        self,
        width: int,
        heads: int,
        qk_norm: bool,
        temporal: bool,
        kernels: Kernels,
        output_draw: Draw = xavier,
        rotates_first: bool = False,
    ) -> None:
        super().__init__()
        self.heads, self.head_size = heads, width // heads
        self.temporal, self.rotates_first = temporal, rotates_first
        self.qkv = StackedLinear(width, width, 3, kernels)
        self.q_norm = RMSNorm(self.head_size, kernels) if qk_norm else None
        self.k_norm = RMSNorm(self.head_size, kernels) if qk_norm else None
        self.proj = Linear(width, width, kernels, draw=output_draw, fuses=True)
        self.frames_first = temporal and kernels.lenient_attention
        rows = kernels.bounds.sites if temporal else kernels.bounds.frames
        self.attend = kernels.attention(self.head_size, rows * heads)
        self.attend.is_long = not temporal

    def construct(self, x: Tensor, rotation: Tensor) -> Tensor:
        batch, frames, sites, _ = x.shape
        if self.temporal and ops.isconstant(frames) and frames == 1:
            return self.proj(self.qkv(x)[2].reshape(x.shape))  # a softmax over one key is 1
        if self.frames_first:
            return self.proj(self.by_frames_first(x, rotation))
        # For temporal attention, sites count as further heads.
        rows = (batch, frames, sites * self.heads) if self.temporal else (batch * frames, sites, self.heads)
        query, key, value = self.qkv(x)
        query, key = self.placed(
            query.reshape(rows + (self.head_size,)), key.reshape(rows + (self.head_size,)), rotation
        )
        return self.proj(self.attend(query, key, value.reshape(query.shape), None).reshape(x.shape))

    def by_frames_first(self, x: Tensor, rotation: Tensor) -> Tensor:
        """Every site of every sample is a row of the kernel's batch. The tokens of one sample lie so already."""
        batch, frames, sites, _ = x.shape
        width = self.heads * self.head_size
        is_single = ops.isconstant(batch) and batch == 1
        query, key, value = self.qkv(x if is_single else x.transpose(1, 0, 2, 3))
        by_head = (1, frames, batch * sites * self.heads, self.head_size)
        query, key = self.placed(query.reshape(by_head), key.reshape(by_head), rotation)
        rows = (frames, batch * sites, width)
        mixed = self.attend.joined(query.reshape(rows), key.reshape(rows), value.reshape(rows), None, "SBH")
        if is_single:
            return mixed.reshape(x.shape)
        return mixed.reshape(frames, batch, sites, width).transpose(1, 0, 2, 3)

    def placed(self, query: Tensor, key: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor]:
        if not self.rotates_first:
            query, key = self.normalised(query, key)
        if self.temporal:
            query, key = rotate(query, rotation), rotate(key, rotation)
        return self.normalised(query, key) if self.rotates_first else (query, key)

    def normalised(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        if self.q_norm is None or self.k_norm is None:
            return query, key
        return self.q_norm(query), self.k_norm(key)


class CrossAttention(nn.Cell):
    """From every token to the text tokens [batch, length, width] that `keep`, from `Kernels.key_mask`, marks.

    In place of the text it also takes the result of `project`, which a sampler computes once for all steps.
    """

    def __init__(self, width: int, heads: int, kernels: Kernels, output_draw: Draw = xavier) -> None:
        super().__init__()
        self.heads, self.head_size = heads, width // heads
        self.q_linear = Linear(width, width, kernels)
        self.kv_linear = Linear(width, 2 * width, kernels)
        self.proj = Linear(width, width, kernels, draw=output_draw, fuses=True)
        self.split = ops.Split(2, 2)
        self.attend = kernels.attention(self.head_size, kernels.bounds.frames * heads)
        self.attend.is_long = False
        self.width, self.joins_heads = width, kernels.lenient_attention

    def project(self, text: Tensor) -> Tensor:
        """Keys and values, [batch, length, 2 x heads, size]."""
        return self.kv_linear(text).reshape(text.shape[0], -1, 2 * self.heads, self.head_size)

    def construct(self, x: Tensor, text: Tensor, keep: Tensor | None) -> Tensor:
        batch, query = x.shape[0], self.q_linear(x)
        # Or the compiler projects the text for all blocks at once: 34 GiB for a batch of 475 images.
        text = ops.depend(text, x)
        if self.joins_heads:
            both = text.reshape(batch, -1, 2 * self.width) if text.ndim == 4 else self.kv_linear(text)
            key, value = self.split(both)
            mixed = self.attend.joined(query.reshape(batch, -1, self.width), key, value, keep, "BSH")
        else:
            key, value = self.split(text if text.ndim == 4 else self.project(text))
            mixed = self.attend(query.reshape(batch, -1, self.heads, self.head_size), key, value, keep)
        return self.proj(mixed.reshape(x.shape))
