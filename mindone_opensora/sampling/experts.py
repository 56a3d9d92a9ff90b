"""Opens the denoiser that the options of `sample` name: one network, or an expert for high noise and one for low."""

import logging
from typing import NamedTuple

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.sampling import SamplingConfig
from mindone_opensora.weights import lora
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.model import open_adapter, open_model, open_unmerged
from mindone_opensora.weights.pipeline import denoiser_sources
from mindone_opensora.weights.run import sampling_defaults
from mindone_opensora.weights.store import Weights

log = logging.getLogger(__name__)


class Experts(NamedTuple):
    named: Weights  # the one whose run's settings count
    in_order: list[Weights]  # from noise to data
    pipeline: str  # ckpt_path, if that is a whole pipeline


def _side(weights: Weights) -> str | None:
    """Return which expert a run trained, if it trained one of two."""
    return sampling_defaults(weights).get("expert")


def _with_partner(named: Weights, record: Fields, settings: SamplingConfig, own_sources: list[str]) -> list[Weights]:
    side = None if own_sources else _side(named) or record.get("expert")
    if settings.ckpt_path_2:
        if _side(named) == "low":
            raise UserError(
                f"{named.origin} is a low-noise expert.", "Give it as ckpt_path_2, and the other as ckpt_path."
            )
        if side == "low" and not settings.lora_path:
            raise UserError(f"{settings.ckpt_path} adapts a low-noise expert.", "Give it as lora_path_2.")
        return [named, open_model(settings.ckpt_path_2, ema=settings.use_ema)]
    pipeline = settings.model_path or record.get("model_path")
    sources = own_sources or (denoiser_sources(pipeline) if side and pipeline else [])
    if len(sources) == 2:
        return [open_model(sources[0]), named] if side == "low" else [named, open_model(sources[1])]
    if side == "high":
        raise UserError(
            f"{named.origin} is a high-noise expert, and cannot finish a video.",
            "Name the low-noise one in ckpt_path_2, or their pipeline in model_path.",
        )
    if side:
        log.warning("%s is a low-noise expert, and runs alone at every noise level.", named.origin)
    return [named]


def open_experts(settings: SamplingConfig) -> Experts:
    """A LoRA goes into the expert that it was trained on. One that does not say goes into the first."""
    sources = denoiser_sources(settings.ckpt_path)
    pipeline, source = (settings.ckpt_path, sources[0]) if sources else ("", settings.ckpt_path)
    named, adapter = open_unmerged(source, settings.lora_path, settings.use_ema)
    record = sampling_defaults(named) | (sampling_defaults(adapter) if adapter else {})
    experts = _with_partner(named, record, settings, sources)
    place = int(experts[0] is not named)
    if adapter:
        if len(experts) == 2 and _side(adapter):
            place = int(_side(adapter) == "low")
        if place and settings.lora_path_2:
            raise UserError(f"{adapter.origin} and lora_path_2 are both for the low-noise expert.", "Keep one.")
        experts[place] = lora.merge(experts[place], adapter, settings.lora_strength)
    elif settings.lora_strength != 1 and not settings.lora_path_2:
        raise UserError("lora_strength is set, and there is no LoRA.", "Name one in lora_path.")
    if settings.lora_path_2:
        if len(experts) == 1:
            raise UserError("lora_path_2 is set, and there is no second expert.", "Use lora_path, or set ckpt_path_2.")
        adapter = open_adapter(settings.lora_path_2, experts[1], settings.use_ema)
        if _side(adapter) == "high":
            log.warning("%s was trained on the high-noise expert, and goes into the other.", adapter.origin)
        strength = settings.lora_strength if settings.lora_strength_2 is None else settings.lora_strength_2
        experts[1] = lora.merge(experts[1], adapter, strength)
    elif settings.lora_strength_2 is not None:
        raise UserError("lora_strength_2 is set, and there is no lora_path_2.", "Name the LoRA, or unset it.")
    return Experts(experts[place], experts, pipeline)
