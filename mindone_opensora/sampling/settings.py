"""Completes sampling options from the weights, and checks them before anything is loaded."""

import logging
from typing import Any, NamedTuple

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.load import Config, Layer, resolve
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.data import aspect
from mindone_opensora.families.opensora import stdit2, stdit3
from mindone_opensora.families.opensora.options import FrameVaeConfig
from mindone_opensora.families.opensora.stdit import STDiTConfig
from mindone_opensora.recipes.opensora_v1_1 import GUIDED_CHANNELS
from mindone_opensora.sampling.reuse import PUBLISHED_POLYNOMIAL, Plan, TeaCache
from mindone_opensora.sampling.sampler import Request
from mindone_opensora.weights.released import PIPELINE, SPATIAL_VAE

log = logging.getLogger(__name__)


class Version(NamedTuple):
    name: str
    samplers: tuple[str, ...]
    vae_kind: str
    defaults: dict[str, Any]  # where they differ from the schema's
    frame_interval: int  # the released weights are told this multiple of their frames' rate
    lenient_json: bool = False
    repeats_one_frame: bool = False


_V1_1_DEFAULTS = {
    "sampler": "ddpm",
    "sampling_steps": 100,
    "guidance_channels": GUIDED_CHANNELS,
    "num_frames": 16,
    "condition_frame_length": 4,
    "vae_checkpoint": FrameVaeConfig().vae_checkpoint,
}
VERSIONS: dict[type, Version] = {
    stdit3.STDiT3Config: Version("Open-Sora 1.2", ("rflow",), PIPELINE, {}, 1),
    stdit2.STDiT2Config: Version("Open-Sora 1.1", ("ddpm", "ddim"), SPATIAL_VAE, _V1_1_DEFAULTS, 3, True, True),
}


def with_defaults(config: Config, version: Version, remembered: Layer) -> Config:
    """A run knows its encoders and its usual size. What the user has set wins."""
    assert isinstance(config, SampleConfig)
    defaults, video = dict(version.defaults), config.video
    if version.frame_interval > 1 and not remembered.settings:
        defaults["save_fps"] = video.fps / version.frame_interval
    if video.resolution or "aspect_ratio" in video.model_fields_set:
        remembered = Layer(remembered.origin, {k: v for k, v in remembered.settings.items() if k != "image_size"})
    given = Layer("The settings", config.model_dump(exclude_unset=True))
    return resolve(type(config), [Layer(version.name, defaults), remembered, given])


def request_of(config: SampleConfig, version: Version, model: STDiTConfig) -> Request:
    video, settings = config.video, config.sampling
    if video.image_size and video.resolution:
        raise UserError("Both image_size and resolution are set.", "Keep one, and set the other to None.")
    if video.image_size and "aspect_ratio" in video.model_fields_set:
        log.warning("aspect_ratio has no effect: it belongs to resolution, and image_size is set.")
    if settings.sampler not in version.samplers:
        raise UserError(
            f"These are weights of {version.name}, which {settings.sampler} cannot sample.",
            f"Set sampler to {' or '.join(version.samplers)}.",
        )
    if settings.sampler != "rflow" and settings.sampling_steps < 2:
        raise UserError(f"{settings.sampler} cannot sample in one step.", "Set sampling_steps to 2 or more.")
    if (settings.guidance_channels or 0) > model.in_channels:
        raise UserError(f"guidance_channels is {settings.guidance_channels}.", f"Use at most {model.in_channels}.")
    height, width = video.image_size or aspect.image_size(video.resolution or "240p", video.aspect_ratio)
    return Request(
        aspect.frame_count(video.num_frames or 51),
        height,
        width,
        video.fps,
        settings.sampling_steps,
        settings.guidance_scale,
        settings.use_timestep_transform,
        settings.sampler,
        settings.guidance_channels,
    )


def reuse_plan(config: SampleConfig, model: STDiTConfig) -> Plan | None:
    reuse, steps = config.reuse, config.sampling.sampling_steps
    if reuse.computed_steps:
        if max(reuse.computed_steps) >= steps:
            raise UserError(
                f"computed_steps has step {max(reuse.computed_steps)}, and the last of sampling_steps is {steps - 1}.",
                "Use the sampling_steps that the list was made for.",
            )
        return frozenset(reuse.computed_steps)
    if reuse.teacache_threshold is None:
        return None
    if not reuse.teacache_polynomial:
        if model != stdit3.PRESETS["XL/2"]:
            raise UserError("TeaCache's published fit is for STDiT3-XL/2 only.", "Run `calibrate` on these weights.")
        log.info("TeaCache uses its fit to the released weights; `calibrate` makes one for others.")
    return TeaCache(reuse.teacache_threshold, reuse.teacache_polynomial or PUBLISHED_POLYNOMIAL)
