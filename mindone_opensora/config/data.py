"""The `data` section: the table, its buckets and the loader."""

import math
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import AfterValidator, ValidationError, ValidationInfo, field_validator, model_validator

from mindone_opensora.base.errors import UserError, suggest
from mindone_opensora.config.buckets import (
    MAX_BATCH_SIZE,
    MAX_BUCKET_FRAMES,
    BatchShape,
    BucketConfig,
    Entry,
    ListedSize,
    Resolution,
    Side,
    named_resolutions,
    resolution,
    sizes_at_ratios,
    sizes_within,
)
from mindone_opensora.config.datasets import SIZES, DatasetOptions, dataset_option, not_inherited, under_our_names
from mindone_opensora.config.section import Section, Trait, option

Transform = Literal["resize_crop", "area_crop", "center", "crop", "stretch"]
_FITTING = (
    "How frames are fitted; area_crop averages as it shrinks, crop only enlarges, and stretch takes the whole clip."
)
ShortClips = Literal["keep", "drop", "repeat_last"]
DATA_RULES = 3
MAX_VIEWS = 2_000_000  # the frames that a file may have
MAX_DATASETS = 1000
LEAST_SIDE_STEP = 16  # of a size that follows from a clip or an area: a patch of two latents
_ONE_OF_SEVERAL = "one of several datasets"
LISTED = "listed"  # the name of the resolution of bucket_area and size_buckets


class ListedBucket(NamedTuple):
    frames: int  # that a clip must have, before they are rounded down to a length that the family allows
    size: ListedSize


def _known_encoding(name: str | None) -> str | None:
    try:
        "a".encode(name or "utf-8")
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is not a text encoding; try utf-8, gbk, cp1252 or shift_jis") from None
    return name


Encoding = Annotated[str | None, AfterValidator(_known_encoding)]


class TableConfig(Section):
    # These are free on resume, as the dataset's digest tells whether they have changed the clips or captions.
    csv_path: str | None = dataset_option(
        None, "Table of clips and captions (CSV, JSONL, Parquet), or a folder of them.", Trait.FREE
    )
    video_folder: str | None = dataset_option(
        None, "Folder that the table's paths start from; by default the table's own.", Trait.FREE
    )
    video_column: str | None = dataset_option(None, "Column of paths; by default `path` or `video`.", Trait.FREE)
    caption_column: str | None = dataset_option(None, "Column of captions; by default `text` or `caption`.", Trait.FREE)
    table_encoding: Encoding = dataset_option(
        None, "Encoding of the table, as in shift_jis; by default it is detected.", Trait.FREE
    )

    def as_data(self) -> "DataConfig":
        return DataConfig(**self.model_dump())


