"""The `data` section: the table, its buckets and the loader."""

from pathlib import Path
from typing import Literal

from pydantic import field_validator, model_validator

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.buckets import (
    MAX_BATCH_SIZE,
    MAX_BUCKET_FRAMES,
    BatchShape,
    BucketConfig,
    Entry,
    Resolution,
    Side,
    resolution,
)
from mindone_opensora.config.section import Section, option

Transform = Literal["resize_crop", "center", "crop", "stretch"]


class DataConfig(Section):
    csv_path: str | None = option(None, "Table of clips and captions (CSV, JSONL, Parquet), or a folder of them.")
    video_folder: str | None = option(None, "Folder that the table's paths start from; by default the table's own.")
    video_column: str | None = option(None, "Column of paths; by default `path` or `video`.")
    caption_column: str | None = option(None, "Column of captions; by default `text` or `caption`.")
    table_encoding: str | None = option(None, "Encoding of the table, as in shift_jis; by default it is detected.")
    use_ranges: bool = option(True, "Honour the columns start, end, cut and crop; False takes whole files.")
    filter_data: bool = option(False, "Also probe the files whose sizes the table gives, and leave out the bad ones.")

    bucket_config: BucketConfig | None = option(None, "resolution: {frames: [probability, batch size]}.")
    image_size: tuple[Side, Side] | None = option(
        None, "Height and width of one fixed bucket; overrides bucket_config."
    )
    num_frames: int = option(51, "Frames of the fixed bucket.", ge=1, le=MAX_BUCKET_FRAMES)
    batch_size: int = option(1, "Clips per rank in the fixed bucket.", ge=1, le=MAX_BATCH_SIZE)
    target_fps: float | None = option(
        None, "Resample videos to this frame rate; by default they keep theirs.", ge=1, le=240
    )
    frame_stride: int = option(1, "Take every Nth frame.", ge=1, le=1000)
    random_stride: bool = option(False, "Draw each sample's stride from 1 to frame_stride.")
    transform_name: Transform = option(
        "resize_crop", "How frames are fitted; crop only ever enlarges, and stretch also spreads over the whole clip."
    )
    drop_remainder: bool = option(False, "Leave out the clips that do not fill a bucket's last batch.")
    short_clips: Literal["drop", "repeat_last"] = option("drop", "What becomes of a clip shorter than every bucket.")
    views_per_clip: int | None = option(
        None, "Choose each window among this many fixed ones; by default any, or one if latents are cached.", ge=1
    )

    cache_folder: str | None = option(None, "Train from the embeddings and latents that `cache` stored here.")
    text_embed_folder: str | None = option(None, "Read embeddings from the old port's .npz files in this folder.")
    vae_latent_folder: str | None = option(
        None, "Read per-frame latents from the old port's .npz files in this folder."
    )

    video_backend: Literal["av", "decord"] = option("av", "Video decoder; decord needs the `decord` extra.")
    num_parallel_workers: int = option(2, "Decoding processes per rank.", ge=1, le=256)
    prefetch_size: int = option(4, "Batches that each rank loads ahead.", ge=1, le=256)
    decode_timeout: float = option(60.0, "Seconds without progress after which a decoder is killed.", gt=0, le=86_400)
    max_bad_clips: int | None = option(
        None, "Stop when more clips than this fail on one rank; by default 1% of the table, and at least 10.", ge=0
    )

    def resolutions(self) -> list[tuple[str, Resolution, dict[int, Entry]]]:
        """Return each resolution's name, sizes and lengths."""
        if self.image_size:
            return [("fixed", Resolution(0, {"1": self.image_size}), {self.num_frames: (1.0, self.batch_size)})]
        if not self.bucket_config:
            raise UserError("The size to train at is not given.", "Set bucket_config, or image_size and num_frames.")
        return [
            (name, resolution(name).rounded(self.side_step), lengths) for name, lengths in self.bucket_config.items()
        ]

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
    def is_cached_by_default(self) -> bool:
        """Whether `plan` may count on a cache, although the config names none."""
        return False

    @property
    def image_list(self) -> Path | None:
        """The list of the images that the clips start from, if they are not the clips' first frames."""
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
            raise ValueError("stretch spreads the frames over the whole clip; with target_fps, use resize_crop")
        if self.target_fps and self.vae_latent_folder:
            raise ValueError("target_fps cannot resample the latents in vae_latent_folder; set cache_folder instead")
        return self

    @field_validator("table_encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(f"{name!r} is not a text encoding; try utf-8, gbk, cp1252 or shift_jis") from None
        return name
