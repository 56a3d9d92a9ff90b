"""What the recipes of Open-Sora 1.1 and 1.2 share."""

import dataclasses
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from mindspore import nn

from mindone_opensora.backend import kernels
from mindone_opensora.backend.graph import Batch
from mindone_opensora.base.errors import UserError
from mindone_opensora.data.cache import Cache
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.loader import LoadedBatch
from mindone_opensora.data.old_caches import OldTexts
from mindone_opensora.data.windows import Shape
from mindone_opensora.families.opensora.codec import draw_latents
from mindone_opensora.families.opensora.frame_masks import draw_frame_mask
from mindone_opensora.families.opensora.loss import DenoisingLoss
from mindone_opensora.families.opensora.options import DenoisingConfig, STDiTTrainConfig
from mindone_opensora.families.opensora.start import fit_to_model
from mindone_opensora.families.opensora.stdit import STDiTConfig
from mindone_opensora.layers.lora import attach
from mindone_opensora.layers.parameter import named_parameters
from mindone_opensora.media.write import write_numbered
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.encoders import TextEncoder, VideoEncoder, pad_embeddings
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.topology import ALONE, Group
from mindone_opensora.planning.memory import MemoryModel
from mindone_opensora.sampling.sampler import LatentSampler, Request, noise_source, size_conditions, token_bounds
from mindone_opensora.training.cached import open_cache
from mindone_opensora.training.recipe import BatchShape, Objective
from mindone_opensora.training.start import check_base, open_base
from mindone_opensora.weights import lora
from mindone_opensora.weights.identify import named_class
from mindone_opensora.weights.model import open_model
from mindone_opensora.weights.store import Weights

log = logging.getLogger(__name__)

_SIZE_OPTIONS = ("depth", "hidden_size", "num_heads", "model_max_length", "qk_norm_legacy")
_ATTENTION_LAYERS = ("qkv", "q_linear", "kv_linear", "proj")


