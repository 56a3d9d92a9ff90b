"""Open-Sora's samplers: text embeddings to latents."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from mindspore import nn

from mindone_opensora.backend.kernels import Bounds
from mindone_opensora.base.rng import generator
from mindone_opensora.data.windows import STILL_RATE
from mindone_opensora.families.opensora import iddpm, rflow
from mindone_opensora.families.opensora.cost import token_grid
from mindone_opensora.families.opensora.loss import Predict, Step
from mindone_opensora.families.opensora.stdit import STDiTConfig
from mindone_opensora.families.opensora.vae import LatentSpace
from mindone_opensora.modeling.encoders import check_size, pad_embeddings
from mindone_opensora.sampling.guidance import Guided, SamplingGraphs
from mindone_opensora.training.recipe import BatchShape

NoiseSource = Callable[..., np.random.Generator]


class Request(NamedTuple):
    frames: int
    height: int
    width: int
    fps: float = 24
    steps: int = 30
    guidance: float = 7.0
    shift_times: bool = True
    sampler: str = "rflow"
    guided_channels: int | None = None

    def flow_times(self, count: int) -> np.ndarray:
        ratio = rflow.shift_ratio(self.frames, self.height, self.width) if self.shift_times else 1.0
        return rflow.sampling_times(self.steps, np.full(count, ratio))

    def step_weights(self) -> np.ndarray:
        """How far an error in each step's prediction moves the result."""
        return -np.diff(self.flow_times(1)[:, 0]) if self.sampler == "rflow" else iddpm.step_weights(self.steps)


def size_conditions(count: int, frames: int, height: int, width: int, fps: Any) -> dict[str, np.ndarray]:
    sizes = {"fps": fps, "height": height, "width": width, "num_frames": frames, "ar": height / width}
    return {name: np.full(count, value) for name, value in sizes.items()}


def token_bounds(shapes: Sequence[BatchShape], model: STDiTConfig, vae: LatentSpace, shards: int) -> Bounds:
    """The most that one rank of a sequence group sees of any of these batches."""
    bounds = []
    for shape in shapes:
        check_size(vae, shape.height, shape.width)
        frames, all_sites = token_grid(shape, model, vae)
        sites = -(-all_sites // shards)
        bounds.append((shape.samples * frames, shape.samples * sites, frames * sites))
    return Bounds(*np.max(bounds, 0).tolist())


def noise_source(seed: int, prompt: str, repeat: int = 0, loop: int = 0) -> NoiseSource:
    """Depends on nothing else, and each draw has a stream of its own. So a video is the same in any batch."""
    return partial(generator, seed, "sampling", zlib.crc32(prompt.encode(errors="replace")), repeat, loop)


class LatentSampler:
    def __init__(self, denoiser: nn.Cell, vae: LatentSpace, dynamic: bool) -> None:
        self.model, self.vae = denoiser.config, vae
        self._graphs = SamplingGraphs(denoiser, dynamic)
        self._text_length = None if dynamic else self.model.model_max_length

    def noise(self, request: Request, sources: Sequence[NoiseSource], *position: int) -> np.ndarray:
        shape = (self.model.in_channels, *self.vae.latent_size(*request[:3]))
        return np.stack([source(*position).standard_normal(shape, np.float32) for source in sources])

    def guided(self, request: Request, embeddings: Sequence[np.ndarray]) -> Guided:
        sizes = size_conditions(len(embeddings), *request[:3], STILL_RATE if request.frames == 1 else request.fps)
        conditions = pad_embeddings(embeddings, self._text_length) | sizes
        return Guided(self._graphs, conditions, request.guidance, request.guided_channels)

    def steps(
        self,
        request: Request,
        predict: Predict,
        sources: Sequence[NoiseSource],
        start: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> Iterator[Step]:
        """`start` holds the first latents and each frame's edit ratio; by default all is noise."""
        latents = start[0] if start else self.noise(request, sources)
        ratios = start[1] if start else np.ones((len(latents), latents.shape[2]))
        edit_noise, step_noise = (partial(self.noise, request, sources, purpose) for purpose in range(2))
        if request.sampler == "rflow":
            return rflow.euler_steps(predict, latents, request.flow_times(len(latents)), ratios, edit_noise)
        ancestral = step_noise if request.sampler == "ddpm" else None
        return iddpm.steps(predict, latents, request.steps, ratios, edit_noise, ancestral)

    def __call__(
        self, request: Request, embeddings: Sequence[np.ndarray], sources: Sequence[NoiseSource]
    ) -> np.ndarray:
        for step in self.steps(request, self.guided(request, embeddings), sources):
            latents = step.latents
        return latents
