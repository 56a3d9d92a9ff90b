"""Products in int8, in the one form that the product uses: a scale for each token, and one for each output."""

from typing import Annotated

import torch
from torch import Tensor

from virtual_card.contract import (
    FIRST_GENERATION,
    HALVES,
    OptionalFloats,
    Singles,
    kernel,
    require,
    require_shape,
    takes,
    write,
)

_LARGEST, _LONGEST_ROW = 127, 65_535

Halves = Annotated[Tensor, takes(*HALVES)]
Bytes = Annotated[Tensor, takes(torch.int8)]


@kernel("aclnnDynamicQuant")
def quantise(x: Halves, smoothing: Tensor | None, out: Bytes, scale_out: Singles) -> None:
    require(not FIRST_GENERATION, "this chip does not quantise")
    require(smoothing is None, "smoothing is not implemented")
    require(x.ndim >= 2, "x must have at least two axes")
    steps = x.float().abs().amax(-1, True) / _LARGEST
    write(out, (x.float() / steps).nan_to_num().round().to(torch.int8))
    write(scale_out, steps[..., 0])


@kernel("aclnnQuantMatmulV4")
def quantised_product(
    x: Bytes,
    other: Bytes,
    scale: Singles,
    offset: Tensor | None,
    token_scale: Singles,
    bias: OptionalFloats,
    transposes_x: bool,
    transposes_other: bool,
    out: Halves,
) -> None:
    require(not FIRST_GENERATION, "this chip has no scales for tokens")
    require(offset is None, "an offset needs an output in int8")
    require(x.ndim == other.ndim == 2, "batches are not implemented")
    require(max(x.shape[1], other.shape[1]) <= _LONGEST_ROW, f"a row may have {_LONGEST_ROW} values at most")
    require(bias is None or bias.dtype in (out.dtype, torch.float32), "the bias must have the output's type, or fp32")
    x, other = x.T if transposes_x else x, other.T if transposes_other else other
    require_shape("the scale", scale, other.shape[1:])
    require_shape("the tokens' scale", token_scale, x.shape[:1])
    product = (x.double() @ other.double()).float() * scale * token_scale[:, None]
    write(out, product if bias is None else product + bias.float())
