"""The networks of an all-in-one checkpoint, which ComfyUI saves in one file."""

import logging
import re
from pathlib import Path

from mindone_opensora.base.errors import UserError
from mindone_opensora.weights.containers import read_file
from mindone_opensora.weights.store import Tensors
from mindone_opensora.weights.t5 import VOCABULARY_TENSOR

log = logging.getLogger(__name__)

DENOISER, VAE = "denoiser", "VAE"
# By the title of each encoder. All other tensors are the denoiser's.
_PREFIXES = {
    VAE: re.compile(r"(vae|first_stage_model)\."),
    "text encoder": re.compile(
        r"(text_encoders|cond_stage_model)\.(\w*t5\w*\.(transformer\.)?)?"
        rf"|(um)?t5xxl\.(transformer\.)?|(?={VOCABULARY_TENSOR}$)"
    ),
    "image encoder": re.compile(r"clip_vision\."),
}


def _parts(tensors: Tensors) -> dict[str, Tensors]:
    parts: dict[str, Tensors] = {}
    for name, tensor in tensors.items():
        found = ((part, name[prefix.end() :]) for part, each in _PREFIXES.items() if (prefix := each.match(name)))
        part, own = next(found, (DENOISER, name))
        if part == DENOISER or own != "logit_scale":  # which ComfyUI gives every text encoder, and T5 never reads
            parts.setdefault(part, {})[own] = tensor
    # A text encoder's own file holds its vocabulary too.
    return {DENOISER: tensors} if parts.get("text encoder", {}).keys() == {VOCABULARY_TENSOR} else parts


def part_of(tensors: Tensors, part: str, origin: str) -> Tensors:
    """Return one network's tensors. A file of one network gives that, whichever it is."""
    parts = _parts(tensors)
    if len(parts) < 2:
        return next(iter(parts.values()), {})
    held = ", ".join(f"the {each}" for each in parts)
    if part not in parts:
        raise UserError(f"{origin} holds {held}, and no {part}.", f"Name the {part}'s own file in its option.")
    log.info("%s holds several networks (%s). Taking the %s.", origin, held, part)
    return parts[part]


def is_all_in_one(source: str | Path) -> bool:
    """Whether it is a local file of several networks. Those in the hub's cache have no suffix."""
    path = Path(source).expanduser()
    return (
        path.suffix in (".safetensors", ".sft", ".gguf", "")
        and path.is_file()
        and len(_parts(read_file(path).tensors)) > 1
    )
