"""The config of `sample`."""

from typing import Any, Literal

from pydantic import field_validator

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.registry import DEFAULTS
from mindone_opensora.config.buckets import Side
from mindone_opensora.config.encoders import DecoderConfig, TextConfig
from mindone_opensora.config.few_steps import SCHEDULES, levels_or_name
from mindone_opensora.config.schema import CommandConfig, ParallelConfig
from mindone_opensora.config.section import AnySection, Section, Trait, option

MAX_SAMPLES = 1_000_000
MAX_PROMPT_LENGTH = 10_000
MAX_REFERENCE_IMAGES = 16
# These options have an entry for each prompt, or one for all.
PER_PROMPT = ("reference_path", "last_image", "video", "mask", "mask_strategy")


def check_prompt_length(prompt: str, where: str) -> None:
    if len(prompt) > MAX_PROMPT_LENGTH:
        raise UserError(f"{where} has {len(prompt):,} characters.", f"Shorten it to {MAX_PROMPT_LENGTH:,}.")


def _without_list(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


class SamplingConfig(Section):
    ckpt_path: str = option(
        DEFAULTS["weights"], "A run's folder, a checkpoint, a weight file or a hub name.", Trait.COMMAND
    )
    ckpt_path_2: str | None = option(
        None,
        "For a model of two experts: the low-noise one; by default the pipeline's.",
        Trait.LOADING,
        Trait.PER_MODEL,
    )
    use_ema: bool = option(True, "Take a run's averaged weights, if it kept any.", Trait.LOADING)
    model_path: str | None = option(
        None,
        "A diffusers pipeline that supplies the VAE, T5 and the schedule.",
        Trait.DEFERRED,
        Trait.LOADING,
        Trait.PER_MODEL,
    )
    image_encoder_path: str | None = option(
        None,
        "For a model that has an image encoder: its weights; by default the pipeline's.",
        Trait.DEFERRED,
        Trait.LOADING,
        Trait.PER_MODEL,
    )
    lora_path: str | list[str] | None = option(
        None, "LoRA runs or files, to merge into those weights; repeatable.", Trait.LORA
    )
    lora_strength: float | list[float] = option(
        1.0, "Factor on all LoRAs, or on each; 1 is as trained.", Trait.DEFERRED, Trait.LORA
    )
    lora_path_2: str | list[str] | None = option(None, "LoRAs for the low-noise expert.", Trait.PER_MODEL, Trait.LORA)
    lora_strength_2: float | list[float] | None = option(
        None, "Factor on those; by default lora_strength.", Trait.PER_MODEL, Trait.LORA
    )
    captions: list[str] = option([], "Prompts.", Trait.COMMAND, Trait.MACHINE)
    prompt_path: str | None = option(
        None, "Prompts from a file: the lines of a .txt, or a .csv, .json or .toml.", Trait.COMMAND, Trait.MACHINE
    )
    row_settings: list[str] = option(
        [], "Options that each row of that file sets for itself; by default those that no flag sets.", Trait.COMMAND
    )
    text_embed_folder: str | None = option(
        None, "Prompts as the .npz embeddings of infer_t5.py, in name order.", Trait.COMMAND, Trait.PER_MODEL
    )
    output_path: str = option("samples", "Folder for the results.", Trait.COMMAND, Trait.MACHINE)
    save_latent: bool = option(False, "Also keep each sample's latents, in denoised_latents/.", Trait.COMMAND)
    use_vae_decode: bool = option(True, "False keeps only the latents, for `decode`.", Trait.COMMAND)
    save_format: Literal["mp4", "gif", "png"] | None = option(
        None, "By default mp4, or png for a single frame.", Trait.COMMAND
    )
    num_samples: int = option(1, "Videos for each prompt.", ge=1, le=MAX_SAMPLES)
    batch_size: int = option(1, "Videos that are denoised together.", Trait.MACHINE, ge=1)
    seed: int = option(42, "With the prompt, decides the noise.", ge=0)
    sampler: Literal["rflow", "ddpm", "ddim", "dpm", "unipc", "euler", "renoise"] = option(
        "rflow", "The solver, among those that suit the model; by default the model's own.", Trait.DEFERRED
    )
    sampling_steps: int = option(30, "Denoising steps; by default the model's own.", Trait.DEFERRED, ge=1, le=1000)
    sigmas: list[float] | str | None = option(
        None,
        f"The noise levels, already shifted, or {', '.join(SCHEDULES)}; by default those of a distilled model or LoRA.",
        Trait.DEFERRED,
    )
    fast: bool = option(False, "Take half of those steps, with a solver of its own in place of sampler.")
    int8: bool = option(False, "Multiply in int8, which is faster and smaller, and changes the video.", Trait.LOADING)
    sparsity: float = option(
        0.0,
        "Share of the scores that attention leaves out, as in 0.64. It changes the video.",
        Trait.PER_MODEL,
        ge=0,
        lt=1,
    )
    dense_share: float = option(
        0.3, "With sparsity: the share of steps, from the first, that stay dense.", Trait.PER_MODEL, ge=0, le=1
    )
    guidance_scale: float = option(
        7.0, "Weight of the prompt; 1 is no guidance. By default the model's own.", Trait.DEFERRED, ge=0
    )
    guidance_scale_2: float | None = option(
        None, "The same for the low-noise expert; by default guidance_scale.", Trait.DEFERRED, Trait.PER_MODEL, ge=0
    )
    boundary_ratio: float | None = option(
        None,
        "Noise level below which that expert runs; by default the model's own.",
        Trait.DEFERRED,
        Trait.PER_MODEL,
        gt=0,
        le=1,
    )
    flow_shift: float | None = option(
        None,
        "Shift of the steps towards noise; by default the model's own.",
        Trait.DEFERRED,
        Trait.PER_MODEL,
        gt=0,
        le=1000,
    )
    negative_prompt: str = option(
        "", "What guidance steers away from; by default the model's own, or its null caption.", Trait.DEFERRED
    )
    dynamic_guidance: bool = option(
        False, "Vary the guidance from step to step, if the model has a curve for it.", Trait.PER_MODEL
    )
    guidance_channels: int | None = option(
        None, "Guide only the first channels; by default the model's own.", Trait.DEFERRED, ge=1
    )
    use_timestep_transform: bool = option(
        True, "Shift times towards noise; a run remembers its own choice.", Trait.DEFERRED, Trait.PER_MODEL
    )
    aes: float | None = option(
        None,
        "Aesthetic score to append to prompts; by default the model's own, or none.",
        Trait.DEFERRED,
        Trait.PER_MODEL,
    )
    flow: float | None = option(None, "Motion score to append to prompts.", Trait.PER_MODEL)
    camera_motion: str | None = option(None, "Camera motion to append to prompts, as in 'pan right'.", Trait.PER_MODEL)

    _one_is_no_list = field_validator("lora_path", "lora_strength", "lora_path_2", "lora_strength_2")(_without_list)
    _levels_or_name = field_validator("sigmas", mode="before")(levels_or_name)

    def check_complete(self) -> None:
        given = [name for name in ("captions", "prompt_path", "text_embed_folder") if getattr(self, name)]
        if len(given) > 1:
            raise UserError(f"Both {given[0]} and {given[1]} are set.", "Keep one of them.")
        if not given:
            raise UserError("There is no prompt.", 'Pass --captions "..." or --prompt_path FILE.')
        for number, prompt in enumerate(self.captions, 1):
            check_prompt_length(prompt, f"Prompt {number}")
        check_prompt_length(self.negative_prompt, "negative_prompt")


class VideoConfig(Section):
    image_size: tuple[Side, Side] | None = option(
        None, "Height and width; by default a run's own, or else 240p.", Trait.DEFERRED
    )
    resolution: str | None = option(None, "A named size such as 720p, instead of image_size.")
    aspect_ratio: str = option("9:16", "Height:width of the named size, so 9:16 is landscape.", Trait.DEFERRED)
    num_frames: str | None = option(
        None, "A count, or 2s, 4s, 8s or 16s; by default a run's own, or the model's.", Trait.DEFERRED
    )
    fps: float = option(
        24, "Frame rate that conditions the model and is written to the file.", Trait.DEFERRED, ge=1, le=240
    )
    save_fps: float | None = option(
        None, "Frame rate of the file alone, in place of fps.", Trait.DEFERRED, Trait.COMMAND, ge=0.01, le=1000
    )


class ConditioningConfig(Section):
    reference_path: list[str] = option([], "For each prompt, or once for all: images or videos joined by `;`.")
    last_image: list[str] = option([], "Likewise: the frame on which the video ends; with loop, one for each clip.")
    video: list[str] = option([], "Likewise: a video to change with strength, or one that controls the model.")
    mask: list[str] = option([], "Likewise: an image or a video that is white where that control is to be generated.")
    mask_strategy: list[str] = option(
        [], "Likewise: where the references go; by default 0, the beginning.", Trait.PER_MODEL
    )
    reference_images: list[str] = option(
        [], "Pictures of subjects that every video shows.", max_length=MAX_REFERENCE_IMAGES
    )
    strength: float | None = option(
        None, "How far video is changed: the share of the steps that are taken.", gt=0, le=1
    )
    conditioning_scale: float | list[float] = option(
        1.0, "Factor on a control's effect, or on that of each block of its branch.", Trait.PER_MODEL
    )
    make_control: Literal["edges", "grey", "inpaint", "outpaint"] | None = option(
        None, "Take video as plain footage, and make this control of it.", Trait.PER_MODEL
    )
    loop: int = option(1, "Clips to chain into one video.", Trait.PER_MODEL, ge=1, le=1000)
    condition_frame_length: int = option(
        5,
        "Latent frames by which chained clips overlap; by default the model's own.",
        Trait.DEFERRED,
        Trait.PER_MODEL,
        ge=0,
    )
    condition_frame_edit: float = option(0.0, "How far the overlap may change.", Trait.PER_MODEL, ge=0, le=1)
    align: int | None = option(None, "Snap the positions in mask_strategy to multiples of this.", Trait.PER_MODEL, ge=1)

    @field_validator("last_image", "video", "mask", "reference_images", mode="before")
    @classmethod
    def _one_is_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    _one_is_no_list = field_validator("conditioning_scale")(_without_list)


class PromptEncoderConfig(TextConfig):
    traits = (Trait.DEFERRED, Trait.LOADING)


class SamplingRanksConfig(ParallelConfig):
    split_guidance: bool = option(False, "Compute the two halves of guidance on different ranks.")


class SampleConfig(CommandConfig):
    alternatives = (("captions", "prompt_path", "text_embed_folder"), ("image_size", "resolution"))

    sampling: SamplingConfig = SamplingConfig()
    video: VideoConfig = VideoConfig()
    conditioning: ConditioningConfig = ConditioningConfig()
    vae: DecoderConfig = DecoderConfig()
    text: PromptEncoderConfig = PromptEncoderConfig()
    parallel: SamplingRanksConfig = SamplingRanksConfig()

    def chosen_for(self, section: type[AnySection]) -> AnySection:
        """Return a family's own section, with what is set here of its pipeline and its encoders."""
        chosen = self.sampling.model_dump(include={"model_path", "image_encoder_path"}, exclude_unset=True)
        chosen |= self.vae.model_dump(exclude_unset=True) | self.text.model_dump(exclude_unset=True)
        return section(**{name: value for name, value in chosen.items() if name in section.model_fields})

    def check_complete(self) -> None:
        self.sampling.check_complete()
