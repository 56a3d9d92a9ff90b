"""The released CogVideoX models' settings, and what tensors tell about them.

The values come from upstream's conversion script and diffusers' defaults. No released config.json was at hand, so
a model's own file always comes first.
"""

import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

from mindone_opensora.base.errors import UserError

log = logging.getLogger(__name__)

TRANSFORMER, VAE = "CogVideoXTransformer3DModel", "AutoencoderKLCogVideoX"
Shapes = Mapping[str, tuple[int, ...]]

_2B: dict[str, Any] = {
    "num_attention_heads": 30,
    "attention_head_dim": 64,
    "num_layers": 30,
    "in_channels": 16,
    "out_channels": 16,
    "time_embed_dim": 512,
    "ofs_embed_dim": None,
    "text_embed_dim": 4096,
    "max_text_seq_length": 226,
    "patch_size": 2,
    "patch_size_t": None,
    "patch_bias": True,
    "sample_frames": 49,
    "sample_height": 60,
    "sample_width": 90,
    "temporal_compression_ratio": 4,
    "spatial_interpolation_scale": 1.875,
    "temporal_interpolation_scale": 1.0,
    "use_rotary_positional_embeddings": False,
    "use_learned_positional_embeddings": False,
    "norm_eps": 1e-5,
}
_5B = _2B | {"num_attention_heads": 48, "num_layers": 42, "use_rotary_positional_embeddings": True}
_1_5 = _5B | {"patch_size_t": 2, "patch_bias": False, "sample_frames": 81}
TRANSFORMERS: dict[str, dict[str, Any]] = {
    "2b": _2B,
    "5b": _5B,
    "5b-i2v": _5B | {"in_channels": 32, "use_learned_positional_embeddings": True},
    "1.5-t2v": _1_5 | {"sample_height": 96, "sample_width": 170},
    "1.5-i2v": _1_5 | {"in_channels": 32, "ofs_embed_dim": 512, "sample_height": 300, "sample_width": 300},
}
_VAE: dict[str, Any] = {
    "in_channels": 3,
    "out_channels": 3,
    "latent_channels": 16,
    "block_out_channels": [128, 256, 256, 512],
    "layers_per_block": 3,
    "norm_num_groups": 32,
    "norm_eps": 1e-6,
    "sample_height": 480,
    "sample_width": 720,
    "scaling_factor": 1.15258426,
    "invert_scale_latents": False,
}
VAES = {
    name: _VAE if name == "2b" else _VAE | {"scaling_factor": 0.7, "invert_scale_latents": name.startswith("1.5")}
    for name in TRANSFORMERS
}
SNR_SHIFTS = {name: 3.0 if name == "2b" else 1.0 for name in TRANSFORMERS}
DEFAULTS = {TRANSFORMER: _2B, VAE: _VAE}  # what diffusers takes for a field that a config leaves out
# The same for a scheduler, where that differs from every released one.
SCHEDULER_DEFAULTS: dict[str, Any] = {
    "snr_shift_scale": 3.0,
    "rescale_betas_zero_snr": False,
    "timestep_spacing": "leading",
    "prediction_type": "epsilon",
}


def recognise(names: Collection[str]) -> str | None:
    if "patch_embed.text_proj.weight" in names and "norm_final.weight" in names:
        return TRANSFORMER
    return VAE if "decoder.norm_out.conv_y.conv.weight" in names else None


def _count(prefix: str, shapes: Shapes) -> int:
    return len({found[1] for name in shapes if (found := re.match(rf"{re.escape(prefix)}\.(\d+)\.", name))})


