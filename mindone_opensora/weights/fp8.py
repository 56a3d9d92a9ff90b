"""Widens fp8 tensors, and applies the scales that ComfyUI's files store beside them."""

from functools import partial

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.tensorfile import BFLOAT16
from mindone_opensora.weights.lazy import LazyTensor, Tensors

_WEIGHT_SCALES = (".scale_weight", ".weight_scale")
_ONLY_FOR_FP8_ARITHMETIC = (".scale_input", ".input_scale", "scaled_fp8")


def _is_fp8(tensor: LazyTensor) -> bool:
    return tensor.dtype.name.startswith("float8")


def _scaled(weight: LazyTensor, scale: LazyTensor) -> np.ndarray:
    by_row = scale.read().astype(np.float32).reshape(-1, *[1] * (len(weight.shape) - 1))
    return weight.read().astype(np.float32) * by_row


def _widened(tensor: LazyTensor) -> np.ndarray:
    return tensor.read().astype(BFLOAT16)  # which holds every fp8 value


def without_fp8(tensors: Tensors, origin: str) -> Tensors:
    if not any(map(_is_fp8, tensors.values())):
        return tensors
    result = {name: t for name, t in tensors.items() if not name.endswith((*_WEIGHT_SCALES, *_ONLY_FOR_FP8_ARITHMETIC))}
    for name, tensor in result.items():
        if _is_fp8(tensor):
            result[name] = LazyTensor(tensor.shape, BFLOAT16, partial(_widened, tensor))
    for name in (name for name in tensors if name.endswith(_WEIGHT_SCALES)):
        scaled = f"{name.rpartition('.')[0]}.weight"
        weight, scale = tensors.get(scaled), tensors[name]
        if weight is None or scale.shape not in ((), (1,), (1, 1), weight.shape[:1], (*weight.shape[:1], 1)):
            raise UserError(
                f"In the fp8 file {origin}, {name} is neither one scale for {scaled} nor one for each of its rows.",
                "Use the model's bf16, fp16 or fp32 file.",
            )
        result[scaled] = LazyTensor(weight.shape, np.dtype(np.float32), partial(_scaled, weight, scale))
    return result
