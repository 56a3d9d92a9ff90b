"""The one generator of all diffusion families: a model with its network, and the defaults of its samples."""

import pkgutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from mindspore import Tensor, nn

from mindone_opensora.backend import card, device, kernels
from mindone_opensora.backend.graph import to_device
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.host import host_memory
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.load import Layer, options_with
from mindone_opensora.config.sampling import SampleConfig, SamplingConfig
from mindone_opensora.config.section import Trait
from mindone_opensora.data.old_caches import read_stored_prompt
from mindone_opensora.layers.int8 import quantise, warn_if_slow
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.diffusion import DenoiserArchitecture, DiffusionModel
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.topology import ONE_PROCESS, Topology
from mindone_opensora.sampling.experts import Experts, open_experts, with_loras
from mindone_opensora.sampling.few_steps import brought_by
from mindone_opensora.sampling.sampler import LatentSampler
from mindone_opensora.sampling.settings import Defaults
from mindone_opensora.weights.distilled import few_steps_of
from mindone_opensora.weights.identify import format_of
from mindone_opensora.weights.run import sampling_defaults
from mindone_opensora.weights.store import Weights, keeping

Embeddings = dict[str | Path, np.ndarray]
LORA_OPTIONS = options_with(SampleConfig, Trait.LORA)
_KEPT_EMBEDDING_BYTES = 2**30  # of earlier prompts, so that a repeated one needs no text encoder
_SHARE_OF_THE_HOST, _MOST_RANKS_ON_A_HOST = 0.5, 16  # for denoisers that have left their cards


def _model_class(weights: Weights) -> type[DiffusionModel]:
    stored_as = format_of(weights)
    runner: type = pkgutil.resolve_name(stored_as.runner) if stored_as.runner else object
    if not issubclass(runner, DiffusionModel):
        raise UserError(f"{weights.origin} holds a {stored_as.name}, and a denoiser is needed here.", "Check the path.")
    return runner


def architecture_of(weights: Weights) -> DenoiserArchitecture:
    return loading.architecture_of(weights, _model_class(weights).architecture_class)


def defaults_of(
    adapted: Experts, merged: Sequence[Weights], architecture: DenoiserArchitecture, model_path: str | None
) -> Defaults:
    weights = merged[adapted.place]
    record = sampling_defaults(weights) | ({"model_path": adapted.pipeline} if adapted.pipeline else {})
    few_steps = brought_by([few_steps_of(each) for each in merged])
    return Defaults(
        _model_class(weights), architecture, Layer(weights.origin, record), len(merged), model_path, few_steps
    )


class Generator:
    """Samples from a network that is handed to it, as a run's is."""

    def __init__(self, model: DiffusionModel, defaults: Defaults, ranks: Topology = ONE_PROCESS) -> None:
        self.model, self.defaults = model, defaults
        self.exchange, self.pair = Exchange(ranks.sample), Exchange(ranks.halves)
        self._sampler: LatentSampler | None = None
        self._bring_in: Callable[[int], None] | None = None
        self._embeddings: dict[str, np.ndarray] = {}  # the most recently used comes last
        self._holds_encoder = False  # of the texts

    def hold(self, network: nn.Cell, bring_in: Callable[[int], None] | None = None) -> None:
        """`bring_in` does the work of `use`, if two experts take turns in the network."""
        self._bring_in = bring_in
        if self._sampler is None or self._sampler.network is not network:
            self._sampler = LatentSampler(self.model, network, dynamic=False)

    def sampler(self, shape: BatchShape) -> LatentSampler:
        assert self._sampler
        return self._sampler

    def use(self, expert: int) -> None:
        """Make the network hold this expert's weights."""
        if self._bring_in:
            self._bring_in(expert)

    def make_room(self, needed: float) -> None:
        """If the card lacks so many bytes for an encoder, and the network can be loaded again, free its memory."""

    def embed(self, texts: Iterable[str | Path], keep_encoder: bool = False) -> Embeddings:
        """Embed one text at a time, so that no result depends on the others. A path is a stored embedding."""
        distinct, encoder, known = dict.fromkeys(texts), self.model.text, self._embeddings
        if any(isinstance(text, str) and text not in known for text in distinct):
            encoder.check_channels(encoder.channels, self.model.architecture.caption_channels)
            encoder.check()
            self.make_room(0 if self._holds_encoder else encoder.weight_bytes())
            self._holds_encoder = True
        embeddings: Embeddings = {}
        try:
            for text in distinct:
                if isinstance(text, Path):
                    embeddings[text] = read_stored_prompt(text)[1]
                else:
                    rows = known.pop(text) if text in known else encoder.embed([text])[0].copy()
                    embeddings[text] = known[text] = rows
                self.model.check_embedding(embeddings[text], str(text))
        finally:
            if not keep_encoder:
                encoder.unload()
                self._holds_encoder = False
        excess = sum(rows.nbytes for rows in known.values()) - _KEPT_EMBEDDING_BYTES
        for oldest in list(known):
            if excess > 0:
                excess -= known.pop(oldest).nbytes
        return embeddings


