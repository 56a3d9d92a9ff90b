"""The one recipe of all diffusion families."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from mindspore import communication, nn

from mindone_opensora.backend import device, fast_kernels, kernels
from mindone_opensora.backend.graph import Batch
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.rng import generator
from mindone_opensora.conditioning.images import start_files
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.diffusion import LoraConfig, PreviewConfig
from mindone_opensora.config.schema import RuntimeConfig
from mindone_opensora.data.cache import Cache, TextNeeds
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.loader import LoadedBatch
from mindone_opensora.data.old_caches import OldTexts
from mindone_opensora.layers.lora import Adapters, attach
from mindone_opensora.layers.parameter import named_parameters
from mindone_opensora.media.excerpt import ClipFile
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.autoencoder import sample_latents
from mindone_opensora.modeling.diffusion import Clips, DiffusionModel
from mindone_opensora.modeling.start import Start
from mindone_opensora.parallel.exchange import ONE_RANK, Exchange
from mindone_opensora.parallel.topology import ALONE, Group
from mindone_opensora.planning.card_model import CardModel
from mindone_opensora.planning.memory import DenoiserMemory, as_on_a_card, require_half_precision
from mindone_opensora.planning.seconds import DenoiserTime
from mindone_opensora.training.cached import open_cache
from mindone_opensora.training.objectives.objective import Objective
from mindone_opensora.training.previews import Previews
from mindone_opensora.weights import lora
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.identify import known_formats
from mindone_opensora.weights.store import Weights

SHORT_TEXT = 64  # tokens


@dataclass(kw_only=True)
class DiffusionRecipe:
    model: DiffusionModel
    start: Start
    data: DataConfig
    runtime: RuntimeConfig
    lora: LoraConfig
    preview: PreviewConfig
    seed: int
    fps: float
    validates: bool
    text_needs: TextNeeds
    empty_caption_share: float
    preview_options: Fields = field(default_factory=dict)  # of `sample`
    cache: Cache | None = field(default=None, init=False)
    start_files: Sequence[ClipFile] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.previews: Previews | None = None
        self._exchange = ONE_RANK
        self._held_out_texts: dict[tuple[str, ...], list[np.ndarray]] = {}
        self._is_alone_on_cpu = device.current() == "CPU" and not communication.GlobalComm.INITED

    @property
    def has_previews(self) -> bool:
        return self.previews is not None

    def is_stored(self, kind: str) -> bool:
        in_old_files = kind == "text" and self.data.text_embed_folder
        return bool(in_old_files or (self.cache and self.cache.encoder_record(kind)))

    def check_settings(self, dataset: Dataset, shapes: Sequence[BatchShape]) -> None:
        if self.start.adapts and not (self.start.resumed or self.start.config.source()):
            raise UserError("A LoRA needs a model to adapt.", "Set pretrained_model_path, or train in full.")
        self.model.check_shapes(shapes)
        if self.model.encodes_start_images:
            files = start_files(dataset, self.data)
            # Without a list or a cache, the loader's pixels hold the first frame already.
            self.start_files = files if self.data.image_list or self.data.cache_folder else None
        if self.preview.preview_prompts or self.preview.lists():
            self.previews = Previews(
                self.model, self.preview, self.data, self._record(shapes[0]), self.seed, self.preview_options
            )
        self.network(kernels.PORTABLE)  # finds a misspelt LoRA target, and allocates nothing

    def check_inputs(self, dataset: Dataset) -> None:
        model, data = self.model, self.data
        self.cache = open_cache(data, self.text_needs, dataset, model.text, model.vae) if data.cache_folder else None
        encodes = self.validates or self.previews
        if encodes or not self.is_stored("text"):
            model.text.check()
        elif data.text_embed_folder and (model.text.is_random or not self.start.weights):
            model.text.channels = OldTexts(data).read(dataset.name(0)).shape[1]
        if encodes or model.encodes_start_images or not self.is_stored("latent"):
            model.vae.check()
        model.fit_to_encoders()
        model.text.check_channels(model.text.channels, model.architecture.caption_channels)
        model.vae.check_channels(model.vae.space.channels, model.architecture.latent_channels)

    def network(self, kernel_set: kernels.Kernels, sequence: Group = ALONE) -> tuple[nn.Cell, Adapters | None]:
        """Build the denoiser and any adapters on it, without their values."""
        denoiser, rank = loading.build_network(self.model.architecture, kernel_set, sequence), self.lora.lora_rank
        if rank:
            targets = self.lora.lora_targets or self.model.lora_targets
            return denoiser, attach(denoiser, targets, rank, self.lora.lora_alpha or rank, kernel_set)
        for name, parameter in named_parameters(denoiser).items():
            if self.model.is_frozen(name):
                parameter.requires_grad = False
        return denoiser, None

    def _fit_to_shapes(self, shapes: Sequence[BatchShape]) -> None:
        self.model.fit_to_encoders()
        for shape in shapes:
            self.model.vae.check_size(shape.height, shape.width)

    def build(self, shapes: Sequence[BatchShape], dynamic: bool, sequence: Group) -> dict[str, Objective]:
        model, pretrained = self.model, self.start.weights
        self._fit_to_shapes(shapes)
        self._dynamic, self._exchange, self._typical = dynamic, Exchange(sequence), shapes[0]
        if self.previews:
            self.previews.embed()  # now, so that previews alone never put T5 on the card beside the denoiser
            if self.is_stored("text"):
                model.text.release()
        bounds = model.bounds([*shapes, self.previews.shape] if self.previews else shapes, sequence.size)
        kernel_set = kernels.select("denoiser", self.runtime.dtype, self.runtime.enable_flash_attention).within(bounds)
        self.denoiser, adapters = self.network(kernel_set, sequence)
        trained, base = adapters or self.denoiser, None
        start, config = loading.random_weights(trained, self.seed), loading.describe_architecture(model.architecture)
        if pretrained:
            loading.say_which_weights(pretrained)
        if adapters:  # only a dry run gets here without a model to adapt
            base, config = self._frozen_base(adapters, pretrained or loading.new_weights(model.architecture, self.seed))
        elif pretrained:
            fitted, fresh = known_formats()[model.architecture.kind].fit_to_model(pretrained, start.shapes)
            start = loading.completed(fitted, self.denoiser, tuple(fresh), self.seed)
        loss = model.loss(self.denoiser, shapes)
        return {"denoiser": Objective(loss, loss.inputs, trained, start, config, loss.details, base=base)}

    def _frozen_base(self, adapters: Adapters, base: Weights) -> tuple[Weights, Fields]:
        """Return the values for the frozen model, and the adapters' config.json."""
        values = loading.completed(base, adapters.network, tuple(loading.network_shapes(adapters)))
        return values, lora.adapter_config(base, list(adapters.layers), adapters.rank, adapters.alpha)

    def _expects(self, kind: str) -> bool:
        """Whether it is stored. `plan` has not opened the cache, and takes it to hold both kinds."""
        is_planned = bool(self.data.cache_folder or self.data.is_cached_by_default)
        return self.is_stored(kind) or (is_planned and not self.cache)

    def times(self, memory: DenoiserMemory, card: CardModel, dynamic: bool) -> DenoiserTime:
        encodes = (not self._expects("latent"), not self._expects("text"))
        counts = (memory.denoiser.values, memory.text.values, memory.trained)
        return DenoiserTime(self.model, self.lora, *counts, card, dynamic, *encodes)

    def memory(self, shapes: Sequence[BatchShape]) -> DenoiserMemory:
        require_half_precision(self.runtime)
        self._fit_to_shapes(shapes)
        previews = bool(self.preview.preview_prompts or self.preview.lists())
        has_latents, has_texts = self._expects("latent"), self._expects("text")
        denoiser, adapters = self.network(as_on_a_card())
        return DenoiserMemory(
            self.model,
            adapters or denoiser,
            self.lora,
            holds_vae=self.validates or previews or self.model.encodes_start_images or not has_latents,
            holds_text_encoder=self.validates or not has_texts,
            is_fast=self.runtime.fast_kernels and self.runtime.jit_level == "O1" and not fast_kernels.are_ruled_out(),
        )

    def _moments(self, batch: LoadedBatch, rng: np.random.Generator) -> np.ndarray:
        if batch.moments is not None:
            return batch.moments
        if batch.frame_moments is not None:
            return self.model.vae.moments_from_frames(batch.frame_moments, rng)
        assert batch.pixels is not None
        return self.model.vae.moments(batch.pixels, self._exchange)

    def _texts(self, batch: LoadedBatch) -> Sequence[np.ndarray]:
        if batch.text is None:
            return self.model.text.embed(batch.captions)
        for name, rows in zip(batch.names, batch.text, strict=True):
            self.model.check_embedding(rows, f"The stored embedding of {name}")
        return batch.text

    def _text_length(self, texts: Sequence[np.ndarray]) -> int | None:
        """With static shapes each length compiles a graph. That is worth it only for a single process on the CPU."""
        if self._dynamic:
            return None
        most, longest = self.model.architecture.model_max_length, max(map(len, texts))
        return min(most, SHORT_TEXT) if self._is_alone_on_cpu and longest <= SHORT_TEXT else most

    @cached_property
    def _empty_text(self) -> np.ndarray:
        if self.cache and self.cache.encoder_record("text"):
            return self.cache.empty_text()
        return self.model.text.embed([""])[0].copy()

    def prepare(self, batch: LoadedBatch, rng: np.random.Generator) -> Batch:
        dropped = np.zeros(len(batch.clips), bool)
        if self.empty_caption_share:  # from a stream of its own, so that the share changes no noise
            draws = generator(self.seed, "captions", batch.micro.epoch, batch.micro.index).random(len(dropped))
            dropped = draws < self.empty_caption_share
        return self._inputs(batch, rng, dropped)

    def _inputs(self, batch: LoadedBatch, rng: np.random.Generator, dropped: np.ndarray) -> Batch:
        model, images = self.model, batch.start_images
        if images is None and model.encodes_start_images:
            assert batch.pixels is not None
            images = batch.pixels[:, :1]
        latents = model.vae.space.normalise(sample_latents(self._moments(batch, rng), rng))
        texts = [self._empty_text if drop else text for text, drop in zip(self._texts(batch), dropped, strict=True)]
        conditions = (batch.conditions or {}) if batch.pixels is None else model.vae.conditions(batch.pixels)
        clips = Clips(latents, texts, self._text_length(texts), batch.micro.bucket, batch.fps, images, conditions)
        return model.training_inputs(clips, rng)

    def validation_inputs(self, batch: LoadedBatch, rng: np.random.Generator, levels: int) -> list[Batch]:
        if batch.text is None:
            if (captions := tuple(batch.captions)) not in self._held_out_texts:  # only the first validation needs T5
                self._held_out_texts[captions] = [rows.copy() for rows in self.model.text.embed(captions)]
            batch = replace(batch, text=self._held_out_texts[captions])
        inputs, shape = self._inputs(batch, rng, np.zeros(len(batch.clips), bool)), batch.micro.bucket
        return [self.model.validation_inputs(inputs, (level + 0.5) / levels, shape) for level in range(levels)]

    def write_previews(self, folder: Path, write: bool) -> None:
        if self.previews:
            self.previews.write(self.denoiser, folder if write else None)
        # The validation loss or the previews may have loaded encoders that training does not use.
        if self.is_stored("text"):
            self.model.text.release()
        if self.is_stored("latent") and not self.model.encodes_start_images:
            self.model.vae.move_to_host()

    def _record(self, typical: BatchShape) -> Fields:
        size = {"num_frames": str(typical.frames), "image_size": [typical.height, typical.width]}
        return self.model.record() | {"fps": self.fps} | size

    def record(self) -> Fields:
        return self._record(self._typical)