class DataConfig(DatasetOptions, TableConfig):
    frame_step: ClassVar[int] = 1  # the family's lengths are a multiple of this, plus one
    released_sizes: ClassVar[tuple[tuple[int, int], ...]] = ()  # that named resolutions lack, in landscape
    size_options: ClassVar[tuple[str, ...]] = SIZES

    dataset_config: str | None = option(
        None, "File of several datasets: our YAML, or the TOML of musubi-tuner or diffusion-pipe.", Trait.FREE
    )
    datasets: list[dict[str, Any]] = option(
        [],
        "The same in place: for each a `path`, and the options in which it differs.",
        Trait.FREE,
        max_length=MAX_DATASETS,
    )
    trigger_word: str | None = dataset_option(
        None, "Replaces [trigger], or goes in front of each caption.", Trait.FREE, max_length=200
    )
    use_ranges: bool = dataset_option(
        True, "Honour the columns start, end, cut and crop; False takes whole files.", Trait.FREE
    )
    filter_data: bool = option(
        False, "Also probe the files whose sizes the table gives, and leave out the bad ones.", Trait.FREE
    )

    bucket_config: BucketConfig | None = dataset_option(
        None, "resolution: {frames: [probability, batch size]}.", Trait.ORDERING
    )
    image_size: tuple[Side, Side] | None = dataset_option(
        None, "Height and width of one fixed bucket; overrides bucket_config.", Trait.ORDERING
    )
    num_frames: int = dataset_option(51, "Frames of the fixed bucket.", Trait.ORDERING, ge=1, le=MAX_BUCKET_FRAMES)
    batch_size: int = dataset_option(1, "Clips per rank in the fixed bucket.", Trait.ORDERING, ge=1, le=MAX_BATCH_SIZE)
    target_fps: float | None = dataset_option(
        None, "Resample videos to this frame rate; by default they keep theirs.", Trait.ORDERING, ge=1, le=240
    )
    frame_stride: int = dataset_option(1, "Take every Nth frame.", Trait.ORDERING, ge=1, le=1000)
    random_stride: bool = option(False, "Draw each sample's stride from 1 to frame_stride.")
    transform_name: Transform = dataset_option("resize_crop", _FITTING)
    drop_remainder: bool = option(False, "Leave out the clips that do not fill a bucket's last batch.", Trait.ORDERING)
    small_clips: Literal["keep", "drop"] = dataset_option(
        "keep", "Train a clip below every resolution at its own size.", Trait.ORDERING
    )
    short_clips: ShortClips = dataset_option(
        "keep", "For a video shorter than every bucket; keep takes its own length.", Trait.ORDERING
    )
    views_per_clip: int | None = dataset_option(
        None, "Choose each window among this many fixed ones; by default they cover the clip.", ge=1, le=MAX_VIEWS
    )
    max_views_per_clip: int = option(16, "The most windows with which a cache covers a clip.", ge=1, le=MAX_VIEWS)
    data_rules: int = option(
        DATA_RULES,
        "Version of the rules that make samples of clips; a run keeps its own.",
        Trait.ORDERING,
        ge=1,
        le=DATA_RULES,
    )

    cache_folder: str | None = option(
        None, "Train from the embeddings and latents that `cache` stored here.", Trait.NOTED
    )
    cache_dtype: Literal["half", "fp32"] = option(
        "half", "Precision of a cache's entries; half keeps fp32 for those that it would harm.", Trait.NOTED
    )
    use_recorded_table: bool = option(
        False,
        "Train from the table that the cache recorded, without the footage; implied if no table is given or found.",
        Trait.FREE,
    )
    text_embed_folder: str | None = option(None, "Read embeddings from the old port's .npz files in this folder.")
    vae_latent_folder: str | None = option(
        None, "Read per-frame latents from the old port's .npz files in this folder."
    )

    video_backend: Literal["av", "decord"] = option(
        "av", "Video decoder; decord needs the `decord` extra.", Trait.NOTED
    )
    num_parallel_workers: int = option(2, "Decoding processes per rank.", Trait.FREE, ge=1, le=256)
    prefetch_size: int = option(4, "Batches that each rank loads ahead.", Trait.FREE, ge=1, le=256)
    decode_timeout: float = option(
        60.0, "Seconds without progress after which a decoder is killed.", Trait.FREE, gt=0, le=86_400
    )
    max_lost_share: float = option(
        0.1, "Stop when a larger share of the table cannot be trained on.", Trait.FREE, ge=0, le=1
    )
    max_bad_clips: int | None = option(
        None,
        "Clips that may fail on one rank; by default 1% of the table or 10, within max_lost_share.",
        Trait.FREE,
        ge=0,
    )

    def each_dataset(self) -> list["DataConfig"]:
        """Return the options of each dataset, as if it were the only one."""
        return [self._dataset(entry) for entry in self.datasets] or [self]

    def _dataset(self, entry: dict[str, Any]) -> "DataConfig":
        cleared = {"datasets", *not_inherited(entry, self.size_options)}
        settings = {name: value for name, value in self if name not in cleared} | entry
        own = self.model_validate(settings, context=_ONE_OF_SEVERAL)
        return self.model_construct(self.model_fields_set - cleared | entry.keys(), **dict(own))

    def require_clips(self) -> None:
        if not (self.csv_path or self.datasets):
            raise UserError("csv_path is not set.", "Pass --csv_path, or --dataset_config for several datasets.")

    def allowed_length(self, frames: int) -> int:
        """Round down to a length that the family takes."""
        return frames - (frames - 1) % self.frame_step

    def at_length(self, frames: int) -> "DataConfig":
        """Return the same sizes with this length alone. Each takes the batch size of the next length that it lists."""
        table = {}
        for name, lengths in (self.bucket_config or {}).items():
            usable = {length: entry for length, entry in lengths.items() if entry[1]}
            if longer := [length for length in usable if length >= frames]:
                odds, batch_size = usable[min(longer)]
                table[name] = {frames: (odds[0] if isinstance(odds, tuple) else odds, batch_size)}
        sizes = list(dict.fromkeys((frames, height, width) for _, height, width in self.size_buckets))
        if self.bucket_config and not (table or self.image_size or self.has_listed_buckets):
            raise UserError(
                f"{self.csv_path or 'The run'} has windows of {frames} frames, and bucket_config ends below that.",
                "Add that length to bucket_config, or lower target_frames or max_frames.",
            )
        lengths_now = {"num_frames": frames, "frame_buckets": [frames], "size_buckets": sizes}
        return self.model_copy(update=lengths_now | {"bucket_config": table or None})

    def own_lengths(self) -> list[int]:
        """Return the lengths that take the place of the buckets' own. With `full`, that is the greatest."""
        lengths = [self.max_frames] if self.frame_extraction == "full" else self.target_frames
        return sorted(set(map(self.allowed_length, lengths)))

    @property
    def has_listed_buckets(self) -> bool:
        return bool(self.bucket_area or self.size_buckets)

    def listed_buckets(self) -> list[ListedBucket]:
        if not self.bucket_area:
            return [ListedBucket(frames, ListedSize(w / h, h, w)) for frames, h, w in self.size_buckets]
        area, step = self.bucket_area, math.lcm(self.side_step, LEAST_SIDE_STEP)
        sizes = sizes_at_ratios(area, self.aspect_ratios, step) if self.aspect_ratios else sizes_within(area, step)
        return [ListedBucket(frames, size) for frames in self.frame_buckets or [1, self.num_frames] for size in sizes]

    def resolutions(self) -> list[tuple[str, Resolution, dict[int, Entry]]]:
        """Return each resolution's name, sizes and lengths."""
        if self.image_size:
            return [("fixed", Resolution(0, {"1": self.image_size}), {self.num_frames: (1.0, self.batch_size)})]
        if not self.bucket_config:
            raise UserError("The size to train at is not given.", "Set bucket_config, or image_size and num_frames.")
        return [(name, self._sizes_of(name), lengths) for name, lengths in self.bucket_config.items()]

    def _sizes_of(self, name: str) -> Resolution:
        """Each released size takes the place of its aspect ratio, in the named resolution that is nearest to it."""
        table, named = resolution(name).rounded(self.side_step), named_resolutions()
        for height, width in self.released_sizes if self.data_rules > 1 else ():
            nearest = min(named, key=lambda each: abs(named[each].pixels - height * width))
            if nearest == name.lower() and not (height % self.side_step or width % self.side_step):
                table = table.with_size(height, width).with_size(width, height)
        return table

    def batch_shapes(self) -> list[tuple[str, list[BatchShape]]]:
        """For each length of each resolution that can be drawn, return its name and a shape for each aspect ratio."""
        found = []
        for dataset in self.each_dataset():
            for config in [dataset.at_length(frames) for frames in dataset.own_lengths()] or [dataset]:
                found += [entry for entry in config._own_batch_shapes() if entry not in found]
        return found

    def _own_batch_shapes(self) -> list[tuple[str, list[BatchShape]]]:
        if self.has_listed_buckets:
            by_length: dict[int, list[BatchShape]] = {}
            for frames, size in self.listed_buckets():
                shape = BatchShape(self.batch_size, self.allowed_length(frames), size.height, size.width)
                by_length.setdefault(shape.frames, []).append(shape)
            return [(LISTED, shapes) for shapes in by_length.values()]
        return [
            (name, [BatchShape(batch_size, frames, *size) for size in table.sizes.values()])
            for name, table, lengths in self.resolutions()
            for frames, (odds, batch_size) in lengths.items()
            if batch_size and (min(odds) if isinstance(odds, tuple) else odds) > 0
        ]

    @property
    def side_step(self) -> int:
        """The sides of bucket_config's resolutions are rounded to its multiples."""
        return 1

    @property
    def has_exact_sizes(self) -> bool:
        """Whether a small clip that is kept must be enlarged, because the model may know no other size."""
        return False

    @property
    def is_cached_by_default(self) -> bool:
        """Whether `plan` may count on a cache, although the config names none."""
        return False

    @property
    def image_list(self) -> Path | None:
        """The list that gives each clip an image, if there is one."""
        return None

    @property
    def list_options(self) -> tuple[str, ...]:
        """The options that name lists of the training set, and mean nothing for another table."""
        return ()

    @property
    def prompt_list(self) -> Path | None:
        """If set, csv_path is a list of clips, whatever its name."""
        return None

    @field_validator("datasets")
    @classmethod
    def _under_our_names(cls, entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
        allowed, renamed = [name for name in cls.model_fields if Trait.PER_DATASET in cls.traits_of(name)], []
        for number, entry in enumerate(entries, 1):
            own = under_our_names(entry)
            for name in (name for name in own if name not in allowed):
                hint = "It holds for the whole run" if name in cls.model_fields else suggest(name, ["path", *allowed])
                raise ValueError(f"dataset {number} has no option '{name}'. {hint}")
            if not own.get("csv_path"):
                raise ValueError(f"dataset {number} has no path")
            renamed.append(own)
        return renamed

    @model_validator(mode="after")
    def _each_dataset_is_valid(self) -> "DataConfig":
        if self.datasets and self.csv_path:
            raise ValueError("csv_path and datasets both say where the clips are; make the table one of the datasets")
        for number, entry in enumerate(self.datasets, 1):
            try:
                self._dataset(entry)
            except ValidationError as error:
                problem = error.errors()[0]
                option_name = f"{problem['loc'][0]}: " if problem["loc"] else ""
                reason = problem["msg"].removeprefix("Value error, ")
                raise ValueError(f"datasets: in number {number}, {entry['csv_path']}: {option_name}{reason}") from None
        if not self.datasets:
            self.check_windows()
        return self

    @model_validator(mode="after")
    def _options_have_an_effect(self, info: ValidationInfo) -> "DataConfig":
        """One that is said of all datasets need serve only one of them."""
        if self.image_size and self.has_listed_buckets:
            raise ValueError("image_size gives the sizes, and so does bucket_area or size_buckets; unset one")
        datasets = [] if info.context == _ONE_OF_SEVERAL else self.each_dataset()
        for name, need in {name: need for own in datasets for name, need in own.idle_options().items()}.items():
            if all(name not in own.changed_options() or name in own.idle_options() for own in datasets):
                raise ValueError(f"{name} needs {need}")
        return self

    @model_validator(mode="after")
    def _windows_can_be_fixed(self) -> "DataConfig":
        if self.frame_extraction != "random" and (self.random_stride or self.views_per_clip):
            raise ValueError("frame_extraction fixes the windows, so random_stride and views_per_clip must be unset")
        if self.frame_extraction != "random" and self.transform_name == "stretch":
            raise ValueError("stretch takes the whole clip, so it has no frame_extraction; use area_crop")
        if self.text_embed_folder or self.vae_latent_folder:
            own = self.changed_options()
            if others := [name for name in own if name not in ("num_repeats", "loss_weight")] + self.datasets[:1]:
                name = "datasets" if self.datasets else others[0]
                raise ValueError(f"{name} cannot be used with the old port's .npz files; set cache_folder instead")
        return self

    @model_validator(mode="after")
    def _stride_can_vary(self) -> "DataConfig":
        if self.random_stride and (self.cache_folder or self.views_per_clip):
            raise ValueError("random_stride cannot be used with the fixed windows of cache_folder or views_per_clip")
        return self

    @model_validator(mode="after")
    def _rate_can_be_chosen(self) -> "DataConfig":
        if self.target_fps and self.transform_name == "stretch":
            raise ValueError("stretch spreads the frames over the whole clip; with target_fps, use area_crop")
        if self.target_fps and self.vae_latent_folder:
            raise ValueError("target_fps cannot resample the latents in vae_latent_folder; set cache_folder instead")
        return self


class PipelineDataConfig(DataConfig):
    """For the families that are released as pipelines, none of which the old port had."""

    transform_name: Transform = option("area_crop", _FITTING)

    @field_validator("text_embed_folder", "vae_latent_folder")
    @classmethod
    def _has_no_old_files(cls, folder: str | None) -> str | None:
        if folder:
            raise ValueError("this family cannot use the old port's files; set cache_folder")
        return folder
