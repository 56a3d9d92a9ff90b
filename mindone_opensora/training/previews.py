"""The videos that a run samples at each validation, as `sample` would make them from its checkpoint."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from mindspore import nn

from mindone_opensora.base.errors import UserError
from mindone_opensora.conditioning.images import listed_images, read_images
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.diffusion import PreviewConfig
from mindone_opensora.config.load import Layer, resolve
from mindone_opensora.config.sampling import SampleConfig, check_prompt_length
from mindone_opensora.data.text_files import filled_lines
from mindone_opensora.media.video import open_clip
from mindone_opensora.media.write import write_numbered
from mindone_opensora.modeling.diffusion import DiffusionModel, Prompts
from mindone_opensora.sampling.sampler import LatentSampler, noise_source
from mindone_opensora.sampling.settings import settings_of, with_defaults
from mindone_opensora.weights.formats import Fields


class Previews:
    def __init__(
        self, model: DiffusionModel, config: PreviewConfig, data: DataConfig, record: Fields, seed: int, options: Fields
    ) -> None:
        self.model, self.seed, self.transform = model, seed, data.transform_name
        self.prompts, self.images = config.preview_prompts, [Path(name).expanduser() for name in config.preview_images]
        if self.images and not (model.takes_image or model.may_take_image):
            raise UserError("preview_images is set, and this model takes no image.", "Unset it.")
        for path in self.images:
            open_clip(path)
        if lists := config.lists():
            self.prompts = filled_lines(lists[0], data.table_encoding)
            if not self.prompts:
                raise UserError(f"{lists[0]} holds no prompt.", "Add one, or unset validation_dir.")
            if model.takes_image:
                self.images = listed_images(lists[1], len(self.prompts), lists[0], data.table_encoding)
        elif model.takes_image and not self.images:
            raise UserError("This model starts from an image, and preview_prompts has none.", "Set preview_images.")
        for number, prompt in enumerate(self.prompts, 1):
            check_prompt_length(prompt, f"Preview prompt {number}")
            if data.data_rules > 1:  # a run of an earlier release goes on with its prompts
                model.text.require_readable(prompt, f"Preview prompt {number}")
        chosen: Fields = {"sampling_steps": config.preview_steps}
        if config.preview_guidance_scale is not None:
            chosen["guidance_scale"] = config.preview_guidance_scale
        if size := config.preview_size:
            chosen |= {"num_frames": size[0], "image_size": size[1:]}
        given = resolve(SampleConfig, [Layer("The previews", chosen | options)])
        record = model.pipeline_defaults(model.architecture, record, experts=1) | record
        completed = with_defaults(given, type(model), model.architecture, Layer("The run", record))
        self.negative_prompt = completed.sampling.negative_prompt
        self.settings = settings_of(completed.sampling, completed.video, model)
        self.shape = BatchShape(2, *self.settings[:3])  # both halves of guidance
        self._sampler: LatentSampler | None = None

    def embed(self) -> None:
        self._texts = [self.model.text.embed([prompt])[0] for prompt in self.prompts]
        has_negative = self.negative_prompt or not self.model.has_null_caption
        self._negative = self.model.text.embed([self.negative_prompt])[0] if has_negative else None

    def latents(self, denoiser: nn.Cell) -> Iterator[np.ndarray]:
        settings = self.settings
        self._sampler = self._sampler or LatentSampler(self.model, denoiser, dynamic=False)
        asked: Counter[tuple] = Counter()
        for index, (prompt, text) in enumerate(zip(self.prompts, self._texts, strict=True)):
            files = self.images[index : index + 1]
            sources = [noise_source(self.seed, prompt, asked[same := (prompt, *files)])]
            asked[same] += 1
            images = read_images(files, settings[1:3], self.transform) if files else None
            guided = self._sampler.guided(settings, Prompts([text], sources, self._negative, images, start_files=files))
            start = None
            if files:
                first, ratios = self.model.first_latents(
                    settings, self._sampler.first_latents(settings, sources)[0], *files
                )
                start = first[None], ratios[None]
            yield self._sampler.denoise(settings, guided, sources, start)[0]

    def write(self, denoiser: nn.Cell, folder: Path | None) -> None:
        """Without a folder, only take part in the denoising."""
        for index, (prompt, latents) in enumerate(zip(self.prompts, self.latents(denoiser), strict=True)):
            if folder:
                pixels = self.model.vae.decode(latents, self.settings.frames)
                write_numbered(folder, index, pixels, self.settings.fps, prompt)
