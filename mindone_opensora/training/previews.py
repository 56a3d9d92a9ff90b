"""The videos that a run samples at each validation, as `sample` would make them from its checkpoint."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from mindspore import nn

from mindone_opensora.base.errors import UserError
from mindone_opensora.conditioning.images import listed_images
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.diffusion import PreviewConfig
from mindone_opensora.config.few_steps import FewSteps
from mindone_opensora.config.load import Layer, resolve
from mindone_opensora.config.sampling import SampleConfig, check_prompt_length
from mindone_opensora.data.text_files import filled_lines
from mindone_opensora.media.write import write_numbered
from mindone_opensora.modeling.diffusion import DiffusionModel
from mindone_opensora.modeling.request import REFERENCES, Files, SampleRequest
from mindone_opensora.sampling.generation import Generation
from mindone_opensora.sampling.generator import Generator
from mindone_opensora.sampling.job import Job
from mindone_opensora.sampling.prompt_files import prompt_rows
from mindone_opensora.sampling.prompts import add_suffixes, files_in_cells, references_of
from mindone_opensora.sampling.requests import numbered
from mindone_opensora.sampling.settings import Defaults
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.run import SIDES

MAX_PREVIEWS = 1000
_SUFFIXES = ("aes", "flow", "camera_motion")


class Asked(NamedTuple):
    prompt: str  # taken as it stands
    files: Files
    settings: Layer = Layer("", {})  # options of `sample` that go before the previews' own
    strategy: str = ""


class Preview(NamedTuple):
    prompt: str
    latents: np.ndarray
    generation: Generation


def _in_file(path: Path) -> list[Asked]:
    asked = []
    for row in prompt_rows(path):
        cells = references_of(row, path)
        settings = Layer(f"Row {row.number} of {path}", row.settings)
        asked.append(Asked(row.text, files_in_cells(cells), settings, cells.get("mask_strategy", "")))
    return asked


def _in_lists(config: PreviewConfig, data: DataConfig, model: DiffusionModel) -> list[Asked]:
    prompts, images = config.preview_prompts, [Path(name).expanduser() for name in config.preview_images]
    needs_image = any(REFERENCES in condition.required for condition in model.conditions)
    if images and not any(REFERENCES in condition.accepted for condition in model.conditions):
        raise UserError("preview_images is set, and this model takes no image.", "Unset it.")
    others = [key for condition in model.conditions for key in condition.required if key != REFERENCES]
    if others and prompts:
        raise UserError(
            f"This model needs {others[0]} with each prompt.",
            f"Put the prompts into a table with a column {others[0]}, and name that as the file of prompts.",
        )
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
    return [Asked(prompt, {REFERENCES: (images[place],)} if images else {}) for place, prompt in enumerate(prompts)]


def asked_for(config: PreviewConfig, data: DataConfig, model: DiffusionModel) -> list[Asked]:
    path = config.preview_prompt_path
    asked = _in_file(Path(path)) if path else _in_lists(config, data, model)
    if path and len(asked) > MAX_PREVIEWS:
        raise UserError(
            f"{path} has {len(asked):,} prompts, and each validation samples all.", f"Keep at most {MAX_PREVIEWS:,}."
        )
    for number, each in enumerate(asked, 1):
        check_prompt_length(each.prompt, f"Preview prompt {number}")
        if data.data_rules > 1:  # a run of an earlier release goes on with its prompts
            model.text.require_readable(each.prompt, f"Preview prompt {number}")
    return asked


class Previews:
    def __init__(
        self,
        model: DiffusionModel,
        asked: Sequence[Asked],
        config: PreviewConfig,
        record: Fields,
        options: Fields,
        few_steps: FewSteps | None = None,
    ) -> None:
        """`record` is what the run remembers, and `options` are further ones of `sample`. A prompt's own go first."""
        has_own_steps = few_steps and config.preview_steps == PreviewConfig().preview_steps
        chosen: Fields = {} if has_own_steps else {"sampling_steps": config.preview_steps}
        if config.preview_guidance_scale is not None:
            chosen["guidance_scale"] = config.preview_guidance_scale
        if size := config.preview_size:  # as if it were the run's own, so that images are cropped and not stretched
            record = record | {"num_frames": size[0], "image_size": size[1:]}
        experts = 2 if record.get("expert") == "both" else 1
        defaults = Defaults(type(model), model.architecture, Layer("The run", record), experts, few_steps=few_steps)
        self.generator = Generator(model, defaults)

        def make(own: Layer, places: list[int]) -> Generation:
            given = resolve(SampleConfig, [Layer("The previews", chosen | options), own])
            scores = [getattr(given.sampling, name) for name in _SUFFIXES]
            requests = [
                SampleRequest(prompt, (add_suffixes(prompt, *scores),), files, strategy)
                for prompt, files, _, strategy in (asked[place] for place in places)
                for _ in range(given.sampling.num_samples)
            ]
            return Generation(self.generator, given, numbered(requests))

        self.job = Job([each.settings for each in asked], make)
        self.prompts = [request.prompt for request in self.job.requests]
        # With both halves of guidance:
        self.shapes = [BatchShape(2, *generation.settings.shape) for generation in self.job.generations]

    def embed(self) -> None:
        self._embeddings = self.job.embed(self.job.requests, keep_encoder=True)

    def made(self, network: nn.Cell, bring_in: Callable[[str], None] | None = None) -> Iterator[Preview]:
        """`bring_in` puts one of two experts into the network."""
        self.generator.hold(network, (lambda expert: bring_in(SIDES[expert])) if bring_in else None)
        for request in self.job.requests:
            generation = self.job.generation_of(request)
            yield Preview(request.prompt, generation.denoise([request], self._embeddings)[0], generation)

    def write(self, network: nn.Cell, folder: Path | None, bring_in: Callable[[str], None] | None = None) -> None:
        """Without a folder, only take part in the denoising."""
        for index, (prompt, latents, generation) in enumerate(self.made(network, bring_in)):
            if folder:
                write_numbered(folder, index, generation.decode(latents), generation.settings.fps, prompt)
