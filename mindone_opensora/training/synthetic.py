"""Batches of a given shape without data, for the dry run, the benchmarks and the trial at a run's start."""

import numpy as np

from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.data.batching import MicroBatch
from mindone_opensora.data.loader import LoadedBatch
from mindone_opensora.modeling.diffusion import DiffusionModel
from mindone_opensora.training.objectives.denoising import DiffusionRecipe
from mindone_opensora.training.objectives.objective import Recipe


def synthetic_captions(model: DiffusionModel, count: int, tokens: int | None = None) -> list[np.ndarray]:
    shape = (tokens or model.architecture.model_max_length, model.architecture.caption_channels)
    return [np.random.default_rng(0).standard_normal(shape, np.float32)] * count


def synthetic_batch(recipe: Recipe, shape: BatchShape, with_vae: bool, tokens: int | None = None) -> LoadedBatch:
    pixels: np.ndarray | None = np.zeros((*shape, 3), np.uint8)
    moments = text = images = conditions = None
    if isinstance(recipe, DiffusionRecipe):
        space, text = recipe.model.vae.space, synthetic_captions(recipe.model, shape.samples, tokens)
        if recipe.model.encodes_start_images:
            images = np.zeros((shape.samples, 1, shape.height, shape.width, 3), np.uint8)
        if not with_vae:
            pixels = None
            moments = np.ones((shape.samples, 2 * space.channels, *space.latent_size(*shape[1:])), np.float32)
            conditions = {
                name: np.ones(size, np.float32) for name, size in recipe.model.vae.condition_shapes(shape).items()
            }
    micro, blank = MicroBatch(0, 0, shape[1:], tuple(range(shape.samples))), [""] * shape.samples
    fps = np.full(shape.samples, 24.0)
    return LoadedBatch(micro, micro.clips, blank, blank, fps, pixels, moments, None, text, [], images, conditions)
