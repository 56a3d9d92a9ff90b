"""A formula for the peak memory of training a denoiser on one card.

The sizes of the state are exact. Each family's shares of activations were fitted to the dry run;
docs/performance.md says how.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from mindspore import nn

from mindone_opensora.backend import kernels
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.diffusion import LoraConfig
from mindone_opensora.config.schema import RuntimeConfig, TrainConfig
from mindone_opensora.layers.lora import Adapters
from mindone_opensora.layers.parameter import named_parameters
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.diffusion import DiffusionModel
from mindone_opensora.parallel.layout import BUFFER_ELEMENTS

GIB = 2**30


class Setup(NamedTuple):
    cards: int
    zero_stage: int
    use_recompute: bool
    sequence_parallel_shards: int
    offload_optimizer: bool
    accumulates: bool = False

    @classmethod
    def of(cls, config: TrainConfig, cards: int) -> "Setup":
        parallel = config.parallel
        shards, accumulates = parallel.sequence_parallel_shards, config.optimizer.gradient_accumulation_steps > 1
        return cls(
            cards, parallel.zero_stage, config.run.use_recompute, shards, parallel.offload_optimizer, accumulates
        )

    def options(self) -> dict[str, int | bool]:
        return {name: value for name, value in self._asdict().items() if name not in ("cards", "accumulates")}

    def parts_from(self, stage: int) -> int:
        """Count the cards that share what ZeRO splits from this stage on."""
        return self.cards if self.zero_stage >= stage else 1


def weight_bytes(architecture: loading.Architecture, precision: str) -> int:
    """Count them as on a card, where some layers stay in fp32 whatever the compute type."""
    kernel_set = replace(kernels.PORTABLE, precision="bf16" if precision == "auto" else precision)
    parameters = named_parameters(loading.build_network(architecture, kernel_set)).values()
    return sum(parameter.size * parameter.itemsize for parameter in parameters)


class MemoryModel(Protocol):
    """What `plan` asks of a recipe."""

    @property
    def encoders(self) -> Sequence[str]:
        """The frozen encoders that each card holds."""

    @property
    def simulates_vae(self) -> bool:
        """Whether a dry run must start from pixels."""

    @property
    def unsimulated_gib(self) -> float:
        """The encoders' weights that such a dry run does not load."""

    def peak_gib(self, shape: BatchShape, setup: Setup) -> float: ...

    def arithmetic(self, shape: BatchShape) -> float: ...


def require_half_precision(runtime: RuntimeConfig) -> None:
    if runtime.dtype == "fp32" or runtime.enable_flash_attention is False:
        raise UserError("The formula covers bf16 and fp16 with fused attention only.", "Leave both options unset.")


class DenoiserMemory:
    """`held` is what the trainer holds: the denoiser, or its adapters."""

    def __init__(
        self,
        model: DiffusionModel,
        held: nn.Cell | Adapters,
        lora: LoraConfig,
        holds_vae: bool,
        holds_text_encoder: bool,
    ) -> None:
        self.model, self.lora = model, lora
        parameters = named_parameters(held).values()
        self.parameters = sum(parameter.size for parameter in parameters)
        self.trained = sum(parameter.size for parameter in parameters if parameter.requires_grad)
        self._base_weights = weight_bytes(model.architecture, "bf16") if lora.lora_rank else 0
        vae = weight_bytes(model.vae.architecture, model.vae.precision) if holds_vae else 0
        text = weight_bytes(model.text.architecture, model.text.precision) if holds_text_encoder else 0
        self._encoder_weights = vae + text
        self.encoders = [name for name, size in (("the VAE", vae), ("T5", text)) if size]
        self.simulates_vae = holds_vae and model.vae.working_bytes(BatchShape(1, 1, 1, 1), 1) > 0
        self.unsimulated_gib = (text if self.simulates_vae or model.encodes_start_images else vae + text) / GIB

    def arithmetic(self, shape: BatchShape) -> float:
        return self.model.flops(shape, self.model.architecture.model_max_length)

    def state_bytes(self, setup: Setup) -> float:
        """Count the half-precision weights, and the fp32 masters and moments."""
        optimizer = 0 if setup.offload_optimizer else 12 * self.trained / setup.parts_from(1)
        return 2 * self.parameters / setup.parts_from(3) + optimizer

    def peak_gib(self, shape: BatchShape, setup: Setup) -> float:
        gradients = 4 * self.trained / setup.parts_from(2)
        accumulated = gradients if setup.accumulates else 0
        encoding = self.model.vae.working_bytes(shape, setup.sequence_parallel_shards) if self.simulates_vae else 0
        batch = max(self._activations(shape, setup), self._packing(setup) + gradients, encoding)
        summed = gradients / setup.parts_from(1) if setup.cards > 1 and setup.zero_stage < 2 else 0
        between = max(3 * accumulated, gradients + summed)
        resident = self.state_bytes(setup) + self._base_weights / setup.parts_from(3) + self._encoder_weights
        return (resident + max(batch + accumulated, between)) / GIB

    def sampling_gib(self, shape: BatchShape) -> float | None:
        """Estimate the peak of denoising one video of this size on one card, if the family has a figure for it."""
        held = self.model.activations(shape._replace(samples=1), 1, LoraConfig())
        if not held.sampling_set:
            return None
        return (weight_bytes(self.model.architecture, "bf16") + 2 * held.tokens * held.width * held.sampling_set) / GIB

    def _activations(self, shape: BatchShape, setup: Setup) -> float:
        held = self.model.activations(shape, setup.sequence_parallel_shards, self.lora)
        one = 2 * held.tokens * held.width
        if setup.use_recompute:
            return one * (held.working_set + held.blocks) + held.text
        # Without recomputation, stage 3 keeps the whole weights for the backward pass.
        gathered = 2 * self.parameters + self._base_weights if setup.parts_from(3) > 1 else 0
        kept = one * held.kept_by_a_block * (held.blocks - 1) + held.kept_text + gathered
        return one * held.working_set + held.text + kept

    def _packing(self, setup: Setup) -> float:
        """Half-precision gradients wait to be joined into fp32 buffers."""
        scattering = 6 * min(BUFFER_ELEMENTS, self.trained) if setup.zero_stage == 2 else 0
        return 2 * self.trained / setup.parts_from(3) + scattering
