"""The one generator of all diffusion families: a denoiser's weights with their encoders."""

import pkgutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from mindone_opensora.backend import kernels
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.load import Layer
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.data.stored_prompts import read_stored_prompt
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.diffusion import DiffusionModel, Encoders
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.topology import ALONE, Group
from mindone_opensora.sampling.sampler import LatentSampler
from mindone_opensora.sampling.settings import AnySampleConfig, with_defaults
from mindone_opensora.weights.identify import format_of
from mindone_opensora.weights.model import open_model
from mindone_opensora.weights.pipeline import is_pipeline, part_source
from mindone_opensora.weights.run import sampling_defaults
from mindone_opensora.weights.store import Weights

Embeddings = dict[str | Path, np.ndarray]


def _model_class(weights: Weights) -> type[DiffusionModel]:
    stored_as = format_of(weights)
    runner: type = pkgutil.resolve_name(stored_as.runner) if stored_as.runner else object
    if not issubclass(runner, DiffusionModel):
        raise UserError(f"{weights.origin} holds a {stored_as.name}, and a denoiser is needed here.", "Check the path.")
    return runner


class Generator:
    """Each network is loaded when it is first needed, and serves any number of generations."""

    def __init__(self, weights: Weights, config: SampleConfig, sequence: Group = ALONE, pipeline: str = "") -> None:
        self.weights, self.exchange, self.runtime = weights, Exchange(sequence), config.runtime
        self._class = _model_class(weights)
        self._architecture = loading.architecture_of(weights, self._class.architecture_class)
        record = sampling_defaults(weights)
        if pipeline:
            record["model_path"] = pipeline
        self._remembered = Layer(weights.origin, record)
        config = self.completed(config)
        encoders = Encoders(config.text, config.vae, self.runtime.enable_flash_attention, config.sampling.model_path)
        self.model = self._class.for_sampling(self._architecture, encoders, record)
        self.model.vae.check_channels(self.model.vae.space.channels, self._architecture.latent_channels)
        self.model.vae.check()
        self._sampler: LatentSampler | None = None
        self._bounds = kernels.Bounds()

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
            denoiser = loading.load_into(loading.build_network(self._architecture, kernel_set, sequence), self.weights)
            self._sampler = LatentSampler(self.model, denoiser, bool(runtime.dynamic_shapes))
        return self._sampler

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
    settings = config.sampling
    pipeline = settings.ckpt_path if is_pipeline(settings.ckpt_path) else ""
    source = part_source(pipeline, "transformer") if pipeline else settings.ckpt_path
    weights = open_model(source, settings.lora_path, settings.lora_strength, settings.use_ema)
    loading.say_which_weights(weights)
    return Generator(weights, config, sequence, pipeline)
