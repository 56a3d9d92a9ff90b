"""diffusion-pipe's file of datasets, under our options. A directory becomes a dataset for each of its resolutions."""

import math
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.buckets import Frames, Side
from mindone_opensora.config.dataset_files.foreign import NO_CONTROL, ForeignTable, checked, tables_in

_REFUSED = {
    "control_path": NO_CONTROL,
    "online_captions": "captions are read once, so that a run can be resumed exactly",
}
_RATIO_DIGITS = 3


class _Shared(ForeignTable):
    num_repeats: PositiveFloat | None = None
    resolutions: list[Side | tuple[Side, Side]] = Field([])
    enable_ar_bucket: bool = False
    min_ar: PositiveFloat | None = None
    max_ar: PositiveFloat | None = None
    num_ar_buckets: int | None = Field(None, ge=1, le=1000)
    ar_buckets: list[PositiveFloat | tuple[Side, Side]] = Field([])
    frame_buckets: list[Frames] = Field([1])
    size_buckets: list[tuple[Side, Side, Frames]] = Field([])
    mask_path: str | None = None
    default_mask_file: str | None = None
    caption_prefix: str | None = None
    cache_shuffle_num: NonNegativeInt = 0
    cache_shuffle_delimiter: str = ", "
    shuffle_tags: bool = False
    skip_empty_caption: bool = True
    shuffle_metadata: bool = True  # the order on its disk; every epoch is shuffled here as there
    subsample_ratio: float = Field(1.0, gt=0, le=1)
    video_clip_mode: Literal["single_beginning", "single_middle"] = "single_beginning"  # copied from its main config


class _Directory(_Shared):
    path: str


def _ratios(directory: _Directory, where: str) -> list[float]:
    if not directory.enable_ar_bucket:
        return [1.0]
    ratios = [ratio[0] / ratio[1] if isinstance(ratio, tuple) else ratio for ratio in directory.ar_buckets]
    if not ratios:
        if not (directory.min_ar and directory.max_ar and directory.num_ar_buckets):
            raise UserError(f"{where} has enable_ar_bucket.", "Add min_ar, max_ar and num_ar_buckets, or ar_buckets.")
        ratios = np.geomspace(directory.min_ar, directory.max_ar, directory.num_ar_buckets).tolist()
    return sorted({round(ratio, _RATIO_DIGITS) for ratio in ratios})


def _sizes(directory: _Directory, where: str) -> list[dict[str, Any]]:
    if directory.size_buckets:
        return [{"size_buckets": [[frames, height, width] for width, height, frames in directory.size_buckets]}]
    if not directory.resolutions:
        raise UserError(f"{where} has no sizes.", "Add resolutions or size_buckets.")
    areas = {math.prod(size) if isinstance(size, tuple) else size**2 for size in directory.resolutions}
    shared = {"aspect_ratios": _ratios(directory, where), "frame_buckets": sorted({1, *directory.frame_buckets})}
    return [{"bucket_area": area, **shared} for area in sorted(areas)]


def _translated(directory: _Directory, where: str) -> list[dict[str, Any]]:
    captions = Path(directory.path, "captions.json")  # which takes the place of all .txt files
    lists_all_clips = directory.skip_empty_caption and captions.expanduser().is_file()
    settings: dict[str, Any] = {"path": str(captions) if lists_all_clips else directory.path}
    settings |= {"subfolders": False, "short_clips": "drop", "frame_stride": 1}
    settings["frame_extraction"] = "middle" if directory.video_clip_mode == "single_middle" else "head"
    if shuffles := directory.cache_shuffle_num or int(directory.shuffle_tags):
        settings |= {"tag_shuffles": shuffles, "tag_separator": directory.cache_shuffle_delimiter}
    repeats = (directory.num_repeats or 1) * max(shuffles, 1) * directory.subsample_ratio  # each shuffle is an item
    optional = {
        "num_repeats": repeats if repeats != 1 or directory.num_repeats else None,
        "caption_prefix": directory.caption_prefix,
        "loss_mask_folder": directory.mask_path,
        "loss_mask_path": directory.default_mask_file,
        "keep_uncaptioned": not directory.skip_empty_caption,
    }
    settings |= {name: value for name, value in optional.items() if value}
    return [settings | sizes for sizes in _sizes(directory, where)]


def datasets(settings: dict[str, Any], path: Path) -> list[dict[str, Any]]:
    tables = tables_in(settings, "directory", path)
    checked(_Shared, settings, str(path), _REFUSED)
    found = [(where, checked(_Directory, settings | table, where, _REFUSED)) for where, table in tables]
    return [entry for where, directory in found for entry in _translated(directory, where)]
