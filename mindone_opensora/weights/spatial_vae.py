"""How diffusers, today and earlier, and the old port store Stable Diffusion's per-frame VAE."""

import re
from collections.abc import Collection

from mindone_opensora.weights import formats
from mindone_opensora.weights.formats import MAX_BLOCKS, Fields, Format, Shapes, count_blocks, measured
from mindone_opensora.weights.store import Tensors, Weights, renamed

SPATIAL_VAE = "AutoencoderKL"
SPATIAL_PREFIX = "spatial_vae.module."  # of its tensors, as the first stage of a video VAE
_ATTENTION = "mid_block.attentions.0"
_VAE_HALF = re.compile(rf"((?:{re.escape(SPATIAL_PREFIX)})?(?:en|de)coder\.)(.+)")
_VAE_PROJECTION = re.compile(rf"coder\.{re.escape(_ATTENTION)}\.to_(?:q|k|v|out\.0)\.weight$")
_VAE_LEVEL = re.compile(r"coder\.(?:down|up)(?:_blocks)?\.(\d{1,2})\.")
_OLD_ATTENTION = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
_PORT_ATTENTION = {"norm": "group_norm", "q": "to_q", "k": "to_k", "v": "to_v", "proj_out": "to_out.0"}


def _vae_modules(names: Collection[str]) -> dict[str, str]:
    """Map the port's name of each module in the encoder and decoder to diffusers'."""
    levels = 1 + max((int(found[1]) for name in names if (found := _VAE_LEVEL.search(name))), default=-1)
    modules = {
        "mid.block_1": "mid_block.resnets.0",
        "mid.block_2": "mid_block.resnets.1",
        "norm_out": "conv_norm_out",
        **{f"mid.attn_1.{port}": f"{_ATTENTION}.{torch}" for port, torch in _PORT_ATTENTION.items()},
    }
    for level in range(levels):
        # The port numbers the decoder's levels by resolution, diffusers in the order in which they run.
        for way, port_level in (("down", level), ("up", levels - 1 - level)):
            modules[f"{way}.{port_level}.block"] = f"{way}_blocks.{level}.resnets"
            modules[f"{way}.{port_level}.{way}sample"] = f"{way}_blocks.{level}.{way}samplers.0"
    return modules


def _rename_vae_module(name: str, modules: dict[str, str], old_shortcut: str, new_shortcut: str) -> str:
    if found := _VAE_HALF.fullmatch(name):
        half, rest = found.groups()
        for old, new in modules.items():
            if rest.startswith(f"{old}."):
                return half + new + rest[len(old) :].replace(f".{old_shortcut}.", f".{new_shortcut}.")
    return name


class SpatialVaeFormat(Format):
    name, library, config_section = SPATIAL_VAE, "diffusers", "vae"
    network = "mindone_opensora.encoders.spatial_vae:SpatialVAE"
    runner = "mindone_opensora.encoders.frame_autoencoder:FrameAutoencoder"
    released = {
        "in_channels": 3,
        "out_channels": 3,
        "latent_channels": 4,
        "block_out_channels": [128, 256, 512, 512],
        "layers_per_block": 2,
        "norm_num_groups": 32,
        "act_fn": "silu",
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
    }
    limits = {
        "block_out_channels": lambda levels, _: 0 < len(levels) <= MAX_BLOCKS,
        "layers_per_block": lambda count, _: count <= MAX_BLOCKS,
        "act_fn": lambda name, _: name in ("silu", "swish"),
    }

    def recognises(self, names: Collection[str]) -> bool:
        return bool(formats.matching(r"(encoder\.down|decoder\.up)(_blocks)?\.", names))

    def measure(self, shapes: Shapes) -> Fields:
        levels = count_blocks(r"(?:encoder\.down|decoder\.up)_blocks", shapes)
        return measured(
            in_channels=lambda: shapes["encoder.conv_in.weight"][1],
            out_channels=lambda: shapes["decoder.conv_out.weight"][0],
            latent_channels=lambda: shapes["decoder.conv_in.weight"][1],
            block_out_channels=lambda: [
                shapes[f"encoder.down_blocks.{i}.resnets.0.conv1.weight"][0] for i in range(levels)
            ],
            layers_per_block=lambda: count_blocks(r"encoder\.down_blocks\.\d+\.resnets", shapes),
            down_block_types=lambda: ["DownEncoderBlock2D"] * levels,
            up_block_types=lambda: ["UpDecoderBlock2D"] * levels,
        )

    def complete_config(self, weights: Weights, stated: Fields) -> Fields:
        """Any number of groups fits the same tensors, so the released number is safe only at the released widths."""
        config = super().complete_config(weights, stated)
        is_told = "norm_num_groups" in stated or "_class_name" in stated  # diffusers leaves out a default
        if not is_told and config["block_out_channels"] != self.released["block_out_channels"]:
            raise formats.untold("norm_num_groups", weights)
        return config

    def to_current_layout(self, tensors: Tensors, origin: str) -> Tensors:
        attention = {f"{_ATTENTION}.{old}": f"{_ATTENTION}.{new}" for old, new in _OLD_ATTENTION.items()}
        modules = _vae_modules(tensors) | attention
        result = renamed(tensors, lambda n: _rename_vae_module(n, modules, "nin_shortcut", "conv_shortcut"), origin)
        for name, tensor in result.items():
            if _VAE_PROJECTION.search(name) and tensor.shape[2:] == (1, 1):
                result[name] = tensor.reshaped(tensor.shape[:2])
        return result

    def to_port(self, tensors: Tensors) -> Tensors:
        modules = {torch: port for port, torch in _vae_modules(tensors).items()}
        converted = {}
        for name, tensor in tensors.items():
            port_name = _rename_vae_module(name, modules, "conv_shortcut", "nin_shortcut")
            converted[port_name] = tensor.reshaped((*tensor.shape, 1, 1)) if _VAE_PROJECTION.search(name) else tensor
        return formats.norms_as_in_mindspore(converted)
