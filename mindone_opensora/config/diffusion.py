"""What the configs of all diffusion families have."""

from abc import abstractmethod
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field, field_validator, model_validator

from mindone_opensora.config.buckets import Frames, Side
from mindone_opensora.config.distillation import DistillationOptions
from mindone_opensora.config.encoders import TextConfig, VaeConfig, text_stand_in
from mindone_opensora.config.schema import Fraction, TrainConfig
from mindone_opensora.config.section import Section, Trait, option


class StartConfig(Section):
    pretrained_model_path: str | None = option(None, "Weights to start from; by default the model is new.", Trait.FREE)
    initial_lora_path: list[str] = option(
        [], "A LoRA to continue, with its own ranks and layers; for two experts, one for each.", Trait.FREE
    )
    initial_lora_strength: list[Annotated[float, Field(gt=0)]] = option([], "Factor on it; by default 1.", Trait.FREE)
    base_lora_path: list[str] = option([], "LoRAs to merge into the starting weights as they load.", Trait.FREE)
    base_lora_strength: list[float] = option([], "Factor on all of those, or on each; by default 1.")
    int8: bool = option(False, "Hold a LoRA's frozen model in int8, which changes its values a little.", Trait.NOTED)

    @field_validator(
        *("initial_lora_path", "initial_lora_strength", "base_lora_path", "base_lora_strength"),
        *("base_lora_path_2", "base_lora_strength_2"),  # of a family that has two experts
        mode="before",
        check_fields=False,
    )
    @classmethod
    def _one_is_a_list(cls, value: Any) -> Any:
        return [] if value in (None, ["None"]) else value if isinstance(value, list | tuple) else [value]

    @model_validator(mode="after")
    def _strengths_have_loras(self) -> "StartConfig":
        for kind in ("initial", "base"):
            if getattr(self, f"{kind}_lora_strength") and not getattr(self, f"{kind}_lora_path"):
                raise ValueError(f"{kind}_lora_strength needs {kind}_lora_path")
        return self

    def side(self) -> str | None:
        """Return which of a model's two experts the run trains: high, low or both."""
        return None

    def of_expert(self, side: str) -> "StartConfig":
        """Return the options with which a run trains one of the two alone."""
        return self

    def places_base_loras(self) -> bool:
        """Whether the options say which expert takes which, so that their names need not."""
        return False

    def turn_length(self) -> int:
        """Return the most updates in a row that each of two experts has in a round."""
        return 1

    def source(self) -> str | None:
        """Return the path or hub name of the denoiser's first weights."""
        return self.pretrained_model_path


class LoraConfig(Section):
    lora_rank: int | None = option(None, "Train adapters of this rank, and leave the model as it is.", ge=1, le=4096)
    lora_alpha: float | None = option(None, "The adapters count alpha / rank times; by default the rank.", gt=0)
    lora_targets: list[str] = option([], "Endings of the names of the blocks' layers to adapt; by default attention.")

    @model_validator(mode="after")
    def _has_a_rank(self) -> "LoraConfig":
        if self.lora_rank is None and (self.lora_alpha or self.lora_targets):
            raise ValueError("lora_alpha and lora_targets need lora_rank; a LoRA that is continued keeps its own")
        return self


class DropoutConfig(Section):
    """A family puts this option into a section of its own, by subclassing."""

    class_dropout_prob: Fraction | None = option(
        None, "Share of samples trained without their caption, for guidance; by default 0.1, and 0 for a LoRA."
    )


class PreviewConfig(Section):
    traits = (Trait.FREE,)

    preview_prompts: list[str] = option([], "Prompts to sample at each validation, always with the same noise.")
    preview_images: list[str] = option([], "For a model that starts from an image: one for each of those prompts.")
    preview_prompt_path: str | None = option(None, "Those prompts from a file, each with its own images and settings.")
    preview_size: tuple[Frames, Side, Side] | None = option(None, "Frames, height and width; by default a bucket's.")
    preview_steps: int = option(
        30, "Denoising steps of a preview; by default distilled weights take their own.", ge=2, le=1000
    )
    preview_guidance_scale: float | None = option(None, "Guidance of a preview; by default the model's own.", ge=0)

    @model_validator(mode="after")
    def _has_an_image_for_each_prompt(self) -> "PreviewConfig":
        if self.preview_images and len(self.preview_images) != len(self.preview_prompts):
            raise ValueError("preview_images must name one image for each of preview_prompts")
        if self.preview_prompt_path and (self.preview_prompts or self.lists()):
            raise ValueError("preview_prompt_path and another option both give the previews' prompts; unset one")
        return self

    @property
    def has_prompts(self) -> bool:
        return bool(self.preview_prompts or self.preview_prompt_path or self.lists())

    def lists(self) -> tuple[Path, Path] | None:
        """Return the files that list the prompts and their images, if the previews come from files."""
        return None


class DiffusionConfig(TrainConfig):
    alternatives = (
        *TrainConfig.alternatives,
        ("preview_prompt_path", "preview_prompts"),
        ("preview_prompt_path", "preview_images"),
    )
    needs_captions = splits_samples = True
    has_null_caption: ClassVar[bool] = False  # or else a dropped caption is the empty text
    is_staged: ClassVar[bool] = False  # whether its denoiser is a `StagedDenoiser`

    objective: str = option("denoising", "What the run minimises.")
    model: StartConfig = StartConfig()
    preview: PreviewConfig = PreviewConfig()

    @model_validator(mode="after")
    def _int8_is_frozen(self) -> "DiffusionConfig":
        if self.model.int8 and not self.trains_lora:
            raise ValueError("int8 weights cannot learn, so int8 needs lora_rank")
        return self

    @abstractmethod
    def adapters(self) -> LoraConfig: ...

    @property
    def trains_lora(self) -> bool:
        return bool(self.adapters().lora_rank or self.model.initial_lora_path)

    @property
    def can_stream(self) -> bool:
        return self.is_staged and self.trains_lora

    @property
    def preserves(self) -> bool:
        return any(each.preservation_weight for each in self.data.each_dataset())

    def distillation_options(self) -> DistillationOptions:
        """Return that section, which only a config with that objective has."""
        return next(part for _, part in self if isinstance(part, DistillationOptions))

    def caption_dropout(self) -> float:
        section = next((part for _, part in self if isinstance(part, DropoutConfig)), DropoutConfig())
        if section.class_dropout_prob is None:
            return 0.0 if self.trains_lora else 0.1
        return section.class_dropout_prob

    def empty_caption_share(self) -> float:
        """Return the share of samples that are trained with the empty text's embedding."""
        return 0.0 if self.has_null_caption else self.caption_dropout()

    def frame_rate(self) -> float:
        """Return the rate of the previews, and of the run's samples unless they are given another."""
        if self.data.target_fps:
            return max(self.data.target_fps / self.data.frame_stride, 1)
        return max(24 // self.data.frame_stride, 1)


class StandardDiffusionConfig(DiffusionConfig):
    """For a family that has no option names of its own to keep."""

    lora: LoraConfig = LoraConfig()
    vae: VaeConfig = VaeConfig()
    text: TextConfig = TextConfig()

    def adapters(self) -> LoraConfig:
        return self.lora

    def offline_settings(self) -> dict[str, str | None]:
        return text_stand_in(self.text.t5_model_name_or_path)

    def cleans_captions(self) -> bool:
        return self.text.clean_captions

    def keeps_words(self) -> bool:
        return self.text.clean_captions and self.text.keep_words
