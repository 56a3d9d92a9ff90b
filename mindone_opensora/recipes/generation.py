"""What `sample`, `calibrate` and the Python API know of a model family."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.load import options_of
from mindone_opensora.config.sampling import CalibrateConfig, SampleConfig
from mindone_opensora.modeling.encoders import FrozenEncoder, TextEncoder
from mindone_opensora.sampling.requests import SampleRequest
from mindone_opensora.weights.store import Weights

Embeddings = dict[str | Path, np.ndarray]


def check_encoder(encoder: FrozenEncoder, option: str, width: int, wanted: int) -> None:
    if width != wanted:
        raise UserError(
            f"The {encoder.title} {encoder.source} gives {width} channels, and the model takes {wanted}.",
            f"Set --{option} to the one that it was trained with.",
        )
    encoder.check()


def refuse_options(config: SampleConfig, model: str, *names: str) -> None:
    """Those that belong to another family must be left as they are."""
    options = options_of(SampleConfig)
    for name in names:
        section, field = options[name]
        if getattr(getattr(config, str(section)), name) != field.default:
            raise UserError(f"{name} does not apply to {model}.", "Leave it unset.")


class Clips(NamedTuple):
    """One loop of a batch."""

    latents: np.ndarray
    computed: np.ndarray  # for each sample, in how many steps the blocks counted


def finite(latents: np.ndarray) -> np.ndarray:
    if not np.isfinite(latents).all():
        raise UserError("Denoising gave values that are not finite.", "Check the weights, or use bf16 or fp32.")
    return latents


def join_clips(clips: Sequence[np.ndarray], overlap: int) -> np.ndarray:
    return np.concatenate([clips[0], *(clip[overlap:] for clip in clips[1:])])


class Networks(ABC):
    """A denoiser with its encoders. Each is loaded when it is first needed, and serves any number of requests."""

    weights: Weights
    text: TextEncoder
    video: Any

    @abstractmethod
    def generation(self, config: SampleConfig) -> "Generation": ...

    def calibration(self, config: CalibrateConfig) -> Any:
        """A generation that keeps `records` of its steps, of which `count` are to be computed."""
        raise UserError(f"{self.weights.origin} has no step reuse.", "Only Open-Sora 1.1 and 1.2 do.")

    @abstractmethod
    def embed(self, shots: Sequence[SampleRequest], keep_encoder: bool = False) -> Embeddings:
        """One text at a time, so that no result depends on the others. T5 is gone before denoising starts."""


class Generation(ABC):
    """One request: its completed config and its shots, all checked before any card time is spent."""

    networks: Networks
    config: SampleConfig
    request: Any  # a named tuple that begins with frames, height and width, and has steps
    shots: list[SampleRequest]
    overlap = 0  # of loops, in frames
    _after_step: Callable[[], object] = int

    def batches(self, shots: Sequence[SampleRequest]) -> list[Sequence[SampleRequest]]:
        size = self.config.sampling.batch_size
        return [shots[start : start + size] for start in range(0, len(shots), size)]

    @contextmanager
    def progress(self, batches: int, shown: bool) -> Iterator[None]:
        steps = batches * self.config.conditioning.loop * self.request.steps
        with tqdm(total=steps, unit="step", disable=not shown, mininterval=1) as bar:
            self._after_step = bar.update
            yield

    @abstractmethod
    def videos(
        self,
        batch: Sequence[SampleRequest],
        embeddings: Embeddings,
        before_decoding: Callable[[Sequence[Clips]], object] = lambda loops: None,
    ) -> Iterator[np.ndarray]:
        """Each shot's whole video, unless use_vae_decode is off. `before_decoding` gets the loops denoised so far."""
