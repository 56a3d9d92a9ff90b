"""Files that lie over their clips, such as masks and controls: finding them by name, and checking that they fit."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.places import Place, Stored, as_place, is_folder, real_path, relative_name
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.folders import MEDIA_SUFFIX
from mindone_opensora.data.inspection import file_remarks, look_at_files, rates_of
from mindone_opensora.data.table import Table
from mindone_opensora.data.text_files import printable
from mindone_opensora.media.colours import TRANSPARENCY
from mindone_opensora.media.excerpt import Cut
from mindone_opensora.media.video import probe_clip

_RATIO_TOLERANCE = 0.02

Size = Sequence[int]  # frames, height and width


def _files_in(folder: Place) -> Sequence[Place]:
    if isinstance(folder, Path):
        return sorted(folder.rglob("[!.]*"))
    return [parent / name for parent, _, names in folder.listed().walk() for name in names if name[0] != "."]


class NamedFiles:
    """A folder in which a clip's file has the clip's name."""

    def __init__(self, folder: str, option: str) -> None:
        self._files: dict[str, list[Place]] = {}  # by their paths within the folder, without the suffix
        if not is_folder(root := as_place(folder)):
            raise UserError(f"{option} {printable(folder)} is not a folder.", "Check its path.")
        for path in _files_in(root):
            if MEDIA_SUFFIX.fullmatch(path.suffix):
                self._files.setdefault(relative_name(path, root).removesuffix(path.suffix), []).append(path)
        for parent in {paths[0].parent for paths in self._files.values()} - {root}:  # which may hold a clip's frames
            self._files.setdefault(relative_name(parent, root), [parent])

    def of(self, file: Stored) -> Place | None:
        """Return the one whose path has the most in common with the end of the clip's."""
        clip = PurePosixPath(str(file))
        for name in (clip, clip.with_suffix("")):  # a.mp4.png tells the file of a.mp4 from that of a.jpg
            for depth in range(1, len(name.parts)):
                match self._files.get("/".join(name.parts[depth:])):
                    case [only]:
                        return only
                    case [first, second, *_]:
                        raise UserError(f"Both {first} and {second} belong to {file}.", "Keep one.")
        return None


def name_in(dataset: Dataset, path: Place | str) -> str:
    place = as_place(path) if isinstance(path, str) else path
    if isinstance(place, Path) and isinstance(dataset.root, Path):
        return os.path.relpath(real_path(place), dataset.root)
    return real_path(place).removeprefix(f"{dataset.root}/")


def misfit(own: Size, clip: Size, may_be_still: bool = True) -> str | None:
    if own[0] != clip[0] and not (may_be_still and own[0] == 1):
        return f"it has {own[0]} frames, and the clip {clip[0]}"
    if abs(own[1] / own[2] / (clip[1] / clip[2]) - 1) > _RATIO_TOLERANCE:
        return f"it is {own[1]}x{own[2]}, which has other proportions than the clip's {clip[1]}x{clip[2]}"
    return None


class Aligned(NamedTuple):
    files: Dataset
    faults: dict[int, str]  # by clip: the cause, as in "its mask a.png cannot be used: ..."


def stored_sizes(dataset: Dataset, names: list[str], clips: list[int], config: DataConfig) -> dict[int, Size | str]:
    """Return the size of each whole file, or the reason why it cannot be read."""
    table = Table(dataset.root, names, dataset.captions, dataset.sizes, has_captions=True)
    return dict(look_at_files(table, clips, config, None, probe_clip))


def aligned(dataset: Dataset, config: DataConfig, names: list[str], title: str, is_mask: bool) -> Aligned:
    """A video takes its clip's range, windows and crop: by frame if it has as many, and otherwise by time.

    A mask may also be an image, which takes the crop alone.
    """
    files, reasons = replace(dataset, names=names, cuts={}, leaders={}), {}
    table = Table(dataset.root, names, dataset.captions, dataset.sizes, True, files.cuts)
    for options, clips, *_ in dataset.parts_under(config):
        rows, by_time = [clip for clip in clips if names[clip]], []
        own_sizes, clip_sizes = (stored_sizes(dataset, each, rows, options) for each in (names, dataset.names))
        for clip in rows:
            own, whole, cut = own_sizes[clip], clip_sizes[clip], dataset.cuts.get(clip, Cut())
            if isinstance(own, str):
                reasons[clip] = own
                continue
            if isinstance(whole, str):  # the loader replaces that clip
                continue
            if (kept := cut if own[0] > 1 else Cut(crop=cut.crop)) != Cut():
                files.cuts[clip] = kept
            if (cut.crop or options.transform_name == "crop") and own[1:] != whole[1:]:
                reasons[clip] = f"the clip is cropped in pixels of {whole[1]}x{whole[2]}, and this is {own[1]}x{own[2]}"
            elif own[0] not in (1, whole[0]):
                by_time.append(clip)
            elif reason := misfit(own, whole, is_mask or dataset.sizes[clip, 0] == 1):
                reasons[clip] = reason
            elif own[0] > 1:
                files.leaders[clip] = dataset.names[clip]
        for clip, size in look_at_files(table, by_time, options, None, probe_clip, False, "av", *rates_of(options)):
            if reason := size if isinstance(size, str) else misfit(size, dataset.sizes[clip].tolist(), False):
                reasons[clip] = reason
        # Some paint a mask onto a transparent layer, and others the rest.
        for clip, remarks in file_remarks(replace(table, cuts={}), rows if is_mask else [], options).items():
            if TRANSPARENCY in remarks:
                reasons[clip] = "it has transparent pixels, which may stand for black or for white"
    return Aligned(files, {clip: f"its {title} {names[clip]} cannot be used: {why}" for clip, why in reasons.items()})


def require_fit(dataset: Dataset, faults: dict[int, str]) -> None:
    if faults:
        others = f" So it is with {len(faults) - 1} more, which `scan` lists." if len(faults) > 1 else ""
        raise UserError(
            f"{printable(dataset.name(min(faults)))}: {printable(faults[min(faults)])}.{others}",
            "Give an opaque file with the clip's proportions and frames. A mask may be one image for all frames.",
        )
