"""Keeps local paths and credentials out of the files that people publish.

Such a file names local weights by a digest. What each digest stands for is noted in the user's own cache folder.
"""

import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mindone_opensora.base.files import atomic_path, user_cache_folder, value_digest
from mindone_opensora.config.encoders import RANDOM_PREFIX
from mindone_opensora.weights.hubs import HIDDEN_PLACE, absolute_source, is_hub_name

log = logging.getLogger(__name__)

# The fields that are opened again, each with the option that replaces it.
_SOURCES = {
    "base_model": "ckpt_path",
    "kept_base": "ckpt_path",
    "kept_loras": "lora_path",
    "lora_path": "lora_path",
    **{name: name for name in ("model_path", "vae_checkpoint", "t5_model_name_or_path", "image_encoder_path")},
}
_NAMES_WEIGHTS = re.compile(r"(ckpt|lora|model|encoder|name_or)_path(_2)?$|checkpoint$|^weights$|^from_pretrained$")
_NAMES_A_PLACE = re.compile(
    r"(path|folder|dir|root|file|list|checkpoint)(_2)?$|^(weights|latents|resume|from_pretrained)$"
)
_JOINS_PLACES = re.compile(r"^(reference_path|video|mask)$|_images?$")  # with `;`
_NEVER_EXPORTED = re.compile(r"_?name_or_path|(use_auth_|hf_|hub_|access_)?token|api_key|password")
_PRIVATE_VALUE = re.compile(r"(~\w*|\.{0,2})/.|[A-Za-z]:[\\/]|(?!hf:|modelscope:)\w+://|hf_[A-Za-z0-9]{20}")
_FOLDERS = re.compile(r"""(?<![^\s'"(\[~])/(?:[^/\n"<>]+/)+""")


def _note(digest: str) -> Path:
    return user_cache_folder() / "places" / digest


def _is_public(source: str) -> bool:
    return source.startswith((RANDOM_PREFIX, "local:")) or (is_hub_name(source) and not os.path.exists(source))


def hidden(source: str, option: str) -> str:
    """Return a hub name as it is, and a digest in place of a path."""
    if not source or _is_public(source):
        return source
    path = Path(absolute_source(os.path.expanduser(source))).absolute()
    # With these, nobody can find the path by trying likely ones.
    status = next(place for place in (path, *path.parents) if os.path.exists(place)).stat()
    digest = value_digest([str(path), status.st_ino, status.st_mtime_ns])[:32]
    try:
        if not _note(digest).exists():
            with atomic_path(_note(digest)) as temporary:
                temporary.write_bytes(os.fsencode(path))
    except OSError as error:
        log.warning("Cannot note where %s is (%s), so later commands need it in --%s.", source, error, option)
    return f"local:{option}:{digest}"


def revealed(source: str) -> str:
    """Undo `hidden`. Another user's digest stays as it is, and opening it asks for its option."""
    if (found := HIDDEN_PLACE.fullmatch(source)) and os.path.isfile(note := _note(found["digest"])):
        return os.fsdecode(note.read_bytes())
    return source


def is_unknown(value: object) -> bool:
    """For a value that has been through `revealed`."""
    return isinstance(value, str) and bool(HIDDEN_PLACE.fullmatch(value))


def _is_private(field: str, value: object) -> bool:
    if isinstance(value, list):
        return any(_is_private(field, each) for each in value)
    if not isinstance(value, str):
        return False
    is_local = _NAMES_A_PLACE.search(field) and not _is_public(value)
    return bool(is_local or _NEVER_EXPORTED.fullmatch(field) or _PRIVATE_VALUE.match(value))


def _within(value: Any, change: Callable[[Mapping[str, Any]], dict[str, Any]]) -> Any:
    if isinstance(value, list):
        return [_within(each, change) for each in value]
    return change(value) if isinstance(value, Mapping) else value


def for_export(config: Mapping[str, Any]) -> dict[str, Any]:
    """Hide the sources that we open again, and drop what other programs have noted of their machine."""
    result: dict[str, Any] = {}
    for field, value in config.items():
        if field in _SOURCES and isinstance(value, str):
            result[field] = hidden(value, _SOURCES[field])
        elif not _is_private(str(field), value):
            result[field] = _within(value, for_export)
    return result


def with_places(config: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `for_export`, as far as this user can."""
    result = {
        field: revealed(value) if field in _SOURCES and isinstance(value, str) else _within(value, with_places)
        for field, value in config.items()
    }
    if isinstance(record := config.get("sampling_defaults"), Mapping):
        result["sampling_defaults"] = {name: revealed(v) if isinstance(v, str) else v for name, v in record.items()}
    return result


def _last_name(place: str) -> str:
    """Return a file's or folder's own name, unless that is the user's."""
    path = Path(os.path.abspath(os.path.expanduser(place)))
    return "" if not place or "://" in place else "~" if path.name == Path.home().name else path.name


def for_display(value: Any, field: str = "") -> Any:
    """Cut every path among some settings to its last name."""
    if isinstance(value, Mapping):
        return {name: for_display(each, str(name)) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [for_display(each, field) for each in value]
    if isinstance(value, str) and _JOINS_PLACES.search(field):
        return ";".join(map(_last_name, value.split(";")))
    if not isinstance(value, str) or not _NAMES_A_PLACE.search(field):
        return value
    if _NAMES_WEIGHTS.search(field) and _is_public(value):
        return value
    return _last_name(value)


def without_folders(text: str) -> str:
    """Cut the absolute paths in a message to their last names."""
    return _FOLDERS.sub("", re.sub(rf"(?<![\w/]){re.escape(str(Path.home()))}(?![\w/.-])", "~", text))


def told_apart(paths: Sequence[str]) -> list[str]:
    """Return each path without the folders that all of them share."""
    whole = [Path(os.path.abspath(path)) for path in paths]
    shared = os.path.commonpath([path.parent for path in whole])
    if Path.home().parent.is_relative_to(shared):  # what is left would name a user
        return [_last_name(path) for path in paths]
    return [str(path.relative_to(shared)) for path in whole]
