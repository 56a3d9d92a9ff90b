"""What the denoisers of Open-Sora 1.1 and 1.2 share: everything around their blocks."""

from dataclasses import dataclass
from typing import ClassVar

import mindspore as ms
from mindspore import Tensor, nn, ops

from mindone_opensora.backend.kernels import Kernels
from mindone_opensora.layers.embeddings import PatchEmbedder, Rotary, SpatialPositions, unpatchify
from mindone_opensora.layers.linear import Linear
from mindone_opensora.layers.parameter import Draw, normal, parameter, xavier
from mindone_opensora.parallel.sequence import SequenceSplit
from mindone_opensora.parallel.topology import Group

NORM_EPS = 1e-6


@dataclass(frozen=True)
class STDiTConfig:
    """Upstream's fields. The defaults are XL/2."""

    kind: ClassVar[str]
    blocks_per_level: ClassVar[int]  # each has a cross-attention and an MLP; a level has two self-attentions
    size_names: ClassVar[tuple[str, ...]]  # the conditions that describe a video, in the order of `sizes`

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

    @property
    def latent_channels(self) -> int:
        return self.in_channels


class FinalLayer(nn.Cell):
    def __init__(self, config: STDiTConfig, kernels: Kernels, draw: Draw = xavier) -> None:
        super().__init__()
        width, (frames, rows, columns) = config.hidden_size, config.patch_size
        self.channels = config.in_channels * (2 if config.pred_sigma else 1)
        self.scale_shift_table = parameter((2, width), kernels.dtype, normal(width**-0.5))
        self.linear = Linear(width, frames * rows * columns * self.channels, kernels, draw=draw)
        self.modulate = kernels.modulated_norm(NORM_EPS, 1.0)
        self.split = ops.Split(2, 2)

    def construct(self, x: Tensor, condition: Tensor, clean_condition: Tensor, noisy: Tensor | None) -> Tensor:
        x = self.modulated(x, condition)
        if noisy is None:
            return self.linear(x)
        # The released weights were trained with clean frames modulated twice: by the real time, then by time 0.
        return self.linear(x) * noisy + self.linear(self.modulated(x, clean_condition)) * (1 - noisy)

    def modulated(self, x: Tensor, condition: Tensor) -> Tensor:
        rows = condition.astype(ms.float32) + self.scale_shift_table.astype(ms.float32)
        shift, scale = self.split(ops.tile(rows, (1, x.shape[1], 1, 1)))
        return self.modulate(x, shift, scale)


def repeat_to(rows: Tensor, batch: int) -> Tensor:
    """[a, b] becomes [a, b, a, b], so that both halves of a guided batch share their conditions."""
    return ops.tile(rows, (batch // rows.shape[0],) + (1,) * (rows.ndim - 1))


class STDiT(nn.Cell):
    """A subclass adds `y_embedder`, `final_layer` and these methods:

    - `units()`: the blocks, which are the units of recomputation;
    - `conditions(timestep, sizes)`: the blocks' modulation [B, 1, rows, D] and the final layer's condition
      [B, 1, 1, D], each at the real time and at time 0;
    - `block_at(index)`: the blocks, in the order in which they run.
    """

    def __init__(self, config: STDiTConfig, kernels: Kernels, group: Group, patch_draw: Draw | None = None) -> None:
        super().__init__()
        self.config = config
        self.width, self.patch, self.base_size = config.hidden_size, config.patch_size, float(config.input_sq_size)
        self.in_channels, self.block_count = config.in_channels, config.depth * config.blocks_per_level
        self.compute_dtype = kernels.dtype
        self.rope = Rotary(self.width // config.num_heads, kernels)
        self.positions = SpatialPositions(self.width)
        self.x_embedder = PatchEmbedder(config.in_channels, self.width, config.patch_size, kernels, patch_draw)
        self.sequence = SequenceSplit(group, kernels)
        self.key_mask = kernels.key_mask()

    def embed(self, x: Tensor, sizes: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """Tokens [B, T, S, D] and their positions [S, D]. The first sample's height and width count for all."""
        tokens = self.x_embedder(x)
        batch, frames, rows, columns, _ = tokens.shape
        scale = ops.sqrt(sizes[1][:1].astype(ms.float32) * sizes[2][:1].astype(ms.float32)) / self.base_size
        positions = ops.stop_gradient(self.positions(rows, columns, scale)).reshape(-1, self.width)
        return tokens.reshape(batch, frames, -1, self.width) + positions.astype(self.compute_dtype), positions

    def embed_text(self, y: Tensor) -> Tensor:
        return self.y_embedder(y.reshape(y.shape[0], y.shape[2], y.shape[3]))

    def transform(
        self,
        tokens: Tensor,
        positions: Tensor,
        conditions: tuple[Tensor, ...],
        texts: tuple[Tensor, ...],
        mask: Tensor | None,
        noisy: Tensor | None,
    ) -> Tensor:
        """This rank's tokens through all blocks."""
        batch, frames = tokens.shape[0], tokens.shape[1]
        if noisy is None:
            modulation = ops.tile(conditions[0], (1, frames, 1, 1))
        else:
            # Chosen once for each frame, so no block has to modulate twice and select.
            modulation = conditions[0] * noisy + conditions[1] * (1 - noisy)
        keep = None
        if mask is not None:
            keep = self.key_mask(repeat_to((mask != 0).astype(ms.float32), batch), frames * tokens.shape[2])
        modulation, rotation = modulation.astype(ms.float32), self.rope(batch, frames)
        for index in range(self.block_count):
            tokens = self.block_at(index)(tokens, modulation, texts[index], keep, rotation, positions)
        return tokens

    def denoise(
        self,
        x: Tensor,
        timestep: Tensor,
        texts: tuple[Tensor, ...],
        mask: Tensor | None,
        x_mask: Tensor | None,
        sizes: tuple[Tensor, ...],
    ) -> Tensor:
        tokens, positions = self.embed(x, sizes)
        conditions = self.conditions(timestep, sizes)
        noisy = (
            None
            if x_mask is None
            else x_mask.astype(self.compute_dtype).reshape(x_mask.shape[0], x_mask.shape[1], 1, 1)
        )
        tokens = self.transform(self.sequence.split(tokens), positions, conditions, texts, mask, noisy)
        tokens = self.final_layer(tokens, conditions[2], conditions[3], noisy).astype(ms.float32)
        return unpatchify(self.sequence.join(tokens, positions.shape[0]), self.patch, self.final_layer.channels, x)

    def predict(
        self,
        x: Tensor,
        timestep: Tensor,
        y: Tensor,
        mask: Tensor | None,
        x_mask: Tensor | None,
        sizes: tuple[Tensor, ...],
    ) -> Tensor:
        return self.denoise(x, timestep, (self.embed_text(y),) * self.block_count, mask, x_mask, sizes)

    def token_frames(self, x_mask: Tensor) -> Tensor:
        """A mask of latent frames as one of token frames."""
        return x_mask[:, :: self.patch[0]] if self.patch[0] > 1 else x_mask
