"""What the names and shapes of tensors tell about a model's settings."""

import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from mindone_opensora.families.causal_vae.formats import CAUSAL_VAE, is_causal_vae
from mindone_opensora.families.cogvideox import formats as cogvideox
from mindone_opensora.weights import released
from mindone_opensora.weights.names import NULL_CAPTION, PATCH_KERNEL, SPATIAL_PREFIX

Shapes = Mapping[str, tuple[int, ...]]


def recognise(shapes: Shapes) -> str | None:
    """The model class that has such names."""

    def has(pattern: str) -> bool:
        return any(re.match(pattern, name) for name in shapes)

    if kind := cogvideox.recognise(shapes):
        return kind
    if has(r"(spatial|temporal)_blocks\."):
        return released.STDIT3
    if has(r"blocks\.\d+\.attn_temp\."):
        return released.STDIT2 if has(r"t_block_temp\.|blocks\.\d+\.scale_shift_table_temporal") else "STDiT"
    if has(r"blocks\.\d+\.cross_attn\.kv_linear\."):
        return released.PIXART
    if is_causal_vae(shapes):
        return CAUSAL_VAE
    if has(r"spatial_vae\.module\.|temporal_vae\."):
        return released.PIPELINE
    if has(r"encoder\.down_blocks\.|decoder\.up_blocks\."):
        return released.SPATIAL_VAE
    return released.T5 if has(r"encoder\.block\.") else None


def measure(kind: str, shapes: Shapes) -> dict[str, Any]:
    """The settings that the shapes tell. Missing and misshapen tensors tell nothing; the check reports them."""
    if kind == CAUSAL_VAE:  # most block types leave no trace in the shapes, so its config.json must tell
        return {}
    if kind == released.PIPELINE:
        return {
            "vae_2d": _spatial(_under(SPATIAL_PREFIX, shapes)),
            "vae_temporal": _temporal(_under("temporal_vae.", shapes)),
        }
    return {released.SPATIAL_VAE: _spatial, released.T5: _t5}.get(kind, _denoiser)(shapes)


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {name.removeprefix(prefix): shape for name, shape in shapes.items() if name.startswith(prefix)}


def _count(pattern: str, shapes: Shapes) -> int:
    """How many different numbers follow the pattern. A stray large index must not ask for a huge model."""
    return len({found[1] for name in shapes if (found := re.match(rf"{pattern}\.(\d+)\.", name))})


def _told(**probes: Callable[[], Any]) -> dict[str, Any]:
    told = {}
    for field, probe in probes.items():
        with suppress(LookupError, ZeroDivisionError):
            value = probe()
            if isinstance(value, bool) or value:
                told[field] = value
    return told


def _mlp_ratio(inner: int, width: int) -> float:
    """A ratio that gives `inner` back when the product is rounded down."""
    ratio = inner / width
    return ratio if int(width * ratio) == inner else math.nextafter(ratio, math.inf)


def _denoiser(shapes: Shapes) -> dict[str, Any]:
    is_pixart = recognise(shapes) == released.PIXART
    block = _under("spatial_blocks.0.", shapes) or _under("blocks.0.", shapes)
    kernel = shapes.get(PATCH_KERNEL, ())
    if len(kernel) == 4:
        kernel = (*kernel[:2], 1, *kernel[2:])

    def head_size() -> int:
        return block["attn.q_norm.weight"][0] if "attn.q_norm.weight" in block else 2 * shapes["rope.freqs"][0]

    told = _told(
        hidden_size=lambda: block["attn.qkv.weight"][1],
        depth=lambda: _count("(?:spatial_|temporal_)?blocks", shapes),
        num_heads=lambda: block["attn.qkv.weight"][1] // head_size(),
        patch_size=lambda: [kernel[2], kernel[3], kernel[4]],
        in_channels=lambda: kernel[1],
        mlp_ratio=lambda: _mlp_ratio(block["mlp.fc1.weight"][0], block["mlp.fc1.weight"][1]),
        caption_channels=lambda: shapes["y_embedder.y_proj.fc1.weight"][1],
        model_max_length=lambda: shapes[NULL_CAPTION][0],
        pred_sigma=lambda: shapes["final_layer.linear.weight"][0] != math.prod(kernel[1:]),
    )
    if block and not is_pixart:  # a start from PixArt adds the norms
        told["qk_norm"] = any(".q_norm." in name or ".k_norm." in name for name in shapes)
    return told


def _spatial(shapes: Shapes) -> dict[str, Any]:
    levels = _count(r"(?:encoder\.down|decoder\.up)_blocks", shapes)
    return _told(
        in_channels=lambda: shapes["encoder.conv_in.weight"][1],
        out_channels=lambda: shapes["decoder.conv_out.weight"][0],
        latent_channels=lambda: shapes["decoder.conv_in.weight"][1],
        block_out_channels=lambda: [
            shapes[f"encoder.down_blocks.{i}.resnets.0.conv1.weight"][0] for i in range(levels)
        ],
        layers_per_block=lambda: _count(r"encoder\.down_blocks\.\d+\.resnets", shapes),
        down_block_types=lambda: ["DownEncoderBlock2D"] * levels,
        up_block_types=lambda: ["UpDecoderBlock2D"] * levels,
    )


def _temporal(shapes: Shapes) -> dict[str, Any]:
    levels = _count(r"(?:en|de)coder\.block_res_blocks", shapes)

    def multiplier(level: int) -> int:
        width = shapes[f"encoder.block_res_blocks.{level}.0.conv1.conv.weight"][0]
        return width // shapes["encoder.conv_in.conv.weight"][0]

    told = _told(
        in_out_channels=lambda: shapes["encoder.conv_in.conv.weight"][1],
        latent_embed_dim=lambda: shapes["post_quant_conv.conv.weight"][0],
        embed_dim=lambda: shapes["post_quant_conv.conv.weight"][1],
        filters=lambda: shapes["encoder.conv_in.conv.weight"][0],
        num_res_blocks=lambda: _count(r"(?:en|de)coder\.res_blocks", shapes),
        channel_multipliers=lambda: [multiplier(level) for level in range(levels)],
    )
    if "channel_multipliers" in told:
        told["temporal_downsample"] = [f"encoder.conv_blocks.{i}.conv.weight" in shapes for i in range(levels - 1)]
    return told


def _t5(shapes: Shapes) -> dict[str, Any]:
    attention = _under("encoder.block.0.layer.0.SelfAttention.", shapes)
    dense = _under("encoder.block.0.layer.1.DenseReluDense.", shapes)
    return _told(
        vocab_size=lambda: shapes["shared.weight"][0],
        d_model=lambda: attention["q.weight"][1],
        d_kv=lambda: attention["q.weight"][0] // attention["relative_attention_bias.weight"][1],
        d_ff=lambda: dense["wo.weight"][1],
        num_layers=lambda: _count(r"encoder\.block", shapes),
        num_heads=lambda: attention["relative_attention_bias.weight"][1],
        relative_attention_num_buckets=lambda: attention["relative_attention_bias.weight"][0],
        feed_forward_proj=lambda: "relu" if "wi.weight" in dense else None,
    )
