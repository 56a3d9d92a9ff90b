"""`cache`: stores what the frozen encoders give, and shows what the model will be fed."""

import logging
from itertools import islice

import numpy as np

from mindone_opensora.backend import device
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.diffusion import DiffusionConfig
from mindone_opensora.config.schema import ParallelConfig
from mindone_opensora.data.cache import lacks_files
from mindone_opensora.data.cache.filling import FillSummary
from mindone_opensora.data.cache.tables import cache_of
from mindone_opensora.data.items import Items
from mindone_opensora.data.losses import load_training_set, require_most_of_each_table, warn_of_caption_losses
from mindone_opensora.media.write import write_numbered
from mindone_opensora.modeling.autoencoder import draw_latents
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.topology import join
from mindone_opensora.parallel.watchdog import failure_ends_the_job
from mindone_opensora.training.cached import fill, survey_together
from mindone_opensora.training.objectives.denoising import Denoising

log = logging.getLogger(__name__)


@failure_ends_the_job()
def cache(config: DiffusionConfig, decode: int = 0, prune: bool = False) -> FillSummary:
    """Fill this rank's share; then prune, and decode the first `decode` views."""
    data = config.data
    if data.use_recorded_table:
        raise UserError("`cache` reads the table and its footage.", "Pass --use_recorded_table False.")
    device.start(config.runtime)
    world = join(ParallelConfig(use_parallel=config.parallel.use_parallel)).world
    store = cache_of(config)
    dataset = load_training_set(config)
    require_most_of_each_table(Items(dataset, data))
    if world.rank == 0:
        warn_of_caption_losses(dataset, config)
    objective = Denoising(config)
    model, dataset = objective.model, objective.with_companions(dataset, data)
    exchange = Exchange(world)
    survey = survey_together(dataset, config, exchange)
    with exchange.fail_together():
        summary = fill(model, dataset, config, world, survey=survey)
    for rank, share in enumerate(exchange.texts(str(summary))):
        log.info("%s%s", f"Rank {rank}: " if world.size > 1 else "", share)
    if prune and world.rank == 0:
        if lacks_files(dataset):
            raise UserError(
                "Some files of the table are missing, and pruning would delete their entries.",
                "Restore them, or remove their rows. Nothing was deleted.",
            )
        count, size = store.prune(dataset, data)
        log.info("Deleted %d entries (%.1f MB) that no table uses.", count, size / 1e6)
    if decode and world.rank == 0:
        folder = store.files.on_disk / "decoded"
        for number, view in enumerate(islice(store.entries(dataset, data), decode)):
            latents = model.vae.space.normalise(draw_latents(view.moments[None], None))
            frames = view.bucket[0]
            beside = [clip for each in model.conditions for clip in each.pictures(view.conditions, frames, number)]
            pixels = np.concatenate([model.vae.decode(latents[0], frames), *beside], 2)
            write_numbered(folder, number, pixels, view.fps, f"{view.name}, from frame {view.start}\n{view.caption}")
        log.info("Wrote the decoded views to %s", folder)
    return summary
