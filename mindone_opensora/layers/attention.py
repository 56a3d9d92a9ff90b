"""Attention over video tokens, which are shaped [batch, frames, sites, width]."""

from mindspore import Tensor, nn, ops

from mindone_opensora.backend.kernels import Kernels
from mindone_opensora.layers.embeddings import rotate
from mindone_opensora.layers.linear import Linear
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
        self.qkv = Linear(width, 3 * width, kernels)
        self.q_norm = RMSNorm(self.head_size, kernels) if qk_norm else None
        self.k_norm = RMSNorm(self.head_size, kernels) if qk_norm else None
        self.proj = Linear(width, width, kernels, draw=output_draw)
        self.split = ops.Split(2, 3)
        rows = kernels.bounds.sites if temporal else kernels.bounds.frames
        self.attend = kernels.attention(self.head_size, rows * heads)

    def construct(self, x: Tensor, rotation: Tensor) -> Tensor:
        batch, frames, sites, _ = x.shape
        query, key, value = self.split(self.qkv(x).reshape(batch * frames, sites, 3 * self.heads, self.head_size))
        if self.temporal and ops.isconstant(frames) and frames == 1:
            return self.proj(value.reshape(x.shape))  # a softmax over one key is 1
        if not self.rotates_first:
            query, key = self.normalised(query, key)
        if self.temporal:
            # Sites count as further heads, so the tokens need no transposing here.
            by_frame = (batch, frames, sites * self.heads, self.head_size)
            query, key = rotate(query.reshape(by_frame), rotation), rotate(key.reshape(by_frame), rotation)
            value = value.reshape(by_frame)
        if self.rotates_first:
            query, key = self.normalised(query, key)
        return self.proj(self.attend(query, key, value, None).reshape(x.shape))

    def normalised(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        if self.q_norm is None or self.k_norm is None:
            return query, key
        return self.q_norm(query), self.k_norm(key)


class CrossAttention(nn.Cell):
    """From every token to the text tokens [batch, length, width] that `keep` marks.

    In place of the text it also takes the result of `project`, which a sampler computes once for all steps.
    """

    def __init__(self, width: int, heads: int, kernels: Kernels, output_draw: Draw = xavier) -> None:
        super().__init__()
        self.heads, self.head_size = heads, width // heads
        self.q_linear = Linear(width, width, kernels)
        self.kv_linear = Linear(width, 2 * width, kernels)
        self.proj = Linear(width, width, kernels, draw=output_draw)
        self.split = ops.Split(2, 2)
        self.attend = kernels.attention(self.head_size, kernels.bounds.frames * heads)

    def project(self, text: Tensor) -> Tensor:
        """Keys and values, [batch, length, 2 x heads, size]."""
        return self.kv_linear(text).reshape(text.shape[0], -1, 2 * self.heads, self.head_size)

    def construct(self, x: Tensor, text: Tensor, keep: Tensor | None) -> Tensor:
        batch = x.shape[0]
        query = self.q_linear(x).reshape(batch, -1, self.heads, self.head_size)
        # Or the compiler projects the text for all blocks at once: 34 GiB for a batch of 475 images.
        text = ops.depend(text, x)
        key, value = self.split(text if text.ndim == 4 else self.project(text))
        return self.proj(self.attend(query, key, value, keep).reshape(x.shape))
