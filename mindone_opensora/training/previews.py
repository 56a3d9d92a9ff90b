"""The videos that a run samples at each validation, as `sample` would make them from its checkpoint."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from mindspore import nn

from mindone_opensora.base.errors import UserError
from mindone_opensora.conditioning.images import listed_images
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.diffusion import PreviewConfig
from mindone_opensora.config.load import Layer, resolve
from mindone_opensora.config.sampling import SampleConfig, check_prompt_length
from mindone_opensora.data.text_files import filled_lines
from mindone_opensora.media.write import write_numbered
from mindone_opensora.modeling.diffusion import DiffusionModel
from mindone_opensora.modeling.request import REFERENCES, Files, SampleRequest
from mindone_opensora.sampling.generation import Generation
from mindone_opensora.sampling.generator import Generator
from mindone_opensora.sampling.requests import numbered
from mindone_opensora.sampling.settings import Defaults
from mindone_opensora.weights.formats import Fields

Asked = tuple[str, Files]  # a prompt, taken as it stands


def asked_for(config: PreviewConfig, data: DataConfig, model: DiffusionModel) -> list[Asked]:
    prompts, images = config.preview_prompts, [Path(name).expanduser() for name in config.preview_images]
    needs_image = any(REFERENCES in condition.required for condition in model.conditions)
    if images and not any(REFERENCES in condition.accepted for condition in model.conditions):
        raise UserError("preview_images is set, and this model takes no image.", "Unset it.")
    if lists := config.lists():
        prompts = filled_lines(lists[0], data.table_encoding)
        if not prompts:
            raise UserError(f"{lists[0]} holds no prompt.", "Add one, or unset validation_dir.")
        if needs_image:
            images = listed_images(lists[1], len(prompts), lists[0], data.table_encoding)
    elif needs_image and prompts and not images:
        raise UserError(
            "This model needs an image with each prompt, and preview_prompts has none.", "Set preview_images."
        )
    for number, prompt in enumerate(prompts, 1):
        check_prompt_length(prompt, f"Preview prompt {number}")
        if data.data_rules > 1:  # a run of an earlier release goes on with its prompts
            model.text.require_readable(prompt, f"Preview prompt {number}")
    return [(prompt, {REFERENCES: (images[place],)} if images else {}) for place, prompt in enumerate(prompts)]


class Previews:
    def __init__(
        self, model: DiffusionModel, asked: Sequence[Asked], config: PreviewConfig, record: Fields, options: Fields
    ) -> None:
        """`record` is what the run remembers, and `options` are further ones of `sample`."""
        chosen: Fields = {"sampling_steps": config.preview_steps}
        if config.preview_guidance_scale is not None:
            chosen["guidance_scale"] = config.preview_guidance_scale
        if size := config.preview_size:  # as if it were the run's own, so that images are cropped and not stretched
            record = record | {"num_frames": size[0], "image_size": size[1:]}
        self.generator = Generator(model, Defaults(type(model), model.architecture, Layer("The run", record)))
        requests = numbered(SampleRequest(prompt, (prompt,), files) for prompt, files in asked)
        given = resolve(SampleConfig, [Layer("The previews", chosen | options)])
        self.generation = Generation(self.generator, given, requests)
        self.prompts, self.settings = [prompt for prompt, _ in asked], self.generation.settings
        self.shape = BatchShape(2, *self.settings.shape)  # both halves of guidance

    def embed(self) -> None:
        self._embeddings = self.generation.embed(self.generation.requests, keep_encoder=True)

    def latents(self, network: nn.Cell) -> Iterator[np.ndarray]:
        self.generator.hold(network)
        for request in self.generation.requests:
            yield self.generation.denoise([request], self._embeddings)[0]

    def write(self, network: nn.Cell, folder: Path | None) -> None:
        """Without a folder, only take part in the denoising."""
        for index, (prompt, latents) in enumerate(zip(self.prompts, self.latents(network), strict=True)):
            if folder:
                write_numbered(folder, index, self.generation.decode(latents), self.settings.fps, prompt)
