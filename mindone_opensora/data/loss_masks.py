"""Finds each clip's loss mask, and checks that it lies over the clip."""

import logging
import os
from dataclasses import replace
from pathlib import Path

from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.columns import USUAL
from mindone_opensora.data.dataset import Companion, Dataset, Part
from mindone_opensora.data.folders import IMAGE_SUFFIX, MEDIA_SUFFIX
from mindone_opensora.data.inspection import file_remarks, look_at_files, rates_of
from mindone_opensora.data.table import Table
from mindone_opensora.data.text_files import printable
from mindone_opensora.media.colours import TRANSPARENCY
from mindone_opensora.media.excerpt import Cut
from mindone_opensora.media.video import probe_clip

log = logging.getLogger(__name__)

_RATIO_TOLERANCE = 0.02


def _masks_in(folder: Path) -> dict[str, list[Path]]:
    """By their paths within the folder, without the suffix."""
    if not folder.is_dir():
        raise UserError(f"loss_mask_folder {printable(str(folder))} is not a folder.", "Check its path.")
    found: dict[str, list[Path]] = {}
    for path in sorted(folder.rglob("[!.]*")):
        if MEDIA_SUFFIX.fullmatch(path.suffix):
            found.setdefault(path.relative_to(folder).with_suffix("").as_posix(), []).append(path)
    return found


def _mask_of(clip: Path, masks: dict[str, list[Path]]) -> Path | None:
    """The mask whose path has the most in common with the end of the clip's."""
    for name in (clip, clip.with_suffix("")):  # a.mp4.png tells the mask of a.mp4 from that of a.jpg
        for depth in range(1, len(name.parts)):
            match masks.get("/".join(name.parts[depth:])):
                case [only]:
                    return only
                case [first, second, *_]:
                    raise UserError(f"Both {first} and {second} are masks of {clip}.", "Keep one.")
    return None


def _names(dataset: Dataset, part: Part) -> list[str]:
    config, folder = part.config, part.config.loss_mask_folder
    masks, names, lacking = _masks_in(Path(folder)) if folder else {}, [], []
    for clip in part.clips:
        name = dataset.details.get(clip, USUAL).mask
        if not name and (path := (masks and _mask_of(dataset.path(clip), masks)) or config.loss_mask_path):
            name = os.path.relpath(os.path.realpath(path), dataset.root)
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


def _misfit(mask: list[int] | str, clip: list[int]) -> str | None:
    if isinstance(mask, str):
        return mask
    if mask[0] not in (1, clip[0]):
        return f"it has {mask[0]} frames, and the clip {clip[0]}"
    if abs(mask[1] / mask[2] / (clip[1] / clip[2]) - 1) > _RATIO_TOLERANCE:
        return f"it is {mask[1]}x{mask[2]}, which has other proportions than the clip's {clip[1]}x{clip[2]}"
    return None


def _require_opaque(masks: Table, rows: list[int], config: DataConfig) -> None:
    """Some paint what counts onto a transparent layer, and others what does not."""
    for row, remarks in file_remarks(replace(masks, cuts={}), rows, config).items():
        if TRANSPARENCY in remarks:
            raise UserError(
                f"The loss mask {printable(masks.names[row])} has transparent pixels, which may or may not count.",
                "Save it without transparency: white where the loss counts, and black elsewhere.",
            )


def _require_equal_sizes(dataset: Dataset, masks: Table, rows: list[int], config: DataConfig) -> None:
    """A crop is given in the clip's pixels."""
    cropped = [row for row in rows if config.transform_name == "crop" or (row in masks.cuts and masks.cuts[row].crop)]
    of_masks, of_clips = (
        dict(look_at_files(replace(masks, names=names, cuts={}), cropped, config, None, probe_clip))
        for names in (masks.names, dataset.names)
    )
    for row in (row for row in cropped if of_masks[row][1:] != of_clips[row][1:]):
        raise UserError(
            f"{printable(dataset.name(row))} is cropped, and its loss mask has another size.",
            f"Give {printable(masks.names[row])} the height and width of the whole clip.",
        )


def loss_masks(dataset: Dataset, config: DataConfig) -> Companion | None:
    """Return None if no clip has one. A mask takes its clip's crop, and a moving one its range and windows too."""
    parts = dataset.parts_under(config)
    if not any(each.mask for each in dataset.details.values()) and not any(
        part.config.loss_mask_folder or part.config.loss_mask_path for part in parts
    ):
        return None
    names, cuts = [name for part in parts for name in _names(dataset, part)], {}
    for clip, cut in dataset.cuts.items():
        if names[clip] and not IMAGE_SUFFIX.fullmatch(Path(names[clip]).suffix):
            cuts[clip] = cut
        elif names[clip] and cut.crop:
            cuts[clip] = Cut(None, None, cut.crop)
    table = Table(dataset.root, names, dataset.captions, dataset.sizes, True, cuts)
    for own, clips, *_ in parts:
        masked = [clip for clip in clips if names[clip]]
        for clip, size in look_at_files(table, masked, own, None, probe_clip, False, "av", *rates_of(own)):
            if reason := _misfit(size, dataset.sizes[clip].tolist()):
                raise UserError(
                    f"The loss mask {printable(names[clip])} of {printable(dataset.name(clip))} cannot be used: "
                    f"{printable(reason)}.",
                    "Give an image with the clip's proportions, or a video that also has its frames and its rate.",
                )
        _require_opaque(table, masked, own)
        _require_equal_sizes(dataset, table, masked, own)
    return Companion(replace(dataset, names=names, cuts=cuts))
