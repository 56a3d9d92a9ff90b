"""Options that resolve and print, and that this release cannot run yet."""

from collections.abc import Iterator

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.families import OpenSoraV11Config, SampleConfig
from mindone_opensora.config.section import Section

_USE_V1_2 = "Use Open-Sora 1.2."


def missing_feature(feature: str, remedy: str) -> UserError:
    return UserError(f"This release does not have {feature}.", remedy)


def _missing(config: Section) -> Iterator[tuple[str, str]]:
    if isinstance(config, OpenSoraV11Config):
        yield "Open-Sora 1.1 (family opensora-v1-1)", _USE_V1_2
    if isinstance(config, SampleConfig):
        sampling, conditioning = config.sampling, config.conditioning
        if sampling.sampler != "rflow":
            yield f"Open-Sora 1.1 and its {sampling.sampler} sampler", _USE_V1_2
        if sampling.guidance_channels is not None:
            yield "guidance_channels, which belongs to Open-Sora 1.1", "Leave it unset."
        if any(conditioning.reference_path) or any(conditioning.mask_strategy):
            yield "generation from images or videos", "Leave reference_path and mask_strategy unset."
        if conditioning.loop > 1:
            yield "long videos by loop", "Set loop to 1."


def refuse_missing_features(config: Section) -> None:
    for feature, remedy in _missing(config):
        raise missing_feature(feature, remedy)
