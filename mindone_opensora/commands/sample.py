"""`sample`: prompts to files."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from mindone_opensora.backend import device
from mindone_opensora.backend.interrupts import interruptible
from mindone_opensora.base.files import value_digest
from mindone_opensora.commands.diagnosis import kernel_trial
from mindone_opensora.config.sampling import PER_PROMPT, SampleConfig
from mindone_opensora.data.old_caches import prompt_stem
from mindone_opensora.diffusion import multistep
from mindone_opensora.modeling.request import REFERENCE_IMAGES, REFERENCES, SampleRequest
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.topology import Group, Topology, join
from mindone_opensora.parallel.watchdog import failure_ends_the_job
from mindone_opensora.reports.gallery import write_gallery
from mindone_opensora.sampling.files import latent_files, read_latents, reserve_stem, write_latents, write_video
from mindone_opensora.sampling.generation import Generation, join_clips, progress
from mindone_opensora.sampling.generator import Embeddings, open_generator
from mindone_opensora.sampling.job import Job, job_of
from mindone_opensora.sampling.requests import given_prompts
from mindone_opensora.sampling.unfinished import Left, Remains, job_digest, what_is_left
from mindone_opensora.weights.store import Weights

log = logging.getLogger(__name__)


@failure_ends_the_job()
def sample(config: SampleConfig) -> list[Path]:
    """Return the files that this rank wrote, in the order of the prompts."""
    given_prompts(config.sampling)  # a mistake here should not wait for a download
    device.start(config.runtime)
    verdict = kernel_trial.for_sampling(config)
    topology = join(config.parallel, config.parallel.split_guidance)
    kernel_trial.agree(verdict, topology.world)
    # Among ranks a signal ends the process at once, since one that waits in a collective could not act on it.
    with interruptible() if topology.world.size == 1 else nullcontext():
        return _sample(config, topology)


def _sample(config: SampleConfig, topology: Topology) -> list[Path]:
    generator = open_generator(config, topology)
    job = job_of(generator, config)
    for shape in dict.fromkeys(generation.settings.shape for generation in job.generations):
        log.info("Making %d frame(s) of %dx%d", *shape)
    folder = Path(config.sampling.output_path)
    folder.mkdir(parents=True, exist_ok=True)
    digest = job_digest(job, generator.experts)
    left, remains = what_is_left(job, folder, digest), Remains(folder)
    left = _agreed(left, job, topology.world)
    if done := len(job.requests) - len(left.requests):
        log.info("%d of %d samples are in %s already; making the rest.", done, len(job.requests), folder)

    own = left.requests[topology.replica :: topology.replicas]
    requests = [request for request in own if request.number not in left.latents]
    embeddings, batches = job.embed(requests), job.batches(requests)
    writer = _Writer(job, generator.weights, folder, digest, left.stems, remains, writes=topology.sample.rank == 0)
    try:
        for request in own:
            if request.number in left.latents:
                writer.finish(request, left.latents[request.number])
        with progress([job.generation_of(batch[0]) for batch in batches], topology.is_rank_zero):
            for batch in batches:
                writer.make(batch, embeddings)
    except KeyboardInterrupt:
        log.warning("%d sample(s) are finished. The same command makes the rest.", done + len(writer.written))
        if done or writer.written:
            write_gallery(folder)
        raise
    written = [writer.written[number] for number in sorted(writer.written)]
    total = Exchange(topology.world).numbers([len(written)]).sum()  # also keeps every rank until all are done
    if topology.sample.rank == 0:
        remains.remove_partial_files()
    log.info("Wrote %d sample(s) to %s", total, folder)
    if topology.is_rank_zero and (page := write_gallery(folder)):
        log.info("See them all in %s", page)
    return written


def _agreed(left: Left, job: Job, world: Group) -> Left:
    """No rank may write before all have looked. Ranks that see different folders start afresh."""
    seen = Exchange(world).texts(value_digest([[each.number for each in left.requests], sorted(left.latents)]))
    return left if len(set(seen)) == 1 else Left(job.requests, {}, {})


def _reserve(generation: Generation, weights: Weights, request: SampleRequest, folder: Path, job: str) -> Path:
    config, vae = generation.config, generation.model.vae
    per_prompt = {
        "sampling": {"captions", "prompt_path", "row_settings"},
        "conditioning": {*PER_PROMPT, REFERENCE_IMAGES},
    }
    settings = {
        "prompt": request.prompt,
        "repeat": request.repeat,
        "job": job,
        "number": request.number,
        **{key: ";".join(map(str, paths)) for key, paths in {REFERENCES: (), **request.files}.items()},
        "mask_strategy": request.strategy,
        **generation.settings._asdict(),
        "solver": multistep.NAME if config.sampling.fast else generation.settings.sampler,
        "schedule": generation.few_steps and generation.few_steps.name,
        "computed_steps": generation.settings.steps_taken,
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


class _Writer:
    """Every rank of a replica computes with it, and the first one `writes`."""

    def __init__(
        self,
        job: Job,
        weights: Weights,
        folder: Path,
        digest: str,
        stems: dict[int, Path],
        remains: Remains,
        writes: bool,
    ) -> None:
        self.weights, self.remains = weights, remains
        self.job, self.folder, self.digest, self.stems, self.writes = job, folder, digest, dict(stems), writes
        self.settings = job.config.sampling
        self.keeps_latents = self.settings.save_latent or not self.settings.use_vae_decode
        self.written: dict[int, Path] = {}

    def _write(self, request: SampleRequest, pixels: np.ndarray) -> None:
        if self.writes:
            stem, video = self.stems[request.number], self.job.generation_of(request).config.video
            fps = video.save_fps or video.fps
            self.written[request.number] = write_video(stem, pixels, self.settings.save_format, fps)
            latent_files(stem)[0].unlink(missing_ok=True)

    def finish(self, request: SampleRequest, latents: Path) -> None:
        generation = self.job.generation_of(request)
        clips = [generation.decode(np.array(clip)) for clip in read_latents(latents)]
        self._write(request, join_clips(clips, generation.overlap))

    def make(self, batch: Sequence[SampleRequest], embeddings: Embeddings) -> None:
        """Latents reach the disk before decoding starts, and stay there if it fails."""
        generation = self.job.generation_of(batch[0])
        stored: dict[int, Path] = {}

        def store(loops: Sequence[np.ndarray]) -> None:
            for request, own in zip(batch, np.stack(loops, 1), strict=True):
                if request.number not in self.stems:
                    self.remains.free_name(prompt_stem(request.number, request.prompt))
                    self.stems[request.number] = _reserve(generation, self.weights, request, self.folder, self.digest)
                stored[request.number] = write_latents(self.stems[request.number], own, self.keeps_latents)

        try:
            for index, pixels in enumerate(generation.videos(batch, embeddings, store if self.writes else None)):
                self._write(batch[index], pixels)
        except Exception:
            if stored:
                place = stored[batch[0].number].parent
                log.warning("The latents are safe. `decode --latent_folder %s` makes videos of them.", place)
            raise
        if not self.settings.use_vae_decode:
            self.written |= stored
