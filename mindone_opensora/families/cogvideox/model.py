"""CogVideoX as a diffusion model."""

import dataclasses
import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from mindspore import nn

from mindone_opensora.backend.graph import Batch
from mindone_opensora.base.errors import UserError
from mindone_opensora.conditioning.images import NoisedImage
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.diffusion import LoraConfig
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.data.windows import Shape
from mindone_opensora.diffusion.solvers import Schedule
from mindone_opensora.diffusion.times import WholeTimes
from mindone_opensora.families.cogvideox.architecture import CogVideoXConfig
from mindone_opensora.families.cogvideox.denoiser import CogVideoXDenoiser
from mindone_opensora.families.cogvideox.encoders import ClipAutoencoder, PromptEncoder, open_autoencoder
from mindone_opensora.families.cogvideox.formats import SCHEDULER_DEFAULTS, SNR_SHIFTS, TRANSFORMERS
from mindone_opensora.families.cogvideox.options import (
    ATTENTION_LAYERS,
    FRAME_STEP,
    CogVideoXTrainConfig,
    PipelineConfig,
    check_resolution,
)
from mindone_opensora.families.cogvideox.schedule import SchedulerConfig, guidance_weight
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.diffusion import (
    Activations,
    Clips,
    DenoiserArchitecture,
    DiffusionModel,
    Prompts,
    Source,
    Work,
)
from mindone_opensora.modeling.request import SampleSettings
from mindone_opensora.modeling.start import Start
from mindone_opensora.weights import pipeline
from mindone_opensora.weights.formats import Fields

_PIXELS_PER_LATENT = 8  # of every released VAE; known here before any VAE is fetched
_FRAMES_PER_LATENT = 4


def _schedule(parts: PipelineConfig) -> SchedulerConfig:
    if parts.model_path:
        fields = SCHEDULER_DEFAULTS | pipeline.scheduler_config(parts.model_path)
        return loading.parse_architecture(SchedulerConfig, fields, f"The scheduler of {parts.model_path}")
    if not parts.preset:
        raise UserError("Neither model_path nor preset is set.", "Name a diffusers pipeline with --model_path.")
    return SchedulerConfig(snr_shift_scale=SNR_SHIFTS[parts.preset])


def _architecture(parts: PipelineConfig, start: Start) -> CogVideoXConfig:
    """A pipeline's comes from its config.json alone, so that a mistake is found before gigabytes are fetched."""
    if parts.model_path and not parts.pretrained_model_path and not start.resumes_whole_model:
        fields = pipeline.transformer_config(parts.model_path, CogVideoXConfig.kind)
        return loading.parse_architecture(CogVideoXConfig, fields, f"The transformer of {parts.model_path}")
    if found := start.architecture(CogVideoXConfig):
        return found
    fields = parts.new_transformer(TRANSFORMERS[str(parts.preset)])
    return loading.parse_architecture(CogVideoXConfig, fields, "The model section")


def _check_data(data: DataConfig, sizes: CogVideoXConfig) -> None:
    if data.image_list and not sizes.takes_image:
        raise UserError("image_column is set, but this model is text to video.", "Unset it, or use an I2V model.")
    if not all(each.image_size or each.bucket_config or each.has_listed_buckets for each in data.each_dataset()):
        raise UserError("The size to train at is not given.", "Pass --train_resolution, as in 49x480x720.")
    _check_shapes([shape for _, shapes in data.batch_shapes() for shape in shapes], sizes)


