"""Opens a whole model, with LoRAs of any format merged in."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

from mindone_opensora.base.errors import UserError
from mindone_opensora.weights.expert_names import refuse_both_sides
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.lora import is_adapter, layers_of, merge
from mindone_opensora.weights.lora.files import is_lora_file, origin_of, read_lora, refuse_unknown_strength
from mindone_opensora.weights.lora.frozen_base import open_base
from mindone_opensora.weights.lora.kept import (
    BASE_LORAS,
    Lora,
    base_loras,
    check_bases,
    merged_into,
    open_lora,
)
from mindone_opensora.weights.run import expert_sources, sampling_defaults
from mindone_opensora.weights.sources import open_weights
from mindone_opensora.weights.store import Weights

Paths = str | Path | Sequence[str | Path] | None
Strengths = float | Sequence[float]  # one for all LoRAs, or one for each


def remembered_by(adapter: str | Path, ema: bool) -> Fields:
    """Return what a LoRA's run remembers for `sample`, which needs no model."""
    if is_lora_file(adapter):
        return dict(origin_of(adapter).get("sampling_defaults", {}))
    return sampling_defaults(open_weights((expert_sources(adapter) or [str(adapter)])[0], ema=ema))


def is_local_lora_file(source: str | Path) -> bool:
    path = Path(source).expanduser()
    return path.exists() and not (path / "config.json").exists() and is_lora_file(path)


def _as_trained(base: Weights, adapter: Weights) -> tuple[Weights, Weights]:
    """Merge in the LoRAs that its run had under it. Its digests are those of the model without them, and have held."""
    if BASE_LORAS not in adapter.config:
        return base, adapter
    config = {name: value for name, value in adapter.config.items() if name != "base_digest"}
    return merged_into(base, base_loras(adapter.config, base)), dataclasses.replace(adapter, config=config)


def open_unmerged(source: str | Path, ema: bool) -> tuple[Weights, Weights | None]:
    """Return whole weights, and `source` too if that is a LoRA, which then names its model."""
    weights = None if is_local_lora_file(source) else open_weights(source, ema=ema)
    if weights and not is_adapter(weights):
        return weights, None
    if weights:
        return _as_trained(open_base(weights.config, weights.origin, lambda _: layers_of(weights.shapes)), weights)
    base = open_base(origin_of(source), str(source), lambda model: layers_of(read_lora(source, model).shapes))
    return _as_trained(base, read_lora(source, base))


def listed(paths: Paths) -> list[str | Path]:
    return [path for path in ([paths] if isinstance(paths, str | Path) else paths or ()) if path]


def strengths_for(count: int, strength: Strengths, option: str = "lora_strength") -> list[float]:
    """Return one for each of `count` LoRAs."""
    given = list(strength) if isinstance(strength, Sequence) else [strength]
    if not all(map(math.isfinite, given)):
        raise UserError(f"{option} is {strength}.", "Use a number; 1 is as trained.")
    if len(given) not in (1, count):
        raise UserError(f"{option} has {len(given)} values for {count} LoRA(s).", "Give one for all, or one for each.")
    return given if len(given) == count else given * count


def open_loras(
    base: Weights,
    own: Weights | None,
    paths: Paths,
    strength: Strengths | None,
    ema: bool,
    option: str = "lora_strength",
) -> list[Lora]:
    """`own` is a LoRA that was named as the model. Beside others it counts as part of the model, at strength 1.

    A run of two experts gives both of its LoRAs.
    """
    named = [[open_lora(each, base, ema) for each in expert_sources(path) or [str(path)]] for path in listed(paths)]
    if own and not named:
        named, own = [[own]], None
    strengths = strengths_for(len(named), 1.0 if strength is None else strength, option)
    loras = [(adapter, each) for adapters, each in zip(named, strengths, strict=True) for adapter in adapters]
    for adapter, _ in loras if strength is None else ():
        refuse_unknown_strength(adapter, option)
    return [*([(own, 1.0)] if own else []), *loras]


def merge_all(base: Weights, loras: Sequence[Lora]) -> Weights:
    merged = base
    for adapter, strength in loras:
        merged = merge(merged, adapter, strength, base)
    return merged


def open_model(source: str | Path, lora: Paths = None, strength: Strengths | None = None, ema: bool = True) -> Weights:
    weights, own = open_unmerged(source, ema)
    loras = open_loras(weights, own, lora, strength, ema)
    if not loras and strength is not None and strengths_for(1, strength) != [1]:
        raise UserError("lora_strength is set, and there is no LoRA.", "Name one in lora_path.")
    check_bases(loras, [own] if own else [])
    refuse_both_sides(weights, [adapter for adapter, _ in loras], "Merge each LoRA into its own expert.")
    return merge_all(weights, loras)
