"""The contract of a condition: something that a denoiser is given besides the text."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from mindone_opensora.backend.graph import Batch
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.sampling import ConditioningConfig
from mindone_opensora.data.dataset import Companion, Dataset
from mindone_opensora.data.inspection import companion_in_column
from mindone_opensora.data.windows import View
from mindone_opensora.modeling.encoders import FrozenEncoder
from mindone_opensora.modeling.request import Files, SampleBatch, SampleRequest, SampleSettings
from mindone_opensora.weights.formats import Fields


class Condition:
    """A family lists the ones that it takes. Every array has a row for each sample, and pixels are uint8 clips."""

    columns: tuple[str, ...] = ()  # of a table. Each cell names a file that is read in step with the row's clip.
    accepted: tuple[str, ...] = ()  # the keys of a request's files that it uses
    required: tuple[str, ...] = ()  # those that every request must have
    encoders: tuple[FrozenEncoder, ...] = ()  # that it runs besides the VAE; their files are part of a cache's key
    runs_the_vae = False  # in `for_training`, so that the VAE stays on the card even with a cache
    example_options: tuple[str, ...] = ()  # of training, which decide `example_share`

    @property
    def example_share(self) -> float:
        """The share of a table's rows that are sampled with their `example`, by a student or by `evaluate`."""
        return float(bool(self.required))

    @property
    def varies_shapes(self) -> bool:
        """Whether batches of one bucket differ in their latent frames, in the tables that it has been shown."""
        return False

    def companions(self, dataset: Dataset, data: DataConfig) -> dict[str, Companion]:
        """Return the files that the loader reads with each clip. The contents of cached ones are part of the key."""
        return {column: companion_in_column(dataset, data, column) for column in self.columns}

    def expect(self, dataset: Dataset, data: DataConfig) -> None:
        """Take note of a table with its companions. It opens no file, since the table may be a cache's record."""

    def made_up_companions(self, shape: BatchShape, pixels_of: Callable[[BatchShape], np.ndarray]) -> Batch:
        return {column: pixels_of(shape) for column in self.columns}

    def cache_key(self) -> Fields:
        """Return the settings that change what `encode` gives."""
        return {}

    def encode(self, media: Batch) -> Batch:
        """Return what a cache holds, from the clips' `pixels` and those of their companions. It draws nothing."""
        return {}

    def encoded_shapes(self, shape: BatchShape) -> dict[str, tuple[int, ...]]:
        return {}

    def encoded_bytes(self, shape: BatchShape, of_a_float: int) -> int:
        return of_a_float * sum(map(math.prod, self.encoded_shapes(shape).values()))

    def pictures(self, encoded: Batch, frames: int, number: int) -> list[np.ndarray]:
        """Return clips that show what the cache holds of one sample, to stand beside that sample's own."""
        return []

    def for_training(self, given: Batch, drawn: Batch, rng: np.random.Generator) -> Batch:
        """Return inputs of the denoiser, or other `latents`, `noise` and `x_mask`.

        `given` holds what was encoded, and the media that were read. `drawn` holds latents, noise and times.
        """
        return {}

    def for_validation(self, given: Batch, drawn: Batch, rng: np.random.Generator) -> Batch:
        return self.for_training(given, drawn, rng)

    def example(self, dataset: Dataset, clip: int, view: View, folder: Path, number: int) -> Files:
        """Return the files with which to ask for a video like this view. It may write them into the folder."""
        names = {key: dataset.companions[key].clips.names[clip] for key in self.accepted if key in self.columns}
        return {key: (dataset.local_path(name, folder),) for key, name in names.items()}

    def check(self, request: SampleRequest, settings: SampleSettings, options: ConditioningConfig) -> None:
        """Refuse a bad file or setting, before any card time is spent."""

    def overlap(self, settings: SampleSettings, options: ConditioningConfig) -> int:
        """Return how many frames each loop repeats of the one before."""
        return 0

    def leading_frames(self, request: SampleRequest) -> int:
        """Return how many latent frames it puts before the video's. They are denoised too, and then dropped."""
        return 0

    def for_sampling(self, batch: SampleBatch, start: Batch) -> Batch:
        """Return inputs of the denoiser, or other `latents`, `edit_ratios` and `source` than those of `start`.

        A `source` is clean latents, with which the noise is mixed for the first step.
        """
        return {}
