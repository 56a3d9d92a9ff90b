"""GGUF files, as ComfyUI-GGUF, stable-diffusion.cpp and llama.cpp write them."""

import math
import re
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import stamp
from mindone_opensora.base.tensorfile import BFLOAT16, damaged, is_shape, read_spans
from mindone_opensora.weights.store import Contents, LazyTensor, Tensors
from mindone_opensora.weights.t5 import VOCABULARY_TENSOR

Kind = gguf.GGMLQuantizationType
_ORIGINAL_SHAPE = "comfy.gguf.orig_shape."  # of a tensor that was reshaped to fit the blocks
_T5_LAYERS = {
    **{f"attn_{letter}": f"0.SelfAttention.{letter}" for letter in "qkvo"},
    **{"attn_rel_b": "0.SelfAttention.relative_attention_bias", "attn_norm": "0.layer_norm"},
    **{"ffn_gate": "1.DenseReluDense.wi_0", "ffn_up": "1.DenseReluDense.wi_1", "ffn_down": "1.DenseReluDense.wo"},
    "ffn_norm": "1.layer_norm",
}
_T5_ENDS = {"token_embd.weight": "shared.weight", "enc.output_norm.weight": "encoder.final_layer_norm.weight"}


class _Reader(gguf.GGUFReader):
    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> np.ndarray:
        """Unlike the library's, this fails at the file's end, where a damaged count would keep it reading nothing."""
        return np.frombuffer(self.data, dtype, int(count), int(offset))


def _values(path: Path, offset: int, kind: Kind, dtype: np.dtype, start: int, stop: int) -> np.ndarray:
    """Elements `start` to `stop` of the flattened tensor, from the blocks that hold them."""
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    first, last = start // size, -(-stop // size)
    blocks = read_spans(path, [(offset + first * block_bytes, (last - first) * block_bytes)])
    return blocks.view(dtype) if size == 1 else gguf.dequantize(blocks, kind)[start - first * size :][: stop - start]


def _whole(tensor_range: partial[np.ndarray], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """In pieces, since the library's temporary arrays are several times the size of its result."""
    values, piece = np.empty(math.prod(shape), dtype), 1 << 20
    for start in range(0, values.size, piece):
        values[start : start + piece] = tensor_range(start, min(start + piece, values.size))
    return values.reshape(shape)


def _tensor(reader: gguf.GGUFReader, stored: gguf.ReaderTensor, path: Path) -> LazyTensor:
    kind, original = stored.tensor_type, reader.get_field(_ORIGINAL_SHAPE + stored.name)
    shape = tuple(original.contents() if original else stored.shape[::-1].tolist())
    if not is_shape(shape) or math.prod(shape) != stored.n_elements:
        raise damaged(path, f"the shape of {stored.name!r} is invalid")
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    dtype = np.dtype(np.float32) if size > 1 else BFLOAT16 if kind == Kind.BF16 else stored.data.dtype
    if size > 1:
        try:
            gguf.dequantize(np.zeros(block_bytes, np.uint8), kind)
        except NotImplementedError:
            raise UserError(
                f"{stored.name} in {path} has GGUF's type {kind.name}, which is not supported.",
                "Use a file of another type, such as Q8_0 or Q4_K_M.",
            ) from None
    read_range = partial(_values, path, stored.data_offset, kind, dtype)
    return LazyTensor(shape, dtype, partial(_whole, read_range, shape, dtype), read_range)


def _t5_name(name: str) -> str:
    if (found := re.fullmatch(r"enc\.blk\.(\d+)\.(\w+)\.weight", name)) and found[2] in _T5_LAYERS:
        return f"encoder.block.{found[1]}.layer.{_T5_LAYERS[found[2]]}.weight"
    return _T5_ENDS.get(name, name)


def _vocabulary(reader: gguf.GGUFReader) -> LazyTensor:
    """Put together again the SentencePiece model that llama.cpp has taken apart."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    prefix = "tokenizer.ggml."
    fields = {name.removeprefix(prefix): f.contents() for name, f in reader.fields.items() if name.startswith(prefix)}
    model = ModelProto()
    for piece, score, kind in zip(fields["tokens"], fields["scores"], fields["token_type"], strict=True):
        model.pieces.add(piece=piece, score=score, type=kind)
    model.trainer_spec.byte_fallback = gguf.TokenType.BYTE in fields["token_type"]
    model.normalizer_spec.add_dummy_prefix = fields.get("add_space_prefix", True)
    model.normalizer_spec.remove_extra_whitespaces = fields.get("remove_extra_whitespaces", True)
    model.normalizer_spec.precompiled_charsmap = bytes(value & 255 for value in fields.get("precompiled_charsmap", ()))
    data = np.frombuffer(model.SerializeToString(), np.uint8)
    return LazyTensor(data.shape, data.dtype, data.copy)


@lru_cache(4)
def _tensors(path: Path, version: str | None) -> Tensors:
    """Remembered, since a job looks at a file several times, and UMT5's header has a quarter of a million words."""
    try:
        reader = _Reader(path)
        tensors = {stored.name: _tensor(reader, stored, path) for stored in reader.tensors}
        if "enc.output_norm.weight" in tensors:
            tensors = {_t5_name(name): t for name, t in tensors.items() if not name.startswith(("dec.", "output."))}
            if (model := reader.get_field("tokenizer.ggml.model")) and model.contents() == "t5":
                tensors[VOCABULARY_TENSOR] = _vocabulary(reader)
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        raise UserError(
            f"The GGUF file {path} is truncated, damaged or of a newer kind: {error}.", "Download or copy it again."
        ) from error
    return tensors


def read_gguf(path: Path) -> Contents:
    tensors = dict(_tensors(path.absolute(), stamp(path)))
    for bias in (name for name in tensors if name.endswith("patch_embedding.bias")):
        if (kernel := bias.removesuffix("bias") + "weight") not in tensors:
            raise UserError(
                f"{path} lacks {kernel}, which has five axes and is set aside while a GGUF file is quantised.",
                "Put it back with ComfyUI-GGUF's fix_5d_tensors.py.",
            )
    return Contents(tensors, (path,))
