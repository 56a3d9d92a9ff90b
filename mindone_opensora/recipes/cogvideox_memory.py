"""A formula for the peak memory of CogVideoX's training step, fitted to the dry run at depths 2 and 3."""

import math
from typing import Any

from mindone_opensora.planning.memory import GIB, DenoiserMemory, Setup, weight_bytes
from mindone_opensora.training.recipe import BatchShape

# In units of one half-precision activation, tokens x width:
WORKING_SET = {"sft": 31.0, "lora": 24.0}  # the backward pass of one block
KEPT_BY_A_BLOCK = {"sft": 25.0, "lora": 15.0}  # without recomputation; with it, only the block's input


class CogVideoXMemory(DenoiserMemory):
    holds_vae = False  # so that a dry run starts from latents

    def __init__(self, recipe: Any) -> None:
        super().__init__(recipe)
        model, data = recipe.config.model, recipe.config.data
        is_cached = bool(data.cache_folder or not data.csv_path)  # data_root brings a cache
        encodes = not is_cached or recipe.config.validation.val_csv_path
        if encodes or self.model.takes_image:
            self._vae_weights = weight_bytes(recipe.video.architecture, model.vae_dtype)
        if encodes:
            self.text_encoder_gib = weight_bytes(recipe.text.architecture, model.t5_dtype) / GIB

    def _activations(self, shape: BatchShape, setup: Setup) -> float:
        model, kind = self.model, self.config.tuning.training_type
        video = math.prod(model.grid(*self.vae.latent_size(*shape[1:])))
        tokens = shape.samples * (math.ceil(video / setup.sequence_parallel_shards) + model.max_text_seq_length)
        kept = model.num_layers if setup.use_recompute else KEPT_BY_A_BLOCK[kind] * (model.num_layers - 1)
        return 2 * (WORKING_SET[kind] + kept) * tokens * model.width + self._gathered(setup)

    def _encoding(self, shape: BatchShape, setup: Setup) -> float:
        """The VAE works on tiles, between steps."""
        return 0
