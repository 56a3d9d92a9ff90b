"""Wan as a diffusion model."""

import logging
import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from mindspore import nn

from mindone_opensora.backend.graph import Batch
from mindone_opensora.base.errors import UserError
from mindone_opensora.conditioning.continuation import CarriedLatents
from mindone_opensora.conditioning.image_channels import FirstAndLastFrame, ImageChannels
from mindone_opensora.conditioning.images import CleanFirstFrame
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.diffusion import LoraConfig
from mindone_opensora.config.encoders import DecoderConfig, TextConfig
from mindone_opensora.config.few_steps import shifted
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.data.windows import Shape
from mindone_opensora.diffusion.process import END_TIME, RectifiedFlow
from mindone_opensora.diffusion.solvers import Schedule
from mindone_opensora.diffusion.times import ExpertTimes
from mindone_opensora.encoders.text import pad_embeddings
from mindone_opensora.families.wan import releases
from mindone_opensora.families.wan.autoencoder import WanAutoencoder, check_sides
from mindone_opensora.families.wan.denoiser import WanDenoiser
from mindone_opensora.families.wan.encoders import ImageEncoder, PromptEncoder
from mindone_opensora.families.wan.options import (
    NoiseConfig,
    PartsConfig,
    WanDataConfig,
    WanTrainConfig,
    frames_problem,
)
from mindone_opensora.families.wan.pipelines import Folder
from mindone_opensora.families.wan.transformer import WanConfig
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.condition import Condition
from mindone_opensora.modeling.diffusion import (
    Activations,
    DenoiserArchitecture,
    DiffusionModel,
    Source,
    Work,
)
from mindone_opensora.modeling.request import LAST_IMAGE, SampleSettings
from mindone_opensora.weights.formats import Fields

log = logging.getLogger(__name__)

_LAYERS = ("to_q", "to_k", "to_v", "to_out.0", "ffn.net.0.proj", "ffn.net.2")
_SHIFT_IN_MOST_FOLDERS = 3.0  # whatever the model was made for


def _release(architecture: DenoiserArchitecture, has_experts: bool, record: Fields) -> releases.Release:
    sources = [str(record.get(name)) for name in ("ckpt_path", "model_path", "preset")]
    return releases.find_release(loading.describe_architecture(architecture), has_experts, sources)


def _boundary(architecture: WanConfig, folder: Folder) -> float | None:
    usual = releases.RELEASES["2.2-i2v-a14b" if architecture.takes_image else "2.2-t2v-a14b"].boundary
    return folder.index.get("boundary_ratio") or usual


def _expands_timesteps(architecture: WanConfig, folder: Folder, is_told: bool) -> bool:
    has_new_vae = architecture.out_channels == releases.VAE_2_2["z_dim"]
    return bool(folder.index.get("expand_timesteps", has_new_vae) or is_told) and not architecture.takes_image


def _negative_prompt(architecture: WanConfig) -> str:
    of_the_camera = releases.CUTS * bool(architecture.pos_embed_seq_len) + releases.SHAKY_CAMERA
    return (of_the_camera if architecture.image_dim else "") + releases.NEGATIVE_PROMPT


def sampling_schedule(sampler: str, steps: int, shift: float) -> Schedule:
    """Space the steps as diffusers' scheduler of that name does. Its Euler shifts the last level twice."""
    if sampler == "unipc":  # in float64, since its times are rounded down
        levels = (1 - np.linspace(1, 1 / END_TIME, steps + 1))[:0:-1]
    else:
        levels = np.linspace(1, shifted(np.array(1 / END_TIME), shift), steps)
    return Schedule.through(np.append(END_TIME * shifted(levels, shift), 0))._replace(rounds_down=True)


