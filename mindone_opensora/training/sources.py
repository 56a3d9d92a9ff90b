"""Recognises the files that a run was trained with, after they have moved or have been replaced."""

import hashlib
from pathlib import Path
from typing import Any

from mindone_opensora.base.files import value_digest
from mindone_opensora.weights.containers import WEIGHT_SUFFIXES

_PARTS = {"vae_checkpoint": "vae", "t5_model_name_or_path": "text_encoder", "image_encoder_path": "image_encoder"}
SOURCE_OPTIONS = ("model_path", *_PARTS, "vgg_checkpoint", "text_embed_folder", "vae_latent_folder")
_FILES, _BLOCKS, _BLOCK_BYTES = 64, 256, 1024


def _sampled_digest(path: Path) -> str:
    """A digest of the size and of evenly spaced blocks. Reading all of T5 would hold up every start for minutes."""
    size, digest = path.stat().st_size, hashlib.sha256()
    with path.open("rb") as file:
        for start in range(0, size, max(size // _BLOCKS, _BLOCK_BYTES)):
            file.seek(start)
            digest.update(file.read(_BLOCK_BYTES))
    return f"{size} {digest.hexdigest()}"


def _folder_digest(root: Path, endings: tuple[str, ...]) -> str | None:
    inside = (path.relative_to(root) for path in root.rglob("*") if path.is_file() and path.name.endswith(endings))
    names = sorted(str(path) for path in inside if not any(part.startswith(".") for part in path.parts))
    chosen = names[:: len(names) // _FILES + 1]
    return value_digest([names, [_sampled_digest(root / name) for name in chosen]]) if names else None


def fingerprint(source: str, endings: tuple[str, ...] = ("",)) -> str | None:
    """A digest of a file, or of a folder without its hidden files. None for what cannot be read, as a hub's name."""
    root = Path(source).expanduser()
    try:
        return _folder_digest(root, endings) if root.is_dir() else _sampled_digest(root)
    except OSError:
        return None


def encoder_fingerprints(options: dict[str, Any]) -> dict[str, str]:
    """By the place of each local encoder. Only weights count, so a note that is put beside them changes nothing."""
    pipeline = options.get("model_path")
    places = [options.get(name) or (pipeline and f"{pipeline}/{part}") for name, part in _PARTS.items()]
    found = {place: fingerprint(place, WEIGHT_SUFFIXES) for place in filter(None, places)}
    return {place: value for place, value in found.items() if value}


def fingerprints(options: dict[str, Any]) -> dict[str, str]:
    found = {name: fingerprint(options[name]) for name in SOURCE_OPTIONS if options.get(name)}
    return {name: value for name, value in found.items() if value}
