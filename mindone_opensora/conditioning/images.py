"""The image that each clip starts from in image-to-video training: a listed one, or its window's first frame."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.table import locate, read_table
from mindone_opensora.data.text_files import filled_lines
from mindone_opensora.media.excerpt import ClipFile
from mindone_opensora.media.transforms import Size, fit_frames
from mindone_opensora.media.video import open_clip


def listed_images(image_list: Path, count: int, partner: str | Path, encoding: str | None) -> list[Path]:
    """Return one for each of the `count` lines of the list `partner`. All are opened, so that none fails mid-run."""
    paths = [locate(image_list.parent, name) for name in filled_lines(image_list, encoding)]
    if len(paths) != count:
        raise UserError(
            f"{image_list} lists {len(paths)} images, but {partner} has {count} entries.", f"List exactly {count}."
        )
    for path in dict.fromkeys(paths):
        open_clip(path)
    return paths


def start_files(dataset: Dataset, config: DataConfig) -> list[ClipFile]:
    """Return, for each clip, its listed image, or else its own file."""
    if not config.image_list:
        return [dataset.file(clip) for clip in range(len(dataset))]
    table = read_table(config)
    images = listed_images(config.image_list, len(table.names), str(config.csv_path), config.table_encoding)
    rows = zip(
        map(table.label, range(len(images))), table.captions, images, strict=True
    )  # the dataset is these, less the bad ones
    kept = zip(map(dataset.name, range(len(dataset))), dataset.captions, strict=True)
    return [next(image for name, caption, image in rows if (name, caption) == clip) for clip in kept]


def read_images(paths: Sequence[ClipFile], size: Size, transform: str) -> np.ndarray:
    """Read the first frames, as uint8 [B, 1, H, W, 3]."""
    sources = map(open_clip, paths)
    return np.stack([fit_frames(source.frames([0]), 1, size, transform, source.is_still) for source in sources])
