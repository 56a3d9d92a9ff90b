"""The frozen model of a LoRA run. It is in no checkpoint, so the run remembers where it is and what it was."""

from typing import Any

from mindone_opensora.base.errors import UserError
from mindone_opensora.layers.lora import Adapters
from mindone_opensora.modeling import loading
from mindone_opensora.weights import lora
from mindone_opensora.weights.sources import open_weights
from mindone_opensora.weights.store import Weights


def open_base(path: str | None, resumed: dict[str, Any] | None) -> Weights | None:
    if not path:
        return lora.open_base(resumed, "that is being resumed") if resumed else None
    base = open_weights(path)
    if lora.is_adapter(base):
        raise UserError(
            f"{path} is a LoRA, and a new one needs a whole model to stand on.",
            "Continue that run with --resume, or merge it first with `convert --lora_path`.",
        )
    return base


def check_base(adapters: Adapters, base: Weights, resumed: dict[str, Any] | None) -> tuple[Weights, dict[str, Any]]:
    """Return the values for the frozen model, and the adapters' config.json."""
    values = loading.completed(base, adapters.network, tuple(loading.network_shapes(adapters)))
    config = lora.adapter_config(base, list(adapters.layers), adapters.rank, adapters.alpha)
    if resumed and resumed["base_digest"] != config["base_digest"]:
        raise UserError(
            f"This LoRA run began on other weights than {base.origin} holds.",
            f"Set pretrained_model_path to those that were at {resumed['base_model']}.",
        )
    return values, config
