"""The options in which the datasets of one run may differ, besides their tables and their buckets."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError, field_validator, model_validator

from mindone_opensora.config.buckets import MAX_BUCKET_FRAMES, MAX_SIDE, Frames, Side
from mindone_opensora.config.section import Section, Trait, option

MAX_REPEATS = 1_000_000
MAX_CAPTIONS = 1000  # of one clip
_MAX_LISTED = 1000
Ratio = Annotated[float, Field(ge=0.01, le=100)]
SIZES = ("bucket_config", "image_size", "bucket_area", "size_buckets")
PLACES = ("csv_path", "video_folder", "loss_mask_folder", "loss_mask_path", "control_folder")
_OF_AN_AREA = ("aspect_ratios", "frame_buckets", "enlarge_clips")
_EXTRACTION_OF = {"window_step": "slide", "window_count": "uniform", "max_frames": "full"}
_OTHER_NAMES = {
    **dict.fromkeys(("path", "folder", "directory"), "csv_path"),
    **dict.fromkeys(("is_reg", "is_regularization", "regularisation", "regularization"), "is_regularisation"),
    **{"repeats": "num_repeats", "weight": "loss_weight", "keep_tokens": "keep_tags"},
}
_OF_THE_SUBJECT = (
    *("num_repeats", "trigger_word", "caption_prefix", "preservation_weight"),
    *("loss_mask_folder", "loss_mask_path", "control_folder"),
)


def under_our_names(entry: Mapping[Any, Any]) -> dict[str, Any]:
    """Return one dataset's options. Raise a ValueError if it has one twice."""
    names = [_OTHER_NAMES.get(str(name).lower(), str(name).lower()) for name in entry]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"a dataset gives {twice[0]} under two names")
    own = dict(zip(names, entry.values(), strict=True))
    if "is_regularisation" in own:
        with suppress(ValidationError):  # reported with the other values
            own["is_regularisation"] = TypeAdapter(bool).validate_python(own["is_regularisation"])
    return own


def not_inherited(entry: Mapping[str, Any], sizes: Sequence[str] = SIZES) -> set[str]:
    """Name what is said of all datasets and does not hold for this one: the sizes if it has any, and the subject."""
    names = set(_OF_THE_SUBJECT if entry.get("is_regularisation") else ())
    if any(entry.get(name) for name in sizes):
        names |= {*sizes, *(() if entry.get("bucket_area") else _OF_AN_AREA)}
    return names


def dataset_option(default: Any, description: str, *traits: Trait, **limits: Any) -> Any:
    return option(default, description, Trait.PER_DATASET, *traits, **limits)


def _listed_option(description: str) -> Any:
    return dataset_option([], description, Trait.ORDERING, max_length=_MAX_LISTED)


