"""Reads a file of datasets, ours or another trainer's, into the options of a run."""

import logging
import os
import sys
from collections.abc import Container
from pathlib import Path
from typing import Any

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import read_config_bytes
from mindone_opensora.config.dataset_files import diffusion_pipe, musubi
from mindone_opensora.config.datasets import PLACES, not_inherited, under_our_names
from mindone_opensora.config.yaml_file import MAX_BYTES, read_yaml

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

log = logging.getLogger(__name__)

SUFFIXES = (".toml", ".yaml", ".yml")
_PLACES = ("path", *PLACES)
_IMPLIED = {"target_fps", "frame_stride", "short_clips", "subfolders"}  # by another trainer, and not by its file
Settings = dict[str, Any]


def read_toml(path: Path) -> Settings:
    try:
        return tomllib.loads(read_config_bytes(path, MAX_BYTES).decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8.", "Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        remedy = "Correct it. A path with backslashes needs 'single quotes'."
        raise UserError(f"{path} is not valid TOML ({error}).", remedy) from None


def _without(settings: Settings, names: Container[str]) -> Settings:
    return {name: value for name, value in settings.items() if name not in names}


def _places(entry: Settings) -> dict[str, str]:
    return {name: os.path.expanduser(entry[name]) for name in _PLACES if isinstance(entry.get(name), str)}


def _ours(settings: Settings, path: Path, flags: Settings) -> list[Settings]:
    entries = settings.pop("datasets", None)
    if not isinstance(entries, list) or not entries:
        raise UserError(f"{path} lists no datasets.", "Write `datasets:`, and below it a `- path: FOLDER` for each.")
    entries = [{"path": entry} if isinstance(entry, str) else entry for entry in entries]
    if not all(isinstance(entry, dict) for entry in entries):
        raise UserError(f"An entry of `datasets` in {path} has no settings.", "Begin each with `- path: FOLDER`.")
    try:
        shared, *entries = map(under_our_names, (settings, *entries))
    except ValueError as error:
        raise UserError(f"In {path}, {error}.", "Keep one.") from None
    shared = _without(shared, {*flags, *not_inherited(flags)})
    entries = [_without(shared, not_inherited(own)) | own for own in entries]
    for place in (place for own in entries for place in _places(own).values()):
        here, beside = Path(place).absolute(), path.parent / place
        if os.path.exists(here) and os.path.exists(beside) and not here.samefile(beside):
            raise UserError(f"In {path}, {place!r} may mean {here} or {beside}.", "Write the whole path.")
    return entries


def _located(entry: Settings, folder: Path) -> Settings:
    """A path starts from the working folder, as on the command line, or else from the file's."""
    beside = {name: folder / place for name, place in _places(entry).items() if not os.path.exists(place)}
    return entry | {name: str(place) for name, place in beside.items() if os.path.exists(place)}


def _overrules(entry: Settings, name: str, value: Any) -> bool:
    return str(entry[name]) != str(value) if name in entry else name in not_inherited(entry)


def read_datasets(path: Path, flags: Settings) -> list[Settings]:
    """Return the value of the option `datasets`. A flag overrides what the file does not say of a single dataset."""
    if path.suffix.lower() not in SUFFIXES:
        raise UserError(f"{path} is no .yaml or .toml file of datasets.", "Give a table or a folder as csv_path.")
    if path.suffix.lower() != ".toml":
        entries = _ours(read_yaml(path), path, flags)
    elif "directory" in (settings := read_toml(path)):
        entries = [_without(each, _IMPLIED & flags.keys()) for each in diffusion_pipe.datasets(settings, path)]
    elif "datasets" in settings:
        entries = [_without(each, _IMPLIED & flags.keys()) for each in musubi.datasets(settings, path)]
    elif named := settings.get("dataset") or settings.get("dataset_config"):
        raise UserError(f"{path} is the config of a whole run.", f"Give the file that it names, {named!r:.200}.")
    else:
        raise UserError(
            f"{path} lists no datasets.",
            "Give each a [[datasets]] as in musubi-tuner, or a [[directory]] as in diffusion-pipe.",
        )
    for name, value in flags.items():
        if all(_overrules(entry, name, value) for entry in entries):
            log.warning("--%s has no effect, since %s settles it for every dataset.", name, path)
    return [_located(entry, path.parent) for entry in entries]
