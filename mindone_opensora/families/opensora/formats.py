"""How Open-Sora's denoisers and VAE are stored, under upstream's field names."""

import logging
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.families.opensora import start
from mindone_opensora.families.opensora.start import PATCH_KERNEL, is_pixart
from mindone_opensora.weights.formats import (
    MAX_BLOCKS,
    Fields,
    Format,
    Shapes,
    count_blocks,
    is_like,
    matching,
    measured,
    under,
    untold,
)
from mindone_opensora.weights.identify import named_class
from mindone_opensora.weights.spatial_vae import SPATIAL_PREFIX, SpatialVaeFormat
from mindone_opensora.weights.store import NULL_CAPTION, Tensors, Weights

log = logging.getLogger(__name__)

_HEADS_BY_WIDTH = {1152: 16, 1872: 26}  # XL/2 and 3B/2
_SPATIAL = SpatialVaeFormat()
# Upstream builds the two halves from its registry, and accepts no architecture fields beside these.
_UPSTREAM_HALVES: dict[str, Fields] = {
    "vae_2d": {
        "type": "VideoAutoencoderKL",
        "from_pretrained": "PixArt-alpha/pixart_sigma_sdxlvae_T5_diffusers",
        "subfolder": "vae",
    },
    "vae_temporal": {"type": "VAE_Temporal_SD", "from_pretrained": None},
}


def _mlp_ratio(inner: int, width: int) -> float:
    """Return a ratio that gives `inner` back when the product is rounded down."""
    ratio = inner / width
    return ratio if int(width * ratio) == inner else math.nextafter(ratio, math.inf)


class _DenoiserFormat(Format):
    released = {
        "hidden_size": 1152,
        "depth": 28,
        "num_heads": 16,
        "patch_size": [1, 2, 2],
        "in_channels": 4,
        "mlp_ratio": 4.0,
        "caption_channels": 4096,
        "model_max_length": 300,
        "input_sq_size": 512.0,
        "qk_norm": True,
        "pred_sigma": True,
        "class_dropout_prob": 0.1,
    }
    limits = {
        "depth": lambda count, _: count <= MAX_BLOCKS,
        "input_sq_size": lambda size, _: size > 0,
        "patch_size": lambda sizes, _: len(sizes) == 3,
        "mlp_ratio": lambda ratio, config: ratio * config["hidden_size"] >= 1,
    }

    def measure(self, shapes: Shapes) -> Fields:
        block = under("spatial_blocks.0.", shapes) or under("blocks.0.", shapes)
        kernel = shapes.get(PATCH_KERNEL, ())
        if len(kernel) == 4:
            kernel = (*kernel[:2], 1, *kernel[2:])

        def head_size() -> int:
            return block["attn.q_norm.weight"][0] if "attn.q_norm.weight" in block else 2 * shapes["rope.freqs"][0]

        told = measured(
            hidden_size=lambda: block["attn.qkv.weight"][1],
            depth=lambda: count_blocks("(?:spatial_|temporal_)?blocks", shapes),
            num_heads=lambda: block["attn.qkv.weight"][1] // head_size(),
            patch_size=lambda: [kernel[2], kernel[3], kernel[4]],
            in_channels=lambda: kernel[1],
            mlp_ratio=lambda: _mlp_ratio(block["mlp.fc1.weight"][0], block["mlp.fc1.weight"][1]),
            caption_channels=lambda: shapes["y_embedder.y_proj.fc1.weight"][1],
            model_max_length=lambda: shapes[NULL_CAPTION][0],
            pred_sigma=lambda: shapes["final_layer.linear.weight"][0] != math.prod(kernel[1:]),
        )
        if block and not is_pixart(shapes):  # a start from PixArt adds the norms
            told["qk_norm"] = any(".q_norm." in name or ".k_norm." in name for name in shapes)
        return told

    def complete_config(self, weights: Weights, stated: Fields) -> Fields:
        if stated.get("skip_y_embedder"):
            raise UserError(f"{weights.origin} sets skip_y_embedder, which is not supported.", "Set it to false.")
        config = super().complete_config(weights, stated)
        if "num_heads" not in stated and "num_heads" not in self.measure(weights.shapes):
            if config["hidden_size"] not in _HEADS_BY_WIDTH:
                raise untold("num_heads", weights)
            config["num_heads"] = _HEADS_BY_WIDTH[config["hidden_size"]]
        return config

    def from_port(self, tensors: Tensors) -> Tensors:
        if kernel := tensors.get(PATCH_KERNEL):
            match kernel.shape:
                case (width, channels, rows, columns):
                    return tensors | {PATCH_KERNEL: kernel.reshaped((width, channels, 1, rows, columns))}
                case (width, 16):  # linear patches; only the released latent and patch sizes can be told from this
                    return tensors | {PATCH_KERNEL: kernel.reshaped((width, 4, 1, 2, 2))}
        return tensors

    def why_partial(self, names: Collection[str]) -> str:
        if is_pixart(names):
            return "These are PixArt's weights, which have no temporal layers: they can only be a start for training."
        return ""

    def fit_to_model(self, weights: Weights, expected: Mapping[str, Sequence[int]]) -> tuple[Weights, list[str]]:
        return start.fit_to_model(weights, expected)


class STDiT3Format(_DenoiserFormat):
    name, aliases = "STDiT3", ("PixArt", "PixArtMS")
    network, runner = f"{__package__}.stdit3:STDiT3", f"{__package__}.v1_2:OpenSoraV12"
    shapeless = ("input_sq_size",)

    def recognises(self, names: Collection[str]) -> bool:
        return bool(matching(r"(spatial|temporal)_blocks\.", names)) or is_pixart(names)


