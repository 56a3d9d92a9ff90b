"""The names of tensors in the original layout, beside those that diffusers and transformers give them."""

import re
from collections.abc import Collection, Mapping

_COMFY_PREFIX = "model.diffusion_model."


def _replaced(name: str, rules: Mapping[str, str]) -> str:
    """Replace whole parts of a dotted name in one pass, the longest first."""
    parts = "|".join(map(re.escape, sorted(rules, key=len, reverse=True)))
    return re.sub(rf"(?<![^.])({parts})(?![^.])", lambda found: rules[found[1]], name)


_OUTSIDE_BLOCKS = {
    "head.head": "proj_out",
    "head.modulation": "scale_shift_table",
    **{
        original: f"condition_embedder.{own}"
        for original, own in {
            "time_embedding.0": "time_embedder.linear_1",
            "time_embedding.2": "time_embedder.linear_2",
            "text_embedding.0": "text_embedder.linear_1",
            "text_embedding.2": "text_embedder.linear_2",
            "time_projection.1": "time_proj",
            "img_emb.proj.0": "image_embedder.norm1",
            "img_emb.proj.1": "image_embedder.ff.net.0.proj",
            "img_emb.proj.3": "image_embedder.ff.net.2",
            "img_emb.proj.4": "image_embedder.norm2",
            "img_emb.emb_pos": "image_embedder.pos_embed",
        }.items()
    },
}
_IN_BLOCKS = {
    **{"self_attn": "attn1", "cross_attn": "attn2", "q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0"},
    **{"k_img": "add_k_proj", "v_img": "add_v_proj", "norm_k_img": "norm_added_k"},
    **{"ffn.0": "ffn.net.0.proj", "ffn.2": "ffn.net.2", "modulation": "scale_shift_table", "norm3": "norm2"},
    **{"before_proj": "proj_in", "after_proj": "proj_out"},
}
_BLOCKS = ("blocks.", "vace_blocks.")


def without_comfy_prefix(name: str) -> str:
    return name.removeprefix(_COMFY_PREFIX)


def transformer_name(original: str) -> str:
    return _replaced(original, _IN_BLOCKS if original.startswith(_BLOCKS) else _OUTSIDE_BLOCKS)


def original_transformer_name(name: str) -> str:
    rules = _IN_BLOCKS if name.startswith(_BLOCKS) else _OUTSIDE_BLOCKS
    return _replaced(name, {own: original for original, own in rules.items()})


_VAE = {
    **{f"{half}.conv1": f"{half}.conv_in" for half in ("encoder", "decoder")},
    **{"conv1": "quant_conv", "conv2": "post_quant_conv", "head.0": "norm_out", "head.2": "conv_out"},
    **{"middle.0": "mid_block.resnets.0", "middle.1": "mid_block.attentions.0", "middle.2": "mid_block.resnets.1"},
    **{"residual.0": "norm1", "residual.2": "conv1", "residual.3": "norm2", "residual.6": "conv2"},
    "shortcut": "conv_shortcut",
}
_NESTED_BLOCK = re.compile(r"(down|up)samples\.(\d+)\.\1samples\.(\d+)\.(resample|time_conv)?")
_FLAT_BLOCK = re.compile(r"(down|up)samples\.(\d+)\.")


def vae_names(originals: Collection[str]) -> dict[str, str]:
    """VAE 2.2 nests its blocks in levels. VAE 2.1 counts them through, and a level ends with its resampler."""
    ends = {int(found[1]) for name in originals if (found := re.match(r"decoder\.upsamples\.(\d+)\.resample\.", name))}

    def nested(found: re.Match[str]) -> str:
        way, level, place, resampler = found.groups()
        return f"{way}_blocks.{level}." + (f"{way}sampler.{resampler}" if resampler else f"resnets.{place}.")

    def flat(found: re.Match[str]) -> str:
        number = int(found[2])
        if found[1] == "down":
            return f"down_blocks.{number}."
        earlier = [end for end in ends if end < number]
        place = "upsamplers.0" if number in ends else f"resnets.{number - max(earlier, default=-1) - 1}"
        return f"up_blocks.{len(earlier)}.{place}."

    return {name: _replaced(_FLAT_BLOCK.sub(flat, _NESTED_BLOCK.sub(nested, name)), _VAE) for name in originals}


_UMT5 = {
    **{"token_embedding": "shared", "norm": "encoder.final_layer_norm", "blocks": "encoder.block"},
    **{"norm1": "layer.0.layer_norm", "norm2": "layer.1.layer_norm", "attn": "layer.0.SelfAttention"},
    "pos_embedding.embedding": "layer.0.SelfAttention.relative_attention_bias",
    "ffn.gate.0": "layer.1.DenseReluDense.wi_0",
    "ffn.fc1": "layer.1.DenseReluDense.wi_1",
    "ffn.fc2": "layer.1.DenseReluDense.wo",
}


def umt5_name(original: str) -> str:
    return _replaced(original, _UMT5)


_CLIP = {
    "visual.patch_embedding": "vision_model.embeddings.patch_embedding",
    "visual.cls_embedding": "vision_model.embeddings.class_embedding",
    "visual.pos_embedding": "vision_model.embeddings.position_embedding.weight",
    "visual.pre_norm": "vision_model.pre_layrnorm",  # spelt as in transformers
    "visual.post_norm": "vision_model.post_layernorm",
    "visual.transformer": "vision_model.encoder.layers",
    "visual.head": "visual_projection.weight",
    **{"norm1": "layer_norm1", "norm2": "layer_norm2", "mlp.0": "mlp.fc1", "mlp.2": "mlp.fc2"},
    **{"attn.to_qkv": "self_attn.to_qkv", "attn.proj": "self_attn.out_proj"},
}


def clip_name(original: str) -> str:
    return _replaced(original, _CLIP)
