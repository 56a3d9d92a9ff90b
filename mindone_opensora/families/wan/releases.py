"""The released Wan models: their networks, and the settings that their makers sample them with."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mindone_opensora.weights.formats import Fields

FRAME_STEP = 4
NEGATIVE_PROMPT = (
    "色调艳丽，过曝，静态，细节模糊不清，字幕，风格，作品，画作，画面，静止，整体发灰，最差质量，低质量，JPEG压缩残留，"
    "丑陋的，残缺的，多余的手指，画得不好的手部，画得不好的脸部，畸形的，毁容的，形态畸形的肢体，手指融合，"
    "静止不动的画面，杂乱的背景，三条腿，背景人很多，倒着走"
)
SHAKY_CAMERA = "镜头晃动，"  # 2.1's image-to-video models put this first
CUTS = "镜头切换，"  # and the one for a first and a last frame puts this before that

TRANSFORMER_14B: Fields = {
    "patch_size": [1, 2, 2],
    "num_attention_heads": 40,
    "attention_head_dim": 128,
    "in_channels": 16,
    "out_channels": 16,
    "text_dim": 4096,
    "freq_dim": 256,
    "ffn_dim": 13824,
    "num_layers": 40,
    "cross_attn_norm": True,
    "eps": 1e-6,
    "image_dim": None,
    "added_kv_proj_dim": None,
    "rope_max_seq_len": 1024,
    "text_len": 512,
    "pos_embed_seq_len": None,
}
_1_3B = TRANSFORMER_14B | {"num_layers": 30, "num_attention_heads": 12, "ffn_dim": 8960}
_5B = _1_3B | {"num_attention_heads": 24, "ffn_dim": 14336, "in_channels": 48, "out_channels": 48}
_I2V = TRANSFORMER_14B | {"in_channels": 36}
TRANSFORMER_WITH_CLIP = _I2V | {"image_dim": 1280, "added_kv_proj_dim": 5120}
TRANSFORMER_FLF2V = TRANSFORMER_WITH_CLIP | {"pos_embed_seq_len": 514}
VACE_14B = TRANSFORMER_14B | {"vace_layers": list(range(0, 40, 5)), "vace_in_channels": 96}
_VACE_1_3B = _1_3B | {"vace_layers": list(range(0, 30, 2)), "vace_in_channels": 96}


class Release(NamedTuple):
    repository: str
    transformer: Fields
    size: tuple[int, int, int] = (81, 720, 1280)
    fps: int = 16
    steps: int = 50
    shift: float = 5.0
    guidance: float = 5.0
    guidance_2: float | None = None
    boundary: float | None = None  # if it has two experts
    side_step: int = 16


RELEASES = {
    "2.1-t2v-1.3b": Release("Wan2.1-T2V-1.3B", _1_3B, (81, 480, 832)),
    "2.1-t2v-14b": Release("Wan2.1-T2V-14B", TRANSFORMER_14B),
    "2.1-i2v-14b-480p": Release("Wan2.1-I2V-14B-480P", TRANSFORMER_WITH_CLIP, (81, 480, 832), steps=40, shift=3.0),
    "2.1-i2v-14b-720p": Release("Wan2.1-I2V-14B-720P", TRANSFORMER_WITH_CLIP, steps=40),
    "2.1-flf2v-14b-720p": Release("Wan2.1-FLF2V-14B-720P", TRANSFORMER_FLF2V, shift=16.0),
    "2.1-vace-1.3b": Release("Wan2.1-VACE-1.3B", _VACE_1_3B, (81, 480, 832), shift=3.0),
    "2.1-vace-14b": Release("Wan2.1-VACE-14B", VACE_14B),
    "2.2-ti2v-5b": Release("Wan2.2-TI2V-5B", _5B, (121, 704, 1280), fps=24, side_step=32),
    "2.2-t2v-a14b": Release(
        "Wan2.2-T2V-A14B", TRANSFORMER_14B, steps=40, shift=12.0, guidance=4.0, guidance_2=3.0, boundary=0.875
    ),
    "2.2-i2v-a14b": Release("Wan2.2-I2V-A14B", _I2V, steps=40, guidance=3.5, boundary=0.9),
    "2.2-vace-fun-a14b": Release("Wan2.2-VACE-Fun-A14B", VACE_14B, shift=12.0, boundary=0.875),
}
UNRELEASED = Release("", {}, (81, 480, 832))  # the defaults of diffusers' call
# In lower case, with a space for each separator. lightx2v also publishes models that are only quantised, and many a
# LoRA is of lightning in the sky. Most whole models of the others need causal or sparse attention.
_IN_FEW_STEPS = r"\b4 ?steps?\b|step ?distill"
DISTILLED_NAMES = {
    "fastwan": (r"\bfast ?wan", r"\bfast ?wan.*\bfull ?attn\b"),
    "causvid": (r"\bcausvid", r"\bcausvid.*\bbidirect"),
    "rcm": (r"wan.*\brcm\b|\brcm\b.*wan", r"wan.*\brcm\b|\brcm\b.*wan"),
    "lightning": (r"(lightning.*|a14b )\b4 ?steps\b", r"lightning.*\b4 ?steps\b"),
    "lightx2v": (r"\blightx2v|cfg step distill", rf"lightx2v.*({_IN_FEW_STEPS})|step ?distill ?cfg ?distill"),
    "self-forcing": (r"\bself ?forcing", ""),
}


def _is_720p(sources: Sequence[str]) -> bool:
    """The first source that names a size counts: in its own name, or in a folder that is called after the model."""
    for path in (Path(source.lower()) for source in sources):
        for name in (path.name, *(part for part in reversed(path.parts) if "i2v" in part)):
            if size := re.search("(480|720)p", name):
                return size[1] == "720"
    return False


def find_release(transformer: Fields, has_experts: bool, sources: Sequence[str]) -> Release:
    """The tensors do not tell one expert from the T2V-14B, nor 720P from 480P. The other arguments do."""
    alike = [each for each in RELEASES.values() if each.transformer.items() <= transformer.items()]
    alike = [each for each in alike if "vace_layers" in each.transformer] or alike  # those are alike in more
    is_720p = _is_720p(sources)

    def misfit(release: Release) -> tuple[bool, bool]:
        return bool(release.boundary) != has_experts, release.repository.endswith("720P") != is_720p

    return min(alike, key=misfit, default=UNRELEASED)


def preset_of(model_path: str) -> str | None:
    """Return the released model that a hub name stands for."""
    name = model_path.rstrip("/").rpartition("/")[2].lower().removesuffix("-diffusers")
    return next((preset for preset, release in RELEASES.items() if release.repository.lower() == name), None)


def _numbers(text: str) -> list[float]:
    return [float(word) for word in text.split()]


VAE_2_1: Fields = {
    "base_dim": 96,
    "decoder_base_dim": 96,
    "z_dim": 16,
    "dim_mult": [1, 2, 4, 4],
    "num_res_blocks": 2,
    "temperal_downsample": [False, True, True],  # spelt as in the configs
    "is_residual": False,
    "in_channels": 3,
    "out_channels": 3,
    "patch_size": None,
    "latents_mean": _numbers(
        "-0.7571 -0.7089 -0.9113 0.1075 -0.1745 0.9653 -0.1517 1.5508 "
        "0.4134 -0.0715 0.5517 -0.3632 -0.1922 -0.9497 0.2503 -0.2921"
    ),
    "latents_std": _numbers(
        "2.8184 1.4541 2.3275 2.6558 1.2196 1.7708 2.6052 2.0743 "
        "3.2687 2.1526 2.8652 1.5579 1.6382 1.1253 2.8251 1.9160"
    ),
}
VAE_2_2 = VAE_2_1 | {
    "base_dim": 160,
    "decoder_base_dim": 256,
    "z_dim": 48,
    "is_residual": True,
    "in_channels": 12,
    "out_channels": 12,
    "patch_size": 2,
    "latents_mean": _numbers(
        "-0.2289 -0.0052 -0.1323 -0.2339 -0.2799 0.0174 0.1838 0.1557 -0.1382 0.0542 0.2813 0.0891 "
        "0.1570 -0.0098 0.0375 -0.1825 -0.2246 -0.1207 -0.0698 0.5109 0.2665 -0.2108 -0.2158 0.2502 "
        "-0.2055 -0.0322 0.1109 0.1567 -0.0729 0.0899 -0.2799 -0.1230 -0.0313 -0.1649 0.0117 0.0723 "
        "-0.2839 -0.2083 -0.0520 0.3748 0.0152 0.1957 0.1433 -0.2944 0.3573 -0.0548 -0.1681 -0.0667"
    ),
    "latents_std": _numbers(
        "0.4765 1.0364 0.4514 1.1677 0.5313 0.4990 0.4818 0.5013 0.8158 1.0344 0.5894 1.0901 "
        "0.6885 0.6165 0.8454 0.4978 0.5759 0.3523 0.7135 0.6804 0.5833 1.4146 0.8986 0.5659 "
        "0.7069 0.5338 0.4889 0.4917 0.4069 0.4999 0.6866 0.4093 0.5709 0.6065 0.6415 0.4944 "
        "0.5726 1.2042 0.5458 1.6887 0.3971 1.0600 0.3943 0.5537 0.5444 0.4089 0.7468 0.7744"
    ),
}
CLIP: Fields = {
    "hidden_size": 1280,
    "intermediate_size": 5120,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 14,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-5,
    "projection_dim": 1024,
}