class LoadingGenerator(Generator):
    """Samples from stored weights. Each network is loaded when it is first needed, and serves many generations."""

    def __init__(self, experts: Experts, config: SampleConfig, ranks: Topology = ONE_PROCESS) -> None:
        self.runtime, self.sequence, self._in_int8 = config.runtime, ranks.sequence, config.sampling.int8
        named = experts.bases[experts.place]
        self._class = _model_class(named)
        self._architecture = architecture_of(named)
        for expert in experts.bases:
            if loading.architecture_of(expert, self._class.architecture_class) != self._architecture:
                raise UserError(
                    f"{expert.origin} and {named.origin} are not of one form.", "Name two experts of one model."
                )
        self._bounds = kernels.Bounds()
        self._loaded: int | None = None  # the expert that the network holds
        self._stale: set[str] = set()  # its tensors that other LoRAs have changed since
        self._ranks_on_the_host = min(ranks.world.size, _MOST_RANKS_ON_A_HOST)
        self._plain = self._adapted = experts
        self._take(with_loras(experts, config.sampling), config.sampling)
        model = self._class.for_sampling(self._architecture, self.defaults.under(config), self.defaults.record)
        super().__init__(model, self.defaults, ranks)
        model.vae.check_channels(model.vae.space.channels, self._architecture.latent_channels)
        for encoder in model.video_encoders():
            encoder.check()

    def _take(self, adapted: Experts, settings: SamplingConfig) -> None:
        """Sample with these LoRAs from now on."""
        self.experts = adapted.merged()
        self._parked: dict[int, list[Tensor]] = {}  # on the host: the parameters of experts that have left the card
        self.weights = self.experts[adapted.place]
        self.defaults = defaults_of(adapted, self.experts, self._architecture, settings.model_path)
        self._adapted, self._lora_options = adapted, settings.model_dump(include=LORA_OPTIONS)

    def change_loras(self, settings: SamplingConfig) -> None:
        """Only the tensors that differ are replaced. Their plain values then stay on the host, for the next change."""
        if settings.model_dump(include=LORA_OPTIONS) == self._lora_options:
            return
        adapted = with_loras(self._plain, settings)
        changed = [self._adapted.changed_tensors(at) | adapted.changed_tensors(at) for at in range(len(self.experts))]
        bases = [keeping(base, names & base.shapes.keys()) for base, names in zip(adapted.bases, changed, strict=True)]
        if self._loaded is not None:
            self._stale |= changed[self._loaded]
        self._take(adapted._replace(bases=bases), settings)
        self._plain = self._plain._replace(bases=bases)

    def change_weights(self, experts: Experts, settings: SamplingConfig) -> None:
        """Take others of the same form, with the same encoders. The graphs stay as they were compiled."""
        self._plain = experts
        self._take(with_loras(experts, settings), settings)
        self._unload()

    def release(self) -> None:
        self._unload()
        self._parked = {}
        for encoder in self.model.video_encoders():
            encoder.release()

    def sampler(self, shape: BatchShape) -> LatentSampler:
        """A graph with dynamic shapes holds for batches up to a size, so a larger one gets a new network."""
        runtime, sequence = self.runtime, self.sequence
        needed = self.model.bounds([shape._replace(samples=2 * shape.samples)], sequence.size)
        bounds = kernels.Bounds(*map(max, needed, self._bounds))
        kernel_set = kernels.select("denoiser", runtime.dtype, runtime.enable_flash_attention).within(bounds)
        if self._sampler is None or (bounds != self._bounds and runtime.dynamic_shapes and kernel_set.fused_attention):
            self._sampler, self._bounds = None, bounds  # frees the old one first
            denoiser, self._loaded = loading.build_network(self._architecture, kernel_set, sequence), None
            if self._in_int8:
                quantise(denoiser, kernel_set)
                warn_if_slow(kernel_set)
            for expert in self.experts[1:]:
                loading.completed(expert, denoiser)  # so that damage shows now, and not half-way through a video
            self._sampler = LatentSampler(self.model, denoiser, bool(runtime.dynamic_shapes))
        return self._sampler

    def use(self, expert: int) -> None:
        """Read an expert into the network, unless it is there. So one is on the card, and both share the graphs."""
        if self._sampler is None or (expert == self._loaded and not self._stale):
            return
        if expert != self._loaded:
            self._park()
        if self._loaded is None and expert in self._parked:
            for parameter, values in zip(self._sampler.network.get_parameters(), self._parked[expert], strict=True):
                parameter.set_data(to_device(values))
        else:
            loading.load_into(
                self._sampler.network, self.experts[expert], None if self._loaded is None else self._stale
            )
        self._loaded, self._stale = expert, set()

    def _unload(self) -> None:
        if self._sampler and self._loaded is not None:
            device.discard(self._sampler.network.get_parameters())
        self._loaded = None

    def _park(self) -> None:
        """Unload the network. If the host has room, a copy stays there, so that no file is read again."""
        if (
            self._sampler
            and self._loaded not in (None, *self._parked)
            and not self._stale
            and device.current() == "Ascend"
        ):
            parameters = list(self._sampler.network.get_parameters())
            size = sum(each.size * each.itemsize for each in parameters) * len(self.experts)
            if size * self._ranks_on_the_host <= _SHARE_OF_THE_HOST * host_memory():
                assert self._loaded is not None
                self._parked[self._loaded] = [each.data.move_to("CPU") for each in parameters]
        self._unload()

    def make_room(self, needed: float) -> None:
        if self._loaded is not None and not card.has_room(needed, self.runtime):
            self._park()


def open_generator(config: SampleConfig, ranks: Topology = ONE_PROCESS) -> LoadingGenerator:
    experts = open_experts(config.sampling)
    for weights in experts.bases:
        loading.say_which_weights(weights)
    return LoadingGenerator(experts, config, ranks)
