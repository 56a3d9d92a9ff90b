"""What each model family adds to the one training loop."""

from importlib import import_module
from typing import Any

from mindone_opensora.config.features import missing_feature

_RECIPES = {
    "opensora-v1-2": ("opensora_v1_2", "OpenSoraRecipe"),
    "opensora-vae": ("opensora_vae", "AutoencoderRecipe"),
    "causalvae": ("causal_vae", "CausalVaeRecipe"),
}


def recipe_class(family: str) -> Any:
    if family not in _RECIPES:
        raise missing_feature(f"the family {family}", f"Use {' or '.join(_RECIPES)}.")
    module, name = _RECIPES[family]
    return getattr(import_module(f"{__name__}.{module}"), name)