def _check_shapes(shapes: Sequence[BatchShape], sizes: CogVideoXConfig) -> None:
    height, width = (side * _PIXELS_PER_LATENT for side in (sizes.sample_height, sizes.sample_width))
    # At any other size the sampler would give these models other positions than training did.
    has_one_size = sizes.use_rotary_positional_embeddings and not sizes.patch_size_t
    for shape in shapes:
        if has_one_size and shape[2:] != (height, width):
            raise UserError(
                f"This model, like every 5b one, trains at {height}x{width} only, not {shape.height}x{shape.width}.",
                f"Pass --train_resolution {shape.frames}x{height}x{width}, or name that size in bucket_config.",
            )
    if len({sizes.table_fields((shape.frames - 1) // _FRAMES_PER_LATENT + 1) for shape in shapes}) > 1:
        raise UserError(
            f"This model has learned positions for {sizes.sample_frames} frames, and computed ones for other lengths.",
            f"Train at {sizes.sample_frames} frames alone, or at other lengths alone. "
            "If some clips are shorter, pass --short_clips drop or repeat_last.",
        )


class CogVideoX(DiffusionModel):
    architecture: CogVideoXConfig
    vae: ClipAutoencoder
    name, architecture_class = "CogVideoX", CogVideoXConfig
    lora_targets, samplers = ATTENTION_LAYERS, ("dpm", "ddim")
    sampling_options = (*("sparsity", "dense_share"), "model_path", "dynamic_guidance", "enable_tiling")
    recorded_facts = ("schedule",)
    start_noise, least_guidance, frame_step = (0,), 1.0, FRAME_STEP

    def __init__(self, architecture: CogVideoXConfig, parts: PipelineConfig, scheduler: SchedulerConfig) -> None:
        super().__init__(architecture, PromptEncoder(parts, architecture.max_text_seq_length), open_autoencoder(parts))
        self.parts, self.scheduler, self.process = parts, scheduler, scheduler.process()
        if architecture.takes_image:
            self.conditions = [NoisedImage(self.vae, self._image_scale)]
        self._tables = lru_cache(4)(architecture.tables)

    @classmethod
    def for_training(cls, config: CogVideoXTrainConfig, start: Start) -> "CogVideoX":
        schedule, architecture = _schedule(config.model), _architecture(config.model, start)
        kind = "i2v" if architecture.takes_image else "t2v"
        if config.model.model_type not in (None, kind):
            raise UserError(f"The model is not of model_type {config.model.model_type}.", f"Use {kind}.")
        _check_data(config.data, architecture)
        return cls(architecture, config.model, schedule)

    @classmethod
    def for_sampling(cls, architecture: DenoiserArchitecture, config: SampleConfig, facts: Fields) -> "CogVideoX":
        assert isinstance(architecture, CogVideoXConfig)
        parts = config.chosen_for(PipelineConfig)
        if schedule := facts.get("schedule"):
            return cls(architecture, parts, loading.parse_architecture(SchedulerConfig, schedule, "The run"))
        return cls(architecture, parts, _schedule(parts))

    @classmethod
    def sampling_defaults(cls, architecture: DenoiserArchitecture, source: Source) -> Fields:
        assert isinstance(architecture, CogVideoXConfig)
        usual = {"sampler": "dpm", "sampling_steps": 50, "guidance_scale": 6, "t5_dtype": "auto"}
        if architecture.patch_size_t:
            return usual | {"num_frames": 81, "image_size": (768, 1360), "fps": 16}
        size = [_PIXELS_PER_LATENT * side for side in (architecture.sample_height, architecture.sample_width)]
        return usual | {"num_frames": architecture.sample_frames, "image_size": size, "fps": 8}

    def record(self) -> Fields:
        return self.parts.recorded() | {"schedule": dataclasses.asdict(self.scheduler)}

    def _latent_size(self, shape: Sequence[int]) -> tuple[int, int, int]:
        frames, height, width = self.vae.space.latent_size(*shape)
        return frames + -frames % self.architecture.patch_frames, height, width

    def _image_scale(self, sampling: bool) -> float:
        return self.vae.space.image_scale(sampling or self.parts.invert_image_scale)

    def _video_tokens(self, shape: BatchShape) -> int:
        return math.prod(self.architecture.grid(*self._latent_size(shape[1:])))

    def activations(self, shape: BatchShape, shards: int, lora: LoraConfig) -> Activations:
        sizes = self.architecture
        tokens = shape.samples * (math.ceil(self._video_tokens(shape) / shards) + sizes.max_text_seq_length)
        working_set, kept_by_a_block = (22.0, 12.9) if lora.lora_rank else (31.5, 15.7)
        keys, hidden = self._video_tokens(shape) + sizes.max_text_seq_length, 0 if lora.lora_rank else 4 * sizes.width
        work = Work(
            head_size=sizes.attention_head_dim,
            keys=keys,
            long_keys=keys,
            long_attentions=1,
            keeps_attention=True,
            gated_hidden=hidden,
            traffic=(33, 105),
        )
        return Activations(tokens, sizes.width, sizes.num_layers, working_set, kept_by_a_block, work=work)

    def flops(self, shape: BatchShape, text_tokens: int) -> float:
        width, tokens = self.architecture.width, self._video_tokens(shape) + text_tokens
        return 3 * 2 * self.architecture.num_layers * shape.samples * tokens * width * (12 * width + 2 * tokens)

    def check_shapes(self, shapes: Sequence[BatchShape]) -> None:
        _check_shapes(shapes, self.architecture)

    def denoiser(self, network: nn.Cell, shape: Shape, sampling: bool) -> CogVideoXDenoiser:
        return CogVideoXDenoiser(network, self._latent_size(shape)[0])

    def text_inputs(self, texts: Sequence[np.ndarray], length: int | None) -> Batch:
        return {"text": np.stack(texts)}

    def latent_shape(self, shape: Shape) -> tuple[int, ...]:
        return self.architecture.out_channels, *self._latent_size(shape)

    def training_times(self, shape: Shape) -> WholeTimes:
        return WholeTimes(self.scheduler.num_train_timesteps)

    def training_inputs(self, clips: Clips, rng: np.random.Generator) -> Batch:
        return super().training_inputs(clips, rng) | self._tables(*self._latent_size(clips.shape))

    def check_settings(self, settings: SampleSettings) -> None:
        try:
            check_resolution(*settings.shape)
        except ValueError as error:
            raise UserError(f"CogVideoX cannot make {'x'.join(map(str, settings.shape))}: {error}.") from None
        self._tables(*self._latent_size(settings.shape), sampling=True)
        self.schedule(settings)

    def sampling_inputs(self, settings: SampleSettings, prompts: Prompts) -> tuple[Batch, Batch]:
        texts, negative = super().sampling_inputs(settings, prompts)
        return texts | self._tables(*self._latent_size(settings.shape), sampling=True), negative

    def schedule(self, settings: SampleSettings) -> Schedule:
        return self.scheduler.schedule(settings.steps)

    def guidance_weight(self, settings: SampleSettings, time: float) -> float:
        return guidance_weight(settings.guidance, settings.dynamic_guidance, int(time), settings.steps_left)
