"""CogVideoX 1.0 and 1.5, text or image to video, as a LoRA or in full."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from mindspore import nn

from mindone_opensora.backend import kernels
from mindone_opensora.backend.graph import Batch
from mindone_opensora.base.errors import UserError, suggest
from mindone_opensora.data.cache import Cache
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.loader import LoadedBatch
from mindone_opensora.data.start_images import listed_images, read_images, start_files
from mindone_opensora.data.text_files import filled_lines
from mindone_opensora.families.cogvideox import diffusion
from mindone_opensora.families.cogvideox.encoders import ClipEncoder, PromptEncoder, Request, VideoSampler, schedule_of
from mindone_opensora.families.cogvideox.formats import TRANSFORMER, TRANSFORMERS
from mindone_opensora.families.cogvideox.options import CogVideoXTrainConfig
from mindone_opensora.families.cogvideox.transformer import CogVideoXConfig
from mindone_opensora.families.opensora.codec import draw_latents
from mindone_opensora.layers.lora import attach
from mindone_opensora.media.transforms import normalise
from mindone_opensora.media.write import write_numbered
from mindone_opensora.modeling import loading
from mindone_opensora.parallel.topology import ALONE, Group
from mindone_opensora.recipes.cogvideox_memory import CogVideoXMemory
from mindone_opensora.sampling.sampler import noise_source
from mindone_opensora.training.cached import open_cache
from mindone_opensora.training.recipe import BatchShape, Objective
from mindone_opensora.training.start import check_base, open_base
from mindone_opensora.weights import lora, pipeline
from mindone_opensora.weights.hub import absolute_source
from mindone_opensora.weights.identify import named_class
from mindone_opensora.weights.model import open_model
from mindone_opensora.weights.store import Weights

_PIXELS_PER_LATENT = 8  # of every released VAE; known here before any VAE is fetched


class CogVideoXRecipe:
    needs_captions = True

    def __init__(self, config: CogVideoXTrainConfig, resumed: dict[str, Any] | None = None) -> None:
        """`resumed` is the config.json of a checkpoint that will supply the weights."""
        self.config, self._resumed = config, resumed
        self._adapts = config.tuning.training_type == "lora"
        if resumed and self._adapts != (named_class(resumed) == lora.LORA):
            raise UserError("A run cannot change its training_type.", "Start a new run from its weights.")
        if not config.data.image_size:
            raise UserError("The size to train at is not given.", "Pass --train_resolution, as in 49x480x720.")
        self._size = (config.data.num_frames, *config.data.image_size)
        self.schedule = schedule_of(config.model)
        self.architecture = self._architecture()
        self._check_model()
        self.text = PromptEncoder(config.model, self.architecture.max_text_seq_length)
        self.video = ClipEncoder(config.model)
        self.cache: Cache | None = None
        self._start_files: list[Path] | None = None
        self._tables = lru_cache(1)(self.architecture.tables)
        self._preview_prompts: list[str] = []
        self._preview_images: list[Path] = []

    @cached_property
    def pretrained(self) -> Weights | None:
        model = self.config.model
        path = model.pretrained_model_path
        if not path and model.model_path:
            path = pipeline.part_source(model.model_path, "transformer")
        if self._adapts:
            return open_base(path, self._resumed)
        return open_model(path) if path and not self._resumed else None

    def _architecture(self) -> CogVideoXConfig:
        """A pipeline's comes from its config.json alone, so that a mistake is found before gigabytes are fetched."""
        model = self.config.model
        if self._resumed and not self._adapts:
            return loading.parse_architecture(CogVideoXConfig, self._resumed, "The checkpoint")
        if model.model_path and not model.pretrained_model_path:
            fields = pipeline.transformer_config(model.model_path)
            return loading.parse_architecture(CogVideoXConfig, fields, f"The transformer of {model.model_path}")
        if self.pretrained:
            return loading.architecture_of(self.pretrained, TRANSFORMER)
        fields = TRANSFORMERS[str(model.preset)]
        if unknown := sorted(model.transformer.keys() - fields.keys()):
            raise UserError(f"transformer has the unknown field '{unknown[0]}'.", suggest(unknown[0], fields))
        return loading.parse_architecture(CogVideoXConfig, fields | model.transformer, "The model section")

    def _check_model(self) -> None:
        model, (frames, *sides) = self.architecture, self._size
        kind = "i2v" if model.takes_image else "t2v"
        if self.config.model.model_type not in (None, kind):
            raise UserError(f"The model is not of model_type {self.config.model.model_type}.", f"Use {kind}.")
        if self.config.data.image_column and not model.takes_image:
            raise UserError("image_column is set, but this model is text to video.", "Unset it, or use an I2V model.")
        own = [side * _PIXELS_PER_LATENT for side in (model.sample_height, model.sample_width)]
        # At any other size the sampler would give these models other positions than training did.
        if model.use_rotary_positional_embeddings and not model.patch_size_t and sides != own:
            raise UserError(
                f"This model, like every 5b one, trains at {own[0]}x{own[1]} only, not {sides[0]}x{sides[1]}.",
                f"Pass --train_resolution {frames}x{own[0]}x{own[1]}.",
            )

    @property
    def _latent_size(self) -> tuple[int, int, int]:
        frames, height, width = self.video.space.latent_size(*self._size)
        return diffusion.padded_frames(frames, self.architecture.patch_frames), height, width

    def check_lists(self, dataset: Dataset) -> None:
        """All that can be refused before the cache is filled."""
        data, preview = self.config.data, self.config.preview
        model = self.config.model
        if self._adapts and not (model.model_path or model.pretrained_model_path or self._resumed):
            raise UserError("A LoRA needs a model to adapt.", "Set model_path, or pass --training_type sft.")
        if self.architecture.takes_image:
            self._start_files = start_files(dataset, data)
        if preview.validation_dir:
            folder = Path(preview.validation_dir).expanduser()
            prompts, encoding = folder / preview.validation_prompts, data.table_encoding
            self._preview_prompts = filled_lines(prompts, encoding)
            if not self._preview_prompts:
                raise UserError(f"{prompts} holds no prompt.", "Add one, or unset validation_dir.")
            if self.architecture.takes_image:
                images = folder / preview.validation_images
                self._preview_images = listed_images(images, len(self._preview_prompts), prompts, encoding)
            self.schedule.timesteps(preview.preview_steps)
            self.architecture.tables(*self._latent_size, sampling=True)
        self.network(kernels.PORTABLE)  # finds a misspelt target module, and allocates nothing

    def check_inputs(self, dataset: Dataset) -> None:
        data, model = self.config.data, self.architecture
        if not data.cache_folder:
            self.check_lists(dataset)
        self.cache = open_cache(data, dataset, self.text, self.video) if data.cache_folder else None
        encodes = bool(self._preview_prompts or self.config.validation.val_csv_path)
        if encodes or not (self.cache and self.cache.encoder_record("text")):
            self.text.check()
        if encodes or model.takes_image or not (self.cache and self.cache.encoder_record("latent")):
            self.video.check()
        widths = (self.text.architecture.d_model, self.video.space.latent_channels)
        if widths != (model.text_embed_dim, model.out_channels):
            raise UserError(
                f"The transformer takes text of width {model.text_embed_dim} and {model.out_channels} latent channels, "
                f"but {self.text.source} and {self.video.source} give {widths[0]} and {widths[1]}.",
                "Use the encoders that belong to it.",
            )

    def network(self, kernel_set: kernels.Kernels, sequence: Group = ALONE) -> tuple[nn.Cell, Any]:
        """The transformer, not loaded yet, and the part of it that the trainer holds: all of it, or its adapters."""
        denoiser, tuning = loading.build_network(self.architecture, kernel_set, sequence), self.config.tuning
        if not self._adapts:
            return denoiser, denoiser
        return denoiser, attach(denoiser, tuning.target_modules, tuning.rank, tuning.lora_alpha, kernel_set)

    def build(self, shapes: Sequence[BatchShape], dynamic: bool, sequence: Group) -> dict[str, Objective]:
        runtime, seed = self.config.runtime, self.config.run.seed
        # The negative prompt is the last. All are embedded now, so that T5 never shares the card with the model.
        prompts = [*self._preview_prompts, ""] if self._preview_prompts else []
        self._preview_text = [self.text.embed([prompt])[0] for prompt in prompts]
        self.text.release()
        kernel_set = kernels.select("transformer", runtime.dtype, runtime.enable_flash_attention)
        self.denoiser, trained = self.network(kernel_set, sequence)
        start, config = loading.random_weights(trained, seed), loading.describe_architecture(self.architecture)
        if self.pretrained:
            loading.say_which_weights(self.pretrained)
        base = None
        if self._adapts:  # only a dry run gets here without a model to adapt
            given = self.pretrained or loading.new_weights(self.architecture, seed)
            base, config = check_base(trained, given, self._resumed)
        elif self.pretrained:
            start = loading.completed(self.pretrained, self.denoiser)
        loss = diffusion.VelocityLoss(self.denoiser, self._latent_size[0], self.schedule)
        return {"denoiser": Objective(loss, loss.fields(), trained, start, config, base=base)}

    def memory(self, shapes: Sequence[BatchShape]) -> CogVideoXMemory:
        return CogVideoXMemory(self)

    @property
    def start_files(self) -> Sequence[Path] | None:
        """Without a list or a cache, the loader's pixels hold the first frame already."""
        return self._start_files if self.config.data.image_column or self.cache else None

    @staticmethod
    def _start_images(batch: LoadedBatch) -> np.ndarray:
        if batch.start_images is not None:
            return batch.start_images
        if batch.pixels is not None:
            return batch.pixels[:, :1]
        return np.zeros((len(batch.clips), 1, *batch.micro.bucket[1:], 3), np.uint8)  # a dry run, which has no files

    def prepare(self, batch: LoadedBatch, rng: np.random.Generator) -> Batch:
        model, moments = self.architecture, batch.moments
        if moments is None:
            assert batch.pixels is not None
            moments = self.video.moments(batch.pixels)
        latents = draw_latents(moments, rng.standard_normal(moments[:, ::2].shape, np.float32))
        latents = diffusion.pad_frames(self.video.space.normalise(latents), model.patch_frames)
        inputs = {
            **self._tables(*latents.shape[2:]),
            "latents": latents,
            "noise": rng.standard_normal(latents.shape, np.float32),
            "timestep": rng.integers(self.schedule.num_train_timesteps, size=len(latents)),
            "text": np.stack(batch.text or self.text.embed(batch.captions)),
        }
        if model.takes_image:
            images = normalise(self._start_images(batch))
            draws = rng.normal(*diffusion.IMAGE_NOISE), rng.standard_normal(images.shape, np.float32)
            inverts = self.config.model.invert_image_scale
            inputs["image"] = self.video.image_latents(diffusion.noisy_images(images, *draws), rng, inverts)
        return inputs

    def validation_inputs(self, batch: LoadedBatch, rng: np.random.Generator, levels: int) -> list[Batch]:
        """Held-out clips start from their own first frames."""
        inputs = self.prepare(batch, rng)
        times = (np.arange(levels) + 0.5) / levels * self.schedule.num_train_timesteps
        return [{**inputs, "timestep": np.full(len(batch.clips), int(time))} for time in times]

    @cached_property
    def _sampler(self) -> VideoSampler:
        return VideoSampler(self.denoiser, self.schedule, self.video.space)

    def write_previews(self, folder: Path, write: bool) -> None:
        preview = self.config.preview
        request = Request(*self._size, preview.preview_steps)
        for index, prompt in enumerate(self._preview_prompts):
            noise, image = noise_source(self.config.run.seed, prompt), None
            if self._preview_images:
                pixels = read_images([self._preview_images[index]], self._size[1:], self.config.data.transform_name)
                image = self.video.image_latents(pixels, noise(request.steps + 1), sampling=True)[0]
            latent = self._sampler(request, self._preview_text[index], self._preview_text[-1], image, noise)
            if write:
                write_numbered(folder, index, self.video.decode(latent, request.frames), preview.gen_fps, prompt)
        if self.cache:  # the validation loss may have loaded both
            self.text.release()
            if not self.architecture.takes_image:
                self.video.release()

    def record(self) -> dict[str, Any]:
        """The schedule, and defaults for `sample` under the names of its options."""
        sources = self.config.model.model_dump(include={"model_path", "vae_checkpoint", "t5_model_name_or_path"})
        return {
            **{name: absolute_source(source) for name, source in sources.items() if source},
            "schedule": dataclasses.asdict(self.schedule),
            "fps": self.config.preview.gen_fps,
            "num_frames": str(self._size[0]),
            "image_size": list(self._size[1:]),
        }
