"""Open-Sora 1.1: STDiT2 trained by IDDPM on the latents of the per-frame VAE."""

from mindone_opensora.base.errors import UserError
from mindone_opensora.data.windows import Shape
from mindone_opensora.diffusion.process import Process
from mindone_opensora.diffusion.solvers import Schedule
from mindone_opensora.diffusion.times import WholeTimes
from mindone_opensora.encoders.frame_autoencoder import FrameAutoencoder
from mindone_opensora.families.opensora import iddpm, stdit2
from mindone_opensora.families.opensora.model import OpenSora
from mindone_opensora.families.opensora.options import FrameVaeConfig
from mindone_opensora.modeling.diffusion import DenoiserArchitecture, Source
from mindone_opensora.modeling.request import SampleSettings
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
    process = iddpm.PROCESS

    @classmethod
    def sampling_defaults(cls, architecture: DenoiserArchitecture, source: Source) -> Fields:
        return _DEFAULTS if source.is_run else _DEFAULTS | {"frame_interval": _FRAME_INTERVAL}

    def training_times(self, shape: Shape) -> WholeTimes:
        return WholeTimes(iddpm.TRAINING_STEPS)

    def variance_term(self) -> iddpm.VarianceTerm:
        return iddpm.VarianceTerm()

    def check_settings(self, settings: SampleSettings) -> None:
        super().check_settings(settings)
        if settings.steps < 2:
            raise UserError(f"{settings.sampler} cannot sample in one step.", "Set sampling_steps to 2 or more.")

    def sampling_process(self, settings: SampleSettings) -> Process:
        return iddpm.SAMPLING_PROCESS

    def schedule(self, settings: SampleSettings) -> Schedule:
        return iddpm.schedule(settings.steps)