class DatasetOptions(Section):
    """Those that are free on resume change the clips or the captions, which the dataset's digest tells."""

    num_repeats: float | None = dataset_option(
        None,
        "Times that each clip is seen in an epoch; by default 1, or what balances a regularisation dataset.",
        Trait.ORDERING,
        gt=0,
        le=MAX_REPEATS,
    )
    loss_weight: float = dataset_option(1.0, "Factor on the loss of each clip.", ge=0, le=1000)
    is_regularisation: bool = dataset_option(
        False, "For one of several datasets: it shows what the model knew, and gets no trigger word.", Trait.ORDERING
    )

    media: Literal["all", "images", "videos"] = dataset_option("all", "Which files of a folder to take.", Trait.FREE)
    subfolders: bool = dataset_option(True, "Also take the files in a folder's subfolders.", Trait.FREE)
    caption_extension: str = dataset_option(".txt", "Ending of the caption beside a clip.", Trait.FREE, min_length=1)
    keep_uncaptioned: bool = dataset_option(False, "Also train on clips that have no caption.", Trait.FREE)

    caption_separator: str | None = dataset_option(
        None, r"Splits a caption into several, of which each sample draws one; \n is a line break.", Trait.FREE
    )
    caption_prefix: str = dataset_option("", "Goes in front of each caption, as it is.", Trait.FREE, max_length=1000)
    tag_shuffles: int = dataset_option(
        0, "Orders of each caption's tags, of which each sample draws one.", Trait.FREE, ge=0, le=MAX_CAPTIONS
    )
    keep_tags: int = dataset_option(0, "Leading tags that are not shuffled.", Trait.FREE, ge=0, le=10_000)
    tag_separator: str = dataset_option(", ", "What stands between tags.", Trait.FREE, min_length=1)

    preservation_weight: float = dataset_option(
        0.0, "Weight of a loss that holds a LoRA to its model where the trigger word is replaced.", ge=0, le=1000
    )
    class_word: str = dataset_option("", "What replaces it there, as in person; by default nothing.", max_length=200)

    loss_mask_folder: str | None = dataset_option(
        None, "Images or videos with the clips' names; the loss counts where they are white.", Trait.FREE
    )
    loss_mask_path: str | None = dataset_option(None, "The mask of each clip that has none of its own.", Trait.FREE)
    control_folder: str | None = dataset_option(None, "Control videos with the clips' names.", Trait.FREE)
    use_controls: bool = dataset_option(
        True, "Honour the columns control, mask and references; False passes over them.", Trait.FREE
    )

    frame_extraction: Literal["random", "head", "middle", "chunk", "slide", "uniform", "full"] = dataset_option(
        "random", "How a clip's windows are chosen. Except with random, each is an item of every epoch.", Trait.ORDERING
    )
    target_frames: list[Frames] = _listed_option("Use a clip at each of these lengths, and not at its bucket's.")
    window_step: int | None = dataset_option(
        None, "For slide: frames between starts.", Trait.ORDERING, ge=1, le=1_000_000
    )
    window_count: int | None = dataset_option(
        None, "For uniform: windows of each length.", Trait.ORDERING, ge=1, le=MAX_BUCKET_FRAMES
    )
    max_frames: int = dataset_option(129, "For full: the greatest length.", Trait.ORDERING, ge=1, le=MAX_BUCKET_FRAMES)
    source_fps: float | None = dataset_option(
        None, "Take the videos to have this rate, and only drop frames for target_fps.", Trait.ORDERING, gt=0, le=1000
    )

    bucket_area: int | None = dataset_option(
        None, "Pixels of a frame, in place of bucket_config.", Trait.ORDERING, ge=32**2, le=(MAX_SIDE // 2) ** 2
    )
    aspect_ratios: list[Ratio] = _listed_option("Its ratios of width to height; by default all from 1:4 to 4:1.")
    frame_buckets: list[Frames] = _listed_option("Its lengths, of which a clip takes the longest that fits.")
    enlarge_clips: bool = dataset_option(True, "False leaves a clip below that area at its size.", Trait.ORDERING)
    size_buckets: list[tuple[Frames, Side, Side]] = _listed_option(
        "Frames, height and width of each bucket, in place of bucket_config."
    )

    @field_validator("caption_extension")
    @classmethod
    def _has_a_dot(cls, ending: str) -> str:
        return ending if "." in ending else f".{ending}"

    @field_validator("caption_separator")
    @classmethod
    def _line_break_as_typed(cls, separator: str | None) -> str | None:
        return separator.replace(r"\n", "\n") if separator else None

    @field_validator("target_frames", "frame_buckets", mode="before")
    @classmethod
    def _one_is_a_list(cls, lengths: Any) -> Any:
        return [lengths] if type(lengths) is int else lengths

    def changed_options(self) -> list[str]:
        """Name those of this class that differ from their defaults."""
        return [name for name, field in DatasetOptions.model_fields.items() if getattr(self, name) != field.default]

    def idle_options(self) -> dict[str, str]:
        """Return the options that are set and have no effect here, each with what it needs."""
        way = self.frame_extraction
        needs = {name: f"frame_extraction {own}" for name, own in _EXTRACTION_OF.items() if own != way}
        needs |= {} if self.tag_shuffles else {"keep_tags": "tag_shuffles"}
        needs |= {} if self.bucket_area else dict.fromkeys(_OF_AN_AREA, "bucket_area")
        changed = self.changed_options()
        return {name: need for name, need in needs.items() if name in changed}

    def check_windows(self) -> None:
        """Raise a ValueError. The run's own values may be incomplete, if each dataset supplies the rest."""
        if self.frame_extraction == "slide" and not self.window_step:
            raise ValueError("slide needs window_step; frame_stride means something else here, and skips frames")
        if self.frame_extraction == "uniform" and not self.window_count:
            raise ValueError("uniform needs window_count")
        if self.frame_extraction == "full" and self.target_frames:
            raise ValueError("full takes each clip's own length up to max_frames, so it has no target_frames")

    @model_validator(mode="after")
    def _has_one_kind_of_buckets(self) -> "DatasetOptions":
        if self.bucket_area and self.size_buckets:
            raise ValueError("bucket_area and size_buckets both give the sizes; unset one")
        return self