class STDiT2Format(_DenoiserFormat):
    name, aliases = "STDiT2", ("STDiT",)  # 1.0, which is known only to be refused by name
    network, runner = f"{__package__}.stdit2:STDiT2", f"{__package__}.v1_1:OpenSoraV11"
    released = _DenoiserFormat.released | {"model_max_length": 200, "qk_norm_legacy": True}
    shapeless = ("input_sq_size", "qk_norm_legacy")

    def recognises(self, names: Collection[str]) -> bool:
        return bool(matching(r"blocks\.\d+\.attn_temp\.", names))

    def complete_config(self, weights: Weights, stated: Fields) -> Fields:
        has_time_tables = matching(r"t_block_temp\.|blocks\.\d+\.scale_shift_table_temporal", weights.shapes)
        if (named_class(stated) or ("STDiT2" if has_time_tables else "STDiT")) == "STDiT":
            raise UserError(
                f"{weights.origin} holds a STDiT (Open-Sora 1.0) model, which is not supported.", "Use 1.1 or 1.2."
            )
        return super().complete_config(weights, stated)


def _measure_temporal(shapes: Shapes) -> Fields:
    levels = count_blocks(r"(?:en|de)coder\.block_res_blocks", shapes)

    def multiplier(level: int) -> int:
        width = shapes[f"encoder.block_res_blocks.{level}.0.conv1.conv.weight"][0]
        return width // shapes["encoder.conv_in.conv.weight"][0]

    told = measured(
        in_out_channels=lambda: shapes["encoder.conv_in.conv.weight"][1],
        latent_embed_dim=lambda: shapes["post_quant_conv.conv.weight"][0],
        embed_dim=lambda: shapes["post_quant_conv.conv.weight"][1],
        filters=lambda: shapes["encoder.conv_in.conv.weight"][0],
        num_res_blocks=lambda: count_blocks(r"(?:en|de)coder\.res_blocks", shapes),
        channel_multipliers=lambda: [multiplier(level) for level in range(levels)],
    )
    if "channel_multipliers" in told:
        told["temporal_downsample"] = [f"encoder.conv_blocks.{i}.conv.weight" in shapes for i in range(levels - 1)]
    return told


class VaeFormat(Format):
    name, config_section = "VideoAutoencoderPipeline", "vae"
    network, runner = f"{__package__}.vae:OpenSoraVAE", f"{__package__}.autoencoder:TemporalAutoencoder"
    released = {
        "vae_2d": _SPATIAL.released,
        "vae_temporal": {
            "in_out_channels": 4,
            "latent_embed_dim": 4,
            "embed_dim": 4,
            "filters": 128,
            "num_res_blocks": 4,
            "channel_multipliers": [1, 2, 2, 4],
            "temporal_downsample": [False, True, True],
            "num_groups": 32,
            "activation_fn": "swish",
        },
        "micro_frame_size": 17,
        "micro_batch_size": 4,
        "shift": [-0.10, 0.34, 0.27, 0.98],
        "scale": [3.85, 2.32, 2.33, 3.06],
    }
    limits = {
        **_SPATIAL.limits,
        "num_res_blocks": _SPATIAL.limits["layers_per_block"],
        "channel_multipliers": _SPATIAL.limits["block_out_channels"],
        "activation_fn": _SPATIAL.limits["act_fn"],
        "scale": lambda values, _: all(values),
    }
    may_be_none = ("micro_frame_size", "micro_batch_size")
    shapeless = ("micro_frame_size", "shift", "scale")

    def recognises(self, names: Collection[str]) -> bool:
        return bool(matching(r"spatial_vae\.module\.|temporal_vae\.", names))

    def measure(self, shapes: Shapes) -> Fields:
        spatial, temporal = under(SPATIAL_PREFIX, shapes), under("temporal_vae.", shapes)
        return {"vae_2d": _SPATIAL.measure(spatial), "vae_temporal": _measure_temporal(temporal)}

    def complete_config(self, weights: Weights, stated: Fields) -> Fields:
        """Any number of groups fits the same tensors, so the released number is safe only at the released widths."""
        config = super().complete_config(weights, stated | self._latent_statistics(weights, stated))
        halves = (("vae_2d", "block_out_channels", "norm_num_groups"), ("vae_temporal", "filters", "num_groups"))
        for half, widths, groups in halves:
            if groups not in stated.get(half, {}) and config[half][widths] != self.released[half][widths]:
                raise untold(f"{half}.{groups}", weights)
        return config

    def _latent_statistics(self, weights: Weights, stated: Fields) -> Fields:
        """Return `shift` and `scale`, which are both settings and tensors."""
        found = {}
        for field in weights.shapes.keys() & {"shift", "scale"}:
            stored = weights.read(field).reshape(-1)
            found[field] = values = stated.get(field, self.released[field])
            # Compared in the stored type, so that a bf16 file keeps the exact values that it was rounded from.
            if is_like(values, [0.0]) and np.array_equal(np.array(values).astype(stored.dtype), stored):
                continue
            if field in stated:
                log.warning(
                    "The %s tensor of %s differs from its config's %s, which is used.", field, weights.origin, values
                )
            else:
                found[field] = [float(str(value)) for value in stored.astype(np.float32)]
        return found

    def to_current_layout(self, tensors: Tensors, origin: str) -> Tensors:
        return _SPATIAL.to_current_layout(tensors, origin)

    def to_port(self, tensors: Tensors) -> Tensors:
        return _SPATIAL.to_port(tensors)

    def exported_config(self, config: Fields) -> Fields:
        written = super().exported_config(config)
        for half, upstream in _UPSTREAM_HALVES.items():
            released, settings = self.released[half], config[half]
            if all(settings.get(field, value) == value for field, value in released.items()):
                written[half] = upstream | {field: v for field, v in settings.items() if field not in released}
        return written
