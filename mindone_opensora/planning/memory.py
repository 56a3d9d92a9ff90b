"""A formula for the peak memory of training a denoiser on one card.

The sizes of the state are exact. Each family's shares of activations were fitted to the dry run;
docs/dry-run.md says how.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from mindspore import Parameter, nn

from mindone_opensora.backend import kernels
from mindone_opensora.backend.card import MARGIN
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.host import GIB
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.diffusion import LoraConfig
from mindone_opensora.config.schema import RuntimeConfig, TrainConfig
from mindone_opensora.layers.lora import Adapters, block_layers
from mindone_opensora.layers.parameter import named_parameters
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.diffusion import DiffusionModel
from mindone_opensora.parallel.layout import BUFFER_ELEMENTS
from mindone_opensora.planning.card_model import CardModel
from mindone_opensora.planning.seconds import kept_sizes, offloaded_bytes, spared_seconds
from mindone_opensora.planning.setup import EVERYTHING, NOTHING, Kept, Setup

_WITHOUT_FAST_KERNELS = 1.3  # times the activations of a block
_BEYOND_A_WHOLE_BLOCK = 5  # activations by which the working set grows if the last block is not recomputed
_OF_A_FURTHER_LORA = 10  # activations in the working set; fitted to the dry run of a student and its critic
_OF_A_STREAM = 6  # an allowance of activations between the graphs of its blocks; the dry run needs less


class Size(NamedTuple):
    values: int
    bytes: int

    @classmethod
    def of(cls, parameters: Iterable[Parameter]) -> "Size":
        sizes = [(parameter.size, parameter.itemsize) for parameter in parameters]
        return cls(sum(size for size, _ in sizes), sum(size * width for size, width in sizes))


def as_on_a_card(precision: str = "auto") -> kernels.Kernels:
    """Kernels that need no card and give its types: some layers stay in fp32 whatever the compute type."""
    return replace(kernels.PORTABLE, precision="bf16" if precision == "auto" else precision)


def size_of(architecture: loading.Architecture, precision: str) -> Size:
    return Size.of(named_parameters(loading.build_network(architecture, as_on_a_card(precision))).values())


class MemoryModel(Protocol):
    """What `plan` asks of a objective."""

    @property
    def parameters(self) -> int: ...

    @property
    def trained(self) -> int: ...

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

    def ways_to_keep(self, shape: BatchShape, setup: Setup, is_auto: bool) -> list[Kept]:
        """List what could be kept, each with more memory and less time than the one before."""


def require_half_precision(runtime: RuntimeConfig) -> None:
    if runtime.dtype == "fp32" or runtime.enable_flash_attention is False:
        raise UserError("The formula covers bf16 and fp16 with fused attention only.", "Leave both options unset.")


def choose_kept(
    config: TrainConfig, memory: MemoryModel, shapes: Sequence[BatchShape], setup: Setup, cap: float
) -> Kept:
    """Keep the most that use_recompute allows, and with which every shape stays within the cap and its margin."""
    mode = config.run.use_recompute or setup.streams
    if mode in (False, "full"):
        return NOTHING if mode else EVERYTHING
    costliest = max(shapes, key=lambda shape: memory.peak_gib(shape, setup))
    for kept in reversed(memory.ways_to_keep(costliest, setup, mode == "auto")):
        if all(memory.peak_gib(shape, setup.keeping(kept)) <= cap * (1 - MARGIN) for shape in (costliest, *shapes)):
            return kept
    return NOTHING


class DenoiserMemory:
    """`held` is what the trainer holds: the denoiser, or its adapters. It has the types that it has on a card."""

    def __init__(
        self,
        model: DiffusionModel,
        held: nn.Cell | Adapters,
        lora: LoraConfig,
        holds_vae: bool,
        holds_text_encoder: bool,
        is_fast: bool,
        adapter_sets: int = 1,
    ) -> None:
        self.model, self.lora = model, lora
        self._further_loras = adapter_sets - 1
        self._excess = 1.0 if is_fast else _WITHOUT_FAST_KERNELS
        parameters = named_parameters(held).values()
        self.parameters = adapter_sets * sum(parameter.size for parameter in parameters)
        self.trained = adapter_sets * sum(parameter.size for parameter in parameters if parameter.requires_grad)
        self.denoiser = Size.of(named_parameters(held.base).values() if isinstance(held, Adapters) else parameters)
        self._base_weights = self.denoiser.bytes if lora.lora_rank else 0
        layers = [layer for _, layer in block_layers(held.network).values()] if isinstance(held, Adapters) else []
        self.in_blocks = Size.of(layer.weight for layer in layers)  # of a LoRA's frozen model
        self.int8_share = sum(each.weight.size for each in layers if each.int8_scale is not None) / max(
            self.in_blocks.values, 1
        )
        vae = size_of(model.vae.architecture, model.vae.precision).bytes if holds_vae else 0
        self.text = size_of(model.text.architecture, model.text.precision) if holds_text_encoder else Size(0, 0)
        text = self.text.bytes
        self._encoder_weights = vae + text
        self.encoders = [name for name, size in (("the VAE", vae), ("T5", text)) if size]
        self.simulates_vae = holds_vae and model.vae.working_bytes(BatchShape(1, 1, 1, 1), 1) > 0
        is_run = self.simulates_vae or any(condition.runs_the_vae for condition in model.conditions)
        self.unsimulated_gib = (text if is_run else vae + text) / GIB

    def arithmetic(self, shape: BatchShape) -> float:
        return self.model.flops(shape, self.model.architecture.model_max_length)

    def ways_to_keep(self, shape: BatchShape, setup: Setup, is_auto: bool) -> list[Kept]:
        if setup.streams:  # one graph serves all blocks
            return [NOTHING, Kept(attention=1)]
        held = self.model.activations(shape, setup.sequence_parallel_shards, self.lora)
        work, shares = held.work, [count / held.blocks for count in range(1, held.blocks + 1)]
        sizes = kept_sizes(work)
        worth = {name: seconds / sizes[name] for name, seconds in spared_seconds(held, CardModel()).items() if seconds}
        if not is_auto:
            worth = {"attention": 1} if work.keeps_attention else {}
        # The last block's recomputation would come straight after its forward pass. In a shallow network the
        # second graph to compile is not worth it.
        ways = [NOTHING, Kept(whole=shares[0])] if held.blocks >= 8 else [NOTHING]
        for name in sorted(worth, key=worth.__getitem__, reverse=True):
            most = round(held.blocks * min(work.long_attentions, 1)) if name == "attention" else held.blocks
            ways += [ways[-1]._replace(**{name: count / most}) for count in range(1, most + 1)]
        return ways + [ways[-1]._replace(whole=share) for share in shares if is_auto]

    def state_bytes(self, setup: Setup) -> float:
        """Count the half-precision weights, and the fp32 masters and moments."""
        optimizer = 0 if setup.offload_optimizer else 12 * self.trained / setup.parts_from(1)
        return 2 * self.parameters / setup.parts_from(3) + optimizer

    def peak_gib(self, shape: BatchShape, setup: Setup) -> float:
        gradients = 4 * self.trained / setup.parts_from(2)
        accumulated = gradients if setup.accumulates else 0
        encoding = self.model.vae.working_bytes(shape, setup.sequence_parallel_shards) if self.simulates_vae else 0
        packed = gradients if setup.zero_stage == 2 and setup.parts_from(2) > 1 else gradients / 2
        batch = max(self._activations(shape, setup), self._packing(setup) + packed, encoding)
        summed = 4 * self.trained / setup.parts_from(1) if setup.cards > setup.parts_from(2) else 0
        between = max(3 * accumulated, gradients + summed)
        base = float(self._base_weights)
        if setup.offload_parameters:  # one block runs while the next arrives
            base -= self.in_blocks.bytes * max(1 - 2 / self.model.activations(shape, 1, self.lora).blocks, 0)
        resident = self.state_bytes(setup) + base / setup.parts_from(3) + self._encoder_weights
        return (resident + max(batch + accumulated, between)) / GIB

    def host_bytes(self, shape: BatchShape, setup: Setup) -> float:
        """Count what offloading a LoRA's blocks locks in the host's memory, for each rank."""
        held = self.model.activations(shape, setup.sequence_parallel_shards, self.lora)
        return sum(offloaded_bytes(held, self.in_blocks.bytes, setup))

    def sampling_gib(self, shape: BatchShape) -> float | None:
        """Estimate the peak of denoising one video of this size on one card, if the family has a figure for it."""
        held = self.model.activations(shape._replace(samples=1), 1, LoraConfig())
        if not held.sampling_set:
            return None
        weights = (
            self.denoiser.bytes + self.int8_share * self.in_blocks.values
        )  # `sample` does not take int8 from a run
        return (weights + 2 * held.tokens * held.width * held.sampling_set) / GIB

    def _activations(self, shape: BatchShape, setup: Setup) -> float:
        held = self.model.activations(shape, setup.sequence_parallel_shards, self.lora)
        one = 2 * held.tokens * held.width
        kept, sizes = setup.kept if setup.use_recompute else EVERYTHING, kept_sizes(held.work)
        by_block = 1 + kept.attention * sizes["attention"] + kept.feed_forward * sizes["feed_forward"]
        recomputed = one * by_block * (min(held.blocks, 2) if setup.offload_activations else held.blocks)
        recomputed += one * _OF_A_STREAM * setup.streams
        # Without recomputation, stage 3 keeps the whole weights for the backward pass.
        gathered = 2 * self.parameters + self._base_weights if setup.parts_from(3) > 1 else 0
        working, by_whole_block = one * held.working_set * self._excess, one * held.kept_by_a_block * self._excess
        working += one * _OF_A_FURTHER_LORA * self._further_loras
        whole = by_whole_block * held.blocks + held.kept_text + gathered
        if kept.whole:  # the last block's activations are the working set
            working += one * _BEYOND_A_WHOLE_BLOCK - by_whole_block
        return working + held.text + (1 - kept.whole) * recomputed + kept.whole * whole

    def _packing(self, setup: Setup) -> float:
        """Half-precision gradients wait to be joined into buffers."""
        scattering = 6 * min(BUFFER_ELEMENTS, self.trained) if setup.zero_stage == 2 else 0
        return 2 * self.trained / setup.parts_from(3) + scattering
