"""`cache`: stores what the frozen encoders give, and shows what the model will be fed."""

import logging
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from mindone_opensora.backend import device
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.data.cache import Cache, FillSummary, fill_cache
from mindone_opensora.data.dataset import Dataset, load_dataset
from mindone_opensora.families.opensora.codec import draw_latents
from mindone_opensora.media.write import write_numbered
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.topology import Group, join
from mindone_opensora.parallel.watchdog import failure_ends_the_job
from mindone_opensora.recipes import recipe_class
from mindone_opensora.training.cached import cache_encoder, open_cache

log = logging.getLogger(__name__)


def _fill(recipe: Any, dataset: Dataset, data: DataConfig, world: Group) -> FillSummary:
    store = Cache(str(data.cache_folder))
    text = None if data.text_embed_folder else cache_encoder(recipe.text, recipe.text.embed, store)

    def encode_video(pixels: np.ndarray) -> np.ndarray:
        recipe.text.release()  # captions come first, and T5 is the larger of the two
        return recipe.video.moments(pixels)

    video = None if data.vae_latent_folder else cache_encoder(recipe.video, encode_video, store)
    return fill_cache(dataset, data, store, text=text, video=video, rank=world.rank, ranks=world.size)


def fill_before_training(recipe: Any, dataset: Dataset, data: DataConfig, world: Group) -> None:
    """Leaves neither encoder on the card. A complete cache needs neither their weights nor a writable folder."""
    recipe.check_lists(dataset)
    with suppress(UserError):
        found = open_cache(data, dataset, recipe.text, recipe.video)
        if found.encoder_record("text") and found.encoder_record("latent"):
            return
    log.info("%s", _fill(recipe, dataset, data, world))
    recipe.text.release()
    recipe.video.release()


@failure_ends_the_job()
def cache(config: TrainConfig, decode: int = 0) -> FillSummary:
    """Fill this rank's share; then decode the first `decode` views."""
    data, recipe_type = config.data, recipe_class(config.family)
    device.start(config.runtime)
    world = join(config.parallel.model_copy(update={"sequence_parallel_shards": 1})).world
    store = Cache(str(data.cache_folder))
    dataset = load_dataset(data)
    recipe = recipe_type(config)
    with Exchange(world).fail_together():
        summary = _fill(recipe, dataset, data, world)
    for rank, share in enumerate(Exchange(world).texts(str(summary))):
        log.info("%s%s", f"Rank {rank}: " if world.size > 1 else "", share)
    if decode and world.rank == 0:
        folder = store.folder / "decoded"
        for number, view in enumerate(islice(store.entries(dataset, data), decode)):
            latents = recipe.video.space.normalise(draw_latents(view.moments[None], None))
            pixels = recipe.video.decode(latents[0], view.bucket[0])
            write_numbered(folder, number, pixels, view.fps, f"{view.name}, from frame {view.start}\n{view.caption}")
        log.info("Wrote the decoded views to %s", folder)
    return summary
