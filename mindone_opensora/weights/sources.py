"""Any source of weights, opened under PyTorch's names and layouts."""

import logging
from itertools import chain
from pathlib import Path
from typing import Any

from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.base.files import read_json, unreadable
from mindone_opensora.weights import names
from mindone_opensora.weights.containers import (
    WEIGHT_SUFFIXES,
    deepspeed,
    distinct_models,
    read_container,
    weight_names,
    whole_name,
)
from mindone_opensora.weights.containers.quantised import dequantised
from mindone_opensora.weights.hubs import locate
from mindone_opensora.weights.parts import DENOISER, part_of
from mindone_opensora.weights.places import with_places
from mindone_opensora.weights.run import is_run, names_an_expert, open_expert, open_run
from mindone_opensora.weights.spatial_vae import SPATIAL_PREFIX
from mindone_opensora.weights.store import Weights, as_weights
from mindone_opensora.weights.t5 import VOCABULARY_TENSOR

log = logging.getLogger(__name__)

_UPSTREAM_EMA = "ema.pt"
_PORT_PLAIN = "_nonema"


def open_weights(source: str | Path, *, ema: bool = True, part: str = DENOISER) -> Weights:
    """Open a file, a folder, a training run or a hub name. Tensors are read later, one at a time.

    `ema` chooses between averaged and plain weights where the source has both; `Weights.ema` says what was taken.
    `part` is the title of the network to take from an all-in-one checkpoint.
    """
    try:
        if names_an_expert(source):
            return open_expert(source, ema)
        path = locate(str(source))
        if is_run(path):
            return open_run(path, ema)
        return _open_file(_file_in(path, ema) if path.is_dir() else path, str(source), ema, path.is_dir(), part)
    except OSError as error:
        raise unreadable(Path(source), error) from error


def _standard_file(folder: Path) -> Path | None:
    # A broken link counts, so that it is reported rather than passed over.
    paths = (folder / name for name in weight_names(folder))
    shards = (path for path in sorted(folder.glob("*-of-*")) if whole_name(path.name) in weight_names(folder))
    return next((path for path in chain(paths, shards) if path.exists() or path.is_symlink()), None)


def _holds_a_model(folder: Path) -> bool:
    return bool(_standard_file(folder) or _standard_file(folder / "model") or deepspeed.checkpoints_in(folder))


def _file_in(folder: Path, ema: bool) -> Path:
    if file := _standard_file(folder) or deepspeed.model_file(folder):
        return file
    plain, averaged = _standard_file(folder / "model"), folder / _UPSTREAM_EMA  # upstream's training folder
    if averaged.exists() and (ema or not plain):
        return averaged
    if plain:
        return plain
    visible = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    files = distinct_models([path for path in visible if path.name.endswith(WEIGHT_SUFFIXES)])
    if len(files) == 1:
        return files[0]
    inner = [path for path in visible if path.is_dir() and _holds_a_model(path)]
    if choices := [str(path.relative_to(folder)) for path in (*files, *inner, *sorted(folder.glob("ckpt/*.ckpt")))]:
        raise UserError(f"{folder} is not the folder of one model.", f"Name one of these in it: {listing(choices)}.")
    raise UserError(f"{folder} holds no weights.", "Expected model.safetensors, shards, .gguf, .pth or .ckpt.")


def _open_file(path: Path, origin: str, ema: bool, from_folder: bool, part: str) -> Weights:
    contents = deepspeed.read_states(path) if deepspeed.is_states_file(path) else read_container(path, ema)
    deepspeed.refuse_placeholders(contents.tensors, origin)
    tensors = dequantised(part_of(contents.tensors, part, origin), contents.header, origin)
    vocabulary = tensors.pop(VOCABULARY_TENSOR).read if VOCABULARY_TENSOR in tensors else None
    tensors, averaged = names.unwrapped(tensors, origin), contents.ema
    if contents.from_mindspore or names.has_port_leaves(tensors):
        tensors, port_averaged = names.unwrap_port(tensors, ema, origin)
        tensors = names.from_port(tensors, origin)
        averaged = averaged if port_averaged is None else port_averaged
    tensors = names.to_current_layout(tensors, origin)
    if not tensors:
        raise UserError(f"{path} holds no weights.", "Check that it is the right file.")

    config = _config_beside(path, from_folder)
    if contents.note:
        config, averaged = contents.note["config"] | config, contents.note["ema"]
    elif averaged is None:
        averaged = _averaged_by_name(path)
    if averaged and not ema:
        log.warning("Plain weights were asked for, but %s holds only the averaged (EMA) ones; using those.", path)
    if "vae_temporal" not in config and all(name.startswith(SPATIAL_PREFIX) for name in tensors):
        # The per-frame half alone, as the port's converter writes it with --from_vae2d.
        tensors = {name.removeprefix(SPATIAL_PREFIX): tensor for name, tensor in tensors.items()}
    details = {"config": with_places(config), "files": contents.files, "folder": path.parent, "vocabulary": vocabulary}
    return as_weights(origin, tensors, ema=averaged, **details)


def _config_beside(path: Path, from_folder: bool) -> dict[str, Any]:
    """A config.json next to a file of any other name may describe something else."""
    if path.name == _UPSTREAM_EMA and (path.parent / "model/config.json").exists():
        return read_json(path.parent / "model/config.json")
    config = path.with_name("config.json")
    if deepspeed.is_states_file(path):
        places = (config, path.absolute().parent.with_name(config.name))
        return next((read_json(place) for place in places if place.exists()), {})
    applies = from_folder or whole_name(path.name) in weight_names(path.parent)
    return read_json(config) if applies and config.exists() else {}


def _averaged_by_name(path: Path) -> bool | None:
    if path.name == _UPSTREAM_EMA or path.with_name(path.stem + _PORT_PLAIN + path.suffix).exists():
        return True
    in_training_folder = path.parent.name == "model" and any(
        (path.parent.parent / name).exists() for name in ("running_states.json", _UPSTREAM_EMA)
    )
    return False if in_training_folder or path.stem.endswith(_PORT_PLAIN) else None
