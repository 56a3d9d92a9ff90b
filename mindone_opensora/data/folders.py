"""Finds the clips in a folder, and the files that hold their captions."""

import logging
import os
import re
from collections.abc import Container
from pathlib import Path

from mindone_opensora.base.errors import UserError
from mindone_opensora.data.columns import Wanted
from mindone_opensora.data.text_files import printable
from mindone_opensora.media.frame_folder import frame_names

logger = logging.getLogger(__name__)

_FIRST_SUFFIX = re.compile(
    r"\.(mp4|m4v|mov|mkv|webm|avi|flv|wmv|mpe?g|ts|m2?ts|3gp|ogv|mxf|y4m|gif|a?png|jpe?g|webp|bmp|tiff?|avif)", re.I
)
MEDIA_SUFFIX = re.compile(rf"{_FIRST_SUFFIX.pattern}|\.(vob|dv|m2[tv]|jfif|hei[cf]|hif)", re.I)
# What trainers, editors and phones keep beside a clip or a note.
_SIDECAR_SUFFIX = re.compile(
    r"(\.(txt|caption|md|html?|pdf|jsonl?|[ct]sv|parquet|toml|ya?ml|xml|xmp|aae|srt|vtt|np[yz]|pth?|safetensors"
    r"|py|sh|log|bak|zip|wav|mp3))?",
    re.I,
)
IMAGE_SUFFIX = re.compile(r"\.(png|jpe?g|jfif|webp|bmp|tiff?|avif|hei[cf]|hif)", re.I)
# As in Hugging Face's folders of videos, and in diffusion-pipe's.
CAPTION_TABLES = ("metadata.jsonl", "metadata.csv", "metadata.parquet", "captions.json")

Found = tuple[dict[str, Path | None], list[Path]]  # each clip's name with its caption file, and the tables among them


def _holds_frames(folder: Path) -> bool:
    """Whether it has images, and no videos or captions of its own."""
    names = [name for name in os.listdir(folder) if name[0] != "."]
    own = [name for name in names if MEDIA_SUFFIX.fullmatch(Path(name).suffix) or name.lower().endswith(".txt")]
    return bool(own) and len(frame_names(own)) == len(own)


def _captioned_strays(files: list[str], clips: list[str], captions: Container[str]) -> list[str]:
    """The files of other suffixes that have a caption to themselves. Their content decides whether they are clips."""
    known, stems, strays = set(clips), {Path(name).stem for name in clips}, []
    for name in sorted(files):
        stem, suffix = os.path.splitext(name)
        if name in known or name[0] == "." or _SIDECAR_SUFFIX.fullmatch(suffix):
            continue
        if name in captions or (stem in captions and stem not in stems):
            strays.append(name)
        elif stem in captions:
            logger.info("%s is not read, as its caption belongs to a clip of the same name.", printable(name))
    return strays


def _walk(folder: Path, wanted: Wanted) -> Found:
    ending = wanted.caption_extension.lower()

    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}.", "Check its permissions.")

    found, tables, visited = {}, [], set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        visited.add(os.path.realpath(parent))
        folders[:] = sorted(f for f in folders if f[0] != "." and os.path.realpath(Path(parent, f)) not in visited)
        if wanted.data_rules > 1:  # of the names of one folder, take one, and no link if there is a choice
            links_first = sorted(folders, key=lambda name: not Path(parent, name).is_symlink())
            distinct = {os.path.realpath(Path(parent, name)): name for name in links_first}
            visited.update(distinct)
            folders[:] = sorted(distinct.values())
        if wanted.masks:
            folders[:] = [name for name in folders if os.path.realpath(Path(parent, name)) not in wanted.masks]
            files = [name for name in files if os.path.realpath(Path(parent, name)) not in wanted.masks]
        texts = {name[: -len(ending)]: Path(parent, name) for name in files if name.lower().endswith(ending)}
        files = [name for name in files if not name.lower().endswith(ending)]
        tables += [Path(parent, name) for name in CAPTION_TABLES if name in files][:1]
        clips = [name for name in files if name[0] != "." and MEDIA_SUFFIX.fullmatch(Path(name).suffix)]
        # A folder of images is one clip if a caption lies beside it, and is not that of a video of the same name.
        captioned = texts.keys() - {Path(name).stem for name in clips}
        of_frames = {name for name in folders if name in captioned and _holds_frames(Path(parent, name))}
        folders[:] = [name for name in folders if name not in of_frames and wanted.subfolders]
        clips += of_frames
        for clip in (Path(parent, name) for name in clips + _captioned_strays(files, clips, texts)):
            found[clip.relative_to(folder).as_posix()] = texts.get(clip.name) or texts.get(clip.stem)
    return found, tables


def _under_first_rules(folder: Path, found: dict[str, Path | None], tables: list[Path]) -> Found:
    """A run that began under data_rules 1 must find the same clips as it did then."""
    found = {
        name: text
        for name, text in found.items()
        if _FIRST_SUFFIX.fullmatch(Path(name).suffix) or (folder / name).is_dir()
    }
    return found, [] if any(found.values()) else [table for table in tables if table.stem == "metadata"]


def is_of_kind(name: str, media: str) -> bool:
    return media == "all" or (media == "images") == bool(IMAGE_SUFFIX.fullmatch(Path(name).suffix))


def find_clips(folder: Path, wanted: Wanted) -> Found:
    found = _walk(folder, wanted)
    return _under_first_rules(folder, *found) if wanted.data_rules == 1 else found
