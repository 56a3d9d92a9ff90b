"""Keeps the LoRAs that a run starts from in its folder, and finds them again. A run's config has an entry for each."""

import dataclasses
import hashlib
import logging
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.weights import lora, run
from mindone_opensora.weights.distilled import few_steps_of, recorded
from mindone_opensora.weights.export import write_file
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.hubs import absolute_source
from mindone_opensora.weights.lora.files import format_of_lora, is_lora_file, read_lora
from mindone_opensora.weights.places import is_unknown
from mindone_opensora.weights.sources import open_weights
from mindone_opensora.weights.store import Weights

log = logging.getLogger(__name__)

BASE_LORAS, INITIAL_LORA = "base_loras", "initial_lora"  # the keys of those entries
JOINED_LORAS = "joined_loras"  # the digests of those that an exported student holds
Lora = tuple[Weights, float]  # with its strength


def open_lora(source: str | Path, base: Weights | None, ema: bool) -> Weights:
    """Open a run, or a file in any trainer's form. A copy that `keep` has made needs no `base`."""
    return read_lora(source, base) if base and is_lora_file(source) else open_weights(source, ema=ema)


def _digest(adapter: Weights) -> str:
    digest = hashlib.sha256()
    for layer in sorted(lora.adapted_layers(adapter)):
        digest.update(np.float32(lora.scale_of(adapter, layer)).tobytes())
    for name in sorted(name for name in adapter.shapes if not name.endswith(lora.ALPHA)):
        digest.update(name.encode() + adapter.read(name).astype(np.float32).tobytes())
    return digest.hexdigest()[:32]


def entry_of(adapter: Weights, strength: float) -> Fields:
    source = {"lora_path": absolute_source(adapter.origin), "ema": adapter.ema is not False}
    return source | {"digest": _digest(adapter), "strength": strength}


def keep(adapter: Weights, entry: Fields, output: Path) -> None:
    path = output / run.START_LORAS / f"{entry['digest']}.safetensors"
    if not path.exists():
        config = {"architectures": [lora.LORA], "lora_alpha": adapter.config["lora_alpha"]}
        config |= recorded(few_steps_of(adapter, format_of_lora(adapter)))
        write_file(adapter, config, path, "safetensors")


def reopen(entry: Fields, config: Fields, base: Weights | None) -> Lora:
    """`config` is that of the LoRA which has this entry."""
    source = str(entry["lora_path"])
    copy = Path(config.get("kept_loras", os.devnull), f"{entry['digest']}.safetensors")
    remedy = "Put it back. Or name the model in ckpt_path, and both LoRAs in lora_path."
    if not copy.is_file() and is_unknown(source):
        raise UserError("This LoRA was trained on top of another, which is not on this machine.", remedy)
    try:
        adapter = open_lora(copy if copy.is_file() else source, base, entry["ema"])
    except UserError as error:
        raise UserError(f"The run began with the LoRA {source}: {error.message}", remedy) from None
    if _digest(adapter) != entry["digest"]:
        raise UserError(f"{adapter.origin} is no longer the LoRA that the run began with.", remedy)
    return dataclasses.replace(adapter, origin=source), float(entry["strength"])


def base_loras(config: Fields, base: Weights | None) -> list[Lora]:
    return [reopen(entry, config, base) for entry in config.get(BASE_LORAS, ())]


def _refuse_doubles(loras: Sequence[Lora], as_model: Sequence[Weights]) -> None:
    held = {digest: adapter for adapter, _ in loras for digest in adapter.config.get(JOINED_LORAS, ())}
    given = {_digest(adapter): adapter for adapter, strength in loras if strength} if held else {}
    given |= {entry["digest"]: adapter for adapter in as_model for entry in adapter.config.get(BASE_LORAS, ())}
    for digest in held.keys() & given.keys():
        raise UserError(
            f"{held[digest].origin} holds the LoRA of {given[digest].origin} already, which would count twice.",
            "Give the student with the plain model alone.",
        )


def check_bases(loras: Sequence[Lora], as_model: Sequence[Weights] = ()) -> None:
    """Each LoRA that another was trained on should be there once. One named as the model has brought its own."""
    _refuse_doubles(loras, as_model)
    needed = [(adapter, entry) for adapter, _ in loras for entry in adapter.config.get(BASE_LORAS, ())]
    present = {entry["digest"] for adapter in as_model for entry in adapter.config.get(BASE_LORAS, ())}
    if any(entry["digest"] not in present for _, entry in needed):
        present |= {_digest(adapter) for adapter, _ in loras}
    for adapter, entry in needed:
        if entry["digest"] not in present:
            source = "another LoRA" if is_unknown(entry["lora_path"]) else entry["lora_path"]
            log.warning("%s was trained on top of %s, which is not given with it.", adapter.origin, source)


def merged_into(base: Weights, loras: list[Lora]) -> Weights:
    """They count as a part of the model, so their own runs' settings do not. A schedule does."""
    merged = base
    for adapter, strength in loras:
        merged = lora.merge(merged, adapter, strength, base)
    return dataclasses.replace(merged, config=base.config | recorded(few_steps_of(merged)))
