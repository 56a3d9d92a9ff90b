"""`cache`: stores what the frozen encoders give, and shows what the model will be fed."""

import logging
from itertools import islice
from pathlib import Path

import numpy as np

from mindone_opensora.backend import device
from mindone_opensora.base.errors import UserError
from mindone_opensora.commands.recipes import open_diffusion_recipe
from mindone_opensora.config.data import DATA_RULES
from mindone_opensora.config.diffusion import DiffusionConfig
from mindone_opensora.data.buckets import Buckets
from mindone_opensora.data.cache import Cache, FillSummary, fill_cache
from mindone_opensora.data.cache_store import predates_claims
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.losses import load_training_set, require_most_of_the_table, warn_of_caption_losses
from mindone_opensora.media.write import write_numbered
from mindone_opensora.modeling.autoencoder import draw_latents
from mindone_opensora.modeling.diffusion import DiffusionModel
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.topology import Group, join
from mindone_opensora.parallel.watchdog import failure_ends_the_job
from mindone_opensora.training.cached import cache_encoder, open_cache, text_needs

log = logging.getLogger(__name__)


def _fill(model: DiffusionModel, dataset: Dataset, config: DiffusionConfig, world: Group) -> FillSummary:
    data = config.data
    store = Cache(str(data.cache_folder), text_needs(config))
    text = None if data.text_embed_folder else cache_encoder(model.text, model.text.embed, store)

    def encode_video(pixels: np.ndarray) -> np.ndarray:
        model.text.release()  # captions come first, and T5 is the larger of the two
        return model.vae.moments(pixels)

    video = None
    if not data.vae_latent_folder:
        video = cache_encoder(model.vae, encode_video, store)._replace(conditions=model.vae.conditions)
    return fill_cache(dataset, data, store, text=text, video=video, rank=world.rank, ranks=world.size)


def fill_before_training(model: DiffusionModel, dataset: Dataset, config: DiffusionConfig, world: Group) -> None:
    """Fill it, and leave no encoder on the card. A complete cache needs neither weights nor a writable folder.

    A family that leaves the filling to `cache` still fills one of an earlier release, or for a run of one.
    """
    data = config.data
    if not data.cache_folder:
        return
    if not (config.fills_cache or data.data_rules < DATA_RULES or predates_claims(Path(data.cache_folder))):
        return
    try:
        found = open_cache(data, text_needs(config), dataset, model.text, model.vae)
        if not config.fills_cache or (found.encoder_record("text") and found.encoder_record("latent")):
            return
    except UserError as error:
        log.info("Filling the cache first. %s", error.message)
    log.info("%s", _fill(model, dataset, config, world))
    model.text.release()
    model.vae.release()


@failure_ends_the_job()
def cache(config: DiffusionConfig, decode: int = 0, prune: bool = False) -> FillSummary:
    """Fill this rank's share; then prune, and decode the first `decode` views."""
    data = config.data
    device.start(config.runtime)
    world = join(config.parallel.model_copy(update={"sequence_parallel_shards": 1})).world
    store = Cache(str(data.cache_folder), text_needs(config))
    dataset = load_training_set(config)
    require_most_of_the_table(dataset, Buckets(dataset.sizes, data))
    if world.rank == 0:
        warn_of_caption_losses(dataset, config)
    model = open_diffusion_recipe(config).model
    with Exchange(world).fail_together():
        summary = _fill(model, dataset, config, world)
    for rank, share in enumerate(Exchange(world).texts(str(summary))):
        log.info("%s%s", f"Rank {rank}: " if world.size > 1 else "", share)
    if prune and world.rank == 0:
        if any("exist" in reason for _, reason in dataset.rejected):
            raise UserError(
                "Some files of the table are missing, and pruning would delete their entries.",
                "Restore them, or remove their rows. Nothing was deleted.",
            )
        count, size = store.prune(dataset, data)
        log.info("Deleted %d entries (%.1f MB) that no table uses.", count, size / 1e6)
    if decode and world.rank == 0:
        folder = store.folder / "decoded"
        for number, view in enumerate(islice(store.entries(dataset, data), decode)):
            latents = model.vae.space.normalise(draw_latents(view.moments[None], None))
            pixels = model.vae.decode(latents[0], view.bucket[0])
            write_numbered(folder, number, pixels, view.fps, f"{view.name}, from frame {view.start}\n{view.caption}")
        log.info("Wrote the decoded views to %s", folder)
    return summary
