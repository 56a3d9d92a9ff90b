"""The `data` section: the table, its buckets and the loader."""

from typing import Any, Literal

from mindone_opensora.config.section import Section, option


class DataConfig(Section):
    csv_path: str | None = option(None, "Table of clips and captions.")
    video_folder: str | None = option(None, "Folder that the table's paths start from; by default the table's own.")
    bucket_config: dict[str, dict[int, Any]] | None = option(None, "resolution: {frames: [probability, batch size]}.")
    image_size: tuple[int, int] | None = option(None, "Height and width of one fixed bucket, instead of bucket_config.")
    num_frames: int = option(51, "Frames of the fixed bucket.", ge=1)
    batch_size: int = option(1, "Clips per rank in the fixed bucket.", ge=1)
    frame_stride: int = option(1, "Take every Nth frame.", ge=1)
    drop_remainder: bool = option(False, "Leave out the clips that do not fill a bucket's last batch.")
    short_clips: Literal["drop", "repeat_last"] = option("drop", "What becomes of a clip shorter than every bucket.")
    views_per_clip: int | None = option(None, "Choose each window among this many fixed ones.", ge=1)
    cache_folder: str | None = option(None, "Train from the embeddings and latents that `cache` stored here.")
    num_parallel_workers: int = option(2, "Decoding processes per rank.", ge=1)
