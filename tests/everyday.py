"""A tiny Wan of two experts, and a LoRA for it with everything that other trainers put into one."""

import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

PIPELINE = Path(__file__).parent / "inputs/pipeline"
BOUNDARY = 0.6


def pair_of_experts(folder):
    shutil.copytree(PIPELINE, folder)
    config = folder / "transformer/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"text_len": 16}))
    weights = shutil.copytree(folder / "transformer", folder / "transformer_2") / "diffusion_pytorch_model.safetensors"
    rng = np.random.default_rng(0)
    save_file(
        {n: v * (1 + 0.3 * rng.standard_normal(v.shape, np.float32)) for n, v in load_file(weights).items()}, weights
    )
    index = json.loads((folder / "model_index.json").read_text())
    index |= {"transformer_2": index["transformer"], "boundary_ratio": BOUNDARY}
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder


def odd_lora(path, seed=0):
    """In kohya's form. Its ranks and alphas differ by block, and it also changes the head and a bias."""
    rng, tensors = np.random.default_rng(seed), {}
    layers = {
        "blocks_0_self_attn_q": (36, 36, 4, 2),
        "blocks_1_self_attn_q": (36, 36, 2, 3),
        "blocks_1_ffn_2": (36, 48, 3, 1),
        "head_head": (16, 36, 2, 2),
    }
    for name, (rows, columns, rank, alpha) in layers.items():
        tensors[f"lora_unet_{name}.lora_down.weight"] = 0.2 * rng.standard_normal((rank, columns), np.float32)
        tensors[f"lora_unet_{name}.lora_up.weight"] = 0.2 * rng.standard_normal((rows, rank), np.float32)
        tensors[f"lora_unet_{name}.alpha"] = np.array(alpha, np.float32)
    tensors["lora_unet_blocks_0_ffn_2.diff_b"] = 0.2 * rng.standard_normal(36, np.float32)
    save_file(tensors, path)
    return path
