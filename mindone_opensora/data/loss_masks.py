"""Finds each clip's loss mask, and checks that it lies over the clip."""

import logging
from pathlib import Path

from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.aligned import Aligned, NamedFiles, aligned, name_in, require_fit
from mindone_opensora.data.columns import USUAL
from mindone_opensora.data.dataset import Companion, Dataset, Part
from mindone_opensora.data.text_files import printable

log = logging.getLogger(__name__)


def _names(dataset: Dataset, part: Part) -> list[str]:
    config, folder = part.config, part.config.loss_mask_folder
    masks, names, lacking = NamedFiles(folder, "loss_mask_folder") if folder else None, [], []
    for clip in part.clips:
        name = dataset.details.get(clip, USUAL).mask
        if not name and (path := (masks and masks.of(dataset.path(clip))) or config.loss_mask_path):
            name = name_in(dataset, path)
        if not name and folder:
            lacking.append(printable(dataset.name(clip)))
        names.append(name)
    if lacking and len(lacking) == len(names):
        raise UserError(
            f"{folder} holds a mask for no clip of {config.csv_path}.",
            f"Give each mask the name of its clip, as in {Path(dataset.names[part.clips[0]]).stem}.png.",
        )
    if lacking:
        log.warning("%s has no mask for %s, so all of their pixels count.", folder, listing(lacking, 5))
    return names


def inspect_loss_masks(dataset: Dataset, config: DataConfig) -> Aligned | None:
    """Return None if no clip has one."""
    parts = dataset.parts_under(config)
    if not any(each.mask for each in dataset.details.values()) and not any(
        part.config.loss_mask_folder or part.config.loss_mask_path for part in parts
    ):
        return None
    return aligned(dataset, config, [name for part in parts for name in _names(dataset, part)], "loss mask", True)


def loss_masks(dataset: Dataset, config: DataConfig) -> Companion | None:
    if not (masks := inspect_loss_masks(dataset, config)):
        return None
    require_fit(dataset, masks.faults)
    return Companion(masks.files)
