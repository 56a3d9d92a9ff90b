"""What the commands and the diffusion code know of a VAE."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.registry import DEFAULTS
from mindone_opensora.config.autoencoders import TilingConfig
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.encoders import RANDOM_PREFIX, VaeConfig
from mindone_opensora.config.tools import ReconstructionConfig
from mindone_opensora.modeling.encoders import FrozenEncoder
from mindone_opensora.parallel.exchange import ONE_RANK, Exchange
from mindone_opensora.weights.identify import format_of, known_formats
from mindone_opensora.weights.sources import open_weights

RoundTrip = Callable[[np.ndarray], np.ndarray]  # uint8 [T, H, W, 3] to as many frames


class LatentSpace(Protocol):
    @property
    def channels(self) -> int: ...

    @property
    def downscale(self) -> int: ...

    def latent_frames(self, frames: int) -> int: ...

    def latent_size(self, frames: int, height: int, width: int) -> tuple[int, int, int]:
        return self.latent_frames(frames), height // self.downscale, width // self.downscale

    def frames_of_first(self, count: int, frames: int) -> int:
        """How many of a clip's frames its first `count` latent frames stand for. Usually the first stands for one."""
        return 1 + (count - 1) * (frames - 1) // max(self.latent_frames(frames) - 1, 1) if count else 0

    def normalise(self, latents: np.ndarray) -> np.ndarray: ...


def draw_latents(moments: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
    """Sample the posterior whose mean and deviation are joined on axis 1. Without noise, return its mean."""
    mean, deviation = np.split(moments, 2, axis=1)
    return mean if noise is None else mean + deviation * noise


def sample_latents(moments: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return draw_latents(moments, rng.standard_normal(moments[:, ::2].shape, np.float32))


class Vae(FrozenEncoder, ABC):
    title, option = "VAE", "vae_checkpoint"

    def __init__(self, config: VaeConfig, fused_attention: bool | None = None) -> None:
        super().__init__(config.vae_checkpoint, config.vae_dtype, {})
        self.frames_per_call = config.vae_micro_batch_size
        self.fused_attention = False if fused_attention is False else None

    @property
    def decoding_precision(self) -> str:
        """It may be coarser than the encoder's, whose errors a denoiser would learn."""
        return self.precision

    @property
    @abstractmethod
    def downscale(self) -> int: ...

    @abstractmethod
    def round_trip(self, settings: ReconstructionConfig, tiling: TilingConfig) -> RoundTrip:
        """Check the settings, and return a function that takes the posteriors' means, so that scores repeat."""

    def check_size(self, height: int, width: int) -> None:
        if min(height, width) < self.downscale:
            raise UserError(f"{height}x{width} is too small for the VAE.", f"Use sides of at least {self.downscale}.")


class Autoencoder(Vae):
    """A VAE whose latents a denoiser works on. The ranks of an `exchange` hold the same data, and may share work."""

    @property
    @abstractmethod
    def space(self) -> LatentSpace: ...

    @property
    def downscale(self) -> int:
        return self.space.downscale

    @abstractmethod
    def moments(self, pixels: np.ndarray, exchange: Exchange = ONE_RANK) -> np.ndarray:
        """Return the posterior's mean and deviation for uint8 [B, T, H, W, 3].

        A VAE that serves a condition with noised or grey frames also takes floats [B, 3, T, H, W] in [-1, 1].
        """

    @abstractmethod
    def decode(
        self, latent: np.ndarray, frames: int, exchange: Exchange = ONE_RANK, tile_size: int | None = None
    ) -> np.ndarray:
        """Undo `encode`."""

    def encode(self, pixels: np.ndarray, exchange: Exchange = ONE_RANK) -> np.ndarray:
        """Turn one clip into the denoiser's latents [C, T, h, w], through the posterior's mean."""
        return self.space.normalise(draw_latents(self.moments(pixels[None], exchange), None))[0]

    def round_trip(self, settings: ReconstructionConfig, tiling: TilingConfig) -> RoundTrip:
        if tiling.enable_tiling:
            raise UserError(f"enable_tiling does not apply to {self.source}.", "Leave it False.")
        return lambda pixels: self.decode(self.encode(pixels), len(pixels))

    def padded_round_trip(self, settings: ReconstructionConfig, tiling: TilingConfig, step: int) -> RoundTrip:
        """For a VAE that takes `step` x N + 1 frames and has no per-frame half. A clip's last frame is repeated."""
        if not settings.use_temporal_vae:
            raise UserError(f"{self.source} has no per-frame half.", "Leave use_temporal_vae True.")
        whole = Autoencoder.round_trip(self, settings, tiling)

        def restore(pixels: np.ndarray) -> np.ndarray:
            length = len(pixels) + (1 - len(pixels)) % step
            return whole(pixels[np.minimum(np.arange(length), len(pixels) - 1)])[: len(pixels)]

        return restore

    def moments_from_frames(self, frame_moments: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return `moments` from the per-frame posterior that the old port's files hold."""
        raise UserError(f"{self.source} has no per-frame stage.", "Train without the old port's latents.")

    def overlap(self, latent_frames: int, frames: int) -> tuple[int, int]:
        """Return the frames that a clip's first latent frames stand for, and where to cut a clip to continue it."""
        raise UserError(f"{self.source} cannot continue a clip.", "Set loop to 1.")

    def encoding_work(self, shape: BatchShape) -> tuple[float, float]:
        """Estimate the FLOP and the vector kernels' bytes of encoding a batch. A family that always caches gives 0."""
        return 0, 0

    def working_bytes(self, shape: BatchShape, shards: int) -> float:
        """Estimate the peak of encoding a batch, or give 0 if tiles keep it far below a training step's."""
        return 0

    def decoding_bytes(self, height: int, width: int, ranks: int, tile_size: int | None) -> float:
        """Estimate the peak of decoding a clip on a card, or give 0 if it always fits beside the denoiser."""
        return 0


def open_vae(config: VaeConfig, fused_attention: bool | None, kind: str | None = None, ema: bool = True) -> Vae:
    """Open the VAE of the class `kind`. If that is None, the weights decide."""
    weights = None
    if kind is None and not config.vae_checkpoint.startswith(RANDOM_PREFIX):
        weights = open_weights(config.vae_checkpoint, ema=ema, part=Vae.title)
        kind = format_of(weights).name
    stored_as = known_formats().get(kind or DEFAULTS["vae_class"])
    runner: type = pkgutil.resolve_name(stored_as.runner) if stored_as and stored_as.runner else object
    if not issubclass(runner, Vae):
        raise UserError(f"{config.vae_checkpoint} holds a {kind}, and a VAE is needed here.", "Check the path.")
    vae = runner(config, fused_attention)
    if weights:
        vae.weights = weights
    return vae
