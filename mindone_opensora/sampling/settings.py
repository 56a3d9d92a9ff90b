"""Completes the options of `sample` from the model, and checks them before anything is loaded."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from mindone_opensora.backend import card, device
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.host import GIB, host_memory, require_memory
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.diffusion import LoraConfig
from mindone_opensora.config.few_steps import FewSteps, Transition
from mindone_opensora.config.load import Layer, options_of, options_with, resolve
from mindone_opensora.config.sampling import ConditioningConfig, SampleConfig, SamplingConfig, VideoConfig
from mindone_opensora.config.section import Trait
from mindone_opensora.data import aspect
from mindone_opensora.data.windows import Shape
from mindone_opensora.diffusion.multistep import fast_steps
from mindone_opensora.diffusion.process import END_TIME
from mindone_opensora.media.video import probe_clip
from mindone_opensora.modeling.diffusion import DenoiserArchitecture, DiffusionModel, Source
from mindone_opensora.modeling.request import SampleSettings
from mindone_opensora.sampling.few_steps import choose_steps
from mindone_opensora.sampling.prompts import split_paths
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.parts import is_all_in_one

log = logging.getLogger(__name__)

_USUAL_FRAMES = 51
_LEAST_ACTIVATIONS = 5  # a block's input, and the queries, keys, values and result of its attention
_BYTES_OF_A_VALUE = 5  # a decoded clip is on the host in fp32 and in uint8


def _shaped_like(references: Sequence[Path], usual: Sequence[int]) -> tuple[int, int]:
    """Return the size of about the usual area that has the images' proportions."""
    area, step = math.prod(usual), math.gcd(*usual, 32)  # the usual sides suit the model, which needs 32 at most
    sizes = {}
    for name in references:
        image = probe_clip(name)
        scale = math.sqrt(area / (image.height * image.width)) / step
        sizes[step * max(1, round(image.height * scale)), step * max(1, round(image.width * scale))] = name
    if len(sizes) > 1:
        first, second, *_ = sizes.values()
        raise UserError(
            f"{first} and {second} have different proportions, and these videos share one size.",
            "Sample them apart, or set image_size, to which both are then stretched.",
        )
    return next(iter(sizes))


class Defaults:
    """What stands under a user's options: the family's own defaults, and over them what the weights remember."""

    def __init__(
        self,
        model: type[DiffusionModel],
        architecture: DenoiserArchitecture,
        remembered: Layer,
        experts: int = 1,
        model_path: str | None = None,
        few_steps: FewSteps | None = None,
    ) -> None:
        """`model_path` is the pipeline that the user has named, if any. Distilled weights bring `few_steps`."""
        self.few_steps = few_steps
        self.model, self.origin, self.record = model, remembered.origin, dict(remembered.settings)
        in_use = self.record | {"ckpt_path": self.origin} | ({"model_path": model_path} if model_path else {})
        self.source = Source(in_use, experts, is_run=bool(self.record.keys() - {"model_path"}))
        self.usual = model.sampling_defaults(architecture, self.source)
        if experts == 1:
            self.record.pop("boundary_ratio", None)
        if "model_path" not in model.sampling_options and is_all_in_one(self.record.get("model_path", "")):
            self.record |= dict.fromkeys(("vae_checkpoint", "t5_model_name_or_path"), self.record.pop("model_path"))

    @classmethod
    def of(cls, model: DiffusionModel) -> "Defaults":
        """Those of a model that is about to be trained."""
        return cls(type(model), model.architecture, Layer("The run", model.record()))

    def _like_the_files(self, options: ConditioningConfig, usual: Fields, keeps_size: bool) -> Fields:
        """Return the size that has their proportions, and the length of a video that is shorter than the usual."""
        images, videos = (
            [path for cell in cells for path in split_paths(cell)] for cells in (options.reference_path, options.video)
        )
        found: Fields = {}
        if (
            self.model.follows_references
            and (videos or images)
            and not (keeps_size or options.make_control == "outpaint")
        ):
            found["image_size"] = _shaped_like(videos or images, usual["image_size"])
        if videos and options.loop == 1:
            frames = min(probe_clip(path).num_frames for path in dict.fromkeys(videos))
            if frames < aspect.frame_count(str(usual.get("num_frames") or _USUAL_FRAMES)):
                found["num_frames"] = frames - (frames - 1) % self.model.frame_step
        return found

    def under(self, config: SampleConfig) -> SampleConfig:
        model, video, usual, record = self.model, config.video, dict(self.usual), dict(self.record)
        if interval := usual.pop("frame_interval", None):
            usual["save_fps"] = video.fps / interval
        left_out = set(model.recorded_facts)
        if video.resolution or "aspect_ratio" in video.model_fields_set:
            left_out.add("image_size")
        if config.sampling.text_embed_folder:
            left_out.add("aes")
        if "guidance_scale" in config.sampling.model_fields_set:
            left_out.add("guidance_scale_2")
        keeps_size = bool(video.image_size) or "image_size" in left_out
        record |= self._like_the_files(config.conditioning, usual | record, keeps_size)
        layers = [
            Layer(origin, {name: value for name, value in settings.items() if name not in left_out})
            for origin, settings in ((model.name, usual), (self.origin, record))
        ]
        given = config.model_dump(exclude_unset=True)
        if chosen := choose_steps(config.sampling, self.few_steps):
            layers.append(Layer("The schedule", chosen.defaults(self.source.experts)))
            given["sampling"] = given.get("sampling", {}) | {"sigmas": chosen.sigmas}
        completed = resolve(SampleConfig, [*layers, Layer("The settings", given)])
        foreign = options_with(SampleConfig, Trait.PER_MODEL) - set(model.sampling_options)
        for name, (section, field) in options_of(SampleConfig).items():
            if name in foreign and getattr(getattr(completed, str(section)), name) != field.default:
                raise UserError(f"{name} does not apply to {model.name}.", "Leave it unset.")
        return completed


