"""A formula for the peak memory of Open-Sora 1.2 training on one card.

The sizes of the state are exact. The constants below were fitted to the dry run; docs/performance.md says how.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from mindone_opensora.backend import kernels
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.parallel.layout import BUCKET_ELEMENTS
from mindone_opensora.recipes import loading
from mindone_opensora.recipes.cost import token_grid
from mindone_opensora.recipes.generator import check_size
from mindone_opensora.recipes.opensora_v1_2 import OpenSoraRecipe
from mindone_opensora.recipes.protocol import BatchShape

GIB = 2**30
# In units of one half-precision activation, tokens x width:
WORKING_SET = 33.6  # the backward pass of one block
KEPT_BY_A_BLOCK = 29.4  # without recomputation; with it, only the block's input
# In bytes:
PER_TEXT_VALUE = 6  # for each token and channel of the captions
PER_VAE_VALUE = 10  # for each pixel and channel of the per-frame VAE's first level


class Setup(NamedTuple):
    cards: int
    zero_stage: int
    use_recompute: bool
    sequence_parallel_shards: int
    offload_optimizer: bool

    @classmethod
    def of(cls, config: TrainConfig, cards: int) -> "Setup":
        parallel = config.parallel
        shards = parallel.sequence_parallel_shards
        return cls(cards, parallel.zero_stage, config.run.use_recompute, shards, parallel.offload_optimizer)

    def options(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if name != "cards"}

    def parts_from(self, stage: int) -> int:
        """Among how many cards is something split that ZeRO splits from this stage on."""
        return self.cards if self.zero_stage >= stage else 1


def _parameter_count(architecture: Any) -> int:
    return sum(map(math.prod, loading.network_shapes(loading.build_network(architecture, kernels.PORTABLE)).values()))


def _width(precision: str) -> int:
    return 4 if precision == "fp32" else 2


class MemoryModel:
    def __init__(self, recipe: OpenSoraRecipe, shapes: Sequence[BatchShape]) -> None:
        config = recipe.config
        if config.runtime.dtype == "fp32" or config.runtime.enable_flash_attention is False:
            raise UserError("The formula covers bf16 and fp16 with fused attention only.", "Leave both options unset.")
        self.model, self.vae, self.config = recipe.architecture, recipe.video.architecture, config
        for shape in shapes:
            check_size(self.vae, shape.height, shape.width)
        sizes = loading.network_shapes(loading.build_network(self.model, kernels.PORTABLE))
        self.parameters = sum(map(math.prod, sizes.values()))
        self.trained = sum(math.prod(size) for name, size in sizes.items() if recipe.trains(name))
        data = config.data
        self.holds_vae = not data.cache_folder
        self._vae_weights = self.holds_vae * _parameter_count(self.vae) * _width(config.vae.vae_dtype)
        self.text_encoder_gib = 0.0
        if not (data.cache_folder or data.text_embed_folder) or config.preview.preview_prompts:
            self.text_encoder_gib = _parameter_count(recipe.text.architecture) * _width(config.text.t5_dtype) / GIB

    def state_bytes(self, setup: Setup) -> float:
        """The half-precision weights, and the fp32 masters and moments."""
        optimizer = 0 if setup.offload_optimizer else 12 * self.trained / setup.parts_from(1)
        return 2 * self.parameters / setup.parts_from(3) + optimizer

    def peak_gib(self, shape: BatchShape, setup: Setup) -> float:
        gradients = 4 * self.trained / setup.parts_from(2)
        accumulates = self.config.optimizer.gradient_accumulation_steps > 1
        batch = max(self._activations(shape, setup), self._packing(setup) + gradients, self._encoding(shape, setup))
        summed = gradients / setup.parts_from(1) if setup.cards > 1 and setup.zero_stage < 2 else 0
        between = max(3 * gradients * accumulates, gradients + summed)
        resident = self.state_bytes(setup) + self._vae_weights
        return (resident + max(batch + gradients * accumulates, between)) / GIB + self.text_encoder_gib

    def _activations(self, shape: BatchShape, setup: Setup) -> float:
        frames, sites = token_grid(shape, self.model, self.vae)
        tokens = shape.samples * frames * -(-sites // setup.sequence_parallel_shards)
        blocks = 2 * self.model.depth
        units = WORKING_SET + (blocks if setup.use_recompute else KEPT_BY_A_BLOCK * (blocks - 1))
        text = shape.samples * self.model.model_max_length
        keys_and_values = 0 if setup.use_recompute else blocks * text * 2 * self.model.hidden_size
        gathered = 2 * self.parameters if setup.parts_from(3) > 1 and not setup.use_recompute else 0
        halves = units * tokens * self.model.hidden_size + keys_and_values
        return 2 * halves + PER_TEXT_VALUE * text * self.model.caption_channels + gathered

    def _packing(self, setup: Setup) -> float:
        """Half-precision gradients wait to be joined into fp32 buckets."""
        return 2 * self.trained / setup.parts_from(3) + 6 * min(BUCKET_ELEMENTS, self.trained) * (setup.zero_stage == 2)

    def _encoding(self, shape: BatchShape, setup: Setup) -> float:
        own_frames = -(-shape.samples * shape.frames // setup.sequence_parallel_shards)
        frames = min(own_frames, self.config.vae.vae_micro_batch_size) * self.holds_vae
        return PER_VAE_VALUE * frames * shape.height * shape.width * self.vae.vae_2d.block_out_channels[0]
