"""Finds the clips in a folder, and the files that hold their captions."""

import logging
import os
import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from mindone_opensora.base import remote
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import unreadable, user_cache_folder, value_digest
from mindone_opensora.base.places import Place, names_in, real_path, relative_name
from mindone_opensora.base.stored_files import file_stamp
from mindone_opensora.base.tar_index import MAX_TEXT_BYTES
from mindone_opensora.base.waiting import SLOW_BAR
from mindone_opensora.data.columns import Wanted
from mindone_opensora.data.memo import FileMemo
from mindone_opensora.data.text_files import InMemory, printable, read_caption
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


class Found(NamedTuple):
    clips: dict[str, Place | None]  # each one's name with its caption file
    tables: list[Place]
    shards: list[str]


def _holds_frames(folder: Place) -> bool:
    """Whether it has images, and no videos or captions of its own."""
    names = [name for name in names_in(folder) if name[0] != "."]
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


def walk(folder: Place) -> Iterator[tuple[Place, list[str], list[str]]]:
    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}.", "Check its permissions.")

    if isinstance(folder, Path):
        return ((Path(top), folders, files) for top, folders, files in os.walk(folder, True, refuse, followlinks=True))
    return folder.walk()


def _find(folder: Place, wanted: Wanted) -> Found:
    ending, found, visited = wanted.caption_extension.lower(), Found({}, [], []), set()
    for parent, folders, files in walk(folder):
        visited.add(real_path(parent))
        folders[:] = sorted(f for f in folders if f[0] != "." and real_path(parent / f) not in visited)
        # Of the names of one folder, take one, and no link if there is a choice.
        if wanted.data_rules > 1 and isinstance(parent, Path):
            links_first = sorted(folders, key=lambda name: not os.path.islink(f"{parent}/{name}"))
            distinct = {real_path(parent / name): name for name in links_first}
            visited.update(distinct)
            folders[:] = sorted(distinct.values())
        if wanted.masks:
            folders[:] = [name for name in folders if real_path(parent / name) not in wanted.masks]
            files = [name for name in files if real_path(parent / name) not in wanted.masks]
        texts = {name[: -len(ending)]: parent / name for name in files if name.lower().endswith(ending)}
        files = [name for name in files if not name.lower().endswith(ending)]
        found.tables.extend([parent / name for name in CAPTION_TABLES if name in files][:1])
        shards = sorted(name for name in files if name[0] != "." and name.lower().endswith(".tar"))
        found.shards.extend(relative_name(parent / name, folder) for name in shards)
        clips = [name for name in files if name[0] != "." and MEDIA_SUFFIX.fullmatch(Path(name).suffix)]
        # A folder of images is one clip if a caption lies beside it, and is not that of a video of the same name.
        captioned = texts.keys() - {Path(name).stem for name in clips}
        of_frames = {name for name in folders if name in captioned and _holds_frames(parent / name)}
        folders[:] = [name for name in folders if name not in of_frames and wanted.subfolders]
        clips += of_frames
        for clip in (parent / name for name in clips + _captioned_strays(files, clips, texts)):
            found.clips[relative_name(clip, folder)] = texts.get(clip.name) or texts.get(clip.stem)
    return found


def _under_first_rules(folder: Place, found: Found) -> Found:
    """A run that began under data_rules 1 must find the same clips as it did then."""
    clips = {
        name: text
        for name, text in found.clips.items()
        if _FIRST_SUFFIX.fullmatch(Path(name).suffix) or (folder / name).is_dir()
    }
    tables = [] if any(clips.values()) else [table for table in found.tables if table.stem == "metadata"]
    return Found(clips, tables, found.shards)


def is_of_kind(name: str, media: str) -> bool:
    return media == "all" or (media == "images") == bool(IMAGE_SUFFIX.fullmatch(Path(name).suffix))


def find_clips(folder: Place, wanted: Wanted) -> Found:
    found = _find(folder, wanted)
    return _under_first_rules(folder, found) if wanted.data_rules == 1 else found


def _fetch_caption(file: Place, encoding: str | None) -> str:
    try:
        data = remote.read_range(str(file), 0, MAX_TEXT_BYTES + 1)
    except FileNotFoundError as error:
        raise unreadable(file, error) from error
    if len(data) > MAX_TEXT_BYTES:
        raise UserError(f"The caption {printable(str(file))} is larger than 1 MiB.", "Shorten it.")
    return read_caption(InMemory(str(file), data), encoding)


def read_captions(folder: Place, clips: dict[str, Place | None], encoding: str | None) -> dict[str, str]:
    """Those in object storage are remembered, since each costs a request."""
    files = {name: file for name, file in clips.items() if file}
    if isinstance(folder, Path):
        return {name: read_caption(file, encoding) for name, file in files.items()}
    with FileMemo(user_cache_folder() / f"captions-v1-{value_digest([str(folder), encoding])[:16]}.jsonl", ()) as memo:
        captions = {name: memo.get(file, file_stamp(file)) for name, file in files.items()}
        unknown = [name for name, caption in captions.items() if caption is None]
        fetched = remote.in_threads(lambda name: _fetch_caption(files[name], encoding), unknown)
        for name, caption in zip(unknown, tqdm(fetched, "Reading captions", len(unknown), **SLOW_BAR), strict=True):
            captions[name] = caption
            memo.put(files[name], file_stamp(files[name]), caption)
    return captions