def size_of(video: VideoConfig) -> Shape:
    height, width = video.image_size or aspect.image_size(video.resolution or "240p", video.aspect_ratio)
    return aspect.frame_count(video.num_frames or _USUAL_FRAMES), height, width


def settings_of(config: SampleConfig, model: DiffusionModel) -> SampleSettings:
    sampling, video = config.sampling, config.video
    if video.image_size and video.resolution:
        raise UserError("Both image_size and resolution are set.", "Keep one, and set the other to None.")
    if video.image_size and "aspect_ratio" in video.model_fields_set:
        log.warning("aspect_ratio has no effect: it belongs to resolution, and image_size is set.")
    if sampling.sigmas:
        model.require_flow()
    samplers = dict.fromkeys((*model.samplers, *(get_args(Transition) if model.is_flow() else ())))
    if sampling.sampler not in samplers:
        raise UserError(
            f"These are weights of {model.name}, which {sampling.sampler} cannot sample.",
            f"Set sampler to {' or '.join(samplers)}.",
        )
    if (sampling.guidance_channels or 0) > (channels := model.architecture.latent_channels):
        raise UserError(f"guidance_channels is {sampling.guidance_channels}.", f"Use at most {channels}.")
    settings = SampleSettings(
        *size_of(video),
        fps=video.fps,
        steps=sampling.sampling_steps,
        guidance=max(sampling.guidance_scale, model.least_guidance),
        shift_times=sampling.use_timestep_transform,
        sampler=sampling.sampler,
        guided_channels=sampling.guidance_channels,
        dynamic_guidance=sampling.dynamic_guidance,
        flow_shift=sampling.flow_shift,
        boundary=sampling.boundary_ratio and END_TIME * sampling.boundary_ratio,
        guidance_2=sampling.guidance_scale_2,
        sigmas=tuple(map(float, sampling.sigmas)) if sampling.sigmas else None,
        sparsity=sampling.sparsity,
        dense_share=sampling.dense_share,
        strength=config.conditioning.strength,
    )
    if not settings.steps_left:
        raise UserError(
            f"A strength of {settings.strength} leaves none of {settings.steps} step(s).", "Raise one of the two."
        )
    if sampling.fast:
        settings = settings._replace(fast_steps=fast_steps(settings.steps_left))
    model.check_settings(settings)
    if settings.sparsity and (settings.frames == 1 or settings.dense_steps >= settings.steps_taken):
        log.warning("sparsity has no effect on one frame, or where dense_share leaves no step.")
    if "dense_share" in sampling.model_fields_set and not settings.sparsity:
        log.warning("dense_share has no effect without sparsity.")
    if sampling.fast:
        usual = settings.steps_left
        log.info("fast takes %d steps in place of %d of %s.", settings.steps_taken, usual, settings.sampler)
    return settings


def negative_prompt_of(sampling: SamplingConfig, model: DiffusionModel) -> str | None:
    """None stands for the model's null caption."""
    return sampling.negative_prompt or (None if model.has_null_caption else "")


def require_room(model: DiffusionModel, settings: SampleSettings, config: SampleConfig, videos: int, kept: int) -> None:
    """`videos` are asked for, and `kept` of them stay in memory."""
    batch, size = min(config.sampling.batch_size, videos), "x".join(map(str, settings.shape))
    halves = 2 if settings.is_guided and not config.parallel.split_guidance else 1
    held = model.activations(
        BatchShape(batch * halves, *settings.shape), config.parallel.sequence_parallel_shards, LoraConfig()
    )
    activations = _LEAST_ACTIVATIONS * held.tokens * held.width
    job, smaller = f"Denoising {batch} video(s) of {size}", "Lower the size, num_frames or batch_size"
    if device.current() == "CPU":
        require_memory(job, 4 * activations, host_memory(), "the host", f"{smaller}.")
    elif not device.is_simulated():
        remedy = f"{smaller}, or use more sequence_parallel_shards."
        require_memory(job, 2 * activations, card.memory_gib() * GIB, "the card", remedy)
    if config.sampling.use_vae_decode:
        values, loops = 3 * math.prod(settings.shape), config.conditioning.loop
        needed = values * (_BYTES_OF_A_VALUE + (loops - 1) * batch + max(kept - 1, 0))
        job = f"Decoding {max(kept, 1)} video(s) of {loops} clip(s) of {size}"
        require_memory(job, needed, host_memory(), "the host", "Lower the size, num_frames, loop or num_samples.")
