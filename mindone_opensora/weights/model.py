"""Opens a whole model, with a LoRA of either format merged in."""

import math
from pathlib import Path

from mindone_opensora.base.errors import UserError
from mindone_opensora.weights.diffusers_lora import is_diffusers_lora, read_lora
from mindone_opensora.weights.identify import recognise
from mindone_opensora.weights.lora import is_adapter, merge, open_base
from mindone_opensora.weights.sources import open_weights
from mindone_opensora.weights.store import Weights


def _open_adapter(source: str | Path, base: Weights, ema: bool) -> Weights:
    stored_as = recognise(base.shapes)
    if stored_as and stored_as.library == "diffusers" and is_diffusers_lora(source):
        return read_lora(source).as_weights(str(source))
    return open_weights(source, ema=ema)


def _open_source(source: str | Path, ema: bool) -> Weights:
    path = Path(source).expanduser()
    if path.exists() and not (path / "config.json").exists() and is_diffusers_lora(path):
        return read_lora(path).as_weights(str(source))
    return open_weights(source, ema=ema)


def open_model(source: str | Path, lora: str | Path | None = None, strength: float = 1.0, ema: bool = True) -> Weights:
    """Open whole weights. If `source` is itself a LoRA, open the model that it names, with it merged in."""
    if not math.isfinite(strength):
        raise UserError(f"lora_strength is {strength}.", "Use a number; 1 is as trained.")
    weights = _open_source(source, ema)
    if is_adapter(weights):
        if lora:
            raise UserError(f"Both {source} and {lora} are LoRAs.", "Merge one first, with `convert --lora_path`.")
        return merge(open_base(weights.config, weights.origin), weights, strength)
    if lora:
        return merge(weights, _open_adapter(lora, weights, ema), strength)
    if strength != 1:
        raise UserError("lora_strength is set, and there is no LoRA.", "Name one in lora_path.")
    return weights
