"""How Wan's four networks are stored by diffusers, by their makers and by ComfyUI."""

import math
from collections.abc import Collection
from functools import partial
from typing import ClassVar

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.families.wan import names as naming
from mindone_opensora.families.wan import releases
from mindone_opensora.families.wan.pipelines import Folder
from mindone_opensora.weights.formats import (
    MAX_BLOCKS,
    Fields,
    Format,
    Shapes,
    count_blocks,
    matching,
    measured,
    untold,
)
from mindone_opensora.weights.store import LazyTensor, Tensors, Weights, renamed
from mindone_opensora.weights.t5 import T5Format

_ORIGINAL_FIELDS = {"in_dim": "in_channels", "out_dim": "out_channels", "num_heads": "num_attention_heads"}


def _with_all_axes(tensors: Tensors) -> Tensors:
    """GGML's own writers drop leading axes of length 1, and join the first two axes of five."""
    whole = dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith(("_table", ".pos_embed")) and len(tensor.shape) == 2:
            whole[name] = tensor.reshaped((1, *tensor.shape))
        elif name.endswith("patch_embedding.weight") and len(tensor.shape) == 4:
            bias = tensors.get(name.replace("weight", "bias"))
            if bias and (width := math.prod(bias.shape)) and not tensor.shape[0] % width:
                whole[name] = tensor.reshaped((width, tensor.shape[0] // width, *tensor.shape[1:]))
    return whole


class TransformerFormat(Format):
    name, library = "WanTransformer3DModel", "diffusers"
    aliases: ClassVar[tuple[str, ...]] = ("WanModel", "t2v", "i2v", "ti2v", "flf2v")
    network, runner = f"{__package__}.transformer:WanTransformer", f"{__package__}.model:Wan"
    distilled_names = releases.DISTILLED_NAMES
    lora_layers, expert_folders = r"blocks\.\d+\.(attn[12]|ffn)\.", ("high_noise_model", "low_noise_model")
    image_layers = r"[._](norm_)?[kv]_img\.|img_emb[._]|add_[kv]_proj\.|norm_added_k\.|image_embedder[._]"
    released, may_be_none = releases.TRANSFORMER_FLF2V, ("image_dim", "added_kv_proj_dim", "pos_embed_seq_len")
    limits = {"num_layers": lambda count, _: count <= MAX_BLOCKS, "eps": lambda value, _: value > 0}

    def recognises(self, names: Collection[str]) -> bool:
        plain = set(map(naming.without_comfy_prefix, names))
        return "patch_embedding.weight" in plain and bool(matching(r"blocks\.0\.(attn2|cross_attn)\.norm_q\.", plain))

    def to_current_layout(self, tensors: Tensors, origin: str) -> Tensors:
        tensors = renamed(tensors, naming.without_comfy_prefix, origin)
        if matching(r"blocks\.0\.cross_attn\.", tensors):
            tensors = renamed(tensors, naming.transformer_name, origin)
        used = {name: tensor for name, tensor in tensors.items() if ".norm_added_q." not in name}
        return _with_all_axes(used)

    def original_name(self, name: str) -> str:
        return naming.original_transformer_name(name)

    def is_original_pipeline(self, config: Fields) -> bool:
        return "dim" in config and config.get("model_type") in self.aliases and "sampling_defaults" not in config

    def pipeline_parts(self, pipeline: str, config: Fields) -> dict[str, str]:
        folder, channels = Folder(pipeline), config.get("out_channels") or config.get("out_dim")
        parts = {
            "vae_checkpoint": folder.vae_name(channels == releases.VAE_2_2["z_dim"]),
            "t5_model_name_or_path": folder.name_of("text_encoder"),
        }
        # In the original layout, only 2.1 keeps its one image-to-video network at the top.
        has_clip = config.get("image_dim") or folder.settings("config.json").get("model_type") in ("i2v", "flf2v")
        return parts | ({"image_encoder_path": folder.name_of("image_encoder")} if has_clip else {})

    def measure(self, shapes: Shapes) -> Fields:
        patch = shapes.get("patch_embedding.weight", ())
        image = shapes.get("condition_embedder.image_embedder.norm1.weight")
        positions = shapes.get("condition_embedder.image_embedder.pos_embed", ())
        told = measured(
            patch_size=lambda: list(patch[2:]),
            in_channels=lambda: patch[1],
            out_channels=lambda: shapes["proj_out.weight"][0] // math.prod(patch[2:]),
            text_dim=lambda: shapes["condition_embedder.text_embedder.linear_1.weight"][1],
            freq_dim=lambda: shapes["condition_embedder.time_embedder.linear_1.weight"][1],
            ffn_dim=lambda: shapes["blocks.0.ffn.net.2.weight"][1],
            num_layers=lambda: count_blocks("blocks", shapes),
            cross_attn_norm=lambda: "blocks.0.norm2.weight" in shapes,
        )
        return told | {
            "image_dim": image[0] if image else None,
            "added_kv_proj_dim": patch[0] if image and patch else None,
            "pos_embed_seq_len": positions[-2] if len(positions) > 1 else None,
        }

    def complete_config(self, weights: Weights, stated: Fields) -> Fields:
        stated = {_ORIGINAL_FIELDS.get(field, field): value for field, value in stated.items()}
        stated = {field: value for field, value in stated.items() if field not in ("dim", "model_type")}
        if stated.get("out_channels", 1) is None:  # diffusers then takes in_channels
            del stated["out_channels"]
        width = (weights.shapes.get("patch_embedding.weight") or (0,))[0]
        heads, size = stated.get("num_attention_heads"), stated.get("attention_head_dim")
        if width and not heads:
            size = size or self.released["attention_head_dim"]
            if not isinstance(size, int) or width % size:
                raise untold("num_attention_heads", weights)
            stated |= {"num_attention_heads": width // size}
        elif width and not size and isinstance(heads, int):
            stated |= {"attention_head_dim": width // heads}
        return super().complete_config(weights, stated)

    def exported_config(self, config: Fields) -> Fields:
        """diffusers has no field for the length of the text, and warns of one."""
        is_usual = config["text_len"] == self.released["text_len"]
        return super().exported_config(
            {name: value for name, value in config.items() if not (is_usual and name == "text_len")}
        )

    def original_config(self, config: Fields) -> Fields:
        kind = "ti2v" if config["in_channels"] == releases.VAE_2_2["z_dim"] else "t2v"
        if config["in_channels"] != config["out_channels"]:
            kind = "flf2v" if config.get("pos_embed_seq_len") else "i2v"
        kept = ("ffn_dim", "freq_dim", "num_layers", "eps", "text_len", "text_dim", "sampling_defaults")
        return {
            "_class_name": "WanModel",
            "model_type": kind,
            "dim": config["num_attention_heads"] * config["attention_head_dim"],
            **{original: config[own] for original, own in _ORIGINAL_FIELDS.items()},
            **{field: config[field] for field in kept if field in config},
        }


class VaceFormat(TransformerFormat):
    name, aliases = "WanVACETransformer3DModel", ("VaceWanModel", "VaceWanTransformer3DModel", "vace")
    network, runner = f"{__package__}.vace_transformer:VaceTransformer", f"{__package__}.vace:Vace"
    lora_layers, released = (
        r"vace_blocks\.\d+\.",
        releases.TRANSFORMER_FLF2V | {"vace_layers": [1], "vace_in_channels": 96},
    )

    def recognises(self, names: Collection[str]) -> bool:
        return "vace_patch_embedding.weight" in map(naming.without_comfy_prefix, names) and super().recognises(names)

    def measure(self, shapes: Shapes) -> Fields:
        return super().measure(shapes) | measured(vace_in_channels=lambda: shapes["vace_patch_embedding.weight"][1])

    def complete_config(self, weights: Weights, stated: Fields) -> Fields:
        """No tensor says which blocks get the hints. In the released models they are evenly spaced."""
        stated = {"vace_in_channels" if field == "vace_in_dim" else field: value for field, value in stated.items()}
        if not (layers := stated.pop("vace_layers", None)):
            depths = [count_blocks(name, weights.shapes) for name in ("blocks", "vace_blocks")]
            released = (each.transformer for each in releases.RELEASES.values() if "vace_layers" in each.transformer)
            layers = next(
                (own["vace_layers"] for own in released if [own["num_layers"], len(own["vace_layers"])] == depths), None
            )
        if not layers:
            raise untold("vace_layers", weights)
        return super().complete_config(weights, stated) | {"vace_layers": layers}

    def original_config(self, config: Fields) -> Fields:
        own = {"_class_name": "VaceWanModel", "model_type": "vace", "vace_layers": config["vace_layers"]}
        return super().original_config(config) | own | {"vace_in_dim": config["vace_in_channels"]}


class VaeFormat(Format):
    name, library = "AutoencoderKLWan", "diffusers"
    released, may_be_none = releases.VAE_2_1 | {"patch_size": 2}, ("patch_size",)
    network, runner = f"{__package__}.vae:WanVAE", f"{__package__}.autoencoder:WanAutoencoder"
    limits = {
        "num_res_blocks": lambda count, _: count <= MAX_BLOCKS,
        "dim_mult": lambda levels, _: 0 < len(levels) <= 8,
    }

    def recognises(self, names: Collection[str]) -> bool:
        return bool(matching(r"decoder\.(up_blocks|upsamples)\.0\..*(resample\.1|residual\.2)\.weight", names))

    def from_port(self, tensors: Tensors) -> Tensors:
        """A `gamma` has been taken for the old port's name of a weight."""

        def is_gain(name: str) -> bool:
            return len(shape := tensors[name].shape) > 2 and math.prod(shape[1:]) == 1

        return {name.replace(".weight", ".gamma") if is_gain(name) else name: t for name, t in tensors.items()}

    def to_current_layout(self, tensors: Tensors, origin: str) -> Tensors:
        return renamed(tensors, naming.vae_names(tensors).__getitem__, origin) if "conv1.weight" in tensors else tensors

    def measure(self, shapes: Shapes) -> Fields:
        levels = range(count_blocks(r"decoder\.up_blocks", shapes))[::-1]  # in the encoder's order

        def width(level: int) -> int:
            return shapes[f"decoder.up_blocks.{level}.resnets.0.conv2.weight"][0]

        told = measured(
            base_dim=lambda: shapes["encoder.conv_in.weight"][0],
            in_channels=lambda: shapes["encoder.conv_in.weight"][1],
            out_channels=lambda: shapes["decoder.conv_out.weight"][0],
            z_dim=lambda: shapes["decoder.conv_in.weight"][1],
            num_res_blocks=lambda: count_blocks(r"decoder\.up_blocks\.0\.resnets", shapes) - 1,
            is_residual=lambda: "decoder.up_blocks.0.upsampler.resample.1.weight" in shapes,
            temperal_downsample=lambda: [
                bool(matching(rf"decoder\.up_blocks\.{n}\..*time_conv", shapes)) for n in levels[1:]
            ],
        )
        first = shapes.get("encoder.down_blocks.0.conv2.weight") or shapes.get(
            "encoder.down_blocks.0.resnets.0.conv2.weight"
        )
        told |= measured(decoder_base_dim=lambda: width(levels[0]) * told["base_dim"] // (first or ())[0])
        told |= measured(dim_mult=lambda: [width(level) // told["decoder_base_dim"] for level in levels])
        side = math.isqrt(told.get("in_channels", 3) // 3)
        return told | {"patch_size": side if side > 1 else None}

    def complete_config(self, weights: Weights, stated: Fields) -> Fields:
        """No file of the original layout holds the latents' statistics, so the number of channels chooses them."""
        if stated.get("attn_scales"):
            raise UserError(f"{weights.origin} sets attn_scales, which is not supported.", "Use a released VAE's form.")
        stated = {field: value for field, value in stated.items() if value is not None}
        channels = (self.measure(weights.shapes) | stated).get("z_dim")
        known = [vae for vae in (releases.VAE_2_1, releases.VAE_2_2) if vae["z_dim"] == channels]
        for field in ("latents_mean", "latents_std"):
            if field not in stated and not known:
                raise untold(field, weights)
            stated[field] = stated.get(field) or known[0][field]
        return super().complete_config(weights, stated)

    def exported_config(self, config: Fields) -> Fields:
        spatial = 2 ** len(config["temperal_downsample"]) * (config["patch_size"] or 1)
        return super().exported_config(config | {"scale_factor_spatial": spatial})


class Umt5Format(T5Format):
    name, aliases = "UMT5EncoderModel", ("umt5", "UMT5Model", "UMT5ForConditionalGeneration")
    network = "mindone_opensora.encoders.t5:UMT5Encoder"
    released = T5Format.released | {"vocab_size": 256384}

    def recognises(self, names: Collection[str]) -> bool:
        second_bias = "encoder.block.1.layer.0.SelfAttention.relative_attention_bias.weight"
        return second_bias in names or "blocks.0.pos_embedding.embedding.weight" in names

    def to_current_layout(self, tensors: Tensors, origin: str) -> Tensors:
        if "token_embedding.weight" in tensors:
            tensors = renamed(tensors, naming.umt5_name, origin)
        return super().to_current_layout(tensors, origin)

    def exported_config(self, config: Fields) -> Fields:
        return config | {"model_type": "umt5"}


def _third(stacked: LazyTensor, index: int) -> np.ndarray:
    return np.array_split(stacked.read(), 3)[index]


class ClipFormat(Format):
    name, aliases = "CLIPVisionModelWithProjection", ("CLIPVisionModel", "clip_vision_model")
    network, released, may_be_none = f"{__package__}.clip:ClipVision", releases.CLIP, ("projection_dim",)
    limits = {"num_hidden_layers": lambda count, _: count <= MAX_BLOCKS}
    shapeless = ("num_attention_heads", "hidden_act")

    def recognises(self, names: Collection[str]) -> bool:
        return "vision_model.pre_layrnorm.weight" in names or "visual.cls_embedding" in names

    def to_current_layout(self, tensors: Tensors, origin: str) -> Tensors:
        if "visual.cls_embedding" not in tensors:
            return {name: tensor for name, tensor in tensors.items() if not name.endswith(".position_ids")}
        result: Tensors = {}
        for original, tensor in tensors.items():
            name, shape = naming.clip_name(original), tensor.shape
            if not original.startswith("visual."):  # the text tower
                continue
            if ".to_qkv." in name:
                for index, part in enumerate(("q_proj", "k_proj", "v_proj")):
                    third = LazyTensor((shape[0] // 3, *shape[1:]), tensor.dtype, partial(_third, tensor, index))
                    result[name.replace("to_qkv", part)] = third
            elif original == "visual.head":
                result[name] = tensor.transposed()
            elif original in ("visual.cls_embedding", "visual.pos_embedding"):
                result[name] = tensor.reshaped(shape[2 if "cls" in original else 1 :])
            else:
                result[name] = tensor
        return result

    def measure(self, shapes: Shapes) -> Fields:
        patch = shapes.get("vision_model.embeddings.patch_embedding.weight", ())
        return measured(
            hidden_size=lambda: patch[0],
            patch_size=lambda: patch[2],
            image_size=lambda: math.isqrt(shapes["vision_model.embeddings.position_embedding.weight"][0]) * patch[2],
            intermediate_size=lambda: shapes["vision_model.encoder.layers.0.mlp.fc1.weight"][0],
            num_hidden_layers=lambda: count_blocks(r"vision_model\.encoder\.layers", shapes),
        )

    def complete_config(self, weights: Weights, stated: Fields) -> Fields:
        """Wan reads neither the projection nor the norm before it, so a file may lack both."""
        projection = weights.shapes.get("visual_projection.weight")
        unused = {"projection_dim": projection[0] if projection else None}
        unused |= {"has_final_norm": "vision_model.post_layernorm.weight" in weights.shapes}
        return super().complete_config(weights, stated | unused)

    def exported_config(self, config: Fields) -> Fields:
        return config | {"model_type": "clip_vision_model"}
