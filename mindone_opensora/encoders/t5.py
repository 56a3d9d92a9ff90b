"""The encoders of T5 v1.1 and UMT5, under the names that `transformers` gives its tensors."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import mindspore as ms
import numpy as np
from mindspore import Tensor, lazy_inline, nn, ops

from mindone_opensora.backend.kernels import Kernels
from mindone_opensora.backend.kernels.plain_attention import biased_attention, key_bias
from mindone_opensora.layers.linear import Embedding, Linear
from mindone_opensora.layers.norm import RMSNorm
from mindone_opensora.layers.parameter import normal


@dataclass(frozen=True)
class T5Config:
    """The defaults are XXL."""

    kind: ClassVar[str] = "T5EncoderModel"
    shares_bias: ClassVar[bool] = True  # whether all blocks use the position bias of the first

    vocab_size: int = 32128
    d_model: int = 4096
    d_kv: int = 64
    d_ff: int = 10240
    num_layers: int = 24
    num_heads: int = 64
    relative_attention_num_buckets: int = 32
    relative_attention_max_distance: int = 128
    layer_norm_epsilon: float = 1e-6
    feed_forward_proj: str = "gated-gelu"

    def __post_init__(self) -> None:
        if self.feed_forward_proj != "gated-gelu":
            raise ValueError(f"only T5 v1.1 and Flan-T5 (gated-gelu) are supported, not {self.feed_forward_proj}")


@dataclass(frozen=True)
class UMT5Config(T5Config):
    kind: ClassVar[str] = "UMT5EncoderModel"
    shares_bias: ClassVar[bool] = False

    vocab_size: int = 256384


PRESETS = {"xxl": T5Config(), "tiny": T5Config(4096, d_model=64, d_kv=16, d_ff=128, num_layers=1, num_heads=4)}


def relative_buckets(config: T5Config, length: int) -> np.ndarray:
    """[query, key] to a bucket: half for each direction; near distances exactly, far ones on a log scale."""
    offset = np.arange(length)[None] - np.arange(length)[:, None]
    half = config.relative_attention_num_buckets // 2
    exact, distance = half // 2, np.abs(offset)
    # In float32, as the weights were trained, since some distances lie exactly on a bucket's edge.
    growth = np.log(np.maximum(distance, 1).astype(np.float32) / np.float32(exact))
    growth /= np.float32(math.log(config.relative_attention_max_distance / exact))
    far = np.minimum(exact + (growth * np.float32(half - exact)).astype(np.int64), half - 1)
    return (np.where(distance < exact, distance, far) + half * (offset > 0)).astype(np.int32)


def _for_large_values(kernels: Kernels) -> Kernels:
    """In trained weights the feed-forward outputs, and so the residual stream, exceed the range of fp16."""
    return replace(kernels, precision="fp32") if kernels.precision == "fp16" else kernels


class _Attention(nn.Cell):
    """Unscaled, with a bias for every pair of tokens; so it uses plain attention on every device."""

    def __init__(self, config: T5Config, owns_bias: bool, kernels: Kernels) -> None:
        super().__init__()
        self.heads, self.head_size = config.num_heads, config.d_kv
        inner = config.num_heads * config.d_kv
        self.q = Linear(config.d_model, inner, kernels, bias=False, draw=normal((config.d_model * config.d_kv) ** -0.5))
        self.k = Linear(config.d_model, inner, kernels, bias=False)
        self.v = Linear(config.d_model, inner, kernels, bias=False)
        self.o = Linear(inner, config.d_model, kernels, bias=False)
        if owns_bias:
            self.relative_attention_bias = Embedding(config.relative_attention_num_buckets, config.num_heads, kernels)

    def construct(self, x: Tensor, bias: Tensor) -> Tensor:
        shape = x.shape[:2] + (self.heads, self.head_size)
        mixed = biased_attention(self.q(x).reshape(shape), self.k(x).reshape(shape), self.v(x).reshape(shape), bias)
        return self.o(mixed.reshape(x.shape[:2] + (self.heads * self.head_size,)))


class _AttentionLayer(nn.Cell):
    def __init__(self, config: T5Config, owns_bias: bool, kernels: Kernels) -> None:
        super().__init__()
        self.SelfAttention = _Attention(config, owns_bias, kernels)
        self.layer_norm = RMSNorm(config.d_model, _for_large_values(kernels), config.layer_norm_epsilon)
        self.compute_dtype = kernels.dtype

    def construct(self, x: Tensor, bias: Tensor) -> Tensor:
        return x + self.SelfAttention(self.layer_norm(x).astype(self.compute_dtype), bias).astype(x.dtype)


class _GatedFeedForward(nn.Cell):
    def __init__(self, config: T5Config, kernels: Kernels) -> None:
        super().__init__()
        self.wi_0 = Linear(config.d_model, config.d_ff, kernels, bias=False)
        self.wi_1 = Linear(config.d_model, config.d_ff, kernels, bias=False)
        self.wo = Linear(config.d_ff, config.d_model, _for_large_values(kernels), bias=False)
        self.gelu = kernels.gelu
        self.compute_dtype = kernels.dtype

    def construct(self, x: Tensor) -> Tensor:
        narrow = x.astype(self.compute_dtype)
        return self.wo(self.gelu(self.wi_0(narrow)).astype(x.dtype) * self.wi_1(narrow).astype(x.dtype))


class _FeedForwardLayer(nn.Cell):
    def __init__(self, config: T5Config, kernels: Kernels) -> None:
        super().__init__()
        self.DenseReluDense = _GatedFeedForward(config, kernels)
        self.layer_norm = RMSNorm(config.d_model, _for_large_values(kernels), config.layer_norm_epsilon)

    def construct(self, x: Tensor) -> Tensor:
        return x + self.DenseReluDense(self.layer_norm(x))


class _Block(nn.Cell):
    @lazy_inline(policy="front")
    def __init__(self, config: T5Config, owns_bias: bool, kernels: Kernels) -> None:
        super().__init__()
        self.layer = nn.CellList([_AttentionLayer(config, owns_bias, kernels), _FeedForwardLayer(config, kernels)])

    def construct(self, x: Tensor, bias: Tensor) -> Tensor:
        return self.layer[1](self.layer[0](x, bias))


class _Stack(nn.Cell):
    def __init__(self, config: T5Config, kernels: Kernels) -> None:
        super().__init__()
        self.block = nn.CellList(
            [_Block(config, index == 0 or not config.shares_bias, kernels) for index in range(config.num_layers)]
        )
        self.final_layer_norm = RMSNorm(config.d_model, _for_large_values(kernels), config.layer_norm_epsilon)
        self.shares_bias = config.shares_bias

    def bias_of(self, block: _Block, mask: Tensor, buckets: Tensor) -> Tensor:
        by_distance = block.layer[0].SelfAttention.relative_attention_bias(buckets)
        return by_distance.transpose(2, 0, 1).astype(ms.float32).expand_dims(0) + key_bias(mask)

    def construct(self, x: Tensor, mask: Tensor, buckets: Tensor) -> Tensor:
        shared = self.bias_of(self.block[0], mask, buckets)
        x = x.astype(self.final_layer_norm.weight.dtype)
        for block in self.block:
            x = block(x, shared if self.shares_bias else self.bias_of(block, mask, ops.depend(buckets, x)))
        return self.final_layer_norm(x)


class T5Encoder(nn.Cell):
    config_class = T5Config

    MAX_TOKENS = 1024

    def __init__(self, config: T5Config, kernels: Kernels) -> None:
        super().__init__()
        self.config = config
        self.shared = Embedding(config.vocab_size, config.d_model, kernels)
        self.encoder = _Stack(config, kernels)
        self.buckets = Tensor(relative_buckets(config, self.MAX_TOKENS))

    def construct(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Ids and their mask [B, L] to fp32 embeddings [B, L, d_model]. Padded positions are not zeroed."""
        length = input_ids.shape[1]
        return self.encoder(self.shared(input_ids), attention_mask, self.buckets[:length, :length]).astype(ms.float32)


class UMT5Encoder(T5Encoder):
    config_class = UMT5Config
