"""Blocks that attend among all tokens, as shared code takes them apart to run them in another way."""

from abc import abstractmethod
from typing import Any, NamedTuple

from mindspore import Tensor, nn

Tensors = tuple[Tensor, ...]


class TokenLayout(NamedTuple):
    """What attention sees of a sample: the text's rows, if it attends to them too, and then frame after frame."""

    text: int
    frames: int
    sites: int


class AttentionBlock(nn.Cell):
    """`construct(tokens, *others)` must equal its two halves, with `attention()` between them.

    It reads the tokens in `compute_dtype`. All blocks of a network have one form, and take the same `others`.
    """

    compute_dtype: Any
    gives_change = False  # whether the network adds its result to the tokens, which may then have a wider type

    @abstractmethod
    def attention(self) -> nn.Cell: ...

    @abstractmethod
    def before_attention(self, tokens: Tensor, others: Tensors) -> tuple[Tensor, Tensor, Tensor, Any]:
        """Return the queries, keys and values of this rank's heads, and what the second half needs of the first."""

    @abstractmethod
    def after_attention(self, mixed: Tensor, carried: Any, others: Tensors) -> Tensor: ...
