"""Open-Sora 1.2: STDiT3 trained by rectified flow on the latents of the temporal VAE."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from mindspore import Tensor, nn

from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.sampling import VideoConfig
from mindone_opensora.data.windows import Shape
from mindone_opensora.diffusion import solvers
from mindone_opensora.diffusion.process import Process
from mindone_opensora.families.opensora import stdit3
from mindone_opensora.families.opensora.autoencoder import TemporalAutoencoder
from mindone_opensora.families.opensora.denoiser import DenoisingLoss
from mindone_opensora.families.opensora.model import OpenSora
from mindone_opensora.families.opensora.options import FlowConfig
from mindone_opensora.modeling.diffusion import DenoiserArchitecture, Noise, Predict, SampleSettings, Step
from mindone_opensora.weights.formats import Fields

_CHUNK, _CHUNK_LATENTS = 17, 5
_RELEASED_AESTHETIC_SCORE = 6.5  # their captions ended in scores, and upstream samples with this one
# TeaCache's fit to the released Open-Sora 1.2 weights (Liu et al., arXiv 2411.19108), highest power first.
_PUBLISHED_POLYNOMIAL = (217.546007, -118.329252, 26.8662585, -0.0459364272, 0.0484426240)


def shift_ratio(frames: int, height: float, width: float, scale: float = 1.0) -> float:
    """Return how much more noise a clip of this many pixels needs than a 512 x 512 image.

    Upstream counts 5 latent frames for each whole chunk of 17, which is 0 for a shorter clip and makes every time
    0 or NaN. Such a clip counts its true latent frames here; from 17 frames up nothing changes.
    """
    latent_frames = frames // _CHUNK * _CHUNK_LATENTS or -(-frames // 4)
    return float(scale * np.sqrt(height * width * latent_frames) / 512)


class FlowLoss(DenoisingLoss):
    """The batch's loss and each sample's. Conditioning frames enter clean."""

    def construct(
        self,
        latents: Tensor,
        noise: Tensor,
        timestep: Tensor,
        y: Tensor,
        mask: Tensor,
        x_mask: Tensor,
        dropped: Tensor,
        *sizes: Tensor,
    ) -> tuple[Tensor, Tensor]:
        noisy = solvers.add_noise(latents, noise, timestep.expand_dims(1) * x_mask)
        velocity = self.output(noisy, timestep, (y, mask, dropped), x_mask, sizes)[:, : self.channels]
        error = velocity - (latents - noise)
        by_sample = self.by_sample(error * error, x_mask)
        return by_sample.mean(), by_sample


class OpenSoraV12(OpenSora):
    name, samplers = "Open-Sora 1.2", ("rflow",)
    architecture_class, presets, vae_class = stdit3.STDiT3Config, stdit3.PRESETS, TemporalAutoencoder
    temporal_names = r"temporal_blocks\."
    working_set, kept_by_a_block, traffic = 28.2, 24.0, (13, 36)
    denoising: FlowConfig

    @classmethod
    def sampling_defaults(cls, architecture: DenoiserArchitecture, video: VideoConfig, is_run: bool) -> Fields:
        return {} if is_run else {"aes": _RELEASED_AESTHETIC_SCORE}

    def teacache_polynomial(self) -> Sequence[float]:
        return _PUBLISHED_POLYNOMIAL if self.architecture == self.presets["XL/2"] else ()

    def record(self) -> Fields:
        return super().record() | {"use_timestep_transform": self.denoising.use_timestep_transform}

    def loss(self, denoiser: nn.Cell, shapes: Sequence[BatchShape]) -> FlowLoss:
        return FlowLoss(denoiser)

    def _shifted(self, times: np.ndarray, shape: Shape) -> np.ndarray:
        return solvers.shift_times(times, shift_ratio(*shape) if self.denoising.use_timestep_transform else 1.0)

    def draw_times(self, rng: np.random.Generator, count: int, shape: Shape) -> np.ndarray:
        config = self.denoising
        times = solvers.draw_times(rng, count, config.sample_method, config.logit_loc, config.logit_scale)
        return self._shifted(times, shape)

    def time_at(self, share: float, shape: Shape) -> float:
        return float(self._shifted(np.array(solvers.END_TIME * share), shape))

    def _sampling_shift(self, settings: SampleSettings) -> float:
        return shift_ratio(*settings[:3]) if settings.shift_times else 1.0

    def _sampling_times(self, settings: SampleSettings, count: int) -> np.ndarray:
        return solvers.sampling_times(settings.steps, np.full(count, self._sampling_shift(settings)))

    def process(self, settings: SampleSettings) -> Process:
        return solvers.flow_process(self._sampling_shift(settings))

    def steps(
        self, settings: SampleSettings, predict: Predict, latents: np.ndarray, edit_ratios: np.ndarray, noise: Noise
    ) -> Iterator[Step]:
        times = self._sampling_times(settings, len(latents))
        return solvers.euler_steps(predict, latents, times, edit_ratios, partial(noise, 0))

    def step_weights(self, settings: SampleSettings) -> np.ndarray:
        return -np.diff(self._sampling_times(settings, 1)[:, 0])
