"""What Open-Sora 1.1 and 1.2 have in common as diffusion models."""

import dataclasses
import logging
import re
from collections.abc import Mapping, Sequence
from typing import ClassVar, TypeVar

import numpy as np
from mindspore import nn

from mindone_opensora.backend.graph import Batch
from mindone_opensora.backend.kernels import Bounds
from mindone_opensora.base.errors import UserError
from mindone_opensora.conditioning.frame_masks import FrameMasks
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.diffusion import LoraConfig
from mindone_opensora.data.old_caches import in_old_files
from mindone_opensora.data.windows import STILL_RATE, Shape
from mindone_opensora.diffusion.loss import Denoiser
from mindone_opensora.encoders.text import TextEncoder, pad_embeddings
from mindone_opensora.families.opensora.denoiser import ProjectedTextDenoiser, STDiTDenoiser
from mindone_opensora.families.opensora.options import DenoiserConfig, DenoisingConfig, STDiTTrainConfig
from mindone_opensora.families.opensora.stdit import STDiTConfig
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.autoencoder import Autoencoder
from mindone_opensora.modeling.diffusion import Activations, Clips, DenoiserArchitecture, DiffusionModel, Prompts, Work
from mindone_opensora.modeling.encoders import CaptionEncoder
from mindone_opensora.modeling.request import SampleSettings
from mindone_opensora.modeling.start import Start

log = logging.getLogger(__name__)

_SIZE_OPTIONS = ("depth", "hidden_size", "num_heads", "model_max_length", "qk_norm_legacy")
_BYTES_PER_TEXT_VALUE = 6  # for each token and channel of the captions; fitted to the dry run
_Version = TypeVar("_Version", bound="OpenSora")


def size_conditions(count: int, shape: Shape, fps: float | np.ndarray) -> Batch:
    frames, height, width = shape
    sizes = {"fps": fps, "height": height, "width": width, "num_frames": frames, "ar": height / width}
    return {name: np.full(count, value) for name, value in sizes.items()}


