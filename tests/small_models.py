"""Open-Sora models of one block pair with random weights, and LoRAs for them."""

import dataclasses

import numpy as np

from mindone_opensora.modeling import loading
from mindone_opensora.weights.export import write_folder
from mindone_opensora.weights.sources import open_weights
from mindone_opensora.weights.store import Weights

ENCODERS = {"vae_checkpoint": "random:tiny", "t5_model_name_or_path": "random:tiny"}
SMALL = {"num_frames": 9, "height": 16, "width": 24, "num_inference_steps": 4, "progress_bar": False}


def write_model(presets, folder, **defaults):
    """Every tensor is drawn anew, since a new model's zeros would hide mistakes."""
    architecture = dataclasses.replace(presets["tiny"], depth=1, caption_channels=64, model_max_length=8)
    new, rng = loading.new_weights(architecture, 0), np.random.default_rng(0)
    tensors = {
        name: new.read(name) + (name != "rope.freqs") * 0.05 * rng.standard_normal(shape, np.float32)
        for name, shape in new.shapes.items()
    }
    config = loading.describe_architecture(architecture) | defaults
    write_folder(dataclasses.replace(new, read=lambda name: tensors[name].astype(np.float32)), config, folder)
    return folder


def write_lora(model, folder, layer, seed=0):
    rng, tensors = np.random.default_rng(seed), {}
    for name, shape in open_weights(model).shapes.items():
        if name.endswith(f".{layer}.weight") and "blocks" in name:
            for part, size in (("A", (2, shape[1])), ("B", (shape[0], 2))):
                tensors[f"{name.removesuffix('weight')}lora_{part}.weight"] = 0.2 * rng.standard_normal(
                    size, np.float32
                )
    adapter = Weights("drawn", {name: values.shape for name, values in tensors.items()}, tensors.__getitem__)
    write_folder(adapter, {"architectures": ["LoRA"], "lora_alpha": 2, "base_model": str(model)}, folder)
    return folder
