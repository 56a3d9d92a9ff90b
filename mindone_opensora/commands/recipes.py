"""Opens the recipe of a config's family, and hands each part its sections."""

import pkgutil
from collections.abc import Callable

from mindone_opensora.base.registry import FAMILIES
from mindone_opensora.config.diffusion import DiffusionConfig
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.modeling.diffusion import DiffusionModel
from mindone_opensora.modeling.start import Start
from mindone_opensora.training.cached import text_needs
from mindone_opensora.training.objectives.denoising import DiffusionRecipe
from mindone_opensora.training.objectives.objective import Recipe
from mindone_opensora.weights.formats import Fields

# What a family's `opener` names:
ModelOpener = Callable[[DiffusionConfig, Start], DiffusionModel]
RecipeOpener = Callable[[TrainConfig, Fields | None], Recipe]  # for a family that is not diffusion


def open_diffusion_recipe(config: DiffusionConfig, resumed: Fields | None = None) -> DiffusionRecipe:
    open_model: ModelOpener = pkgutil.resolve_name(FAMILIES[config.family].opener)
    start = Start(config.model, bool(config.adapters().lora_rank), resumed)
    return DiffusionRecipe(
        model=open_model(config, start),
        start=start,
        data=config.data,
        runtime=config.runtime,
        lora=config.adapters(),
        preview=config.preview,
        seed=config.run.seed,
        fps=config.frame_rate(),
        validates=bool(config.validation.val_csv_path),
        text_needs=text_needs(config),
        empty_caption_share=config.empty_caption_share(),
    )


def open_recipe(config: TrainConfig, resumed: Fields | None = None) -> Recipe:
    """`resumed` is the config.json of a checkpoint that will supply the weights."""
    if isinstance(config, DiffusionConfig):
        return open_diffusion_recipe(config, resumed)
    opener: RecipeOpener = pkgutil.resolve_name(FAMILIES[config.family].opener)
    return opener(config, resumed)
