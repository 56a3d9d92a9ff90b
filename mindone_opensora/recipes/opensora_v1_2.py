"""Open-Sora 1.2: STDiT3 trained by rectified flow on the latents of the temporal VAE."""

import dataclasses
import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mindone_opensora.backend import kernels
from mindone_opensora.backend.graph import Batch
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.families import OpenSoraConfig
from mindone_opensora.data.cache import Cache
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.frame_masks import draw_frame_mask
from mindone_opensora.data.loader import LoadedBatch
from mindone_opensora.data.old_caches import OldTexts
from mindone_opensora.diffusion import rflow
from mindone_opensora.layers.parameter import named_parameters
from mindone_opensora.media.write import to_pixels, write_clip
from mindone_opensora.models import stdit3
from mindone_opensora.models.vae.codec import draw_latents
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.topology import ALONE, Group
from mindone_opensora.recipes import loading
from mindone_opensora.recipes.cached import open_cache
from mindone_opensora.recipes.encoders import TextEncoder, VideoEncoder, pad_embeddings
from mindone_opensora.recipes.generator import LatentSampler, Request, noise_source, token_bounds
from mindone_opensora.recipes.protocol import BatchShape, Objective
from mindone_opensora.weights.formats import open_weights
from mindone_opensora.weights.start import fit_to_model

log = logging.getLogger(__name__)

_SIZE_OPTIONS = ("depth", "hidden_size", "num_heads", "model_max_length")


