"""What each model family adds to the one training loop."""

from importlib import import_module
from typing import Any

_RECIPES = {
    "opensora-v1-2": ("recipes.opensora_v1_2", "OpenSoraRecipe"),
    "opensora-v1-1": ("recipes.opensora_v1_1", "OpenSoraV11Recipe"),
    "opensora-vae": ("families.opensora.vae_recipe", "AutoencoderRecipe"),
    "causalvae": ("families.causal_vae.recipe", "CausalVaeRecipe"),
    "cogvideox": ("recipes.cogvideox", "CogVideoXRecipe"),
}


def recipe_class(family: str) -> Any:
    module, name = _RECIPES[family]
    return getattr(import_module(f"mindone_opensora.{module}"), name)
