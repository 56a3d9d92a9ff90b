"""Widens fp8 and int8 tensors by the scales that are stored beside them, and refuses other quantisations by name."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.tensorfile import BFLOAT16
from mindone_opensora.weights.store import LazyTensor, Tensors

_WEIGHT_SCALES = (".scale_weight", ".weight_scale")
_ONLY_FOR_FP8_ARITHMETIC = (".scale_input", ".input_scale", "scaled_fp8")
# ComfyUI marks each quantised layer with JSON, which is a tensor of bytes or an entry in the file's header.
_MARK, _MARKS_IN_HEADER = ".comfy_quant", "_quantization_metadata"
_FORMATS: dict[str, np.dtype] = {
    "float8_e4m3fn": np.dtype(ml_dtypes.float8_e4m3fn),
    "float8_e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "int8_tensorwise": np.dtype(np.int8),
}
# Any other setting of a mark may change what the stored values mean, as `convrot` does.
_HARMLESS = ("format", "full_precision_matrix_mult", "orig_dtype", "orig_shape", "per_row", "convrot_groupsize")
_OTHER_METHODS = {
    ".quant_state.bitsandbytes__": "bitsandbytes' 4 bits",
    ".SCB": "bitsandbytes' 8 bits",
    ".weight._data": "Quanto",
    ".qweight": "SVDQuant, GPTQ or AWQ",
    ".pre_quant_scale": "AWQ",
    ".weight_scale_2": "nvfp4",
    ".weight_scale_inv": "fp8 in blocks",
    ".weight_zero_point": "a zero point",
}
_REMEDY = "Use the model's bf16, fp16, fp32, plain fp8 or GGUF file."


def _unsupported(origin: str, method: str, name: str) -> UserError:
    return UserError(f"{origin} is quantised with {method}, which is not supported: see {name}.", _REMEDY)


def _marks(tensors: Tensors, header: Mapping[str, str], origin: str) -> dict[str, dict[str, Any]]:
    """Return the mark of each weight that has one."""
    try:
        marks: dict[str, Any] = {}
        for layer, mark in json.loads(header.get(_MARKS_IN_HEADER, '{"layers": {}}'))["layers"].items():
            # The header may lack the prefix of the tensors' names, and covers all networks in the file.
            places = (layer, f"model.diffusion_model.{layer}", layer.rpartition(".transformer.")[2])
            marks |= {place: mark for place in (*places, layer.removeprefix("vae.")) if f"{place}.weight" in tensors}
        for name in (name for name in tensors if name.endswith(_MARK)):
            marks[name.removesuffix(_MARK)] = json.loads(tensors[name].read().tobytes())
        return {f"{layer}.weight": {"format": m} if isinstance(m, str) else {**m} for layer, m in marks.items()}
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"The marks of ComfyUI's quantisation in {origin} are damaged ({error}).", "Download or copy it again."
        ) from error


def _as_marked(weight: LazyTensor | None, mark: dict[str, Any], name: str, origin: str) -> LazyTensor:
    if (dtype := _FORMATS.get(str(mark.get("format")))) is None:
        raise _unsupported(origin, f"ComfyUI's format {mark.get('format')!r:.60}", name)
    if others := [setting for setting, value in mark.items() if value and setting not in _HARMLESS]:
        raise _unsupported(origin, f"{mark['format']} and {others[0]} {mark[others[0]]!r:.60}", name)
    if weight is None:
        raise UserError(f"{origin} has a mark of quantisation for {name}, which it lacks.", _REMEDY)
    if weight.dtype == np.uint8 and _is_fp8(dtype):  # older files hold the bytes
        return LazyTensor(weight.shape, dtype, lambda: weight.read().view(dtype))
    return weight


def _is_fp8(dtype: np.dtype) -> bool:
    return dtype.name.startswith("float8")


def _scaled(weight: LazyTensor, scale: LazyTensor) -> np.ndarray:
    by_row = scale.read().astype(np.float32).reshape(-1, *[1] * (len(weight.shape) - 1))
    return weight.read().astype(np.float32) * by_row


def _widened(tensor: LazyTensor) -> np.ndarray:
    return tensor.read().astype(BFLOAT16)  # which holds every fp8 value


def dequantised(tensors: Tensors, header: Mapping[str, str], origin: str) -> Tensors:
    marks = _marks(tensors, header, origin)
    tensors = tensors | {name: _as_marked(tensors.get(name), mark, name, origin) for name, mark in marks.items()}
    for part, method in _OTHER_METHODS.items():
        if name := next((name for name in tensors if part in name), None):
            raise _unsupported(origin, method, name)
    result = {
        name: LazyTensor(tensor.shape, BFLOAT16, partial(_widened, tensor)) if _is_fp8(tensor.dtype) else tensor
        for name, tensor in tensors.items()
        if not name.endswith((*_WEIGHT_SCALES, *_ONLY_FOR_FP8_ARITHMETIC, _MARK))
    }
    for name in (name for name in tensors if name.endswith(_WEIGHT_SCALES)):
        scaled = f"{name.rpartition('.')[0]}.weight"
        weight, scale = tensors.get(scaled), tensors[name]
        if weight is None or scale.shape not in ((), (1,), (1, 1), weight.shape[:1], (*weight.shape[:1], 1)):
            raise UserError(
                f"In the quantised file {origin}, {name} is neither one scale for {scaled} nor one for each of its "
                "rows.",
                _REMEDY,
            )
        if np.uint8 in (weight.dtype, scale.dtype):
            raise _unsupported(origin, "bytes of an unnamed format", scaled)
        result[scaled] = LazyTensor(weight.shape, np.dtype(np.float32), partial(_scaled, weight, scale))
    for name, tensor in result.items():
        if name.endswith(".weight") and tensor.dtype in (np.int8, np.uint8):
            raise _unsupported(origin, f"{tensor.dtype} and no scale", name)
    return result
