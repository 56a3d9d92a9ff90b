"""A formula for the peak memory of training a denoiser on one card.

The sizes of the state are exact. The constants below were fitted to the dry run; docs/performance.md says how.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mindone_opensora.backend import kernels
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.families.opensora.cost import token_grid, training_flops
from mindone_opensora.layers.parameter import named_parameters
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.encoders import check_size
from mindone_opensora.parallel.layout import BUFFER_ELEMENTS
from mindone_opensora.training.recipe import BatchShape
from mindone_opensora.weights.released import STDIT2, STDIT3

GIB = 2**30
# In units of one half-precision activation, tokens x width:
WORKING_SET = {STDIT3: 33.6, STDIT2: 44.7}  # the backward pass of one block
KEPT_BY_A_BLOCK = {STDIT3: 29.4, STDIT2: 45.6}  # without recomputation; with it, only the block's input
SPARED_BY_A_LORA = {STDIT3: 0.0, STDIT2: 6.9}  # with the default targets; not measured for STDiT3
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


def weight_bytes(architecture: Any, precision: str) -> int:
    """On a card, where some layers stay in fp32 whatever the compute type."""
    kernel_set = replace(kernels.PORTABLE, precision="bf16" if precision == "auto" else precision)
    parameters = named_parameters(loading.build_network(architecture, kernel_set)).values()
    return sum(parameter.size * parameter.itemsize for parameter in parameters)


class DenoiserMemory(ABC):
    """What all denoisers share: their state, and when gradients exist."""

    holds_vae: bool
    text_encoder_gib = 0.0
    _vae_weights = 0

    def __init__(self, recipe: Any) -> None:
        self.model, self.vae, self.config = recipe.architecture, recipe.video.space, recipe.config
        if self.config.runtime.dtype == "fp32" or self.config.runtime.enable_flash_attention is False:
            raise UserError("The formula covers bf16 and fp16 with fused attention only.", "Leave both options unset.")
        denoiser, held = recipe.network(kernels.PORTABLE)
        self.parameters = sum(parameter.size for parameter in named_parameters(held).values())
        self.trained = sum(parameter.size for parameter in named_parameters(held).values() if parameter.requires_grad)
        self._base_weights = 0 if held is denoiser else weight_bytes(self.model, "bf16")  # of a LoRA

    @abstractmethod
    def _activations(self, shape: BatchShape, setup: Setup) -> float: ...

    @abstractmethod
    def _encoding(self, shape: BatchShape, setup: Setup) -> float: ...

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
        resident = self.state_bytes(setup) + self._base_weights / setup.parts_from(3) + self._vae_weights
        return (resident + max(batch + gradients * accumulates, between)) / GIB + self.text_encoder_gib

    def _packing(self, setup: Setup) -> float:
        """Half-precision gradients wait to be joined into fp32 buckets."""
        return 2 * self.trained / setup.parts_from(3) + 6 * min(BUFFER_ELEMENTS, self.trained) * (setup.zero_stage == 2)

    def _gathered(self, setup: Setup) -> float:
        """Without recomputation, stage 3 keeps the whole weights for the backward pass."""
        gathers = setup.parts_from(3) > 1 and not setup.use_recompute
        return 2 * self.parameters + self._base_weights if gathers else 0


class MemoryModel(DenoiserMemory):
    """Of Open-Sora."""

    def __init__(self, recipe: Any, shapes: Sequence[BatchShape]) -> None:
        super().__init__(recipe)
        config, data, self.kind = recipe.config, recipe.config.data, recipe.kind
        for shape in shapes:
            check_size(self.vae, shape.height, shape.width)
        validates = bool(config.validation.val_csv_path or config.preview.preview_prompts)  # with both encoders
        self.holds_vae = validates or not data.cache_folder
        self._vae_weights = self.holds_vae * weight_bytes(recipe.video.architecture, config.vae.vae_dtype)
        if not (data.cache_folder or data.text_embed_folder) or validates:
            self.text_encoder_gib = weight_bytes(recipe.text.architecture, config.text.t5_dtype) / GIB

    def arithmetic(self, shape: BatchShape) -> float:
        return training_flops(shape, self.model, self.vae, self.model.model_max_length).flops

    def _activations(self, shape: BatchShape, setup: Setup) -> float:
        frames, sites = token_grid(shape, self.model, self.vae)
        tokens = shape.samples * frames * -(-sites // setup.sequence_parallel_shards)
        blocks = self.model.blocks_per_level * self.model.depth
        units = WORKING_SET[self.kind] + (blocks if setup.use_recompute else KEPT_BY_A_BLOCK[self.kind] * (blocks - 1))
        if self.config.lora.lora_rank and not self.config.lora.lora_targets:
            units -= SPARED_BY_A_LORA[self.kind]
        text = shape.samples * self.model.model_max_length
        keys_and_values = 0 if setup.use_recompute else blocks * text * 2 * self.model.hidden_size
        halves = units * tokens * self.model.hidden_size + keys_and_values
        return 2 * halves + PER_TEXT_VALUE * text * self.model.caption_channels + self._gathered(setup)

    def _encoding(self, shape: BatchShape, setup: Setup) -> float:
        own_frames = -(-shape.samples * shape.frames // setup.sequence_parallel_shards)
        frames = min(own_frames, self.config.vae.vae_micro_batch_size) * self.holds_vae
        return PER_VAE_VALUE * frames * shape.height * shape.width * self.vae.vae_2d.block_out_channels[0]
