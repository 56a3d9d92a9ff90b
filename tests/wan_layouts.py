"""Wan's tensors under their makers' names, derived from ours in the direction that the product does not need."""

import re

import numpy as np


def _substituted(name, rules):
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def original_vae(tensors, residuals, is_new):
    rules = [
        (r"(resnets\.\d+|down_blocks\.\d+)\.norm1", r"\1.residual.0"),
        (r"(resnets\.\d+|down_blocks\.\d+)\.conv1", r"\1.residual.2"),
        (r"(resnets\.\d+|down_blocks\.\d+)\.norm2", r"\1.residual.3"),
        (r"(resnets\.\d+|down_blocks\.\d+)\.conv2", r"\1.residual.6"),
        *(("conv_shortcut", "shortcut"), ("^quant_conv", "conv1"), ("^post_quant_conv", "conv2")),
        *(("conv_in", "conv1"), ("norm_out", "head.0"), ("conv_out", "head.2")),
        *(
            ("mid_block.resnets.0", "middle.0"),
            ("mid_block.attentions.0", "middle.1"),
            ("mid_block.resnets.1", "middle.2"),
        ),
    ]
    if is_new:
        rules += [("downsampler", f"resnets.{residuals}"), ("upsampler", f"resnets.{residuals + 1}")]
        rules += [(r"(down|up)_blocks\.(\d+)\.resnets", r"\1samples.\2.\1samples")]
    else:
        rules += [("down_blocks", "downsamples"), ("upsamplers.0", f"resnets.{residuals + 1}")]
        rules += [(r"up_blocks\.(\d)\.resnets\.(\d)", lambda m: f"upsamples.{(residuals + 2) * int(m[1]) + int(m[2])}")]
    return {_substituted(name, rules): values for name, values in tensors.items()}


def original_umt5(tensors):
    rules = [
        *(("shared", "token_embedding"), ("encoder.final_layer_norm", "norm"), ("encoder.block", "blocks")),
        *(("layer.0.layer_norm", "norm1"), ("layer.1.layer_norm", "norm2")),
        *(
            ("layer.0.SelfAttention.relative_attention_bias", "pos_embedding.embedding"),
            ("layer.0.SelfAttention", "attn"),
        ),
        *(("layer.1.DenseReluDense", "ffn"), ("wi_0", "gate.0"), ("wi_1", "fc1"), (r"\.wo", ".fc2")),
    ]
    return {_substituted(name, rules): values for name, values in tensors.items()}


def original_clip(tensors):
    """With a tensor of the text tower, which the file holds too."""
    rules = [
        *(("vision_model.encoder.layers", "visual.transformer"), (r"vision_model(\.embeddings)?", "visual")),
        *(("pre_layrnorm", "pre_norm"), ("post_layernorm", "post_norm"), ("layer_norm", "norm")),
        *(("self_attn.out_proj", "attn.proj"), ("fc1", "0"), ("fc2", "2")),
    ]
    named = {_substituted(name, rules): values for name, values in tensors.items()}
    named["visual.cls_embedding"] = named.pop("visual.class_embedding")[None, None]
    named["visual.pos_embedding"] = named.pop("visual.position_embedding.weight")[None]
    named["visual.head"] = np.ascontiguousarray(named.pop("visual_projection.weight").T)
    for name in [name for name in named if "q_proj" in name]:
        stacked = np.concatenate([named.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"])
        named[name.replace("self_attn.q_proj", "attn.to_qkv")] = stacked
    return named | {"textual.token_embedding.weight": np.ones((3, 2), np.float32)}
