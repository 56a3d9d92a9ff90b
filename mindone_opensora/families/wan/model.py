"""Wan as a diffusion model."""

import logging
import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from mindspore import nn
from PIL import Image

from mindone_opensora.backend.graph import Batch
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.diffusion import LoraConfig
from mindone_opensora.config.encoders import DecoderConfig, TextConfig
from mindone_opensora.config.sampling import VideoConfig
from mindone_opensora.data.windows import Shape
from mindone_opensora.diffusion import solvers as flow
from mindone_opensora.diffusion import times as noise
from mindone_opensora.diffusion.process import Process
from mindone_opensora.diffusion.unipc import unipc_steps
from mindone_opensora.families.wan import denoiser as cells
from mindone_opensora.families.wan import releases
from mindone_opensora.families.wan.autoencoder import ConditioningAutoencoder, WanAutoencoder, check_sides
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
from mindone_opensora.media.transforms import crop_to_shape
from mindone_opensora.media.video import open_clip
from mindone_opensora.modeling import diffusion as shared
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.diffusion import Activations, Clips, Noise, Predict, Prompts, SampleSettings, Step, Work
from mindone_opensora.modeling.encoders import pad_embeddings
from mindone_opensora.modeling.start import Start
from mindone_opensora.weights import pipeline
from mindone_opensora.weights.formats import Fields

log = logging.getLogger(__name__)

_LAYERS = ("to_q", "to_k", "to_v", "to_out.0", "ffn.net.0.proj", "ffn.net.2")
_SHIFT_IN_MOST_FOLDERS = 3.0  # whatever the model was made for


def _architecture(parts: PartsConfig, start: Start) -> WanConfig:
    """That of a diffusers pipeline comes from its config.json, so that a mistake is found before any large download."""
    if parts.model_path and not parts.pretrained_model_path and not start.resumes_whole_model:
        part = Path(str(parts.source())).name
        if not Folder(parts.model_path).is_original:
            fields = pipeline.transformer_config(parts.model_path, WanConfig.kind, part)
            return loading.parse_architecture(WanConfig, fields, f"The transformer of {parts.model_path}")
    if found := start.architecture(WanConfig):
        return found
    if not parts.preset:
        raise UserError("Neither model_path nor preset is set.", "Name a pipeline with --model_path.")
    fields = parts.new_transformer(releases.RELEASES[parts.preset].transformer)
    return loading.parse_architecture(WanConfig, fields, "The model section")


def _release(architecture: shared.DenoiserArchitecture, has_experts: bool, record: Fields) -> releases.Release:
    sources = [str(record.get(name)) for name in ("ckpt_path", "model_path", "preset")]
    return releases.find_release(loading.describe_architecture(architecture), has_experts, sources)


def _boundary(architecture: WanConfig, folder: Folder) -> float | None:
    usual = releases.RELEASES["2.2-i2v-a14b" if architecture.takes_image else "2.2-t2v-a14b"].boundary
    return folder.index.get("boundary_ratio") or usual


def _first_frame(path: Path, settings: SampleSettings) -> np.ndarray:
    frame = next(iter(open_clip(path).frames([0])))
    return frame if settings.stretches_images else crop_to_shape(frame, (settings.height, settings.width))


def _resized(image: np.ndarray, settings: SampleSettings) -> np.ndarray:
    """As diffusers fits an image to the size."""
    return np.asarray(Image.fromarray(image).resize((settings.width, settings.height), Image.Resampling.LANCZOS))


