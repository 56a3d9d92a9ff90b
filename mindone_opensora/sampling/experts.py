"""Opens the denoiser that the options of `sample` name: one network, or an expert for high noise and one for low."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.sampling import SamplingConfig
from mindone_opensora.weights import lora
from mindone_opensora.weights.expert_names import (
    recorded_side,
    refuse_both_sides,
    side_of_model,
    sides_of_loras,
    sure_side,
)
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.lora.kept import Lora, check_bases
from mindone_opensora.weights.model import (
    Strengths,
    listed,
    merge_all,
    open_loras,
    open_model,
    open_unmerged,
    remembered_by,
    strengths_for,
)
from mindone_opensora.weights.pipeline import denoiser_sources
from mindone_opensora.weights.places import is_unknown
from mindone_opensora.weights.run import SIDES, expert_sources, names_an_expert, sampling_defaults
from mindone_opensora.weights.store import Weights

log = logging.getLogger(__name__)


class Experts(NamedTuple):
    bases: Sequence[Weights]  # from noise to data, without LoRAs
    place: int = 0  # of the one whose run's settings count
    pipeline: str = ""  # ckpt_path, if that is a whole pipeline
    own_lora: Weights | None = None  # ckpt_path, if that is a LoRA
    loras: Sequence[Sequence[Lora]] = ((), ())  # for each of them
    own_pair: Sequence[Weights] = ()  # ckpt_path, if that is a run of both

    def merged(self) -> list[Weights]:
        return [merge_all(base, loras) for base, loras in zip(self.bases, self.loras, strict=False)]

    def changed_tensors(self, expert: int) -> set[str]:
        return {name for adapter, _ in self.loras[expert] for name in lora.changed_tensors(adapter)}


def _with_partner(named: Weights, record: Fields, settings: SamplingConfig, own_sources: list[str]) -> list[Weights]:
    own_side = recorded_side(named) if record else side_of_model(named)  # a run knows better than a file's name
    side = None if own_sources else own_side or record.get("expert")
    if settings.ckpt_path_2:
        if side_of_model(named) == "low":
            raise UserError(
                f"{named.origin} is a low-noise expert.", "Give it as ckpt_path_2, and the other as ckpt_path."
            )
        if side == "low" and not settings.lora_path:
            raise UserError(f"{settings.ckpt_path} adapts a low-noise expert.", "Give it as lora_path_2.")
        second = open_model(settings.ckpt_path_2, ema=settings.use_ema)
        if side_of_model(second) == "high":
            raise UserError(f"{second.origin} is a high-noise expert.", "Name the low-noise one in ckpt_path_2.")
        return [named, second]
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


def _given_strength(settings: SamplingConfig) -> Strengths | None:
    return settings.lora_strength if "lora_strength" in settings.model_fields_set else None


def _second_loras(experts: Experts, settings: SamplingConfig) -> list[Lora]:
    paths, strength = listed(settings.lora_path_2), settings.lora_strength_2
    if not paths and strength is not None:
        raise UserError("lora_strength_2 is set, and there is no lora_path_2.", "Name the LoRA, or unset it.")
    if not paths:
        return []
    if len(experts.bases) == 1:
        raise UserError("lora_path_2 is set, and there is no second expert.", "Use lora_path, or set ckpt_path_2.")
    strengths = (
        _given_strength(settings) if strength is None else strengths_for(len(paths), strength, "lora_strength_2")
    )
    return open_loras(experts.bases[1], None, paths, strengths, settings.use_ema)


def _as_placed(first: list[Lora], second: list[Lora], usual: str) -> tuple[list[Lora], list[Lora]]:
    """With lora_path_2 the options say where each LoRA goes. One that both name is meant for both experts."""

    def identity(adapter: Weights) -> object:  # the two experts of a run share their files
        return adapter.files, recorded_side(adapter)

    in_both = {identity(adapter) for adapter, _ in first} & {identity(adapter) for adapter, _ in second}
    for adapter, _ in first:
        if identity(adapter) not in in_both and (sure_side(adapter) or usual) == "low":
            raise UserError(
                f"{adapter.origin} and lora_path_2 are both for the low-noise expert.", "Name both in lora_path_2."
            )
    for adapter, _ in second:
        if identity(adapter) not in in_both and sure_side(adapter) == "high":
            raise UserError(
                f"{adapter.origin} is for the high-noise expert, and lora_path_2 is for the low-noise one.",
                "Give it as lora_path, or in both options to use it in both experts.",
            )
    return first, second


def _with_own_pair(experts: Experts, settings: SamplingConfig) -> Experts:
    """As with one LoRA, the strengths are the pair's, unless there are others. It then counts as part of the model."""
    if settings.lora_path or settings.lora_path_2:
        others = _placed(experts, settings).loras
        return experts._replace(loras=[[(own, 1.0), *more] for own, more in zip(experts.own_pair, others, strict=True)])
    (high,) = strengths_for(1, settings.lora_strength)
    (low,) = strengths_for(1, high if settings.lora_strength_2 is None else settings.lora_strength_2, "lora_strength_2")
    return experts._replace(loras=[[each] for each in zip(experts.own_pair, (high, low), strict=True)])


