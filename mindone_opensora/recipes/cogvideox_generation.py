"""CogVideoX: prompts, and an image for the models that take one, to pixels."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from mindone_opensora.backend import kernels
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.load import Layer, resolve
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.data import aspect
from mindone_opensora.data.start_images import read_images
from mindone_opensora.families.cogvideox.diffusion import Schedule, padded_frames
from mindone_opensora.families.cogvideox.encoders import ClipEncoder, PromptEncoder, Request, VideoSampler, schedule_of
from mindone_opensora.families.cogvideox.formats import TRANSFORMER
from mindone_opensora.families.cogvideox.options import PipelineConfig, check_resolution
from mindone_opensora.media.video import probe_clip
from mindone_opensora.modeling import loading
from mindone_opensora.parallel.topology import Group
from mindone_opensora.recipes.generation import (
    Clips,
    Embeddings,
    Generation,
    Networks,
    check_encoder,
    finite,
    refuse_options,
)
from mindone_opensora.sampling.requests import SampleRequest, list_requests
from mindone_opensora.sampling.sampler import noise_source
from mindone_opensora.weights.run import sampling_defaults
from mindone_opensora.weights.store import Weights

_OF_OPEN_SORA = (
    *("text_embed_folder", "guidance_channels", "use_timestep_transform", "aes", "flow", "camera_motion"),
    *("resolution", "aspect_ratio", "loop", "mask_strategy", "align", "condition_frame_length", "condition_frame_edit"),
    *("teacache_threshold", "teacache_polynomial", "computed_steps", "vae_tile_size", "vae_micro_batch_size"),
    *("clean_captions", "batch_size", "dynamic_shapes"),
)


class CogVideoXNetworks(Networks):
    video: ClipEncoder

    def __init__(self, config: SampleConfig, weights: Weights, sequence: Group, pipeline: str | None) -> None:
        self.weights, self.runtime, self._sequence = weights, config.runtime, sequence
        self.model = model = loading.architecture_of(weights, TRANSFORMER)
        remembered = sampling_defaults(weights)
        schedule = remembered.pop("schedule", None)
        frames, fps = (81, 16) if model.patch_size_t else (model.sample_frames, 8)
        size = (768, 1360) if model.patch_size_t else (8 * model.sample_height, 8 * model.sample_width)
        usual = {"sampler": "dpm", "sampling_steps": 50, "guidance_scale": 6, "t5_dtype": "auto"}
        usual |= {"num_frames": frames, "image_size": size, "fps": fps}
        named = {"model_path": pipeline} if pipeline else {}
        self._defaults = [Layer("CogVideoX", usual), Layer(weights.origin, remembered), Layer("ckpt_path", named)]
        config = self.completed(config)
        chosen = config.vae.model_dump(exclude_unset=True) | config.text.model_dump(exclude_unset=True)
        parts = {name: value for name, value in chosen.items() if name in PipelineConfig.model_fields}
        sources = PipelineConfig(model_path=config.sampling.model_path, **parts)
        self.text, self.video = PromptEncoder(sources, model.max_text_seq_length), ClipEncoder(sources)
        self.schedule = (
            loading.parse_architecture(Schedule, schedule, weights.origin) if schedule else schedule_of(sources)
        )
        check_encoder(self.video, "vae_checkpoint", self.video.space.channels, model.out_channels)

    def completed(self, config: SampleConfig) -> SampleConfig:
        return resolve(SampleConfig, [*self._defaults, Layer("The settings", config.model_dump(exclude_unset=True))])

    def generation(self, config: SampleConfig) -> "CogVideoXGeneration":
        return CogVideoXGeneration(self, self.completed(config))

    def embed(self, shots: Sequence[SampleRequest], keep_encoder: bool = False) -> Embeddings:
        check_encoder(self.text, "t5_model_name_or_path", self.text.architecture.d_model, self.model.text_embed_dim)
        texts = dict.fromkeys(text for shot in shots for text in shot.texts)
        embeddings = {text: self.text.embed([str(text)])[0] for text in texts}
        if not keep_encoder:
            self.text.release()
        return embeddings

    @cached_property
    def sampler(self) -> VideoSampler:
        kernel_set = kernels.select("transformer", self.runtime.dtype, self.runtime.enable_flash_attention)
        denoiser = loading.load_into(loading.build_network(self.model, kernel_set, self._sequence), self.weights)
        return VideoSampler(denoiser, self.schedule, self.video.space)


class CogVideoXGeneration(Generation):
    """A shot's texts are its prompt and the negative prompt."""

    networks: CogVideoXNetworks

    def __init__(self, networks: CogVideoXNetworks, config: SampleConfig) -> None:
        refuse_options(config, "CogVideoX", *_OF_OPEN_SORA)
        self.networks, self.config, settings, model = networks, config, config.sampling, networks.model
        if settings.sampler != "dpm" and settings.sampler != "ddim":
            raise UserError(f"{settings.sampler} cannot sample CogVideoX.", "Set sampler to dpm or ddim.")
        if not (config.video.image_size and config.video.num_frames):
            raise UserError("CogVideoX needs image_size and num_frames.", "Set them, or leave them to the model.")
        frames, (height, width) = aspect.frame_count(config.video.num_frames), config.video.image_size
        try:
            check_resolution(frames, height, width)
        except ValueError as error:
            raise UserError(f"CogVideoX cannot make {frames}x{height}x{width}: {error}.") from None
        guidance = (settings.guidance_scale, settings.dynamic_guidance)
        self.request = Request(frames, height, width, settings.sampling_steps, *guidance, solver=settings.sampler)
        latent_frames, *sides = networks.video.space.latent_size(frames, height, width)
        model.tables(padded_frames(latent_frames, model.patch_frames), *sides, sampling=True)
        networks.schedule.timesteps(settings.sampling_steps)
        shots = list_requests(config, lenient_json=False)
        self.shots = [shot._replace(texts=(*shot.texts, settings.negative_prompt)) for shot in shots]
        for shot in self.shots:
            if len(shot.references) != model.takes_image or shot.strategy not in ("", "0"):
                wanted = "one image in reference_path" if model.takes_image else "no reference_path"
                raise UserError(f"This CogVideoX model takes {wanted}, and no mask_strategy.", "Change the options.")
        for path in {path for shot in self.shots for path in shot.references}:
            probe_clip(path)

    def videos(
        self,
        batch: Sequence[SampleRequest],
        embeddings: Embeddings,
        before_decoding: Callable[[Sequence[Clips]], object] = lambda loops: None,
    ) -> Iterator[np.ndarray]:
        (shot,), request, video = batch, self.request, self.networks.video
        noise, image = noise_source(self.config.sampling.seed, shot.prompt, shot.repeat), None
        if shot.references:
            pixels = read_images(shot.references, request[1:3], "stretch")
            image = video.image_latents(pixels, noise(request.steps + 1), sampling=True)[0]
        text, negative = (embeddings[each] for each in shot.texts)
        latent = self.networks.sampler(request, text, negative, image, noise, self._after_step)
        before_decoding([Clips(finite(latent)[None], np.array([request.steps]))])
        if self.config.sampling.use_vae_decode:
            yield video.decode(latent, request.frames)
