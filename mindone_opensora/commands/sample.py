"""`sample`: prompts to files."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mindone_opensora.backend import device
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.data.stored_prompts import prompt_stem
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.topology import join
from mindone_opensora.parallel.watchdog import failure_ends_the_job
from mindone_opensora.reports.gallery import write_gallery
from mindone_opensora.sampling.files import reserve_stem, write_latents, write_video
from mindone_opensora.sampling.generation import Denoised, Generation
from mindone_opensora.sampling.generator import Embeddings, open_generator
from mindone_opensora.sampling.requests import SampleRequest, given_prompts

log = logging.getLogger(__name__)


@failure_ends_the_job()
def sample(config: SampleConfig) -> list[Path]:
    """Return the files that this rank wrote, in the order of the prompts."""
    given_prompts(config.sampling)  # a mistake here should not wait for a download
    device.start(config.runtime)
    topology = join(config.parallel)
    generation = Generation(open_generator(config, topology.sequence), config)
    log.info("Making %d frame(s) of %dx%d", *generation.settings[:3])
    folder = Path(config.sampling.output_path)
    folder.mkdir(parents=True, exist_ok=True)

    requests = generation.requests[topology.replica :: topology.replicas]
    embeddings, batches, written = generation.embed(requests), generation.batches(requests), []
    with generation.progress(len(batches), topology.is_rank_zero):
        for batch in batches:
            if topology.sequence.rank == 0:
                written += _make(generation, batch, embeddings, folder)
            else:
                for _ in generation.videos(batch, embeddings):
                    pass
    total = Exchange(topology.world).numbers([len(written)]).sum()  # also keeps every rank until all are done
    log.info("Wrote %d sample(s) to %s", total, folder)
    if topology.is_rank_zero and (page := write_gallery(folder)):
        log.info("See them all in %s", page)
    return written


def _reserve(generation: Generation, request: SampleRequest, computed: int, folder: Path) -> Path:
    config, weights, vae = generation.config, generation.generator.weights, generation.model.vae
    per_prompt = {"sampling": {"captions", "prompt_path"}, "conditioning": {"reference_path", "mask_strategy"}}
    settings = {
        "prompt": request.prompt,
        "repeat": request.repeat,
        "reference_path": ";".join(map(str, request.references)),
        "mask_strategy": request.strategy,
        **generation.settings._asdict(),
        "solver": generation.settings.sampler,  # its other name in format 1
        "computed_steps": computed,
        "loops": config.conditioning.loop,
        "overlap": generation.overlap,
        "save_fps": config.video.save_fps or config.video.fps,
        "weights": weights.origin,
        "ema": weights.ema,
        "vae_checkpoint": vae.source,
        "vae_kind": vae.config_class.kind,
        "config": config.model_dump(mode="json", exclude=per_prompt),
        **device.label(),
    }
    return reserve_stem(folder, prompt_stem(request.number, request.prompt), settings)


def _make(generation: Generation, batch: Sequence[SampleRequest], embeddings: Embeddings, folder: Path) -> list[Path]:
    """Write one batch. Latents reach the disk before decoding starts, and stay there if it fails."""
    settings, fps = generation.config.sampling, generation.config.video.save_fps or generation.config.video.fps
    keeps_latents = settings.save_latent or not settings.use_vae_decode
    stems: list[Path] = []
    stored: list[Path] = []

    def store(loops: Sequence[Denoised]) -> None:
        if not stems:
            counts = zip(batch, loops[0].computed.tolist(), strict=True)
            stems.extend(_reserve(generation, request, computed, folder) for request, computed in counts)
        by_sample = np.stack([clips.latents for clips in loops], 1)
        stored[:] = [write_latents(stem, own, keeps_latents) for stem, own in zip(stems, by_sample, strict=True)]

    written: list[Path] = []
    try:
        for index, pixels in enumerate(generation.videos(batch, embeddings, store)):
            written.append(write_video(stems[index], pixels, settings.save_format, fps))
            if not keeps_latents:
                stored[index].unlink()
    except BaseException:
        if stored:
            log.warning("The latents are safe. `decode --latent_folder %s` makes videos of them.", stored[0].parent)
        raise
    return written or stored
