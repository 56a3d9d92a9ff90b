"""One call of a generator: prompts and references to pixels."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.waiting import ProgressBar
from mindone_opensora.conditioning.images import read_images
from mindone_opensora.conditioning.mask_strategy import apply_strategy, continue_strategy
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.media.video import probe_clip, read_clip
from mindone_opensora.modeling.diffusion import Prompts
from mindone_opensora.sampling.generator import Embeddings, Generator
from mindone_opensora.sampling.requests import SampleRequest, list_requests, warn_of_overruled_settings
from mindone_opensora.sampling.sampler import noise_source
from mindone_opensora.sampling.settings import require_room, settings_of

log = logging.getLogger(__name__)

Callback = Callable[[int, int, np.ndarray], object]  # a step's number from 1, the clip's steps, and the latents


class Denoised(NamedTuple):
    """One loop of a batch."""

    latents: np.ndarray
    computed: np.ndarray  # for each sample, in how many steps the blocks counted


def join_clips(clips: Sequence[np.ndarray], overlap: int) -> np.ndarray:
    return np.concatenate([clips[0], *(clip[overlap:] for clip in clips[1:])])


class Generation:
    """Its completed config and its requests are all checked before any card time is spent."""

    def __init__(
        self, generator: Generator, config: SampleConfig, latents: np.ndarray | None = None, keeps_videos: bool = False
    ) -> None:
        """`latents` [videos, C, T, h, w] replace the starting noise."""
        self.generator, self.model, self.config = generator, generator.model, generator.completed(config)
        sampling, self.conditioning = self.config.sampling, self.config.conditioning
        settings = settings_of(sampling, self.config.video, self.model)
        self.settings = settings._replace(stretches_images=bool(config.video.image_size))
        self.requests = list_requests(sampling, self.conditioning, self.model.lenient_json)
        if not sampling.text_embed_folder:
            for prompt in dict.fromkeys(request.prompt for request in self.requests):
                self.model.text.require_readable(prompt, "The prompt")
        warn_of_overruled_settings(self.config)
        require_room(self.model, self.settings, self.config, len(self.requests), len(self.requests) * keeps_videos)
        self.negative = sampling.negative_prompt or (None if self.model.has_null_caption else "")
        if not self.settings.is_guided and self.config.parallel.split_guidance:
            raise UserError("split_guidance is set, and a guidance_scale of 1 has no second half.", "Unset it.")
        if not self.settings.is_guided and config.sampling.negative_prompt:
            log.warning("negative_prompt has no effect with a guidance_scale of 1.")
        self.overlap, self._continued_from = self._overlap() if self.conditioning.loop > 1 else (0, 0)  # in frames
        self._places_references = "mask_strategy" in self.model.sampling_options
        self._references: dict[Path, np.ndarray] = {}
        self._after_step: Callback | None = None
        for references, strategy in dict.fromkeys((each.references, each.strategy) for each in self.requests):
            self._check_references(references, strategy)
        if len(generator.experts) == 1 and (self.settings.boundary or self.settings.guidance_2 is not None):
            raise UserError(
                "boundary_ratio and guidance_scale_2 need two experts, and there is one.",
                "Unset them, or set ckpt_path_2.",
            )
        if len(generator.experts) == 2 and not self.settings.boundary:
            raise UserError("There are two experts, and no boundary between them.", "Set boundary_ratio.")
        self._noise = None if latents is None else self._checked_noise(np.asarray(latents))

    def _checked_noise(self, latents: np.ndarray) -> np.ndarray:
        shape = (len(self.requests), *self.model.latent_shape(self.settings))
        if latents.shape != shape or latents.dtype.kind != "f" or not np.isfinite(latents).all():
            raise UserError(
                f"latents is {latents.dtype} of shape {latents.shape}.",
                f"Give finite floats of shape {shape}: videos, channels, frames, height and width.",
            )
        return latents.astype(np.float32)

    def _overlap(self) -> tuple[int, int]:
        shared, align, frames = self.conditioning.condition_frame_length, self.conditioning.align, self.settings.frames
        if shared >= (length := self.model.vae.space.latent_frames(frames)):
            raise UserError(
                f"Clips of {frames} frame(s) have {length} latent frame(s), and condition_frame_length is {shared}.",
                "Lower it or raise num_frames, so that each loop adds something.",
            )
        if align and shared % align:
            raise UserError(f"condition_frame_length {shared} is no multiple of align {align}.", "Change one of them.")
        return self.model.vae.overlap(shared, frames)

    def _check_references(self, paths: Sequence[Path], strategy: str) -> None:
        """Find a bad file or strategy, from the lengths alone."""
        model, frames = self.model, self.settings.frames
        fits = len(paths) <= 1 if model.may_take_image else len(paths) == model.takes_image
        if not self._places_references and not (fits and strategy in ("", "0")):
            wanted = "one image in reference_path" if model.takes_image else "no reference_path"
            wanted = "at most one image in reference_path" if model.may_take_image else wanted
            raise UserError(f"This {model.name} model takes {wanted}, and no mask_strategy.", "Change the options.")

        def blank(length: int) -> np.ndarray:
            return np.zeros((1, model.vae.space.latent_frames(length)))

        references = [blank(probe_clip(path).num_frames) for path in paths]
        for loop in range(self.conditioning.loop):
            self._start(blank(frames), references, strategy, loop)
            references.append(blank(frames - self._continued_from))

    def _start(
        self, noise: np.ndarray, references: Sequence[np.ndarray], strategy: str, loop: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a clip's first latents and edit ratios. From loop 1 on, the last reference is the clip before."""
        settings = self.conditioning
        if not self._places_references:
            return noise, np.ones(noise.shape[1])
        if loop and self.overlap:
            shared = (settings.condition_frame_length, settings.condition_frame_edit)
            strategy = continue_strategy(strategy, loop, len(references) - 1, *shared)
        return apply_strategy(noise, references, strategy, loop, settings.align, self.model.repeats_one_frame)

    def _first_latents(
        self, noise: np.ndarray, references: Sequence[np.ndarray], request: SampleRequest, loop: int
    ) -> tuple[np.ndarray, np.ndarray]:
        if request.references and not self._places_references:
            return self.model.first_latents(self.settings, noise, request.references[0])
        return self._start(noise, references, request.strategy, loop)

    def embed(self, requests: Sequence[SampleRequest], keep_encoder: bool = False) -> Embeddings:
        """Embed every text now, so that T5 is gone before denoising starts."""
        texts = [text for request in requests for text in request.texts]
        if texts and self.negative is not None:
            texts.append(self.negative)
        return self.generator.embed(texts, keep_encoder)

    def batches(self, requests: Sequence[SampleRequest]) -> list[Sequence[SampleRequest]]:
        size = self.config.sampling.batch_size
        return [requests[start : start + size] for start in range(0, len(requests), size)]

    @contextmanager
    def progress(self, batches: int, shown: bool, callback: Callback | None = None) -> Iterator[None]:
        steps = batches * self.conditioning.loop * self.settings.steps_taken
        with ProgressBar(total=steps, unit="step", disable=not shown, mininterval=1) as bar:

            def after_step(number: int, count: int, latents: np.ndarray) -> None:
                bar.update()
                if callback:
                    callback(number, count, latents.copy())

            self._after_step = after_step
            yield

    def _encoded_references(self, batch: Sequence[SampleRequest]) -> list[list[np.ndarray]]:
        """Those of the batch before are kept, since one reference often serves many prompts."""
        if not self._places_references:
            return [[] for _ in batch]
        known, self._references = self._references, {}
        for path in dict.fromkeys(path for request in batch for path in request.references):
            if path not in known:
                known[path] = self.model.vae.encode(read_clip(path, self.settings[1:3]), self.generator.exchange)
            self._references[path] = known[path]
        return [[self._references[path] for path in request.references] for request in batch]

    def _start_images(self, files: Sequence[Path]) -> np.ndarray:
        return read_images(files, self.settings[1:3], "stretch" if self.settings.stretches_images else "area_crop")

    def decode(self, latent: np.ndarray) -> np.ndarray:
        """Return one clip, as uint8 [T, H, W, 3]."""
        self.generator.make_room_to_decode()
        return self.model.vae.decode(
            latent, self.settings.frames, self.generator.exchange, self.config.vae.vae_tile_size
        )

    def _denoise(
        self, batch: Sequence[SampleRequest], embeddings: Embeddings, references: list[list[np.ndarray]], loop: int
    ) -> Denoised:
        settings = self.settings
        sampler = self.generator.sampler(BatchShape(len(batch), *settings[:3]))
        sources = [noise_source(self.config.sampling.seed, request.prompt, request.repeat, loop) for request in batch]
        if self._noise is None or loop:
            noise = sampler.first_latents(settings, sources)
        else:
            noise = self._noise[[request.number for request in batch]]
        starts = [self._first_latents(*each, loop) for each in zip(noise, references, batch, strict=True)]
        start = np.stack([latents for latents, _ in starts]), np.stack([ratios for _, ratios in starts])
        files = [request.references[0] for request in batch] if self.model.takes_image else []
        images = self._start_images(files) if files else None
        negative = None if self.negative is None else embeddings[self.negative]
        texts = [embeddings[request.texts[loop]] for request in batch]
        prompts = Prompts(texts, sources, negative, images, start_files=files)
        predict = sampler.guided(settings, prompts, self.generator.pair)

        def by_the_expert(latents: np.ndarray, times: np.ndarray, noisy: np.ndarray) -> np.ndarray:
            self.generator.use(settings.expert_at(float(times[0])))
            return predict(latents, times, noisy)

        latents = sampler.denoise(settings, by_the_expert, sources, start, self._after_step)
        if not np.isfinite(latents).all():
            raise UserError("Denoising gave values that are not finite.", "Check the weights, or use bf16 or fp32.")
        return Denoised(latents, np.full(len(batch), settings.steps_taken))

    def videos(
        self,
        batch: Sequence[SampleRequest],
        embeddings: Embeddings,
        before_decoding: Callable[[Sequence[Denoised]], object] | None = None,
    ) -> Iterator[np.ndarray]:
        """Yield each request's whole video, if use_vae_decode is on. `before_decoding` gets the loops so far."""
        references = self._encoded_references(batch)
        loops: list[Denoised] = []
        pixels: list[list[np.ndarray]] = [[] for _ in batch]
        for loop in range(self.conditioning.loop):
            if loop:
                for clips, own, latent in zip(pixels, references, loops[-1].latents, strict=True):
                    clips.append(self.decode(latent))
                    own.append(self.model.vae.encode(clips[-1][self._continued_from :], self.generator.exchange))
            loops.append(self._denoise(batch, embeddings, references, loop))
            if before_decoding:
                before_decoding(loops)
        if self.config.sampling.use_vae_decode:
            for latent in loops[-1].latents:
                yield join_clips([*pixels.pop(0), self.decode(latent)], self.overlap)
