"""Open-Sora 1.2: STDiT3 trained by rectified flow on the latents of the temporal VAE."""

import numpy as np

from mindone_opensora.data.windows import Shape
from mindone_opensora.diffusion.process import RectifiedFlow
from mindone_opensora.diffusion.times import FlowTimes
from mindone_opensora.families.opensora import stdit3
from mindone_opensora.families.opensora.autoencoder import TemporalAutoencoder
from mindone_opensora.families.opensora.model import OpenSora
from mindone_opensora.families.opensora.options import FlowConfig
from mindone_opensora.modeling.diffusion import DenoiserArchitecture, Source
from mindone_opensora.modeling.request import SampleSettings
from mindone_opensora.weights.formats import Fields

_CHUNK, _CHUNK_LATENTS = 17, 5
_RELEASED_AESTHETIC_SCORE = 6.5  # their captions ended in scores, and upstream samples with this one


def shift_ratio(frames: int, height: float, width: float, scale: float = 1.0) -> float:
    """Return how much more noise a clip of this many pixels needs than a 512 x 512 image.

    Upstream counts 5 latent frames for each whole chunk of 17, which is 0 for a shorter clip and makes every time
    0 or NaN. Such a clip counts its true latent frames here; from 17 frames up nothing changes.
    """
    latent_frames = frames // _CHUNK * _CHUNK_LATENTS or -(-frames // 4)
    return float(scale * np.sqrt(height * width * latent_frames) / 512)


class OpenSoraV12(OpenSora):
    name, samplers = "Open-Sora 1.2", ("rflow",)
    architecture_class, presets, vae_class = stdit3.STDiT3Config, stdit3.PRESETS, TemporalAutoencoder
    temporal_names = r"temporal_blocks\."
    working_set, kept_by_a_block, traffic = 28.2, 24.0, (13, 36)
    denoising: FlowConfig

    @classmethod
    def sampling_defaults(cls, architecture: DenoiserArchitecture, source: Source) -> Fields:
        return {} if source.is_run else {"aes": _RELEASED_AESTHETIC_SCORE}

    @classmethod
    def as_a_teacher(cls, architecture: DenoiserArchitecture, source: Source) -> Fields:
        return {"lora_targets": [*cls.lora_targets, "fc1", "fc2"]}  # the recipe adapts the feed-forward layers too

    def record(self) -> Fields:
        return super().record() | {"use_timestep_transform": self.denoising.use_timestep_transform}

    def training_times(self, shape: Shape) -> FlowTimes:
        config = self.denoising
        shift = shift_ratio(*shape) if config.use_timestep_transform else 1.0
        return FlowTimes(config.sample_method, config.logit_loc, config.logit_scale, shift)

    def sampling_process(self, settings: SampleSettings) -> RectifiedFlow:
        return RectifiedFlow(shift_ratio(*settings.shape) if settings.shift_times else 1.0)
