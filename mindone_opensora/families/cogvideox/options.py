"""The config of the `cogvideox` family. What is particular to it has the name of upstream's flag."""

import os
import re
from pathlib import Path
from typing import Any, Literal

from pydantic import field_validator, model_validator

from mindone_opensora.config.buckets import MAX_BUCKET_FRAMES, MAX_SIDE, exact_size, resolution
from mindone_opensora.config.data import PipelineDataConfig
from mindone_opensora.config.diffusion import DiffusionConfig, DropoutConfig, LoraConfig, PreviewConfig
from mindone_opensora.config.encoders import text_stand_in
from mindone_opensora.config.section import Trait, option
from mindone_opensora.weights import pipeline

FRAME_STEP, SIDE_STEP = 8, 16
ATTENTION_LAYERS = ("to_q", "to_k", "to_v", "to_out.0")
_USUAL_RESOLUTION = "49x480x720"
_RELEASED = {f"cogvideox-{name}": name for name in ("2b", "5b", "5b-i2v")}
_RELEASED |= {"cogvideox1.5-5b": "1.5-t2v", "cogvideox1.5-5b-i2v": "1.5-i2v"}


def _nearest(value: int, step: int, least: int, most: int) -> int:
    return least + step * min(max((value - least + step // 2) // step, 0), (most - least) // step)


def _nearest_size(frames: int, *sides: int) -> list[int]:
    return [
        _nearest(frames, FRAME_STEP, 1, MAX_BUCKET_FRAMES),
        *(_nearest(s, SIDE_STEP, SIDE_STEP, MAX_SIDE) for s in sides),
    ]


def check_resolution(frames: int, height: int, width: int) -> None:
    valid, *sides = _nearest_size(frames, height, width)
    rules = []
    if valid != frames:
        rules.append(f"the frames must be {FRAME_STEP}N + 1")
    if sides != [height, width]:
        rules.append(f"height and width must be multiples of {SIDE_STEP}")
    if rules:
        raise ValueError(f"{', and '.join(rules)}; the nearest valid size is {valid}x{sides[0]}x{sides[1]}")


def parse_resolution(text: str) -> tuple[int, int, int]:
    numbers = [int(digits) for digits in re.findall(r"[0-9]{1,9}", text)]
    if not re.fullmatch(r"[0-9]{1,9}x[0-9]{1,9}x[0-9]{1,9}", text):
        guess = {3: numbers, 2: [49, *numbers]}.get(len(numbers))
        example = "x".join(map(str, _nearest_size(*guess))) if guess else _USUAL_RESOLUTION
        raise ValueError(f"write frames x height x width, as in {example}")
    frames, height, width = numbers
    check_resolution(frames, height, width)
    return frames, height, width


def _with_size(settings: dict[str, Any]) -> dict[str, Any]:
    try:
        frames, *sides = parse_resolution(str(settings.get("train_resolution")))
    except ValueError:  # the field's own validator reports it, under its name
        return settings
    return {"num_frames": frames, "image_size": sides, **settings}


class ListsConfig(PipelineDataConfig):
    frame_step, released_sizes = FRAME_STEP, ((480, 720), (768, 1360))
    size_options = (*PipelineDataConfig.size_options, "train_resolution")

    data_root: str | None = option(None, "Folder with lists of videos and prompts, in place of csv_path.", Trait.FREE)
    video_column: str | None = option(
        None, "With data_root, its list of videos (videos.txt); else the column of paths."
    )
    caption_column: str | None = option(None, "With data_root, its list of prompts (prompts.txt); else their column.")
    image_column: str | None = option(None, "List of images in data_root; by default each video's first frame.")
    train_resolution: str | None = option(None, f"Sets num_frames and image_size, as in {_USUAL_RESOLUTION}.")
    num_frames: int = option(49, "Frames of a clip.", ge=1, le=MAX_BUCKET_FRAMES)
    target_fps: float | None = option(
        None, "Resample videos to this frame rate; by default gen_fps, so that they keep their speed.", ge=1, le=240
    )

    @model_validator(mode="before")
    @classmethod
    def _fill_in_the_usual_options(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        implied: dict[str, Any] = {}
        if root := given.get("data_root"):
            root = os.path.expanduser(str(root))
            named = given.get("video_column") or ("videos.txt" if given.get("caption_column") else "")
            if given.get("csv_path") and not Path(str(given["csv_path"])).expanduser().is_relative_to(root):
                raise ValueError("data_root and csv_path both say where the clips are; unset one")
            if given.get("datasets"):
                raise ValueError("data_root and datasets both say where the clips are; unset one")
            implied["csv_path"] = str(Path(root, str(named)))
            given = {"cache_folder": str(Path(root, "cache")), **given, "data_root": root}
        return _with_size(given) | implied

    @field_validator("train_resolution")
    @classmethod
    def _is_a_resolution(cls, text: str | None) -> str | None:
        if text is not None:
            parse_resolution(text)
        return text

    @model_validator(mode="after")
    def _suits_cogvideox(self) -> "ListsConfig":
        if self.image_size:
            check_resolution(self.num_frames, *self.image_size)
        for name, lengths in (self.bucket_config or {}).items():
            for frames in lengths:
                check_resolution(
                    frames, *(exact_size(name) or next(iter(resolution(name).rounded(SIDE_STEP).sizes.values())))
                )
        size = (self.num_frames, *(self.image_size or ()))
        if self.train_resolution and parse_resolution(self.train_resolution) != size:
            raise ValueError("train_resolution disagrees with num_frames or image_size; give the size once")
        if self.image_column and not self.data_root:
            raise ValueError("image_column names a list in data_root, which is not set")
        if self.transform_name == "stretch" and (self.frame_stride != 1 or self.views_per_clip not in (None, 1)):
            raise ValueError("a stretched clip is used whole, so frame_stride and views_per_clip must be 1")
        return self

    @property
    def side_step(self) -> int:
        return SIDE_STEP

    @property
    def has_exact_sizes(self) -> bool:
        return any(map(exact_size, self.bucket_config or ()))

    @property
    def list_options(self) -> tuple[str, ...]:
        return ("data_root", "video_column", "caption_column", "image_column") if self.data_root else ()

    @property
    def is_cached_by_default(self) -> bool:
        return not (self.csv_path or self.datasets)  # the data_root that is yet to come brings a cache

    @property
    def image_list(self) -> Path | None:
        return Path(str(self.data_root), self.image_column) if self.image_column else None

    @property
    def prompt_list(self) -> Path | None:
        if self.data_root and self.csv_path == str(Path(self.data_root, self.video_column or "videos.txt")):
            return Path(self.data_root, self.caption_column or "prompts.txt")
        return None


class PipelineConfig(pipeline.PipelineConfig):
    preset: Literal["2b", "5b", "5b-i2v", "1.5-t2v", "1.5-i2v"] | None = option(
        None, "Without model_path: the released model whose form and schedule to take."
    )
    model_type: Literal["t2v", "i2v"] | None = option(None, "Refuse a model of the other type; by default any.")
    enable_tiling: bool = option(True, "Run the VAE on overlapping tiles, which saves memory and changes the values.")
    invert_image_scale: bool = option(
        True, "Scale 1.5's image latents as its sampler does; upstream's trainer makes them 2.04 times smaller."
    )


class TuningConfig(DropoutConfig):
    lora_rank: int | None = option(
        None, "Train adapters of this rank, in place of the next two options.", ge=1, le=4096
    )
    training_type: Literal["lora", "sft"] = option("lora", "Train adapters, or the whole transformer.")
    rank: int = option(128, "Rank of the adapters.", ge=1, le=4096)
    lora_alpha: float = option(64.0, "The adapters count alpha / rank times.", gt=0)
    target_modules: list[str] = option(
        list(ATTENTION_LAYERS), "Endings of the names of the blocks' layers to adapt.", min_length=1
    )

    @model_validator(mode="after")
    def _has_one_type(self) -> "TuningConfig":
        if self.lora_rank and self.training_type != "lora":
            raise ValueError("lora_rank does not go with training_type sft")
        return self


class PreviewListsConfig(PreviewConfig):
    validation_dir: str | None = option(None, "Folder with the lists for the previews of each validation.")
    validation_prompts: str = option("prompts.txt", "Its list of prompts.")
    validation_images: str = option("images.txt", "Its list of images, for image to video.")
    preview_steps: int = option(50, "Denoising steps of a preview.", ge=1, le=1000)
    gen_fps: int = option(15, "Frame rate of the previews and of the run's samples.", ge=1, le=240)

    @model_validator(mode="after")
    def _has_one_source(self) -> "PreviewListsConfig":
        if self.preview_prompts and self.validation_dir:
            raise ValueError("preview_prompts and validation_dir both give the previews' prompts; unset one")
        return self

    def lists(self) -> tuple[Path, Path] | None:
        if not self.validation_dir:
            return None
        folder = Path(self.validation_dir).expanduser()
        return folder / self.validation_prompts, folder / self.validation_images


class CogVideoXTrainConfig(DiffusionConfig):
    is_staged = True
    alternatives = (
        *DiffusionConfig.alternatives,
        ("data_root", "csv_path"),
        ("data_root", "datasets"),
        ("model_path", "preset"),
        ("model_path", "transformer"),
        ("pretrained_model_path", "transformer"),
        ("train_resolution", "num_frames"),
        ("train_resolution", "image_size"),
        *(("bucket_config", name) for name in ("train_resolution", "num_frames", "image_size")),
        ("lora_rank", "training_type"),
        ("lora_rank", "rank"),
        ("preview_prompts", "preview_prompt_path", "validation_dir"),
    )
    fills_cache = True

    data: ListsConfig = ListsConfig()
    model: PipelineConfig = PipelineConfig()
    tuning: TuningConfig = TuningConfig()
    preview: PreviewListsConfig = PreviewListsConfig()

    @classmethod
    def spelt_out(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return _with_size(settings)

    @model_validator(mode="after")
    def _keeps_the_speed(self) -> "CogVideoXTrainConfig":
        """A stretched clip, or one with a stride, has the speed that the user chose."""
        if self.data.transform_name != "stretch" and self.data.frame_stride == 1:
            vars(self)["data"] = self.data.with_default("target_fps", float(self.preview.gen_fps))
        return self

    @model_validator(mode="after")
    def _can_continue_a_lora(self) -> "CogVideoXTrainConfig":
        if self.model.initial_lora_path and self.tuning.training_type == "sft":
            raise ValueError("initial_lora_path does not go with training_type sft; merge it with base_lora_path")
        return self

    def adapters(self) -> LoraConfig:
        tuning = self.tuning
        if tuning.training_type == "sft":
            return LoraConfig()
        rank = tuning.lora_rank or tuning.rank
        return LoraConfig(lora_rank=rank, lora_alpha=tuning.lora_alpha, lora_targets=tuning.target_modules)

    def frame_rate(self) -> float:
        return self.preview.gen_fps

    def offline_settings(self) -> dict[str, str | None]:
        model = self.model
        preset = _RELEASED.get(str(model.model_path).rpartition("/")[2].lower())
        if not preset or Path(str(model.model_path)).exists():
            return model.text_stand_in()
        vae, text = model.vae_checkpoint or "random:full", model.t5_model_name_or_path or "random:xxl"
        released = {"model_path": None, "preset": preset, "vae_checkpoint": vae, "t5_model_name_or_path": text}
        return released | text_stand_in(text)