def _transformer(shapes: Shapes) -> dict[str, Any]:
    width, text_width = shapes["patch_embed.text_proj.weight"]
    (head_size,) = shapes["transformer_blocks.0.attn1.norm_q.weight"]
    told = {
        "num_layers": _count("transformer_blocks", shapes),
        "num_attention_heads": width // head_size,
        "attention_head_dim": head_size,
        "text_embed_dim": text_width,
        "time_embed_dim": shapes["time_embedding.linear_2.weight"][0],
        "ofs_embed_dim": shapes.get("ofs_embedding.linear_2.weight", (None,))[0],
    }
    if "patch_embed.pos_embedding" in shapes:
        told["use_learned_positional_embeddings"] = True
    kernel = shapes["patch_embed.proj.weight"]
    if len(kernel) == 4:  # the matrix of the 1.5 models tells only the product of these
        told |= {"in_channels": kernel[1], "patch_size": kernel[2], "patch_size_t": None}
        told["out_channels"] = shapes["proj_out.weight"][0] // kernel[2] ** 2
    return told


def _vae(shapes: Shapes) -> dict[str, Any]:
    levels = range(_count("encoder.down_blocks", shapes))
    return {
        "in_channels": shapes["encoder.conv_in.conv.weight"][1],
        "out_channels": shapes["decoder.conv_out.conv.weight"][0],
        "latent_channels": shapes["decoder.conv_in.conv.weight"][1],
        "block_out_channels": [shapes[f"encoder.down_blocks.{i}.resnets.0.conv1.conv.weight"][0] for i in levels],
        "layers_per_block": _count("encoder.down_blocks.0.resnets", shapes),
    }


def _measure(kind: str, shapes: Shapes, origin: str) -> dict[str, Any]:
    try:
        return _transformer(shapes) if kind == TRANSFORMER else _vae(shapes)
    except (LookupError, ValueError, ZeroDivisionError) as error:
        detail = f"it lacks {error}" if isinstance(error, KeyError) else "some are misshapen"
        raise UserError(
            f"The tensors of {origin} are not those of a {kind}: {detail}.",
            "The file may be truncated, or its config may describe another model.",
        ) from error


def _released_form(told: Mapping[str, Any], shapes: Shapes) -> str | None:
    """The five differ in what their tensors tell, once the two kinds of patch weight are told apart."""
    for name, form in TRANSFORMERS.items():
        if told.items() <= form.items() and bool(form["patch_size_t"]) == (len(shapes["patch_embed.proj.weight"]) == 2):
            return name
    return None


def complete_config(kind: str, shapes: Shapes, stated: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """`stated`, then what the tensors tell, then the values of the released model that they fit."""
    told = _measure(kind, shapes, origin)
    for field, value in told.items():
        if stated.get(field, value) != value:
            raise UserError(
                f"The config of {origin} sets {field} to {stated[field]!r}, but its tensors have {value!r}.",
                "Check that the weights and the config belong together.",
            )
    base = DEFAULTS[kind]
    if "_class_name" not in stated:  # diffusers' own configs leave out only what has its default
        # Models that differ in these fields have tensors of the same shapes.
        untold = ["use_rotary_positional_embeddings"] if kind == TRANSFORMER else ["scaling_factor"]
        if kind == VAE and told["block_out_channels"] != base["block_out_channels"]:
            untold.append("norm_num_groups")
        if kind == TRANSFORMER and (form := _released_form(told, shapes)):
            base, untold = TRANSFORMERS[form], []
            if not base.keys() <= stated.keys():
                log.info("%s has the tensors of CogVideoX %s, whose settings fill in for its config.", origin, form)
        if missing := [field for field in untold if field not in stated]:
            raise UserError(
                f"The tensors of {origin} do not tell {' or '.join(missing)}.",
                "Put the model's config.json beside the weights, or give it to `convert --config`.",
            )
    config = {**base, **told, **stated, "architectures": [kind]}
    if kind == VAE:  # diffusers wants one entry for each level
        levels = len(config["block_out_channels"])
        config.setdefault("down_block_types", ["CogVideoXDownBlock3D"] * levels)
        config.setdefault("up_block_types", ["CogVideoXUpBlock3D"] * levels)
    return config