def with_loras(experts: Experts, settings: SamplingConfig) -> Experts:
    experts = _with_own_pair(experts, settings) if experts.own_pair else _placed(experts, settings)
    for loras in experts.loras:
        check_bases(loras, [experts.own_lora] if experts.own_lora else experts.own_pair)
    if len(experts.bases) == 2 and any(experts.loras):
        for side, own in zip(SIDES, experts.loras, strict=True):
            names = ", ".join(f"{adapter.origin} at strength {strength:g}" for adapter, strength in own)
            log.info("The %s-noise expert takes %s.", side, names or "no LoRA")
    return experts


def _placed(experts: Experts, settings: SamplingConfig) -> Experts:
    """A LoRA goes into the expert that it is for. One that does not say goes into the one that was named."""
    bases, usual = experts.bases, SIDES[experts.place]
    named = open_loras(
        bases[experts.place], experts.own_lora, settings.lora_path, _given_strength(settings), settings.use_ema
    )
    second, adapters = _second_loras(experts, settings), [adapter for adapter, _ in named]
    if not named and not second and settings.lora_strength != 1:
        raise UserError("lora_strength is set, and there is no LoRA.", "Name one in lora_path.")
    if len(bases) == 1:
        refuse_both_sides(bases[0], adapters, "Name the low-noise expert in ckpt_path_2, or leave one of them out.")
        return experts._replace(loras=(named, ()))
    if second:
        loras, place = _as_placed(named, second, usual), 0 if named else experts.place
    else:
        sides = sides_of_loras(adapters, usual)
        high, low = ([each for each, own in zip(named, sides, strict=True) if own == side] for side in SIDES)
        # The settings of the last LoRA's run count.
        loras, place = (high, low), SIDES.index(sides[-1]) if sides and recorded_side(adapters[-1]) else experts.place
    return experts._replace(place=place, loras=loras)


def open_experts(settings: SamplingConfig) -> Experts:
    if pair := expert_sources(settings.ckpt_path):
        if settings.ckpt_path_2:
            raise UserError(
                f"{settings.ckpt_path} has both experts.", "Unset ckpt_path_2, or give the run as lora_path."
            )
        opened = [open_unmerged(source, settings.use_ema) for source in pair]
        return Experts([base for base, _ in opened], own_pair=[own for _, own in opened if own])
    sources = [] if names_an_expert(settings.ckpt_path) else denoiser_sources(settings.ckpt_path)
    pipeline, source = (settings.ckpt_path, sources[0]) if sources else ("", settings.ckpt_path)
    named, own = open_unmerged(source, settings.use_ema)
    record = sampling_defaults(named) | (sampling_defaults(own) if own else {})
    for path in listed(settings.lora_path):
        record |= {name: v for name, v in remembered_by(path, settings.use_ema).items() if not is_unknown(v)}
    bases = _with_partner(named, record, settings, sources)
    return Experts(bases, int(bases[0] is not named), pipeline, own)
