"""Open-Sora 1.2's sampler: text embeddings to latents."""

import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mindone_opensora.backend.graph import Graph
from mindone_opensora.backend.kernels import Bounds
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.rng import generator
from mindone_opensora.diffusion import rflow
from mindone_opensora.models.stdit3 import STDiT3, STDiT3Config
from mindone_opensora.models.vae.opensora import OpenSoraVAEConfig
from mindone_opensora.recipes.cost import token_grid
from mindone_opensora.recipes.encoders import pad_embeddings
from mindone_opensora.recipes.protocol import BatchShape

IMAGE_FPS = 120  # how training marks a still image


class Request(NamedTuple):
    frames: int
    height: int
    width: int
    fps: float = 24
    steps: int = 30
    guidance: float = 7.0
    shift_times: bool = True


def check_size(vae: OpenSoraVAEConfig, height: int, width: int) -> None:
    if min(height, width) < vae.vae_2d.downscale:
        raise UserError(f"{height}x{width} is too small for the VAE.", f"Use sides of at least {vae.vae_2d.downscale}.")


def token_bounds(shapes: Sequence[BatchShape], model: STDiT3Config, vae: OpenSoraVAEConfig, shards: int) -> Bounds:
    """The most that one rank of a sequence group sees of any of these batches."""
    bounds = []
    for shape in shapes:
        check_size(vae, shape.height, shape.width)
        frames, all_sites = token_grid(shape, model, vae)
        sites = -(-all_sites // shards)
        bounds.append((shape.samples * frames, shape.samples * sites, frames * sites))
    return Bounds(*np.max(bounds, 0).tolist())


def noise_source(seed: int, prompt: str, repeat: int = 0) -> np.random.Generator:
    """Depends on nothing else, so a video is the same whatever its batch or rank."""
    return generator(seed, "sampling", zlib.crc32(prompt.encode(errors="replace")), repeat)


class LatentSampler:
    def __init__(self, denoiser: STDiT3, vae: OpenSoraVAEConfig, dynamic: bool) -> None:
        self.model, self.vae = denoiser.config, vae
        guided = rflow.GuidedVelocity(denoiser)
        self._graph = Graph(guided, guided.fields(), dynamic)
        self._text_length = None if dynamic else self.model.model_max_length

    def __call__(
        self,
        request: Request,
        embeddings: Sequence[np.ndarray],
        sources: Sequence[np.random.Generator],
        after_step: Callable[[], object] = lambda: None,
    ) -> np.ndarray:
        shape = (self.model.in_channels, *self.vae.latent_size(request.frames, request.height, request.width))
        count = len(embeddings)

        def noise(_step: int = 0) -> np.ndarray:
            return np.stack([source.standard_normal(shape, np.float32) for source in sources])

        sizes = {
            "fps": IMAGE_FPS if request.frames == 1 else request.fps,
            "height": request.height,
            "width": request.width,
        }
        conditions = pad_embeddings(embeddings, self._text_length) | {k: np.full(count, v) for k, v in sizes.items()}
        ratio = rflow.shift_ratio(request.frames, request.height, request.width) if request.shift_times else 1.0
        times = rflow.sampling_times(request.steps, np.full(count, ratio))
        velocity = rflow.guided(self._graph, conditions, request.guidance)
        for step in rflow.euler_steps(velocity, noise(), times, np.ones((count, shape[1])), noise):
            latents = step.latents
            after_step()
        return latents
