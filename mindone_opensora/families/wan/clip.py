"""CLIP's image tower, under the names that `transformers` gives its tensors."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import mindspore as ms
from mindspore import Tensor, lazy_inline, nn, ops

from mindone_opensora.backend.kernels import Kernels
from mindone_opensora.layers.conv import Conv
from mindone_opensora.layers.linear import Embedding, Linear, exact_gelu
from mindone_opensora.layers.norm import LayerNorm
from mindone_opensora.layers.parameter import normal, parameter


@dataclass(frozen=True)
class ClipConfig:
    """The defaults are ViT-H/14."""

    kind: ClassVar[str] = "CLIPVisionModelWithProjection"

    hidden_size: int = 1280
    intermediate_size: int = 5120
    num_hidden_layers: int = 32
    num_attention_heads: int = 16
    image_size: int = 224
    patch_size: int = 14
    hidden_act: Literal["gelu", "quick_gelu"] = "gelu"
    layer_norm_eps: float = 1e-5
    projection_dim: int | None = 1024
    has_final_norm: bool = True

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("num_attention_heads must divide hidden_size")

    @property
    def tokens(self) -> int:
        return (self.image_size // self.patch_size) ** 2 + 1


PRESETS = {"full": ClipConfig(), "tiny": ClipConfig(32, 64, 2, 2, image_size=16, patch_size=8, projection_dim=None)}


class _Attention(nn.Cell):
    def __init__(self, config: ClipConfig, kernels: Kernels) -> None:
        super().__init__()
        width, heads = config.hidden_size, config.num_attention_heads
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (Linear(width, width, kernels) for _ in range(4))
        self.by_head, self.attend = (1, config.tokens, heads, width // heads), kernels.attention(width // heads, heads)

    def construct(self, x: Tensor) -> Tensor:
        query, key = self.q_proj(x).reshape(self.by_head), self.k_proj(x).reshape(self.by_head)
        return self.out_proj(self.attend(query, key, self.v_proj(x).reshape(self.by_head), None).reshape(x.shape))


class _FeedForward(nn.Cell):
    def __init__(self, config: ClipConfig, kernels: Kernels) -> None:
        super().__init__()
        self.fc1 = Linear(config.hidden_size, config.intermediate_size, kernels)
        self.fc2 = Linear(config.intermediate_size, config.hidden_size, kernels)
        self.is_quick = config.hidden_act == "quick_gelu"

    def construct(self, x: Tensor) -> Tensor:
        x = self.fc1(x)
        return self.fc2(x * ops.sigmoid(1.702 * x) if self.is_quick else exact_gelu(x))


class _Layer(nn.Cell):
    @lazy_inline(policy="front")
    def __init__(self, config: ClipConfig, kernels: Kernels) -> None:
        super().__init__()
        self.layer_norm1 = LayerNorm(config.hidden_size, kernels, config.layer_norm_eps)
        self.layer_norm2 = LayerNorm(config.hidden_size, kernels, config.layer_norm_eps)
        self.self_attn, self.mlp = _Attention(config, kernels), _FeedForward(config, kernels)

    def construct(self, x: Tensor) -> Tensor:
        x = x + self.self_attn(self.layer_norm1(x))
        return x + self.mlp(self.layer_norm2(x))


class _Embeddings(nn.Cell):
    def __init__(self, config: ClipConfig, kernels: Kernels) -> None:
        super().__init__()
        self.width, square = config.hidden_size, (config.patch_size, config.patch_size)
        self.class_embedding = parameter((self.width,), kernels.dtype, normal(1))
        self.patch_embedding = Conv(3, self.width, square, kernels, square, ((0, 0), (0, 0)), bias=False)
        self.position_embedding = Embedding(config.tokens, self.width, kernels)

    def construct(self, pixels: Tensor) -> Tensor:
        patches = self.patch_embedding(pixels.astype(self.class_embedding.dtype)).reshape(self.width, -1)
        tokens = ops.cat((self.class_embedding.reshape(1, -1), patches.transpose(1, 0)))
        return (tokens + self.position_embedding.weight).expand_dims(0)


class _Layers(nn.Cell):
    def __init__(self, config: ClipConfig, kernels: Kernels) -> None:
        super().__init__()
        self.layers = nn.CellList([_Layer(config, kernels) for _ in range(config.num_hidden_layers)])


class _Tower(nn.Cell):
    def __init__(self, config: ClipConfig, kernels: Kernels) -> None:
        super().__init__()
        width, eps = config.hidden_size, config.layer_norm_eps
        self.embeddings, self.pre_layrnorm = _Embeddings(config, kernels), LayerNorm(width, kernels, eps)
        self.encoder = _Layers(config, kernels)
        self.post_layernorm = LayerNorm(width, kernels, eps) if config.has_final_norm else None


class ClipVision(nn.Cell):
    """It holds every tensor of the file, although Wan takes the tokens before the last layer."""

    config_class = ClipConfig

    def __init__(self, config: ClipConfig, kernels: Kernels) -> None:
        super().__init__()
        self.config, self.depth, self.vision_model = config, config.num_hidden_layers - 1, _Tower(config, kernels)
        projected = config.projection_dim
        self.visual_projection = Linear(config.hidden_size, projected, kernels, bias=False) if projected else None

    def construct(self, pixels: Tensor) -> Tensor:
        """One normalised image [1, 3, side, side] to fp32 tokens."""
        x = self.vision_model.pre_layrnorm(self.vision_model.embeddings(pixels))
        for index in range(self.depth):
            x = self.vision_model.encoder.layers[index](x)
        return x.astype(ms.float32)
