"""Open-Sora 1.1: STDiT2 trained by IDDPM on the latents of the per-frame VAE."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from mindspore import nn

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.sampling import VideoConfig
from mindone_opensora.data.windows import Shape
from mindone_opensora.diffusion.process import Process, variance_preserving
from mindone_opensora.encoders.frame_autoencoder import FrameAutoencoder
from mindone_opensora.families.opensora import iddpm, stdit2
from mindone_opensora.families.opensora.model import OpenSora
from mindone_opensora.families.opensora.options import FrameVaeConfig
from mindone_opensora.modeling.diffusion import DenoiserArchitecture, Noise, Predict, SampleSettings, Step
from mindone_opensora.weights.formats import Fields

_FRAME_INTERVAL = 3  # the released weights are told this multiple of their frames' rate
_DEFAULTS: Fields = {
    "sampler": "ddpm",
    "sampling_steps": 100,
    "guidance_channels": 3,  # of the four; the released settings leave the last unguided
    "num_frames": 16,
    "condition_frame_length": 4,
    "vae_checkpoint": FrameVaeConfig().vae_checkpoint,
}


class OpenSoraV11(OpenSora):
    name, samplers = "Open-Sora 1.1", ("ddpm", "ddim")
    architecture_class, presets, vae_class = stdit2.STDiT2Config, stdit2.PRESETS, FrameAutoencoder
    temporal_names = r"blocks\.\d+\.attn_temp\."
    working_set, kept_by_a_block, spared_by_a_lora, traffic = 37.8, 33.5, 3.1, (25, 69)
    lenient_json = repeats_one_frame = True

    @classmethod
    def sampling_defaults(cls, architecture: DenoiserArchitecture, video: VideoConfig, is_run: bool) -> Fields:
        return _DEFAULTS if is_run else _DEFAULTS | {"save_fps": video.fps / _FRAME_INTERVAL}

    def loss(self, denoiser: nn.Cell, shapes: Sequence[BatchShape]) -> iddpm.VarianceLoss:
        return iddpm.VarianceLoss(denoiser)

    def draw_times(self, rng: np.random.Generator, count: int, shape: Shape) -> np.ndarray:
        return rng.integers(0, iddpm.TRAINING_STEPS, count)

    def time_at(self, share: float, shape: Shape) -> float:
        return int(iddpm.TRAINING_STEPS * share)

    def check_settings(self, settings: SampleSettings) -> None:
        super().check_settings(settings)
        if settings.steps < 2:
            raise UserError(f"{settings.sampler} cannot sample in one step.", "Set sampling_steps to 2 or more.")

    def steps(
        self, settings: SampleSettings, predict: Predict, latents: np.ndarray, edit_ratios: np.ndarray, noise: Noise
    ) -> Iterator[Step]:
        step_noise = partial(noise, 1) if settings.sampler == "ddpm" else None
        return iddpm.steps(predict, latents, settings.steps, edit_ratios, partial(noise, 0), step_noise)

    def process(self, settings: SampleSettings) -> Process:
        return variance_preserving(iddpm.kept_variance(), "noise")

    def step_weights(self, settings: SampleSettings) -> np.ndarray:
        return iddpm.step_weights(settings.steps)
