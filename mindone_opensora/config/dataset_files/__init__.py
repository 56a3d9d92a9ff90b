"""Reads a file of datasets, ours or another trainer's, into the options of a run."""

import os
import sys
from pathlib import Path
from typing import Any

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import read_config_bytes
from mindone_opensora.config.dataset_files import diffusion_pipe, musubi
from mindone_opensora.config.datasets import not_inherited, under_our_names
from mindone_opensora.config.yaml_file import MAX_BYTES, read_yaml

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SUFFIXES = (".toml", ".yaml", ".yml")
_PLACES = ("path", "csv_path", "video_folder", "loss_mask_folder", "loss_mask_path")
Settings = dict[str, Any]


def read_toml(path: Path) -> Settings:
    try:
        return tomllib.loads(read_config_bytes(path, MAX_BYTES).decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8.", "Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        remedy = "Correct it. A path with backslashes needs 'single quotes'."
        raise UserError(f"{path} is not valid TOML ({error}).", remedy) from None


def _ours(settings: Settings, path: Path) -> list[Settings]:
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
    return [{name: value for name, value in shared.items() if name not in not_inherited(own)} | own for own in entries]


def _located(entry: Settings, folder: Path) -> Settings:
    """A path starts from the working folder, as on the command line, or else from the file's."""
    places = {name: os.path.expanduser(entry[name]) for name in _PLACES if isinstance(entry.get(name), str)}
    beside = {name: folder / place for name, place in places.items() if not os.path.exists(place)}
    return entry | {name: str(place) for name, place in beside.items() if os.path.exists(place)}


def read_datasets(path: Path) -> list[Settings]:
    """Return the value of the option `datasets`."""
    if path.suffix.lower() not in SUFFIXES:
        raise UserError(f"{path} is no .yaml or .toml file of datasets.", "Give a table or a folder as csv_path.")
    if path.suffix.lower() != ".toml":
        entries = _ours(read_yaml(path), path)
    elif "directory" in (settings := read_toml(path)):
        entries = diffusion_pipe.datasets(settings, path)
    elif "datasets" in settings:
        entries = musubi.datasets(settings, path)
    elif named := settings.get("dataset") or settings.get("dataset_config"):
        raise UserError(f"{path} is the config of a whole run.", f"Give the file that it names, {named!r:.200}.")
    else:
        raise UserError(
            f"{path} lists no datasets.",
            "Give each a [[datasets]] as in musubi-tuner, or a [[directory]] as in diffusion-pipe.",
        )
    return [_located(entry, path.parent) for entry in entries]
