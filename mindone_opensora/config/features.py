"""Options that resolve and print, and that this release cannot run yet."""

from collections.abc import Iterator

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.families import AutoencoderConfig
from mindone_opensora.config.section import Section
from mindone_opensora.config.tools import ReconstructConfig


def missing_feature(feature: str, remedy: str) -> UserError:
    return UserError(f"This release does not have {feature}.", remedy)


def _missing(config: Section) -> Iterator[tuple[str, str]]:
    if isinstance(config, AutoencoderConfig) and config.loss.perceptual_loss_weight:
        yield "the LPIPS loss", "Pass --perceptual_loss_weight 0 to train without it."
    if isinstance(config, ReconstructConfig) and config.reconstruction.eval_lpips:
        yield "the LPIPS score", "Leave eval_lpips and eval_loss False."


def refuse_missing_features(config: Section) -> None:
    for feature, remedy in _missing(config):
        raise missing_feature(feature, remedy)
