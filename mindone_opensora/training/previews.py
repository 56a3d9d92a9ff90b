"""The videos that a run samples at each validation, as `sample` would make them from its checkpoint."""

from pathlib import Path

from mindspore import nn

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.diffusion import PreviewConfig
from mindone_opensora.config.load import Layer, resolve
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.data.start_images import listed_images, read_images
from mindone_opensora.data.text_files import filled_lines
from mindone_opensora.media.write import write_numbered
from mindone_opensora.modeling.diffusion import DiffusionModel, Prompts
from mindone_opensora.sampling.sampler import LatentSampler, noise_source
from mindone_opensora.sampling.settings import settings_of, with_defaults
from mindone_opensora.weights.formats import Fields


class Previews:
    def __init__(
        self, model: DiffusionModel, config: PreviewConfig, data: DataConfig, record: Fields, seed: int
    ) -> None:
        self.model, self.seed, self.transform = model, seed, data.transform_name
        self.prompts, self.images = config.preview_prompts, list[Path]()
        if lists := config.lists():
            self.prompts = filled_lines(lists[0], data.table_encoding)
            if not self.prompts:
                raise UserError(f"{lists[0]} holds no prompt.", "Add one, or unset validation_dir.")
            if model.takes_image:
                self.images = listed_images(lists[1], len(self.prompts), lists[0], data.table_encoding)
        elif model.takes_image:
            raise UserError("This model starts from an image, and preview_prompts has none.", "Use validation_dir.")
        chosen: Fields = {"sampling_steps": config.preview_steps}
        if size := config.preview_size:
            chosen |= {"num_frames": size[0], "image_size": size[1:]}
        given = resolve(SampleConfig, [Layer("The previews", chosen)])
        completed = with_defaults(given, type(model), model.architecture, Layer("The run", record))
        self.settings = settings_of(completed.sampling, completed.video, model)
        self.shape = BatchShape(2, *self.settings[:3])  # both halves of guidance
        self._sampler: LatentSampler | None = None

    def embed(self) -> None:
        self._texts = [self.model.text.embed([prompt])[0] for prompt in self.prompts]
        self._negative = self.model.text.embed([""])[0] if "negative_prompt" in self.model.sampling_options else None

    def write(self, denoiser: nn.Cell, folder: Path | None) -> None:
        """Without a folder, only take part in the denoising."""
        settings = self.settings
        self._sampler = self._sampler or LatentSampler(self.model, denoiser, dynamic=False)
        for index, (prompt, text) in enumerate(zip(self.prompts, self._texts, strict=True)):
            images = read_images([self.images[index]], settings[1:3], self.transform) if self.images else None
            prompts = Prompts([text], [noise_source(self.seed, prompt)], self._negative, images)
            latents = self._sampler.denoise(settings, self._sampler.guided(settings, prompts), prompts.sources)
            if folder:
                write_numbered(folder, index, self.model.vae.decode(latents[0], settings.frames), settings.fps, prompt)
