"""Samples the same prompts and noise in several ways, for the columns of a page of `evaluate`."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.load import Layer, resolve
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.media.write import write_clip
from mindone_opensora.modeling.request import SampleSettings
from mindone_opensora.sampling.experts import open_experts
from mindone_opensora.sampling.generation import progress
from mindone_opensora.sampling.generator import LoadingGenerator
from mindone_opensora.sampling.job import Job, job_of
from mindone_opensora.training.previews import MAX_PREVIEWS
from mindone_opensora.weights.formats import Fields


class Video(NamedTuple):
    number: int
    prompt: str
    file: str  # within the page's folder
    pixels: np.ndarray
    settings: SampleSettings


class ColumnSampler:
    """Holds one network, into which weights of its form are read in turn."""

    def __init__(self, shared: Fields, size: Fields, folder: Path) -> None:
        self.shared, self.size, self.folder = shared, size, folder
        self.generator: LoadingGenerator | None = None
        self._held: tuple[Path, object] | None = None  # with the strength of their LoRA

    def config(self, weights: Path, options: Fields) -> SampleConfig:
        return resolve(SampleConfig, [Layer("The evaluation", self.shared | {"ckpt_path": str(weights)} | options)])

    def release(self) -> None:
        if self.generator:
            self.generator.release()
        self.generator = None

    def job(self, weights: Path, options: Fields) -> Job:
        """Check all settings, and spend no card time."""
        config = self.config(weights, options)
        if not self.generator:
            self.generator = LoadingGenerator(open_experts(config.sampling), config)
        elif (weights, config.sampling.lora_strength) != self._held:
            self.generator.change_weights(open_experts(config.sampling), config.sampling)
        self._held = weights, config.sampling.lora_strength
        self.generator.defaults.record |= self.size  # as if it were the run's, so images are cropped, not stretched
        job = job_of(self.generator, config)
        if len(job.requests) > MAX_PREVIEWS:
            raise UserError(f"Each column would have {len(job.requests):,} videos.", "Give fewer prompts.")
        return job

    def videos(self, weights: Path, options: Fields, name: str) -> Iterator[Video]:
        """Write each into the folder of this name."""
        job = self.job(weights, options)
        embeddings, batches = job.embed(job.requests), job.batches(job.requests)
        with progress([job.generation_of(batch[0]) for batch in batches], shown=True):
            for batch in batches:
                generation = job.generation_of(batch[0])
                for request, pixels in zip(batch, generation.videos(batch, embeddings), strict=True):
                    file = f"{name}/{request.number:03d}.{'mp4' if len(pixels) > 1 else 'png'}"
                    write_clip(self.folder / file, pixels, generation.settings.fps)
                    yield Video(request.number, request.prompt, file, pixels, generation.settings)
