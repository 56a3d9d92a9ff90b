"""One call of a generator: requests to pixels."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.waiting import ProgressBar
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.diffusion.solvers import Problem
from mindone_opensora.modeling.diffusion import Prompts
from mindone_opensora.modeling.request import SampleBatch, SampleRequest
from mindone_opensora.sampling.few_steps import choose_steps
from mindone_opensora.sampling.generator import Embeddings, Generator
from mindone_opensora.sampling.requests import check_requests, list_requests
from mindone_opensora.sampling.sampler import LatentSampler, latent_shape, noise_source
from mindone_opensora.sampling.settings import negative_prompt_of, require_room, settings_of

log = logging.getLogger(__name__)

Callback = Callable[[int, int, np.ndarray], object]  # a step's number from 1, the clip's steps, and the latents
Clips = Sequence[Sequence[np.ndarray]]  # for each loop, each video's pixels


def join_clips(clips: Sequence[np.ndarray], overlap: int) -> np.ndarray:
    return np.concatenate([clips[0], *(clip[overlap:] for clip in clips[1:])])


class Generation:
    """Its completed config and its requests are all checked before any card time is spent."""

    def __init__(
        self,
        generator: Generator,
        config: SampleConfig,
        requests: Sequence[SampleRequest] | None = None,
        latents: np.ndarray | None = None,
        keeps_videos: bool = False,
    ) -> None:
        """By default the requests are the config's prompts. `latents` [videos, C, T, h, w] are the starting noise."""
        self.generator, self.model, self.config = generator, generator.model, generator.defaults.under(config)
        sampling, options = self.config.sampling, self.config.conditioning
        settings = settings_of(self.config, self.model)
        self.settings = settings._replace(stretches_images=bool(config.video.image_size))
        self.few_steps = choose_steps(config.sampling, generator.defaults.few_steps)
        if self.few_steps:
            self.few_steps.announce(sampling)
        if config.sampling.flow_shift and isinstance(config.sampling.sigmas, list):
            log.warning("flow_shift has no effect, as sigmas are shifted already.")
        self.requests = requests or list_requests(sampling, options, self.model)
        videos = len(self.requests)
        require_room(self.model, self.settings, self.config, videos, kept=videos if keeps_videos else 0)
        self.negative = negative_prompt_of(sampling, self.model)
        self._check_guidance(has_own_negative=bool(config.sampling.negative_prompt))
        self.overlap = max((each.overlap(self.settings, options) for each in self.model.conditions), default=0)
        check_requests(self.requests, self.settings, options, self.model)
        self._noise = None if latents is None else self._checked_noise(np.asarray(latents))
        self.after_step: Callback | None = None

    def _check_guidance(self, has_own_negative: bool) -> None:
        settings, experts = self.settings, self.generator.defaults.source.experts
        if not settings.is_guided and self.config.parallel.split_guidance:
            raise UserError("split_guidance is set, and a guidance_scale of 1 has no second half.", "Unset it.")
        if not settings.is_guided and has_own_negative:
            log.warning("negative_prompt has no effect with a guidance_scale of 1.")
        if experts == 1 and (settings.boundary or settings.guidance_2 is not None):
            raise UserError(
                "boundary_ratio and guidance_scale_2 need two experts, and there is one.",
                "Unset them, or set ckpt_path_2.",
            )
        if experts == 2 and not settings.boundary:
            raise UserError("There are two experts, and no boundary between them.", "Set boundary_ratio.")

    def _checked_noise(self, latents: np.ndarray) -> np.ndarray:
        shapes = {latent_shape(self.model, self.settings, request) for request in self.requests}
        if len(shapes) > 1:
            raise UserError("latents has one shape, and the prompts need several.", "Make a call for each prompt.")
        shape = (len(self.requests), *shapes.pop())
        if latents.shape != shape or latents.dtype.kind != "f" or not np.isfinite(latents).all():
            raise UserError(
                f"latents is {latents.dtype} of shape {latents.shape}.",
                f"Give finite floats of shape {shape}: videos, channels, frames, height and width.",
            )
        return latents.astype(np.float32)

    def texts(self, requests: Sequence[SampleRequest]) -> list[str | Path]:
        """Return all that must be embedded for these requests. That comes first, so that T5 is gone by then."""
        texts = [text for request in requests for text in request.texts]
        return [*texts, self.negative] if texts and self.negative is not None else texts

    def embed(self, requests: Sequence[SampleRequest], keep_encoder: bool = False) -> Embeddings:
        return self.generator.embed(self.texts(requests), keep_encoder)

    def batches(self, requests: Sequence[SampleRequest]) -> list[Sequence[SampleRequest]]:
        size, alike = self.config.sampling.batch_size, defaultdict(list)
        for request in requests:
            alike[latent_shape(self.model, self.settings, request)].append(request)
        return [group[start : start + size] for group in alike.values() for start in range(0, len(group), size)]

    def sampler(self, videos: int) -> LatentSampler:
        return self.generator.sampler(BatchShape(videos, *self.settings.shape))

    def problem(self, requests: Sequence[SampleRequest], embeddings: Embeddings, earlier: Clips = ()) -> Problem:
        """Set up the loop that follows the earlier ones."""
        settings, generator, loop = self.settings, self.generator, len(earlier)
        sources = [noise_source(self.config.sampling.seed, each.prompt, each.repeat, loop) for each in requests]
        batch = SampleBatch(settings, requests, sources, self.config.conditioning, earlier, generator.exchange)
        negative = None if self.negative is None else embeddings[self.negative]
        prompts = Prompts([embeddings[each.texts[loop]] for each in requests], negative)
        noise = None if self._noise is None or loop else self._noise[[each.number for each in requests]]
        if earlier or any(each.files for each in requests):
            generator.make_room(self.model.vae.working_bytes(BatchShape(1, *settings.shape), 1))
        problem = self.sampler(len(requests)).problem(batch, prompts, noise, generator.pair)

        def by_the_expert(latents: np.ndarray, times: np.ndarray, noisy: np.ndarray) -> np.ndarray:
            generator.use(settings.expert_at(float(times[0])))
            return problem.predict(latents, times, noisy)

        return problem._replace(predict=by_the_expert)

    def denoise(self, requests: Sequence[SampleRequest], embeddings: Embeddings, earlier: Clips = ()) -> np.ndarray:
        settings, problem = self.settings, self.problem(requests, embeddings, earlier)
        frames = self.model.vae.space.latent_frames(settings.frames)
        for number, step in enumerate(self.sampler(len(requests)).steps(problem, settings), 1):
            latents = step.latents[:, :, -frames:]
            if self.after_step:
                self.after_step(number, settings.steps_taken, latents)
        return latents

    def decode(self, latent: np.ndarray) -> np.ndarray:
        """Return one clip, as uint8 [T, H, W, 3]."""
        tile_size, ranks = self.config.vae.vae_tile_size, self.generator.exchange.group.size
        self.generator.make_room(self.model.vae.decoding_bytes(*self.settings.size, ranks, tile_size))
        return self.model.vae.decode(latent, self.settings.frames, self.generator.exchange, tile_size)

    def videos(
        self,
        batch: Sequence[SampleRequest],
        embeddings: Embeddings,
        before_decoding: Callable[[Sequence[np.ndarray]], object] | None = None,
    ) -> Iterator[np.ndarray]:
        """Yield each request's whole video, if use_vae_decode is on. `before_decoding` gets each loop's latents."""
        loops: list[np.ndarray] = []
        earlier: list[list[np.ndarray]] = []
        for _ in range(self.config.conditioning.loop):
            if loops:
                earlier.append([self.decode(latent) for latent in loops[-1]])
            loops.append(self.denoise(batch, embeddings, earlier))
            if not np.isfinite(loops[-1]).all():
                raise UserError("Denoising gave values that are not finite.", "Check the weights, or use bf16 or fp32.")
            if before_decoding:
                before_decoding(loops)
        if self.config.sampling.use_vae_decode:
            for latent in loops[-1]:
                yield join_clips([*(clips.pop(0) for clips in earlier), self.decode(latent)], self.overlap)


@contextmanager
def progress(of_batches: Sequence[Generation], shown: bool, callback: Callback | None = None) -> Iterator[None]:
    """Show one bar for the batches of these generations."""
    steps = sum(each.config.conditioning.loop * each.settings.steps_taken for each in of_batches)
    with ProgressBar(total=steps, unit="step", disable=not shown, mininterval=1) as bar:

        def after_step(number: int, count: int, latents: np.ndarray) -> None:
            bar.update()
            if callback:
                callback(number, count, latents.copy())

        for generation in of_batches:
            generation.after_step = after_step
        yield
