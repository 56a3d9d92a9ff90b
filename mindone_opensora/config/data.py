"""The `data` section: the table, its buckets and the loader."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, field_validator, model_validator

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.buckets import (
    MAX_BATCH_SIZE,
    MAX_BUCKET_FRAMES,
    BatchShape,
    BucketConfig,
    Entry,
    Resolution,
    Side,
    named_resolutions,
    resolution,
)
from mindone_opensora.config.section import Section, Trait, option

Transform = Literal["resize_crop", "area_crop", "center", "crop", "stretch"]
_FITTING = (
    "How frames are fitted; area_crop averages as it shrinks, crop only enlarges, and stretch takes the whole clip."
)
ShortClips = Literal["keep", "drop", "repeat_last"]
DATA_RULES = 2
MAX_VIEWS = 2_000_000  # the frames that a file may have


def _known_encoding(name: str | None) -> str | None:
    try:
        "a".encode(name or "utf-8")
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is not a text encoding; try utf-8, gbk, cp1252 or shift_jis") from None
    return name


Encoding = Annotated[str | None, AfterValidator(_known_encoding)]


class TableConfig(Section):
    # These are free on resume, as the dataset's digest tells whether they have changed the clips or captions.
    csv_path: str | None = option(
        None, "Table of clips and captions (CSV, JSONL, Parquet), or a folder of them.", Trait.FREE
    )
    video_folder: str | None = option(
        None, "Folder that the table's paths start from; by default the table's own.", Trait.FREE
    )
    video_column: str | None = option(None, "Column of paths; by default `path` or `video`.", Trait.FREE)
    caption_column: str | None = option(None, "Column of captions; by default `text` or `caption`.", Trait.FREE)
    table_encoding: Encoding = option(
        None, "Encoding of the table, as in shift_jis; by default it is detected.", Trait.FREE
    )

    def as_data(self) -> "DataConfig":
        return DataConfig(**self.model_dump())


class DataConfig(TableConfig):
    frame_step: ClassVar[int] = 1  # the family's lengths are a multiple of this, plus one
    released_sizes: ClassVar[tuple[tuple[int, int], ...]] = ()  # that named resolutions lack, in landscape

    trigger_word: str | None = option(
        None, "Replaces [trigger], or goes in front of each caption.", Trait.FREE, max_length=200
    )
    use_ranges: bool = option(True, "Honour the columns start, end, cut and crop; False takes whole files.", Trait.FREE)
    filter_data: bool = option(
        False, "Also probe the files whose sizes the table gives, and leave out the bad ones.", Trait.FREE
    )

    bucket_config: BucketConfig | None = option(
        None, "resolution: {frames: [probability, batch size]}.", Trait.ORDERING
    )
    image_size: tuple[Side, Side] | None = option(
        None, "Height and width of one fixed bucket; overrides bucket_config.", Trait.ORDERING
    )
    num_frames: int = option(51, "Frames of the fixed bucket.", Trait.ORDERING, ge=1, le=MAX_BUCKET_FRAMES)
    batch_size: int = option(1, "Clips per rank in the fixed bucket.", Trait.ORDERING, ge=1, le=MAX_BATCH_SIZE)
    target_fps: float | None = option(
        None, "Resample videos to this frame rate; by default they keep theirs.", Trait.ORDERING, ge=1, le=240
    )
    frame_stride: int = option(1, "Take every Nth frame.", Trait.ORDERING, ge=1, le=1000)
    random_stride: bool = option(False, "Draw each sample's stride from 1 to frame_stride.")
    transform_name: Transform = option("resize_crop", _FITTING)
    drop_remainder: bool = option(False, "Leave out the clips that do not fill a bucket's last batch.", Trait.ORDERING)
    small_clips: Literal["keep", "drop"] = option(
        "keep", "Train a clip below every resolution at its own size.", Trait.ORDERING
    )
    short_clips: ShortClips = option(
        "keep", "For a video shorter than every bucket; keep takes its own length.", Trait.ORDERING
    )
    views_per_clip: int | None = option(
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