class OpenSora(DiffusionModel):
    architecture: STDiTConfig
    architecture_class: ClassVar[type[STDiTConfig]]
    presets: ClassVar[Mapping[str, STDiTConfig]]
    temporal_names: ClassVar[str]  # a pattern for the parameters of the temporal layers
    # The shares of `Activations`, and what the default LoRA spares of them:
    working_set: ClassVar[float]
    kept_by_a_block: ClassVar[float]
    traffic: ClassVar[tuple[float, float]]
    spared_by_a_lora: ClassVar[float] = 0.0
    lora_targets = ("qkv", "q_linear", "kv_linear", "proj")
    sampling_options = (
        *("use_timestep_transform", "text_embed_folder", "aes", "flow", "camera_motion"),
        *DiffusionModel.sampling_options,
        *("loop", "mask_strategy", "align", "condition_frame_length", "condition_frame_edit"),
    )
    text_class, has_null_caption = TextEncoder, True
    repeats_one_frame: ClassVar[bool] = False
    # Set for training only:
    options: DenoiserConfig
    denoising: DenoisingConfig

    def __init__(self, architecture: DenoiserArchitecture, text: CaptionEncoder, vae: Autoencoder) -> None:
        super().__init__(architecture, text, vae)
        self.frame_masks = FrameMasks(vae, self.repeats_one_frame)
        self.conditions = [self.frame_masks]

    @classmethod
    def for_training(cls: type[_Version], config: STDiTTrainConfig, start: Start) -> _Version:
        if config.model.only_train_temporal and start.adapts:
            raise UserError("only_train_temporal does not go with a LoRA.", "Choose layers with lora_targets.")
        sizes = cls._sizes(config.model, start)
        text = TextEncoder(config.text, sizes.model_max_length)
        if in_old_files(config.data, "text") and not text.is_random:
            text.channels = sizes.caption_channels
        model = cls(sizes, text, cls.vae_class(config.vae, config.runtime.enable_flash_attention))
        model.options, model.denoising = config.model, config.denoising
        model.frame_masks.ratios = config.denoising.mask_ratios
        return model

    @classmethod
    def _sizes(cls, options: DenoiserConfig, start: Start) -> STDiTConfig:
        base = None
        if options.preset is None or start.resumes_whole_model:
            base = start.architecture(cls.architecture_class)
        elif start.weights:
            log.warning("preset %s decides the size, not %s's own config.", options.preset, start.weights.origin)
        fields = loading.describe_architecture(base or cls.presets[options.preset or "XL/2"])
        given = {name: value for name, value in options if name in _SIZE_OPTIONS and value is not None}
        return loading.parse_architecture(cls.architecture_class, fields | given, "The model section")

    def fit_to_encoders(self) -> None:
        self.architecture = dataclasses.replace(
            self.architecture, in_channels=self.vae.space.channels, caption_channels=self.text.channels
        )

    def _token_grid(self, shape: BatchShape, shards: int) -> tuple[int, int]:
        """Return the frames of one sample, and one rank's sites of one frame, in tokens."""
        sizes = zip(self.vae.space.latent_size(*shape[1:]), self.architecture.patch_size, strict=True)
        frames, rows, columns = (-(-size // patch) for size, patch in sizes)
        return frames, -(-rows * columns // shards)

    def bounds(self, shapes: Sequence[BatchShape], shards: int) -> Bounds:
        bounds = []
        for shape in shapes:
            frames, sites = self._token_grid(shape, shards)
            bounds.append((shape.samples * frames, shape.samples * sites, frames * sites))
        return Bounds(*np.max(bounds, 0).tolist())

    def activations(self, shape: BatchShape, shards: int, lora: LoraConfig) -> Activations:
        sizes, (frames, sites) = self.architecture, self._token_grid(shape, shards)
        blocks, text_tokens = sizes.blocks_per_level * sizes.depth, shape.samples * sizes.model_max_length
        # Each block keeps three fp32 rows for each gated branch and frame, and a rounded gate.
        modulation = 14 * (blocks + 2 * sizes.depth) * shape.samples * frames * sizes.hidden_size
        forward, backward = self.traffic
        spared = self.spared_by_a_lora if lora.lora_rank and not lora.lora_targets else 0
        return Activations(
            tokens=shape.samples * frames * sites,
            width=sizes.hidden_size,
            blocks=blocks,
            working_set=self.working_set - spared,
            kept_by_a_block=self.kept_by_a_block,
            text=_BYTES_PER_TEXT_VALUE * text_tokens * sizes.caption_channels + modulation,
            kept_text=2 * blocks * text_tokens * 2 * sizes.hidden_size,  # keys and values
            work=Work(
                head_size=sizes.hidden_size // sizes.num_heads,
                keys=(sites * shards + frames) / sizes.blocks_per_level + sizes.model_max_length,
                long_keys=sites * shards / sizes.blocks_per_level,
                long_attentions=1 / sizes.blocks_per_level,
                gated_hidden=0 if lora.lora_rank else sizes.mlp_ratio * sizes.hidden_size,
                traffic=(forward + 40, backward + 70) if lora.lora_rank else self.traffic,
            ),
        )

    def flops(self, shape: BatchShape, text_tokens: int) -> float:
        sizes, (frames, sites) = self.architecture, self._token_grid(shape, 1)
        tokens, width = shape.samples * frames * sites, sizes.hidden_size
        self_attentions = 8 * width * tokens + 2 * tokens * (sites + frames)
        cross_attention = 2 * width * (tokens + shape.samples * text_tokens) + 2 * tokens * text_tokens
        level = self_attentions + sizes.blocks_per_level * (cross_attention + 2 * sizes.mlp_ratio * width * tokens)
        return 3 * 2 * sizes.depth * width * level

    def is_frozen(self, parameter: str) -> bool:
        if self.options.freeze_y_embedder and parameter.startswith("y_embedder."):
            return True
        return self.options.only_train_temporal and not re.match(self.temporal_names, parameter)

    def denoiser(self, network: nn.Cell, shape: Shape, sampling: bool) -> Denoiser:
        return ProjectedTextDenoiser(network) if sampling else STDiTDenoiser(network)

    def text_inputs(self, texts: Sequence[np.ndarray], length: int | None) -> Batch:
        return pad_embeddings(texts, length)

    def training_inputs(self, clips: Clips, rng: np.random.Generator) -> Batch:
        count = len(clips.texts)
        dropped = {"dropped": rng.random(count) < clips.caption_dropout}
        return super().training_inputs(clips, rng) | size_conditions(count, clips.shape, clips.fps) | dropped

    def sampling_inputs(self, settings: SampleSettings, prompts: Prompts) -> tuple[Batch, Batch]:
        count = len(prompts.texts)
        sizes = size_conditions(count, settings.shape, STILL_RATE if settings.frames == 1 else settings.fps)
        if prompts.negative is None:
            texts = pad_embeddings(prompts.texts, prompts.text_length)
            return texts | sizes | {"dropped": np.zeros(count)}, {"dropped": np.ones(count)}
        both = pad_embeddings([*prompts.texts, *[prompts.negative] * count], prompts.text_length)
        texts = {name: values[:count] for name, values in both.items()}
        return texts | sizes | {"dropped": np.zeros(count)}, {name: values[count:] for name, values in both.items()}