class OpenSoraRecipe:
    needs_captions = True

    def __init__(self, config: OpenSoraConfig, resumed: dict[str, Any] | None = None) -> None:
        """`resumed` is the config.json of a checkpoint that will supply the weights."""
        self.config = config
        model = config.model
        path = None if resumed else model.pretrained_model_path
        self.pretrained = open_weights(path) if path else None
        self.sizes = self._sizes(resumed)
        self.text = TextEncoder(config.text, self.sizes.model_max_length)
        self.video = VideoEncoder(config.vae, config.runtime.enable_flash_attention)
        self.cache: Cache | None = None
        self._stored_width: int | None = None
        self._exchange = Exchange(ALONE)

    def _sizes(self, resumed: dict[str, Any] | None) -> stdit3.STDiT3Config:
        model = self.config.model
        if resumed:
            fields = resumed
        elif self.pretrained and model.preset is None:
            fields = loading.describe_architecture(loading.architecture_of(self.pretrained, "STDiT3"))
        else:
            if self.pretrained:
                log.warning("preset %s decides the size, not %s's own config.", model.preset, self.pretrained.origin)
            fields = loading.describe_architecture(stdit3.PRESETS[model.preset or "XL/2"])
        given = {name: getattr(model, name) for name in _SIZE_OPTIONS if getattr(model, name) is not None}
        return loading.parse_architecture(stdit3.STDiT3Config, {**fields, **given}, "The model section")

    def check_inputs(self, dataset: Dataset) -> None:
        data = self.config.data
        self.cache = open_cache(data, dataset, self.text, self.video) if data.cache_folder else None
        previews = bool(self.config.preview.preview_prompts or self.config.validation.val_csv_path)
        if previews or not (data.text_embed_folder or (self.cache and self.cache.encoder_record("text"))):
            self.text.check()
        elif data.text_embed_folder and (self.text.is_random or not self.pretrained):
            self._stored_width = OldTexts(data).read(dataset.name(0)).shape[1]
        if previews or not (self.cache and self.cache.encoder_record("latent")):
            self.video.check()

    @cached_property
    def architecture(self) -> stdit3.STDiT3Config:
        """The encoders decide the widths of the inputs. Stored embeddings do so for a new model only."""
        stored = self.config.data.text_embed_folder and not self.text.is_random
        width = self._stored_width or (self.sizes.caption_channels if stored else self.text.architecture.d_model)
        return dataclasses.replace(
            self.sizes,
            in_channels=self.video.architecture.vae_temporal.embed_dim,
            caption_channels=width,
        )

    def trains(self, name: str) -> bool:
        model = self.config.model
        if model.only_train_temporal:
            return name.startswith("temporal_blocks.")
        frozen = ("rope.", "y_embedder." if model.freeze_y_embedder else "y_embedder.y_embedding")
        return not name.startswith(frozen)

    def build(self, shapes: Sequence[BatchShape], dynamic: bool, sequence: Group) -> dict[str, Objective]:
        runtime = self.config.runtime
        self._dynamic, self._exchange = dynamic, Exchange(sequence)
        self._typical = shapes[0]
        previewed = BatchShape(2, *(self.config.preview.preview_size or self._typical[1:]))
        bounds = token_bounds([*shapes, previewed], self.architecture, self.video.architecture, sequence.size)
        kernel_set = kernels.select("denoiser", runtime.dtype, runtime.enable_flash_attention).within(bounds)
        self.denoiser = loading.build_network(self.architecture, kernel_set, sequence)
        for name, parameter in named_parameters(self.denoiser).items():
            parameter.requires_grad = self.trains(name)
        start = loading.random_weights(self.denoiser, self.config.run.seed)
        if self.pretrained:
            loading.say_which_weights(self.pretrained)
            fitted, fresh = fit_to_model(self.pretrained, start.shapes)
            start = loading.completed(fitted, self.denoiser, tuple(fresh), self.config.run.seed)
        loss, config = rflow.FlowLoss(self.denoiser), loading.describe_architecture(self.architecture)
        return {"denoiser": Objective(loss, loss.fields(), self.denoiser, start, config)}

    def _moments(self, batch: LoadedBatch, rng: np.random.Generator) -> np.ndarray:
        if batch.moments is not None:
            return batch.moments
        if batch.frame_moments is not None:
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

    def _shifted(self, times: np.ndarray, batch: LoadedBatch) -> np.ndarray:
        ratio = rflow.shift_ratio(*batch.micro.bucket) if self.config.flow.use_timestep_transform else 1.0
        return rflow.shift_times(times, ratio)

    def prepare(self, batch: LoadedBatch, rng: np.random.Generator) -> Batch:
        flow, (_, height, width) = self.config.flow, batch.micro.bucket
        moments = self._moments(batch, rng)
        count, _, frames = moments.shape[:3]
        posterior_noise, noise = rng.standard_normal((2, *moments[:, ::2].shape), np.float32)
        times = rflow.draw_times(rng, count, flow.sample_method, flow.logit_loc, flow.logit_scale)
        return {
            **pad_embeddings(self._embeddings(batch), None if self._dynamic else self.architecture.model_max_length),
            "latents": self.video.architecture.normalise(draw_latents(moments, posterior_noise)),
            "noise": noise,
            "timestep": self._shifted(times, batch),
            "x_mask": np.stack([draw_frame_mask(rng, frames, flow.mask_ratios) for _ in range(count)]),
            "dropped": rng.random(count) < flow.class_dropout_prob,
            "fps": batch.fps,
            "height": np.full(count, height),
            "width": np.full(count, width),
        }

    def validation_inputs(self, batch: LoadedBatch, rng: np.random.Generator, levels: int) -> list[Batch]:
        inputs = self.prepare(batch, rng)
        inputs.update(x_mask=np.ones_like(inputs["x_mask"]), dropped=np.zeros_like(inputs["dropped"]))
        times = rflow.END_TIME * (np.arange(levels) + 0.5) / levels
        return [{**inputs, "timestep": self._shifted(np.full(len(batch.clips), time), batch)} for time in times]

    @cached_property
    def _sampler(self) -> LatentSampler:
        return LatentSampler(self.denoiser, self.video.architecture, dynamic=False)

    def write_previews(self, folder: Path, write: bool) -> None:
        preview = self.config.preview
        request = Request(*(preview.preview_size or self._typical[1:]), steps=preview.preview_steps)
        request = request._replace(shift_times=self.config.flow.use_timestep_transform)
        for index, prompt in enumerate(preview.preview_prompts):
            latents = self._sampler(request, self.text.embed([prompt]), [noise_source(self.config.run.seed, prompt)])
            if write:
                pixels = to_pixels(self.video.codec.decode(latents, request.frames)[0])
                write_clip(folder / f"{index:03d}.{'mp4' if request.frames > 1 else 'png'}", pixels, request.fps)

    def record(self) -> dict[str, Any]:
        """Defaults for `sample`, under the names of its options."""
        return {
            "vae_checkpoint": self.video.source,
            "t5_model_name_or_path": self.text.source,
            "clean_captions": self.config.text.clean_captions,
            "use_timestep_transform": self.config.flow.use_timestep_transform,
            "num_frames": str(self._typical.frames),
            "image_size": [self._typical.height, self._typical.width],
        }
