"""Open-Sora 1.1 and 1.2: prompts and references to pixels."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from mindone_opensora.backend import kernels
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.load import Layer
from mindone_opensora.config.sampling import CalibrateConfig, SampleConfig
from mindone_opensora.data.stored_prompts import read_stored_prompt
from mindone_opensora.families.opensora.loss import Predict
from mindone_opensora.media.video import probe_clip, read_clip
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.encoders import TextEncoder, VideoEncoder
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.topology import ALONE, Group
from mindone_opensora.recipes.generation import (
    Clips,
    Embeddings,
    Generation,
    Networks,
    check_encoder,
    finite,
    join_clips,
    refuse_options,
)
from mindone_opensora.sampling.calibration import Record, Recording
from mindone_opensora.sampling.guidance import Guided
from mindone_opensora.sampling.mask_strategy import apply_strategy, continue_strategy
from mindone_opensora.sampling.requests import SampleRequest, list_requests
from mindone_opensora.sampling.reuse import Reusing
from mindone_opensora.sampling.sampler import LatentSampler, noise_source, token_bounds
from mindone_opensora.sampling.settings import VERSIONS, request_of, reuse_plan, with_defaults
from mindone_opensora.training.recipe import BatchShape
from mindone_opensora.weights import run
from mindone_opensora.weights.released import STDIT2, STDIT3
from mindone_opensora.weights.store import Weights


class STDiTNetworks(Networks):
    video: VideoEncoder

    def __init__(self, config: SampleConfig, weights: Weights, sequence: Group = ALONE) -> None:
        self.weights, self.group = weights, Exchange(sequence)
        self.model = loading.architecture_of(self.weights, STDIT3, STDIT2)
        self.version = VERSIONS[type(self.model)]
        self.remembered = Layer(self.weights.origin, run.sampling_defaults(self.weights))
        config = with_defaults(config, self.version, self.remembered)
        self.runtime = config.runtime
        self.text = TextEncoder(config.text, self.model.model_max_length)
        self.video = VideoEncoder(config.vae, self.runtime.enable_flash_attention, self.version.vae_kind)
        check_encoder(self.video, "vae_checkpoint", self.video.space.channels, self.model.in_channels)
        self._sampler: LatentSampler | None = None
        self._bounds = kernels.Bounds()

    def generation(self, config: SampleConfig) -> "STDiTGeneration":
        return STDiTGeneration(self, config)

    def calibration(self, config: CalibrateConfig) -> "STDiTCalibration":
        return STDiTCalibration(self, config)

    def sampler(self, shape: BatchShape) -> LatentSampler:
        """A graph with dynamic shapes holds for batches up to a size, so a larger one gets a new network."""
        runtime, sequence = self.runtime, self.group.group
        needed = token_bounds([shape._replace(samples=2 * shape.samples)], self.model, self.video.space, sequence.size)
        bounds = kernels.Bounds(*map(max, needed, self._bounds))
        kernel_set = kernels.select("denoiser", runtime.dtype, runtime.enable_flash_attention).within(bounds)
        if self._sampler is None or (bounds != self._bounds and runtime.dynamic_shapes and kernel_set.fused_attention):
            self._sampler, self._bounds = None, bounds  # frees the old one first
            denoiser = loading.load_into(loading.build_network(self.model, kernel_set, sequence), self.weights)
            self._sampler = LatentSampler(denoiser, self.video.space, bool(runtime.dynamic_shapes))
        return self._sampler

    def embed(self, shots: Sequence[SampleRequest], keep_encoder: bool = False) -> Embeddings:
        texts = dict.fromkeys(text for shot in shots for text in shot.texts)
        if any(isinstance(text, str) for text in texts):
            width = self.text.architecture.d_model
            check_encoder(self.text, "t5_model_name_or_path", width, self.model.caption_channels)
        embeddings = {x: self._stored(x) if isinstance(x, Path) else self.text.embed([x])[0] for x in texts}
        if not keep_encoder:
            self.text.release()
        return embeddings

    def _stored(self, path: Path) -> np.ndarray:
        rows, model = read_stored_prompt(path)[1], self.model
        if rows.shape[1] != model.caption_channels or len(rows) > model.model_max_length:
            raise UserError(
                f"{path} is {len(rows)} tokens of width {rows.shape[1]}; the model takes at most "
                f"{model.model_max_length} of width {model.caption_channels}.",
                "Embed the prompts again, with the model's T5 and model_max_length.",
            )
        return rows


class STDiTGeneration(Generation):
    networks: STDiTNetworks

    def __init__(self, networks: STDiTNetworks, config: SampleConfig) -> None:
        self.networks, self.space = networks, networks.video.space
        self.config = with_defaults(config, networks.version, networks.remembered)
        refuse_options(
            self.config, networks.version.name, "model_path", "negative_prompt", "dynamic_guidance", "enable_tiling"
        )
        self.conditioning = self.config.conditioning
        self.request = request_of(self.config, networks.version, networks.model)
        self.plan = reuse_plan(self.config, networks.model)
        self.shots = list_requests(self.config, networks.version.lenient_json)
        networks.video.check_size(self.request.height, self.request.width)
        self.overlap = self._overlap() if self.conditioning.loop > 1 else 0  # in frames
        self._references: dict[Path, np.ndarray] = {}
        for references, strategy in dict.fromkeys((shot.references, shot.strategy) for shot in self.shots):
            self._rehearse(references, strategy)

    def _overlap(self) -> int:
        shared, align, frames = self.conditioning.condition_frame_length, self.conditioning.align, self.request.frames
        if shared >= (length := self.space.latent_frames(frames)):
            raise UserError(
                f"Clips of {frames} frame(s) have {length} latent frame(s), and condition_frame_length is {shared}.",
                "Lower it or raise num_frames, so that each loop adds something.",
            )
        if align and shared % align:
            raise UserError(f"condition_frame_length {shared} is no multiple of align {align}.", "Change one of them.")
        return self.space.frames_of_first(shared, frames)

    def _continued_from(self) -> int:
        """The frame of a clip from which it is encoded again, such that the overlap begins a chunk as it will next."""
        return (self.request.frames - self.overlap) % self.space.chunks(self.request.frames)[0]

    def _start(
        self, noise: np.ndarray, references: Sequence[np.ndarray], strategy: str, loop: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """From loop 1 on, the last reference is the clip before."""
        settings = self.conditioning
        if loop and self.overlap:
            shared = (settings.condition_frame_length, settings.condition_frame_edit)
            strategy = continue_strategy(strategy, loop, len(references) - 1, *shared)
        return apply_strategy(
            noise, references, strategy, loop, settings.align, self.networks.version.repeats_one_frame
        )

    def _rehearse(self, paths: Sequence[Path], strategy: str) -> None:
        """Finds a bad file or strategy, from the lengths alone."""

        def stand_in(frames: int) -> np.ndarray:
            return np.zeros((1, self.space.latent_frames(frames)))

        references = [stand_in(probe_clip(path).num_frames) for path in paths]
        for loop in range(self.conditioning.loop):
            self._start(stand_in(self.request.frames), references, strategy, loop)
            references.append(stand_in(self.request.frames - self._continued_from()))

    def _encoded_references(self, batch: Sequence[SampleRequest]) -> list[list[np.ndarray]]:
        """Those of the batch before are kept, since one reference often serves many prompts."""
        known, self._references = self._references, {}
        for path in dict.fromkeys(path for shot in batch for path in shot.references):
            if path not in known:
                known[path] = self.networks.video.encode(read_clip(path, self.request[1:3]), self.networks.group)
            self._references[path] = known[path]
        return [[self._references[path] for path in shot.references] for shot in batch]

    def predictor(self, guided: Guided) -> Predict:
        if self.plan is None:
            return guided
        return Reusing(guided, self.plan, self.request.steps, self.networks.group.as_on_first_rank)

    def decode(self, latent: np.ndarray) -> np.ndarray:
        """One clip, as uint8 [T, H, W, 3]."""
        networks = self.networks
        return networks.video.decode(latent, self.request.frames, networks.group, self.config.vae.vae_tile_size)

    def _denoise(
        self, batch: Sequence[SampleRequest], embeddings: Embeddings, references: list[list[np.ndarray]], loop: int
    ) -> Clips:
        request = self.request
        sampler = self.networks.sampler(BatchShape(len(batch), *request[:3]))
        sources = [noise_source(self.config.sampling.seed, shot.prompt, shot.repeat, loop) for shot in batch]
        noises = zip(sampler.noise(request, sources), references, batch, strict=True)
        starts, ratios = zip(*(self._start(z, own, shot.strategy, loop) for z, own, shot in noises), strict=True)
        predict = self.predictor(sampler.guided(request, [embeddings[shot.texts[loop]] for shot in batch]))
        for step in sampler.steps(request, predict, sources, (np.stack(starts), np.stack(ratios))):
            latents = step.latents
            self._after_step()
        computed = predict.computed if isinstance(predict, Reusing) else np.ones((request.steps, len(batch)), bool)
        return Clips(finite(latents), np.sum(computed, 0))

    def videos(
        self,
        batch: Sequence[SampleRequest],
        embeddings: Embeddings,
        before_decoding: Callable[[Sequence[Clips]], object] = lambda loops: None,
    ) -> Iterator[np.ndarray]:
        references = self._encoded_references(batch)
        loops: list[Clips] = []
        pixels: list[list[np.ndarray]] = [[] for _ in batch]
        for loop in range(self.conditioning.loop):
            for index, latent in enumerate(loops[-1].latents if loop else ()):
                pixels[index].append(self.decode(latent))
                tail = pixels[index][-1][self._continued_from() :]
                references[index].append(self.networks.video.encode(tail, self.networks.group))
            loops.append(self._denoise(batch, embeddings, references, loop))
            before_decoding(loops)
        for latent in loops[-1].latents if self.config.sampling.use_vae_decode else ():
            yield join_clips([*pixels.pop(0), self.decode(latent)], self.overlap)


class STDiTCalibration(STDiTGeneration):
    def __init__(self, networks: STDiTNetworks, config: CalibrateConfig) -> None:
        undecoded = config.sampling.model_copy(update={"use_vae_decode": False})
        super().__init__(networks, config.model_copy(update={"sampling": undecoded}))
        self.records: list[Record] = []
        self.count = int(self.request.steps / config.calibration.speedup)
        if self.count < 2:
            raise UserError(
                f"A speedup of {config.calibration.speedup:g} leaves {self.count} of {self.request.steps} steps.",
                "Lower it, or raise sampling_steps.",
            )

    def predictor(self, guided: Guided) -> Predict:
        recording = Recording(guided, self.request.step_weights(), 2 * math.ceil(self.request.steps / self.count))
        self.records.append(recording.record)
        return recording
