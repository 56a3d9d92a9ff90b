"""The released CogVideoX models' settings, and what tensors tell about them.

The values come from upstream's conversion script and diffusers' defaults. No released config.json was at hand, so
a model's own file always comes first.
"""

import logging
from abc import abstractmethod
from collections.abc import Collection

from mindone_opensora.base.errors import UserError
from mindone_opensora.weights.formats import Fields, Format, Shapes, count_blocks
from mindone_opensora.weights.store import Weights

log = logging.getLogger(__name__)

_2B: Fields = {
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
TRANSFORMERS: dict[str, Fields] = {
    "2b": _2B,
    "5b": _5B,
    "5b-i2v": _5B | {"in_channels": 32, "use_learned_positional_embeddings": True},
    "1.5-t2v": _1_5 | {"sample_height": 96, "sample_width": 170},
    "1.5-i2v": _1_5 | {"in_channels": 32, "ofs_embed_dim": 512, "sample_height": 300, "sample_width": 300},
}
_VAE: Fields = {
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
SNR_SHIFTS = {name: 3.0 if name == "2b" else 1.0 for name in TRANSFORMERS}
# What diffusers takes for a field that a scheduler's config leaves out, where that differs from every released one.
SCHEDULER_DEFAULTS: Fields = {
    "snr_shift_scale": 3.0,
    "rescale_betas_zero_snr": False,
    "timestep_spacing": "leading",
    "prediction_type": "epsilon",
}
_COMFY_NAMES = {
    **{"transformer_blocks.": "blocks.", "attn1.to_out.0.": "attn_out.", "attn1.to_": "", "attn1.": ""},
    **{"ff.net.0.proj.": "ff_proj.", "ff.net.2.": "ff_out.", "_embedding.linear_": "_embedding_linear_"},
}


class _DiffusersFormat(Format):
    """`released` is the 2b model, whose values diffusers takes for the fields that its own configs leave out."""

    library = "diffusers"

    @abstractmethod
    def fill_in(self, weights: Weights, told: Fields, stated: Fields) -> tuple[Fields, list[str]]:
        """For a config that diffusers did not write: return the defaults, and the fields that it must state."""

    def complete_config(self, weights: Weights, stated: Fields) -> Fields:
        try:
            told = self.measure(weights.shapes)
        except (LookupError, ValueError, ZeroDivisionError) as error:
            detail = f"it lacks {error}" if isinstance(error, KeyError) else "some are misshapen"
            raise UserError(
                f"The tensors of {weights.origin} are not those of a {self.name}: {detail}.",
                "The file may be truncated, or its config may describe another model.",
            ) from error
        for field, value in told.items():
            if stated.get(field, value) != value:
                raise UserError(
                    f"The config of {weights.origin} sets {field} to {stated[field]!r}, but its tensors have "
                    f"{value!r}.",
                    "Check that the weights and the config belong together.",
                )
        defaults, needed = (self.released, []) if "_class_name" in stated else self.fill_in(weights, told, stated)
        if missing := [field for field in needed if field not in stated]:
            raise UserError(
                f"The tensors of {weights.origin} do not tell {' or '.join(missing)}.",
                "Put the model's config.json beside the weights, or give it to `convert --config`.",
            )
        return defaults | told | stated


class TransformerFormat(_DiffusersFormat):
    name, released = "CogVideoXTransformer3DModel", _2B
    network, runner = f"{__package__}.transformer:CogVideoXTransformer", f"{__package__}.model:CogVideoX"
    lora_layers = r"transformer_blocks\."

    def recognises(self, names: Collection[str]) -> bool:
        return "patch_embed.text_proj.weight" in names and "norm_final.weight" in names

    def comfy_name(self, name: str) -> str:
        for own, theirs in _COMFY_NAMES.items():
            name = name.replace(own, theirs)
        return name

    def unrecorded_alpha(self, layers: Collection[str], rank: int) -> float | None:
        """Upstream's trainer has rank 128 and alpha 64 by default, and adapts these four layers."""
        has_its_layers = {layer.partition(".attn1.")[2] for layer in layers} == {"to_q", "to_k", "to_v", "to_out.0"}
        return 64 if has_its_layers or rank == 128 else None

    def measure(self, shapes: Shapes) -> Fields:
        width, text_width = shapes["patch_embed.text_proj.weight"]
        (head_size,) = shapes["transformer_blocks.0.attn1.norm_q.weight"]
        told = {
            "num_layers": count_blocks("transformer_blocks", shapes),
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

    def fill_in(self, weights: Weights, told: Fields, stated: Fields) -> tuple[Fields, list[str]]:
        """The five released forms differ in what their tensors tell, once the two kinds of patch are told apart."""
        has_time_patches = len(weights.shapes["patch_embed.proj.weight"]) == 2
        for name, form in TRANSFORMERS.items():
            if told.items() <= form.items() and bool(form["patch_size_t"]) == has_time_patches:
                if not form.keys() <= stated.keys():
                    log.info(
                        "%s has the tensors of CogVideoX %s, whose settings fill in for its config.",
                        weights.origin,
                        name,
                    )
                return form, []
        return self.released, ["use_rotary_positional_embeddings"]


class VaeFormat(_DiffusersFormat):
    name, released = "AutoencoderKLCogVideoX", _VAE
    network, runner = f"{__package__}.vae:CogVideoXVAE", f"{__package__}.encoders:ClipAutoencoder"

    def recognises(self, names: Collection[str]) -> bool:
        return "decoder.norm_out.conv_y.conv.weight" in names

    def measure(self, shapes: Shapes) -> Fields:
        levels = range(count_blocks(r"encoder\.down_blocks", shapes))
        return {
            "in_channels": shapes["encoder.conv_in.conv.weight"][1],
            "out_channels": shapes["decoder.conv_out.conv.weight"][0],
            "latent_channels": shapes["decoder.conv_in.conv.weight"][1],
            "block_out_channels": [shapes[f"encoder.down_blocks.{i}.resnets.0.conv1.conv.weight"][0] for i in levels],
            "layers_per_block": count_blocks(r"encoder\.down_blocks\.0\.resnets", shapes),
        }

    def fill_in(self, weights: Weights, told: Fields, stated: Fields) -> tuple[Fields, list[str]]:
        """VAEs that differ in these fields have tensors of the same shapes."""
        if told["block_out_channels"] == self.released["block_out_channels"]:
            return self.released, ["scaling_factor"]
        return self.released, ["scaling_factor", "norm_num_groups"]

    def complete_config(self, weights: Weights, stated: Fields) -> Fields:
        config = super().complete_config(weights, stated)
        levels = len(config["block_out_channels"])  # diffusers wants one entry for each
        config.setdefault("down_block_types", ["CogVideoXDownBlock3D"] * levels)
        config.setdefault("up_block_types", ["CogVideoXUpBlock3D"] * levels)
        return config