class Wan(shared.DiffusionModel):
    architecture: WanConfig
    vae: WanAutoencoder
    name, architecture_class, lora_targets, samplers = "Wan", WanConfig, _LAYERS, ("unipc", "euler")
    sampling_options = (
        *("model_path", "image_encoder_path", "flow_shift", "enable_tiling", "vae_tile_size"),
        *("ckpt_path_2", "lora_path_2", "lora_strength_2", "guidance_scale_2", "boundary_ratio"),
    )
    recorded_facts = ("expert", "expand_timesteps")
    least_guidance, follows_its_image = 1.0, True

    def __init__(self, architecture: WanConfig, parts: PartsConfig, expand_timesteps: bool) -> None:
        """`expand_timesteps` is diffusers' name for what the 5B does: it gives a first frame the time 0."""
        self.parts, self.folder, self.times = parts, Folder(parts.model_path), noise.TrainingTimes(NoiseConfig())
        self.takes_image = architecture.takes_image
        has_new_vae = architecture.out_channels == releases.VAE_2_2["z_dim"]
        expands = self.folder.index.get("expand_timesteps", has_new_vae) or expand_timesteps
        self.may_take_image = bool(expands) and not self.takes_image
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
        vae = ConditioningAutoencoder(decoder, clip) if self.takes_image else WanAutoencoder(decoder)
        super().__init__(architecture, PromptEncoder(text, architecture.text_len, self.folder), vae)

    @classmethod
    def for_training(cls, config: WanTrainConfig, start: Start) -> "Wan":
        parts = config.model
        if not parts.expert and parts.preset and releases.RELEASES[parts.preset].boundary:
            raise UserError(f"{parts.preset} has two experts, and a run trains one.", "Pass --expert high or low.")
        model = cls(_architecture(parts, start), parts, parts.preset == "2.2-ti2v-5b")
        model.times = noise.TrainingTimes(config.noise, parts.expert, model.boundary_ratio or 0)
        if config.noise.first_frame_probability and not model.may_take_image:
            raise UserError("first_frame_probability is for the 5B alone.", "Set it to 0.")
        if parts.expert and config.preview.preview_prompts:
            log.warning("Previews run the %s-noise expert at every noise level; `sample` runs both.", parts.expert)
        model._check_data(config.data)
        return model

    def _check_data(self, data: WanDataConfig) -> None:
        release = _release(self.architecture, bool(self.parts.expert), self.parts.model_dump())
        shapes = [shape for _, sizes in data.batch_shapes() for shape in sizes]
        if self.takes_image and any(shape.frames == 1 for shape in shapes):
            log.warning("An image-to-video model learns little from one-frame buckets, where it is given the answer.")
        if release is releases.UNRELEASED:
            return
        for shape in shapes:
            check_sides(shape.height, shape.width, release.side_step)
        if data.target_fps != release.fps and any(shape.frames > 1 for shape in shapes):
            log.warning(
                "%s knows %d frames a second, and target_fps is %s.", release.repository, release.fps, data.target_fps
            )

    @classmethod
    def for_sampling(cls, architecture: shared.DenoiserArchitecture, encoders: shared.Encoders, facts: Fields) -> "Wan":
        assert isinstance(architecture, WanConfig)
        chosen = encoders.vae.model_dump(exclude_unset=True) | encoders.text.model_dump(exclude_unset=True)
        own = {name: value for name, value in chosen.items() if name in PartsConfig.model_fields}
        parts = PartsConfig(model_path=encoders.pipeline, image_encoder_path=encoders.image_encoder, **own)
        return cls(architecture, parts, bool(facts.get("expand_timesteps")))

    @classmethod
    def sampling_defaults(cls, architecture: shared.DenoiserArchitecture, video: VideoConfig, is_run: bool) -> Fields:
        assert isinstance(architecture, WanConfig)
        negative = (releases.SHAKY_CAMERA if architecture.image_dim else "") + releases.NEGATIVE_PROMPT
        return {"sampler": "unipc", "negative_prompt": negative, "t5_dtype": "auto", "enable_tiling": False}

    @classmethod
    def pipeline_defaults(cls, architecture: shared.DenoiserArchitecture, record: Fields, experts: int) -> Fields:
        """A released model gets its makers' shift, unless its folder has been given a particular one."""
        assert isinstance(architecture, WanConfig)
        folder, release = Folder(record.get("model_path")), _release(architecture, experts == 2, record)
        usual: Fields = {
            "sampling_steps": release.steps,
            "guidance_scale": release.guidance,
            "flow_shift": release.shift,
        }
        usual |= {"num_frames": release.size[0], "image_size": release.size[1:], "fps": release.fps}
        solver = folder.solver()
        if release is not releases.UNRELEASED and solver.get("flow_shift") == _SHIFT_IN_MOST_FOLDERS:
            del solver["flow_shift"]
        if experts == 2:
            usual |= {"boundary_ratio": _boundary(architecture, folder), "guidance_scale_2": release.guidance_2}
        return usual | solver

    def record(self) -> Fields:
        side = self.parts.model_dump(include={"expert", "boundary_ratio"}, exclude_none=True)
        return self.parts.recorded() | side | {"expand_timesteps": self.may_take_image}

    def _check_size(self, frames: int, height: int, width: int) -> None:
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
        tokens, wide = (
            shape.samples * math.ceil(math.prod(self._grid(*shape[1:])) / shards),
            sizes.ffn_dim / sizes.width,
        )
        working_set, kept_by_a_block = (24.0, 14.5) if lora.lora_rank else (54.0, 27.1)
        if self.times.config.first_frame_probability:
            working_set += 4
        working_set, kept_by_a_block = working_set + 4.6 * wide, kept_by_a_block + 2 * wide
        keys, attentions = math.prod(self._grid(*shape[1:])) + sizes.text_len, 3 if sizes.image_dim else 2
        hidden = 0 if lora.lora_rank else sizes.ffn_dim
        work = Work(sizes.attention_head_dim, keys, keys, attentions, True, hidden, traffic=(33, 135))
        return Activations(
            tokens, sizes.width, sizes.num_layers, working_set, kept_by_a_block, sampling_set=12 + 4 * wide, work=work
        )

    def flops(self, shape: BatchShape, text_tokens: int) -> float:
        sizes, tokens = self.architecture, math.prod(self._grid(*shape[1:]))
        by_token = 6 * sizes.width + 2 * sizes.ffn_dim + 2 * (tokens + sizes.text_len)
        return (
            3
            * 2
            * sizes.num_layers
            * shape.samples
            * sizes.width
            * (tokens * by_token + 2 * sizes.text_len * sizes.width)
        )

    def loss(self, denoiser: nn.Cell, shapes: Sequence[BatchShape]) -> cells.FlowLoss:
        for shape in shapes:
            self._check_size(*shape[1:])
        return cells.FlowLoss(denoiser, by_frame=self.times.config.first_frame_probability > 0)

    def _text(self, embeddings: Sequence[np.ndarray]) -> Batch:
        """The transformer attends to the padding too, which is zeros."""
        return {"text": pad_embeddings(embeddings, self.architecture.text_len)["y"][:, 0]}

    def _with_mask(self, conditions: Batch) -> Batch:
        """Put the channels that mark the given frame before the image's latents."""
        if not self.takes_image:
            return {}
        image = conditions["image"]
        channels = self.architecture.in_channels - 2 * self.architecture.out_channels
        mask = np.zeros((len(image), channels, *image.shape[2:]), np.float32)
        mask[:, :, 0] = 1
        return conditions | {"image": np.concatenate((mask, image), 1)}

    def training_inputs(self, clips: Clips, rng: np.random.Generator) -> Batch:
        count, _, frames = clips.latents.shape[:3]
        drawn = {"noise": rng.standard_normal(clips.latents.shape, np.float32), "timestep": self.times.draw(rng, count)}
        noisy = np.ones((count, frames))
        noisy[:, 0] = (rng.random(count) >= self.times.config.first_frame_probability) | (frames == 1)
        weights = noisy / noisy.mean(1, keepdims=True) * self.times.weights(drawn["timestep"])[:, None]
        conditions = self._text(clips.texts) | self._with_mask(clips.conditions)
        return {"latents": clips.latents, "x_mask": noisy, "weights": weights, **drawn, **conditions}

    def validation_inputs(self, inputs: Batch, share: float, shape: Shape) -> Batch:
        noisy = inputs["x_mask"]
        return inputs | {
            "timestep": np.full(len(noisy), self.times.at(share)),
            "weights": noisy / noisy.mean(1, keepdims=True),
        }

    def check_settings(self, settings: SampleSettings) -> None:
        self._check_size(*settings[:3])

    def first_latents(self, settings: SampleSettings, noise: np.ndarray, image: Path) -> tuple[np.ndarray, np.ndarray]:
        if not self.may_take_image:
            return super().first_latents(settings, noise, image)
        first = self.vae.encode(_resized(_first_frame(image, settings), settings)[None])
        return np.concatenate((first, noise[:, 1:]), 1), np.minimum(np.arange(noise.shape[1]), 1.0)

    def stages(self, denoiser: nn.Cell, settings: SampleSettings) -> cells.WanStages:
        return cells.WanStages(denoiser, by_frame=self.may_take_image)

    def conditions(self, settings: SampleSettings, prompts: Prompts) -> tuple[Batch, Batch]:
        """Both halves of guidance see the image."""
        assert prompts.negative is not None
        conditions = self._text(prompts.texts)
        if isinstance(self.vae, ConditioningAutoencoder):
            images = [_first_frame(path, settings) for path in prompts.start_files]
            resized = np.stack([_resized(image, settings) for image in images])
            conditions |= self._with_mask({"image": self.vae.image_latents(resized, settings.frames)})
            if self.vae.clip:
                conditions["image_tokens"] = self.vae.clip.tokens(images)
                self.vae.clip.move_to_host()
        return conditions, self._text([prompts.negative] * len(prompts.texts))

    def _sampling_times(self, settings: SampleSettings) -> np.ndarray:
        return noise.sampling_times(settings.sampler, settings.steps, settings.flow_shift or 1.0)

    def steps(
        self, settings: SampleSettings, predict: Predict, latents: np.ndarray, edit_ratios: np.ndarray, noise: Noise
    ) -> Iterator[Step]:
        times = self._sampling_times(settings)
        if settings.sampler == "euler":
            for_each = np.repeat(times.astype(np.float32)[:, None], len(latents), 1)
            return flow.euler_steps(predict, latents, for_each, edit_ratios, partial(noise, 1))
        return unipc_steps(lambda x, time, noisy: predict(x, np.floor(time), noisy), latents, times, edit_ratios == 1)

    def process(self, settings: SampleSettings) -> Process:
        return flow.flow_process(settings.flow_shift or 1.0)

    def step_weights(self, settings: SampleSettings) -> np.ndarray:
        return -np.diff(self._sampling_times(settings))
