"""What each model family adds to the one training loop."""

from importlib import import_module
from typing import Any

_RECIPES = {
    "opensora-v1-2": ("opensora_v1_2", "OpenSoraRecipe"),
    "opensora-v1-1": ("opensora_v1_1", "OpenSoraV11Recipe"),
    "opensora-vae": ("opensora_vae", "AutoencoderRecipe"),
    "causalvae": ("causal_vae", "CausalVaeRecipe"),
    "cogvideox": ("cogvideox", "CogVideoXRecipe"),
}


def recipe_class(family: str) -> Any:
    module, name = _RECIPES[family]
    return getattr(import_module(f"{__name__}.{module}"), name)
