"""Opens a whole model, with a LoRA of either format merged in."""

import math
from pathlib import Path

from mindone_opensora.base.errors import UserError
from mindone_opensora.weights.identify import recognise
from mindone_opensora.weights.lora import is_adapter, merge, open_base
from mindone_opensora.weights.lora_files import is_lora_file, origin_of, read_lora
from mindone_opensora.weights.sources import open_weights
from mindone_opensora.weights.store import Weights


def open_adapter(source: str | Path, base: Weights, ema: bool = True) -> Weights:
    stored_as = recognise(base.shapes)
    if stored_as and stored_as.lora_layers and is_lora_file(source):
        return read_lora(source, base)
    return open_weights(source, ema=ema)


def is_local_lora_file(source: str | Path) -> bool:
    path = Path(source).expanduser()
    return path.exists() and not (path / "config.json").exists() and is_lora_file(path)


def open_unmerged(source: str | Path, lora: str | Path | None, ema: bool) -> tuple[Weights, Weights | None]:
    """Return whole weights, and the LoRA for them: `lora`, or `source` itself, which then names its model."""
    weights = None if is_local_lora_file(source) else open_weights(source, ema=ema)
    if weights and not is_adapter(weights):
        return weights, open_adapter(lora, weights, ema) if lora else None
    if lora:
        raise UserError(f"Both {source} and {lora} are LoRAs.", "Merge one first, with `convert --lora_path`.")
    base = open_base(weights.config, weights.origin) if weights else open_base(origin_of(source), str(source))
    return base, weights or read_lora(source, base)


def open_model(source: str | Path, lora: str | Path | None = None, strength: float = 1.0, ema: bool = True) -> Weights:
    if not math.isfinite(strength):
        raise UserError(f"lora_strength is {strength}.", "Use a number; 1 is as trained.")
    weights, adapter = open_unmerged(source, lora, ema)
    if adapter:
        return merge(weights, adapter, strength)
    if strength != 1:
        raise UserError("lora_strength is set, and there is no LoRA.", "Name one in lora_path.")
    return weights
