"""The one generator of all diffusion families: a denoiser's weights with their encoders."""

import pkgutil
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from mindone_opensora.backend import device, kernels
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.load import Layer
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.data.stored_prompts import read_stored_prompt
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.diffusion import DiffusionModel, Encoders
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.topology import ALONE, Group
from mindone_opensora.sampling.experts import open_experts
from mindone_opensora.sampling.sampler import LatentSampler
from mindone_opensora.sampling.settings import AnySampleConfig, with_defaults
from mindone_opensora.weights.identify import format_of
from mindone_opensora.weights.run import sampling_defaults
from mindone_opensora.weights.store import Weights

Embeddings = dict[str | Path, np.ndarray]
_SHARES_THE_CARD_BYTES = 16 * 2**30  # a larger denoiser makes room for the VAE


def _model_class(weights: Weights) -> type[DiffusionModel]:
    stored_as = format_of(weights)
    runner: type = pkgutil.resolve_name(stored_as.runner) if stored_as.runner else object
    if not issubclass(runner, DiffusionModel):
        raise UserError(f"{weights.origin} holds a {stored_as.name}, and a denoiser is needed here.", "Check the path.")
    return runner


class Generator:
    """Each network is loaded when it is first needed, and serves any number of generations."""

    def __init__(
        self,
        weights: Weights,
        config: SampleConfig,
        sequence: Group = ALONE,
        pipeline: str = "",
        experts: Sequence[Weights] = (),
    ) -> None:
        """`experts` are the weights from noise to data, if `weights` is one of two."""
        self.weights, self.exchange, self.runtime = weights, Exchange(sequence), config.runtime
        self._class = _model_class(weights)
        self._architecture = loading.architecture_of(weights, self._class.architecture_class)
        self.experts = list(experts) or [weights]
        for expert in experts:
            if loading.architecture_of(expert, self._class.architecture_class) != self._architecture:
                raise UserError(
                    f"{expert.origin} and {weights.origin} are not of one form.", "Name two experts of one model."
                )
        record = sampling_defaults(weights)
        if pipeline:
            record["model_path"] = pipeline
        named = record | config.sampling.model_dump(include={"model_path"}, exclude_none=True)
        record = self._class.pipeline_defaults(self._architecture, named, len(self.experts)) | record
        if len(self.experts) == 1:
            record.pop("boundary_ratio", None)
        self._remembered = Layer(weights.origin, record)
        config = self.completed(config)
        encoders = Encoders(
            config.text,
            config.vae,
            self.runtime.enable_flash_attention,
            config.sampling.model_path,
            config.sampling.image_encoder_path,
        )
        self.model = self._class.for_sampling(self._architecture, encoders, record)
        self.model.vae.check_channels(self.model.vae.space.channels, self._architecture.latent_channels)
        self.model.vae.check()
        self._sampler: LatentSampler | None = None
        self._bounds = kernels.Bounds()
        self._loaded: int | None = None  # the expert that the network holds

    def completed(self, config: AnySampleConfig) -> AnySampleConfig:
        return with_defaults(config, self._class, self._architecture, self._remembered)

    def sampler(self, shape: BatchShape) -> LatentSampler:
        """A graph with dynamic shapes holds for batches up to a size, so a larger one gets a new network."""
        runtime, sequence = self.runtime, self.exchange.group
        needed = self.model.bounds([shape._replace(samples=2 * shape.samples)], sequence.size)
        bounds = kernels.Bounds(*map(max, needed, self._bounds))
        kernel_set = kernels.select("denoiser", runtime.dtype, runtime.enable_flash_attention).within(bounds)
        if self._sampler is None or (bounds != self._bounds and runtime.dynamic_shapes and kernel_set.fused_attention):
            self._sampler, self._bounds = None, bounds  # frees the old one first
            denoiser, self._loaded = loading.build_network(self._architecture, kernel_set, sequence), None
            for expert in self.experts[1:]:
                loading.completed(expert, denoiser)  # so that damage shows now, and not half-way through a video
            self._sampler = LatentSampler(self.model, denoiser, bool(runtime.dynamic_shapes), partial(self.use, 0))
        return self._sampler

    def use(self, expert: int) -> bool:
        """Read an expert into the network, unless it is there. So one is on the card, and both share the graphs."""
        if self._sampler is None or expert == self._loaded:
            return False
        self._unload()
        loading.load_into(self._sampler.denoiser, self.experts[expert])
        self._loaded = expert
        return True

    def _unload(self) -> None:
        if self._sampler and self._loaded is not None:
            device.discard(self._sampler.denoiser.get_parameters())
        self._loaded = None

    def make_room_to_decode(self) -> None:
        parameters = self._sampler.denoiser.get_parameters() if self._sampler else ()
        if sum(parameter.size * parameter.itemsize for parameter in parameters) > _SHARES_THE_CARD_BYTES:
            self._unload()

    def embed(self, texts: Iterable[str | Path], keep_encoder: bool = False) -> Embeddings:
        """Embed one text at a time, so that no result depends on the others. A path is a stored embedding."""
        distinct, encoder = dict.fromkeys(texts), self.model.text
        if any(isinstance(text, str) for text in distinct):
            encoder.check_channels(encoder.channels, self._architecture.caption_channels)
            encoder.check()
        embeddings: Embeddings = {}
        for text in distinct:
            embeddings[text] = read_stored_prompt(text)[1] if isinstance(text, Path) else encoder.embed([text])[0]
            self.model.check_embedding(embeddings[text], str(text))
        if not keep_encoder:
            encoder.release()
        return embeddings


def open_generator(config: SampleConfig, sequence: Group = ALONE) -> Generator:
    experts = open_experts(config.sampling)
    for weights in experts.in_order:
        loading.say_which_weights(weights)
    return Generator(experts.named, config, sequence, experts.pipeline, experts.in_order)
