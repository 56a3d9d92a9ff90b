"""Picks one form of each operation. Layers store what they need in `__init__`, so a network is written once."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import mindspore as ms
from mindspore import Tensor, nn

from mindone_opensora.backend import card, device, fast_kernels
from mindone_opensora.backend.kernels import (
    ascend,
    composed,
    flash_attention,
    fusable,
    int8,
    plain_attention,
    reference,
)
from mindone_opensora.backend.kernels.flash_attention import MAX_LENGTH, FlashAttention
from mindone_opensora.base.errors import UserError

log = logging.getLogger(__name__)

_DTYPES = {"fp32": ms.float32, "bf16": ms.bfloat16, "fp16": ms.float16}


class Bounds(NamedTuple):
    """The most that any batch holds. A graph with dynamic shapes cannot find these out while it compiles."""

    frames: int = 0  # samples x frames
    sites: int = 0  # samples x tokens of one frame
    tokens: int = 0  # frames x tokens of one sample


# `lazy_inline` shares a graph among cells whose arguments print alike, so every field must show in the repr.
@dataclass(frozen=True)
class Kernels:
    precision: str
    fused_attention: bool
    linear: Callable[..., Tensor]
    gelu: Callable[..., Tensor]
    spread: Callable[..., Tensor]
    layer_norm: Callable[..., Tensor]
    rms_norm: Callable[..., Tensor]
    group_norm: Callable[..., Tensor]
    pad: Callable[..., Tensor]
    upsample: Callable[..., Tensor]
    stretch: Callable[..., Tensor]
    max_pool: Callable[..., Tensor]
    batch_norm: Callable[..., Tensor]
    convolution: Callable[..., nn.Cell]
    # Of `fuses`, which says that element-wise work on its output follows:
    product: Callable[[bool], nn.Cell]
    # Of eps and `base`. It gives norm(x) x (scale + base) + shift, for fp32 rows [..., 1, D] and x [..., S, D]:
    modulated_norm: Callable[[float, float], nn.Cell]
    # Of `is_last`, which says that it ends a block. It gives the product of such a row and x:
    gate: Callable[[bool], nn.Cell]
    lenient_attention: bool = False
    bounds: Bounds = Bounds()  # noqa: RUF009

    @property
    def dtype(self) -> Any:
        return _DTYPES[self.precision]

    def attention(self, head_size: int, largest: int) -> nn.Cell:
        """The attention cell. `largest` is the greatest batch x heads under dynamic shapes."""
        if self.fused_attention:
            return FlashAttention(head_size, largest, self.lenient_attention)
        return plain_attention.Attention(head_size, on_cpu=self.product is reference.Product)

    def int8_product(self) -> nn.Cell:
        """Its kernels need what fused attention needs: half precision, and a 910B or later."""
        is_fused = self.product is not reference.Product and self.precision != "fp32" and card.is_910b_or_later()
        return (int8.FusedProduct if is_fused else int8.PlainProduct)(self.dtype)

    def key_mask(self) -> Callable[[Tensor, int], Tensor]:
        """Return what turns a mask [batch, keys] and the number of queries into the mask that blocks share."""
        return flash_attention.key_mask if self.lenient_attention else plain_attention.key_mask

    def for_dynamic_gradients(self) -> "Kernels":
        """Forms whose gradients the dry run can follow under dynamic shapes."""
        convolution = ascend.DynamicConvolution if self.convolution is ascend.Convolution else self.convolution
        return replace(self, upsample=composed.upsample, stretch=composed.stretch, convolution=convolution)

    def within(self, bounds: Bounds) -> "Kernels":
        if self.fused_attention and bounds.tokens > MAX_LENGTH:
            raise UserError(
                f"A sample has {bounds.tokens} tokens on one rank, and fused attention takes at most {MAX_LENGTH}.",
                "Raise sequence_parallel_shards, or use shorter or smaller clips.",
            )
        return replace(self, bounds=bounds)


def _cells(module: Any) -> dict[str, Any]:
    return {"product": module.Product, "modulated_norm": module.ModulatedNorm, "gate": module.Gate}


def _kernel_set(module: Any, precision: str, fused_attention: bool) -> Kernels:
    norms = ("layer_norm", "rms_norm", "group_norm", "batch_norm")
    names = ("linear", "gelu", "spread", "pad", "upsample", "stretch", "max_pool", *norms)
    functions = {name: getattr(module, name) for name in names}
    return Kernels(precision, fused_attention, convolution=module.Convolution, **functions, **_cells(module))


PORTABLE = _kernel_set(reference, "fp32", fused_attention=False)


def resolve_precision(precision: str) -> str:
    return precision if precision != "auto" else "bf16" if device.current() == "Ascend" else "fp32"


def select(network: str, precision: str = "auto", fused_attention: bool | None = None) -> Kernels:
    """Pick a set of kernels. What the device lacks is an error; `auto` and None take the best that it has."""
    on_card = device.current() == "Ascend"
    precision = resolve_precision(precision)
    if precision != "fp32" and not on_card:
        raise UserError(f"The {network} is set to {precision}, and the CPU computes in fp32 only.", "Use fp32 or auto.")
    possible = precision != "fp32"
    if fused_attention and not possible:
        raise UserError(
            "Fused attention needs an Ascend card and bf16 or fp16.",
            "Leave enable_flash_attention unset, or change the device or dtype.",
        )
    if not on_card:
        return PORTABLE
    if not card.is_910b_or_later():
        if precision == "bf16" or fused_attention:
            raise UserError(
                f"The {network} needs bf16 or fused attention, and the {card.chip()} has neither.",
                "Use a 910B or later. To try this chip, set every dtype to fp16 or fp32, and run `doctor` so first.",
            )
        possible = False
    fused = possible if fused_attention is None else fused_attention
    log.info("The %s computes in %s with %s attention", network, precision, "fused" if fused else "plain")
    kernel_set = _kernel_set(ascend, precision, fused)
    if not possible or not fast_kernels.in_use():
        return kernel_set
    if not fast_kernels.fuses():
        return replace(kernel_set, lenient_attention=fused)
    fast_kernels.fuse_products()
    return replace(kernel_set, lenient_attention=fused, **_cells(fusable))
