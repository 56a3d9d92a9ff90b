"""How transformers and the old port store T5, of which only the encoder is read."""

import re
from collections.abc import Collection
from typing import ClassVar

from mindone_opensora.weights.formats import MAX_BLOCKS, Fields, Format, Shapes, count_blocks, matching, measured, under
from mindone_opensora.weights.store import Tensors

T5 = "T5EncoderModel"
# The first that is there counts, and is part of a cache's keys. transformers 5 saves only the second.
VOCABULARY_FILES = ("spiece.model", "tokenizer.json")
VOCABULARY_TENSOR = "spiece_model"  # ComfyUI's name for that file among the weights
_TABLE, _TIED_TABLE = "shared.weight", "encoder.embed_tokens.weight"


def unused_t5_names(names: Collection[str]) -> set[str]:
    """Return the names of the decoder, its head and the second copy of the token table."""
    if not T5Format().recognises(names):
        return set()
    unused = {name for name in names if name.startswith(("decoder.", "lm_head."))}
    return unused | {_TIED_TABLE} if _TABLE in names else unused


class T5Format(Format):
    name = T5
    aliases: ClassVar[tuple[str, ...]] = ("t5", "T5Model", "T5ForConditionalGeneration", "T5WithLMHeadModel")
    network = "mindone_opensora.encoders.t5:T5Encoder"
    config_section = "text_encoder"
    released = {
        "vocab_size": 32128,
        "d_model": 4096,
        "d_kv": 64,
        "d_ff": 10240,
        "num_layers": 24,
        "num_heads": 64,
        "relative_attention_num_buckets": 32,
        "relative_attention_max_distance": 128,
        "layer_norm_epsilon": 1e-6,
        "feed_forward_proj": "gated-gelu",
    }
    limits = {
        "num_layers": lambda count, _: count <= MAX_BLOCKS,
        "layer_norm_epsilon": lambda value, _: value > 0,
        "relative_attention_num_buckets": lambda count, _: count >= 4,  # near and far, in each direction
        "relative_attention_max_distance": lambda far, config: far > config["relative_attention_num_buckets"] // 4,
    }
    shapeless = ("relative_attention_max_distance",)

    def recognises(self, names: Collection[str]) -> bool:
        return bool(matching(r"encoder\.block\.", names))

    def measure(self, shapes: Shapes) -> Fields:
        attention = under("encoder.block.0.layer.0.SelfAttention.", shapes)
        dense = under("encoder.block.0.layer.1.DenseReluDense.", shapes)
        return measured(
            vocab_size=lambda: shapes["shared.weight"][0],
            d_model=lambda: attention["q.weight"][1],
            d_kv=lambda: attention["q.weight"][0] // attention["relative_attention_bias.weight"][1],
            d_ff=lambda: dense["wo.weight"][1],
            num_layers=lambda: count_blocks(r"encoder\.block", shapes),
            num_heads=lambda: attention["relative_attention_bias.weight"][1],
            relative_attention_num_buckets=lambda: attention["relative_attention_bias.weight"][0],
            feed_forward_proj=lambda: "relu" if "wi.weight" in dense else None,
        )

    def to_current_layout(self, tensors: Tensors, origin: str) -> Tensors:
        unused = unused_t5_names(tensors)
        return {_TABLE if name == _TIED_TABLE else name: tensors[name] for name in tensors if name not in unused}

    def to_state_dict(self, tensors: Tensors) -> Tensors:
        return tensors | {_TIED_TABLE: tensors[_TABLE]} if _TABLE in tensors else tensors

    def to_port(self, tensors: Tensors) -> Tensors:
        tables = re.compile(r"(^shared|embed_tokens|relative_attention_bias)\.weight$")
        return {tables.sub(r"\1.embedding_table", name): t for name, t in self.to_state_dict(tensors).items()}

    def exported_config(self, config: Fields) -> Fields:
        return config | {"model_type": "t5"}