class Wan(DiffusionModel):
    architecture: WanConfig
    vae: WanAutoencoder
    name, architecture_class, lora_targets, samplers = "Wan", WanConfig, _LAYERS, ("unipc", "euler")
    sampling_options: ClassVar[tuple[str, ...]] = (
        *("model_path", "image_encoder_path", "flow_shift", "enable_tiling", "vae_tile_size"),
        *("ckpt_path_2", "lora_path_2", "lora_strength_2", "guidance_scale_2", "boundary_ratio"),
        *("sparsity", "dense_share", "loop", "condition_frame_length"),
    )
    recorded_facts = ("expert", "expand_timesteps")
    least_guidance, follows_references, frame_step = 1.0, True, releases.FRAME_STEP

    def __init__(self, architecture: WanConfig, parts: PartsConfig, expand_timesteps: bool, noise: NoiseConfig) -> None:
        """`expand_timesteps` is diffusers' name for what the 5B does: it gives a first frame the time 0."""
        self.parts, self.folder, self.noise = parts, Folder(parts.model_path), noise
        has_new_vae = architecture.out_channels == releases.VAE_2_2["z_dim"]
        self.expands_timesteps = _expands_timesteps(architecture, self.folder, expand_timesteps)
        self.boundary_ratio = parts.boundary_ratio or (_boundary(architecture, self.folder) if parts.expert else None)

        source = parts.part("t5_model_name_or_path", self.folder.name_of("text_encoder"))
        text = TextConfig(t5_model_name_or_path=source, t5_dtype=parts.t5_dtype)
        source = parts.part("vae_checkpoint", self.folder.vae_name(has_new_vae))
        decoder = DecoderConfig(
            vae_checkpoint=source, **parts.model_dump(include={"vae_dtype", "enable_tiling", "vae_tile_size"})
        )
        clip = None
        if architecture.image_dim:
            source = parts.part("image_encoder_path", self.folder.name_of("image_encoder"))
            clip = ImageEncoder(source, "fp32", self.folder, architecture.image_dim)
        elif parts.image_encoder_path:
            raise UserError("image_encoder_path is set, and this model has no image encoder.", "Unset it.")
        super().__init__(architecture, PromptEncoder(text, architecture.text_len, self.folder), WanAutoencoder(decoder))
        self.conditions = self._conditions(clip)

    def _conditions(self, clip: ImageEncoder | None) -> list[Condition]:
        sizes, noise = self.architecture, self.noise
        marks = sizes.in_channels - 2 * sizes.out_channels
        if not sizes.takes_image:
            opening = [CleanFirstFrame(self.vae, noise.first_frame_probability)] if self.expands_timesteps else []
            return [*opening, CarriedLatents(self.vae)]
        if clip and not sizes.pos_embed_seq_len:
            return [ImageChannels(self.vae, marks, clip)]
        return [FirstAndLastFrame(self.vae, marks, clip, noise.last_frame_probability)]

    def check_training(self, config: WanTrainConfig) -> None:
        if config.noise.first_frame_probability and not self.expands_timesteps:
            raise UserError("first_frame_probability is for the 5B alone.", "Set it to 0.")
        takes_last = any(LAST_IMAGE in each.accepted and each.required for each in self.conditions)
        if config.noise.last_frame_probability and not takes_last:
            raise UserError("last_frame_probability is for FLF2V and 2.2's image to video alone.", "Set it to 0.")
        if self.architecture.pos_embed_seq_len and 0 < config.noise.last_frame_probability < 1:
            raise UserError("FLF2V is always given the last frame.", "Leave last_frame_probability out.")
        if self.parts.expert in ("high", "low") and config.preview.has_prompts:
            log.warning(
                "Previews run the %s-noise expert at every noise level; expert both runs the pair.", self.parts.expert
            )
        self._check_data(config.data)

    def _check_data(self, data: WanDataConfig) -> None:
        release = _release(self.architecture, bool(self.parts.expert), self.parts.model_dump())
        shapes = [shape for _, sizes in data.batch_shapes() for shape in sizes]
        if self.architecture.takes_image and any(shape.frames == 1 for shape in shapes):
            log.warning("An image-to-video model learns little from one-frame buckets, where it is given the answer.")
        if release is releases.UNRELEASED:
            return
        for shape in shapes:
            check_sides(shape.height, shape.width, release.side_step)
        for own in data.each_dataset():
            has_videos = any(shape.frames > 1 for _, sizes in own.batch_shapes() for shape in sizes)
            if own.target_fps != release.fps and has_videos:
                whose = f" for {own.csv_path}" if data.datasets else ""
                log.warning(
                    "%s knows %d frames a second, and target_fps is %s%s.",
                    release.repository,
                    release.fps,
                    own.target_fps,
                    whose,
                )

    @classmethod
    def for_sampling(cls, architecture: DenoiserArchitecture, config: SampleConfig, facts: Fields) -> "Wan":
        assert isinstance(architecture, WanConfig)
        parts = config.chosen_for(PartsConfig)
        return cls(architecture, parts, bool(facts.get("expand_timesteps")), NoiseConfig())

    @classmethod
    def sampling_defaults(cls, architecture: DenoiserArchitecture, source: Source) -> Fields:
        """A released model gets its makers' shift, unless its folder has been given a particular one."""
        assert isinstance(architecture, WanConfig)
        folder = Folder(source.record.get("model_path"))
        release = _release(architecture, source.experts == 2, source.record)
        usual: Fields = {
            "sampler": "unipc",
            "sampling_steps": release.steps,
            "guidance_scale": release.guidance,
            "flow_shift": release.shift,
            "negative_prompt": _negative_prompt(architecture),
            "t5_dtype": "auto",
            "enable_tiling": False,
        }
        usual |= {"num_frames": release.size[0], "image_size": release.size[1:], "fps": release.fps}
        # A model that has learnt to begin with one frame gets no more. Others need two latent frames to see a motion.
        by_frame = _expands_timesteps(architecture, folder, bool(source.record.get("expand_timesteps")))
        usual["condition_frame_length"] = 1 if by_frame or architecture.takes_image else 2
        solver = folder.solver()
        if release is not releases.UNRELEASED and solver.get("flow_shift") == _SHIFT_IN_MOST_FOLDERS:
            del solver["flow_shift"]
        if source.experts == 2:
            usual |= {"boundary_ratio": _boundary(architecture, folder), "guidance_scale_2": release.guidance_2}
        return usual | solver

    @classmethod
    def as_a_teacher(cls, architecture: DenoiserArchitecture, source: Source) -> Fields:
        release = _release(architecture, source.experts == 2, source.record)
        if preset := next((name for name, each in releases.RELEASES.items() if each is release), None):
            return {"base": f"wan/{preset}-distill"}
        needs_telling = source.record.get("expand_timesteps") and not source.record.get("model_path")
        return {"preset": "2.2-ti2v-5b"} if needs_telling else {}

    def record(self) -> Fields:
        side = self.parts.model_dump(include={"expert", "boundary_ratio"}, exclude_none=True)
        return self.parts.recorded() | side | {"expand_timesteps": self.expands_timesteps}

    def check_size(self, frames: int, height: int, width: int) -> None:
        if problem := frames_problem(frames):
            raise UserError(f"Wan cannot make {frames}x{height}x{width}: {problem}.")
        check_sides(height, width, self.vae.downscale * math.lcm(*self.architecture.patch_size))
        if max(self._grid(frames, height, width)) > (most := self.architecture.rope_max_seq_len):
            raise UserError(
                f"{frames}x{height}x{width} has more than {most} tokens along one axis.", "Use a smaller size."
            )

    def _grid(self, *shape: int) -> list[int]:
        sizes = zip(self.vae.space.latent_size(*shape), self.architecture.patch_size, strict=True)
        return [size // patch for size, patch in sizes]

    def activations(self, shape: BatchShape, shards: int, lora: LoraConfig) -> Activations:
        sizes = self.architecture
        tokens = shape.samples * math.ceil(math.prod(self._grid(*shape[1:])) / shards)
        wide = sizes.ffn_dim / sizes.width
        working_set, kept_by_a_block = (24.0, 14.5) if lora.lora_rank else (54.0, 27.1)
        if self.noise.first_frame_probability:
            working_set += 4
        working_set, kept_by_a_block = working_set + 4.6 * wide, kept_by_a_block + 2 * wide
        length = math.prod(self._grid(*shape[1:]))
        hidden = 0 if lora.lora_rank else sizes.ffn_dim
        work = Work(
            head_size=sizes.attention_head_dim,
            keys=length + sizes.text_len,
            long_keys=length,
            long_attentions=1,
            keeps_attention=True,
            gated_hidden=hidden,
            traffic=(58, 135),
        )
        return Activations(
            tokens, sizes.width, sizes.depth, working_set, kept_by_a_block, sampling_set=12 + 4 * wide, work=work
        )

    def flops(self, shape: BatchShape, text_tokens: int) -> float:
        sizes, tokens = self.architecture, math.prod(self._grid(*shape[1:]))
        by_token = 6 * sizes.width + 2 * sizes.ffn_dim + 2 * (tokens + sizes.text_len)
        by_block = sizes.width * (tokens * by_token + 2 * sizes.text_len * sizes.width)
        return 3 * 2 * sizes.depth * shape.samples * by_block

    def denoiser(self, network: nn.Cell, shape: Shape, sampling: bool) -> WanDenoiser:
        return WanDenoiser(network, self.expands_timesteps if sampling else self.noise.first_frame_probability > 0)

    def text_inputs(self, texts: Sequence[np.ndarray], length: int | None) -> Batch:
        """The transformer attends to the padding too, which is zeros."""
        return {"text": pad_embeddings(texts, self.architecture.text_len)["y"][:, 0]}

    def training_times(self, shape: Shape) -> ExpertTimes:
        noise = self.noise
        return ExpertTimes(
            method=noise.sample_method,
            loc=noise.logit_loc,
            scale=noise.logit_scale,
            shift=noise.flow_shift,
            expert="high" if self.parts.expert == "both" else self.parts.expert,
            boundary_ratio=self.boundary_ratio or 0,
            has_bell=noise.loss_weighting == "bell",
        )

    def sampling_process(self, settings: SampleSettings) -> RectifiedFlow:
        return RectifiedFlow(settings.flow_shift or 1.0)

    def schedule(self, settings: SampleSettings) -> Schedule:
        return sampling_schedule(settings.sampler, settings.steps, settings.flow_shift or 1.0)
