"""A denoiser in three stages: its embeddings, its blocks, and its head. Shared code can then run the blocks itself."""

import uuid
from abc import abstractmethod
from typing import Any

from mindspore import Tensor, lazy_inline, nn, ops

from mindone_opensora.diffusion.loss import Denoiser
from mindone_opensora.layers.blocks import AttentionBlock, Tensors, TokenLayout
from mindone_opensora.layers.sparse_attention import SparseAttention


class StagedDenoiser(Denoiser):
    """`predict` must equal `embed`, the network's `units()`, which are of the class `AttentionBlock`, and `head`."""

    @abstractmethod
    def token_layout(self, frames: int, height: int, width: int) -> TokenLayout:
        """Return it for latents of this size."""

    @abstractmethod
    def embed(self, noisy: Tensor, timestep: Tensor, conditions: Tensors) -> tuple[Tensor, Tensors, Any]:
        """Return the tokens, the blocks' other inputs, and what the head needs besides the tokens."""

    @abstractmethod
    def head(self, tokens: Tensor, for_head: Any) -> Tensor: ...

    def read_by(self, place: int, tokens: Any) -> Tensor:
        """A network of several streams keeps them all in `tokens`, and says which one each of its units reads."""
        return tokens

    def written_by(self, place: int, result: Tensor, tokens: Any) -> Any:
        return result

    def finish(self, tokens: Tensor, noisy: Tensor, timestep: Tensor, *conditions: Tensor) -> Tensor:
        """The head in a graph of its own. The compiler drops all of `embed` that it does not need."""
        return self.head(tokens, self.embed(noisy, timestep, conditions)[2])


class _SparseBlock(nn.Cell):
    @lazy_inline(attrs=["key"], policy="front")
    def __init__(self, block: AttentionBlock, attend: SparseAttention, key: str) -> None:
        """Those with one `key` share a graph."""
        super().__init__(auto_prefix=False)
        self.block, self.attend, self.key, self.cast = block, attend, key, ops.Cast()

    def construct(self, tokens: Tensor, *others: Tensor) -> Tensor:
        query, key, value, carried = self.block.before_attention(self.cast(tokens, self.block.compute_dtype), others)
        result = self.block.after_attention(self.attend(query, key, value), carried, others)
        return tokens + result if self.block.gives_change else result


class SparseDenoiser(nn.Cell):
    """The same network with sparse attention, for latents of one size."""

    def __init__(self, denoiser: StagedDenoiser, layout: TokenLayout, sparsity: float) -> None:
        super().__init__(auto_prefix=False)
        blocks = denoiser.network.units()
        attend, key = SparseAttention(blocks[0].attention(), layout, sparsity), uuid.uuid4().hex
        # Only blocks with the same parameters can share a graph.
        sparse = [_SparseBlock(block, attend, f"{key} {len(list(block.get_parameters()))}") for block in blocks]
        self.denoiser = denoiser
        self.blocks = nn.CellList(sparse, auto_prefix=False)

    def construct(self, noisy: Tensor, timestep: Tensor, *conditions: Tensor) -> Tensor:
        tokens, for_blocks, for_head = self.denoiser.embed(noisy, timestep, conditions)
        for place in range(len(self.blocks)):
            result = self.blocks[place](self.denoiser.read_by(place, tokens), *for_blocks)
            tokens = self.denoiser.written_by(place, result, tokens)
        return self.denoiser.head(tokens, for_head)