class STDiTRecipe(ABC):
    needs_captions = True
    start_files = None
    kind: str  # of the denoiser
    vae_kind: str
    presets: Mapping[str, STDiTConfig]
    loss_class: type[DenoisingLoss]
    temporal_names: str  # a pattern for the parameters of the temporal layers

    def __init__(self, config: STDiTTrainConfig, resumed: dict[str, Any] | None = None) -> None:
        """`resumed` is the config.json of a checkpoint that will supply the weights."""
        self.config, self._resumed = config, resumed
        self.pretrained = self._open_pretrained()
        self.sizes = self._sizes()
        self.text = TextEncoder(config.text, self.sizes.model_max_length)
        self.video = VideoEncoder(config.vae, config.runtime.enable_flash_attention, self.vae_kind)
        self.cache: Cache | None = None
        self._stored_width: int | None = None
        self._exchange = Exchange(ALONE)

    @property
    @abstractmethod
    def denoising(self) -> DenoisingConfig: ...

    @abstractmethod
    def draw_times(self, rng: np.random.Generator, count: int, bucket: Shape) -> np.ndarray: ...

    @abstractmethod
    def time_at(self, share: float, bucket: Shape) -> float:
        """The time that lies this share of the way from data to noise."""

    @abstractmethod
    def preview_request(self, request: Request) -> Request: ...

    def _open_pretrained(self) -> Weights | None:
        path, adapts = self.config.model.pretrained_model_path, bool(self.config.lora.lora_rank)
        if self._resumed and adapts != (named_class(self._resumed) == lora.LORA):
            raise UserError("A run cannot change between LoRA and full training.", "Start a new run from its weights.")
        if not adapts:
            return open_model(path) if path and not self._resumed else None
        return open_base(path, self._resumed)

    def _sizes(self) -> STDiTConfig:
        model = self.config.model
        if self._resumed and not self.pretrained:
            fields = self._resumed
        elif self.pretrained and model.preset is None:
            fields = loading.describe_architecture(loading.architecture_of(self.pretrained, self.kind))
        else:
            if self.pretrained:
                log.warning("preset %s decides the size, not %s's own config.", model.preset, self.pretrained.origin)
            fields = loading.describe_architecture(self.presets[model.preset or "XL/2"])
        given = {name: value for name, value in model if name in _SIZE_OPTIONS and value is not None}
        return loading.parse_architecture(loading.NETWORKS[self.kind][0], {**fields, **given}, "The model section")

    @property
    def _has_stored_text(self) -> bool:
        return bool(self.config.data.text_embed_folder or (self.cache and self.cache.encoder_record("text")))

    @property
    def _has_stored_latents(self) -> bool:
        return bool(self.cache and self.cache.encoder_record("latent"))

    def check_inputs(self, dataset: Dataset) -> None:
        data = self.config.data
        if self.config.lora.lora_rank and not self.pretrained:
            raise UserError("A LoRA needs a model to adapt.", "Set pretrained_model_path.")
        self.cache = open_cache(data, dataset, self.text, self.video) if data.cache_folder else None
        previews = bool(self.config.preview.preview_prompts or self.config.validation.val_csv_path)
        if previews or not self._has_stored_text:
            self.text.check()
        elif data.text_embed_folder and (self.text.is_random or not self.pretrained):
            self._stored_width = OldTexts(data).read(dataset.name(0)).shape[1]
        if previews or not self._has_stored_latents:
            self.video.check()

    @cached_property
    def architecture(self) -> STDiTConfig:
        """The encoders decide the widths of the inputs. Stored embeddings do so for a new model only."""
        stored = self.config.data.text_embed_folder and not self.text.is_random
        width = self._stored_width or (self.sizes.caption_channels if stored else self.text.architecture.d_model)
        return dataclasses.replace(self.sizes, in_channels=self.video.space.channels, caption_channels=width)

    def network(self, kernel_set: kernels.Kernels, sequence: Group = ALONE) -> tuple[nn.Cell, Any]:
        """The denoiser, not loaded yet, and the part of it that the trainer holds: all of it, or its adapters."""
        model, settings = self.config.model, self.config.lora
        denoiser = loading.build_network(self.architecture, kernel_set, sequence)
        if settings.lora_rank:
            if model.only_train_temporal:
                raise UserError("only_train_temporal does not go with a LoRA.", "Choose layers with lora_targets.")
            targets, alpha = settings.lora_targets or _ATTENTION_LAYERS, settings.lora_alpha or settings.lora_rank
            return denoiser, attach(denoiser, targets, settings.lora_rank, alpha, kernel_set)
        for name, parameter in named_parameters(denoiser).items():
            frozen = model.freeze_y_embedder and name.startswith("y_embedder.")
            if frozen or (model.only_train_temporal and not re.match(self.temporal_names, name)):
                parameter.requires_grad = False
        return denoiser, denoiser

    def build(self, shapes: Sequence[BatchShape], dynamic: bool, sequence: Group) -> dict[str, Objective]:
        runtime, seed = self.config.runtime, self.config.run.seed
        self._dynamic, self._exchange = dynamic, Exchange(sequence)
        self._typical = shapes[0]
        previewed = BatchShape(2, *(self.config.preview.preview_size or self._typical[1:]))
        bounds = token_bounds([*shapes, previewed], self.architecture, self.video.space, sequence.size)
        kernel_set = kernels.select("denoiser", runtime.dtype, runtime.enable_flash_attention).within(bounds)
        self.denoiser, trained = self.network(kernel_set, sequence)
        start, config = loading.random_weights(trained, seed), loading.describe_architecture(self.architecture)
        if self.pretrained:
            loading.say_which_weights(self.pretrained)
        base = None
        if trained is not self.denoiser:  # only a dry run gets here without a model to adapt
            given = self.pretrained or loading.new_weights(self.architecture, seed)
            base, config = check_base(trained, given, self._resumed)
        elif self.pretrained:
            fitted, fresh = fit_to_model(self.pretrained, start.shapes)
            start = loading.completed(fitted, self.denoiser, tuple(fresh), seed)
        loss = self.loss_class(self.denoiser)
        return {"denoiser": Objective(loss, loss.fields(), trained, start, config, loss.details, base=base)}

    def memory(self, shapes: Sequence[BatchShape]) -> MemoryModel:
        return MemoryModel(self, shapes)

    def _moments(self, batch: LoadedBatch, rng: np.random.Generator) -> np.ndarray:
        if batch.moments is not None:
            return batch.moments
        if batch.frame_moments is not None:
            if not self.video.is_temporal:
                return batch.frame_moments
            noise = rng.standard_normal(batch.frame_moments[:, ::2].shape, np.float32)
            return self.video.codec.moments(draw_latents(batch.frame_moments, noise))
        assert batch.pixels is not None
        return self.video.moments(batch.pixels, self._exchange)

    def _embeddings(self, batch: LoadedBatch) -> Sequence[np.ndarray]:
        if batch.text is None:
            return self.text.embed(batch.captions)
        model = self.architecture
        for name, rows in zip(batch.names, batch.text, strict=True):
            if rows.shape[1] != model.caption_channels or len(rows) > model.model_max_length:
                raise UserError(
                    f"The stored embedding of {name} is {len(rows)} tokens of width {rows.shape[1]}; the model takes "
                    f"at most {model.model_max_length} of width {model.caption_channels}.",
                    "Embed the captions again with this config.",
                )
        return batch.text

    def prepare(self, batch: LoadedBatch, rng: np.random.Generator) -> Batch:
        moments = self._moments(batch, rng)
        count, _, frames = moments.shape[:3]
        posterior_noise, noise = rng.standard_normal((2, *moments[:, ::2].shape), np.float32)
        return {
            **pad_embeddings(self._embeddings(batch), None if self._dynamic else self.architecture.model_max_length),
            **size_conditions(count, *batch.micro.bucket, batch.fps),
            "latents": self.video.space.normalise(draw_latents(moments, posterior_noise)),
            "noise": noise,
            "timestep": self.draw_times(rng, count, batch.micro.bucket),
            "x_mask": np.stack([draw_frame_mask(rng, frames, self.denoising.mask_ratios) for _ in range(count)]),
            "dropped": rng.random(count) < self.denoising.class_dropout_prob,
        }

    def validation_inputs(self, batch: LoadedBatch, rng: np.random.Generator, levels: int) -> list[Batch]:
        inputs = self.prepare(batch, rng)
        inputs.update(x_mask=np.ones_like(inputs["x_mask"]), dropped=np.zeros_like(inputs["dropped"]))
        times = [self.time_at((level + 0.5) / levels, batch.micro.bucket) for level in range(levels)]
        return [{**inputs, "timestep": np.full(len(batch.clips), time)} for time in times]

    @cached_property
    def _sampler(self) -> LatentSampler:
        return LatentSampler(self.denoiser, self.video.space, dynamic=False)

    @property
    def _usual_fps(self) -> int:
        return max(24 // self.config.data.frame_stride, 1)

    def write_previews(self, folder: Path, write: bool) -> None:
        preview = self.config.preview
        size = preview.preview_size or self._typical[1:]
        request = self.preview_request(Request(*size, self._usual_fps, preview.preview_steps))
        for index, prompt in enumerate(preview.preview_prompts):
            latents = self._sampler(request, self.text.embed([prompt]), [noise_source(self.config.run.seed, prompt)])
            if write:
                pixels = self.video.decode(latents[0], request.frames)
                write_numbered(folder, index, pixels, request.fps, prompt)
        # The validation loss or the previews may have loaded encoders that training does not use.
        if self._has_stored_text:
            self.text.move_to_host()
        if self._has_stored_latents:
            self.video.move_to_host()

    def record(self) -> dict[str, Any]:
        """Defaults for `sample`, under the names of its options."""
        return {
            "vae_checkpoint": self.video.source,
            "t5_model_name_or_path": self.text.source,
            "clean_captions": self.config.text.clean_captions,
            "fps": self._usual_fps,
            "num_frames": str(self._typical.frames),
            "image_size": [self._typical.height, self._typical.width],
        }
