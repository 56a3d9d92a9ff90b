"""Opens the denoiser that the options of `sample` name: one network, or an expert for high noise and one for low."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.sampling import SamplingConfig
from mindone_opensora.weights import lora
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.model import Lora, listed, merge_all, open_loras, open_model, open_unmerged, strengths_for
from mindone_opensora.weights.pipeline import denoiser_sources
from mindone_opensora.weights.run import sampling_defaults
from mindone_opensora.weights.store import Weights

log = logging.getLogger(__name__)


class Experts(NamedTuple):
    bases: Sequence[Weights]  # from noise to data, without LoRAs
    place: int = 0  # of the one whose run's settings count
    pipeline: str = ""  # ckpt_path, if that is a whole pipeline
    own_lora: Weights | None = None  # ckpt_path, if that is a LoRA
    loras: Sequence[Sequence[Lora]] = ((), ())  # for each of them

    def merged(self) -> list[Weights]:
        return [merge_all(base, loras) for base, loras in zip(self.bases, self.loras, strict=False)]

    def changed_tensors(self, expert: int) -> set[str]:
        return {name for adapter, _ in self.loras[expert] for name in lora.changed_tensors(adapter)}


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


def with_loras(experts: Experts, settings: SamplingConfig) -> Experts:
    """A LoRA goes into the expert that it was trained on. One that does not say goes into the one that was named."""
    bases, place, second_paths = experts.bases, experts.place, listed(settings.lora_path_2)
    named = open_loras(bases[place], experts.own_lora, settings.lora_path, settings.lora_strength, settings.use_ema)
    if not named and not second_paths and settings.lora_strength != 1:
        raise UserError("lora_strength is set, and there is no LoRA.", "Name one in lora_path.")
    loras: tuple[list[Lora], ...] = ([], [])
    for adapter, strength in named:
        place = int(_side(adapter) == "low") if len(bases) == 2 and _side(adapter) else experts.place
        if place and second_paths:
            raise UserError(
                f"{adapter.origin} and lora_path_2 are both for the low-noise expert.", "Name both in lora_path_2."
            )
        loras[place].append((adapter, strength))
    if second_paths and len(bases) == 1:
        raise UserError("lora_path_2 is set, and there is no second expert.", "Use lora_path, or set ckpt_path_2.")
    if second_paths:
        option = "lora_strength" if settings.lora_strength_2 is None else "lora_strength_2"
        strengths = strengths_for(len(second_paths), getattr(settings, option), option)
        loras[1].extend(open_loras(bases[1], None, second_paths, strengths, settings.use_ema))
        for adapter, _ in loras[1]:
            if _side(adapter) == "high":
                log.warning("%s was trained on the high-noise expert, and goes into the other.", adapter.origin)
    elif settings.lora_strength_2 is not None:
        raise UserError("lora_strength_2 is set, and there is no lora_path_2.", "Name the LoRA, or unset it.")
    return experts._replace(place=place, loras=loras)


def open_experts(settings: SamplingConfig) -> Experts:
    sources = denoiser_sources(settings.ckpt_path)
    pipeline, source = (settings.ckpt_path, sources[0]) if sources else ("", settings.ckpt_path)
    named, own = open_unmerged(source, settings.use_ema)
    record = sampling_defaults(named)
    for adapter, _ in open_loras(named, own, settings.lora_path, 1.0, settings.use_ema):
        record |= sampling_defaults(adapter)
    bases = _with_partner(named, record, settings, sources)
    return Experts(bases, int(bases[0] is not named), pipeline, own)
