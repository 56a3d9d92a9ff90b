"""musubi-tuner's file of datasets, under our options."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.buckets import Frames, Side
from mindone_opensora.config.dataset_files.foreign import NO_CONTROL, ForeignTable, checked, tables_in

log = logging.getLogger(__name__)

_REFUSED = {
    "fp_": "it serves FramePack",
    "multiple_target": "it serves models that make layers",
    **dict.fromkeys(("control_resolution", "no_resize_control", "flux_kontext_", "qwen_image_edit_"), NO_CONTROL),
    "subsets": "it belongs to sd-scripts, whose files are not read",
}
_SOURCES = ("image_directory", "video_directory", "image_jsonl_file", "video_jsonl_file")
_FOLDERS = ("cache_directory", "control_directory")
_FRAME_STEP = 4


class _General(ForeignTable):
    resolution: tuple[Side, Side] = (960, 544)  # width, height
    caption_extension: str | None = None
    batch_size: PositiveInt | None = None
    num_repeats: PositiveInt | None = None
    enable_bucket: bool = False
    bucket_no_upscale: bool = False

    @field_validator("resolution", mode="before")
    @classmethod
    def _one_side_is_a_square(cls, value: Any) -> Any:
        return (value, value) if type(value) is int else value


class _Dataset(_General):
    image_directory: str | None = None
    video_directory: str | None = None
    image_jsonl_file: str | None = None
    video_jsonl_file: str | None = None
    cache_directory: str | None = None
    control_directory: str | None = None
    target_frames: list[Frames] = Field([1], min_length=1)
    frame_extraction: Literal["head", "chunk", "slide", "uniform", "full"] = "head"
    frame_stride: PositiveInt = 1  # between the starts of windows
    frame_sample: PositiveInt = 1
    max_frames: Frames = 129
    source_fps: PositiveFloat | None = None


def _refuse_control_images(table: str, where: str) -> None:
    """Either all rows have numbered ones, or none has."""
    with suppress(OSError, ValueError, TypeError), open(Path(table).expanduser(), encoding="utf-8-sig") as file:
        for name in json.loads(file.readline(1 << 20)):
            if str(name).startswith("control_path_"):
                raise UserError(f"{where}: {name} in {table} cannot be honoured, as {NO_CONTROL}.", "Remove it.")


def _source(dataset: _Dataset, where: str) -> tuple[bool, dict[str, Any]]:
    """Return whether it holds videos, and the options that find them."""
    given = [name for name in _SOURCES if getattr(dataset, name)]
    if len(given) != 1:
        raise UserError(f"{where} has {' and '.join(given) or 'no source'}.", f"Give one of {', '.join(_SOURCES)}.")
    path, is_video = getattr(dataset, given[0]), given[0].startswith("video")
    if given[0].endswith("directory"):
        return is_video, {"path": path, "media": "videos" if is_video else "images", "subfolders": False}
    _refuse_control_images(path, where)
    return is_video, {"path": path, "video_folder": "."}


def _windows(dataset: _Dataset) -> dict[str, Any]:
    settings: dict[str, Any] = {"frame_extraction": dataset.frame_extraction, "short_clips": "drop", "frame_stride": 1}
    settings |= {"source_fps": dataset.source_fps} if dataset.source_fps else {"target_fps": None}
    if dataset.frame_extraction == "full":
        return settings | {"max_frames": dataset.max_frames}
    lengths = sorted({length - (length - 1) % _FRAME_STEP for length in dataset.target_frames})
    spacing = {"slide": {"window_step": dataset.frame_stride}, "uniform": {"window_count": dataset.frame_sample}}
    return settings | {"target_frames": lengths} | spacing.get(dataset.frame_extraction, {})


def _translated(dataset: _Dataset, where: str) -> dict[str, Any]:
    (is_video, settings), (width, height) = _source(dataset, where), dataset.resolution
    settings |= dataset.model_dump(include={"caption_extension", "batch_size", "num_repeats"}, exclude_none=True)
    settings |= {"control_folder": dataset.control_directory} if dataset.control_directory else {}
    if is_video:  # which always go by their aspect ratios
        return settings | {"bucket_area": width * height} | _windows(dataset)
    if for_videos := sorted(dataset.model_fields_set - {*_General.model_fields, *_SOURCES, *_FOLDERS}):
        raise UserError(f"{where}: {for_videos[0]} is for videos, and this dataset has images.", "Remove it.")
    settings |= {"frame_extraction": "head", "target_frames": [1]}
    if dataset.enable_bucket:
        return settings | {"bucket_area": width * height, "enlarge_clips": not dataset.bucket_no_upscale}
    return settings | {"size_buckets": [[1, height, width]]}


def datasets(settings: dict[str, Any], path: Path) -> list[dict[str, Any]]:
    tables, general = tables_in(settings, "datasets", path), settings.pop("general", {})
    if settings or not isinstance(general, dict):
        name = next(iter(settings), "general")
        raise UserError(f"{path}: '{name}' stands outside [general] and [[datasets]].", "Move it, or remove it.")
    checked(_General, general, f"{path}, [general]", _REFUSED)
    found = [(where, checked(_Dataset, general | table, where, _REFUSED)) for where, table in tables]
    if any(dataset.cache_directory for _, dataset in found):
        log.info("%s: cache_directory is not needed, as all datasets share cache_folder.", path)
    return [_translated(dataset, where) for where, dataset in found]
