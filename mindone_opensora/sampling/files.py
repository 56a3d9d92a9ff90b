"""The files of a sample: its settings, its latents and its video."""

from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import atomic_path, read_json, write_json
from mindone_opensora.base.tensorfile import write_tensors
from mindone_opensora.media.write import write_clip

FORMAT_VERSION = 1  # of the settings and latents that are stored beside a sample
LATENT_FOLDER = "denoised_latents"
MEDIA_ENDINGS = (".mp4", ".gif", ".png", "-00000.png")


class _Settings(BaseModel):
    """The fields that are read again."""

    format_version: int = Field(FORMAT_VERSION, le=FORMAT_VERSION)
    prompt: str = ""
    frames: int = Field(1, ge=1)
    loops: int = Field(1, ge=1)
    overlap: int = Field(0, ge=0)
    save_fps: float = 24
    vae_checkpoint: str = ""
    vae_kind: str = ""
    device: str = ""  # stated by the virtual card only


def read_settings(path: Path) -> dict[str, Any]:
    """Those that the file states; none if there is no file."""
    try:
        return _Settings.model_validate(read_json(path) if path.is_file() else {}).model_dump(exclude_unset=True)
    except ValidationError as error:
        problem = error.errors()[0]
        remedy = "Upgrade mindone-opensora." if problem["loc"] == ("format_version",) else "Correct or remove the file."
        raise UserError(f"{path} has {problem['loc'][0]} {problem['input']!r:.60}.", remedy) from None


def write_latents(stem: Path, latents: np.ndarray, to_keep: bool) -> Path:
    """[clips, C, T, h, w]. Those to keep have the old port's form and place."""
    if to_keep:
        with atomic_path(path := stem.parent / LATENT_FOLDER / f"{stem.name}.npy") as temporary:
            np.save(temporary, latents)
    else:
        path, specs = with_ending(stem, ".safetensors"), {"latents": (latents.shape, latents.dtype)}
        write_tensors(path, specs, lambda name: latents, {"format_version": str(FORMAT_VERSION)})
    return path


def with_ending(stem: Path, ending: str) -> Path:
    """Unlike `with_suffix`, keeps what follows a dot in the stem."""
    return stem.with_name(stem.name + ending)


def reserve_stem(folder: Path, name: str, settings: dict[str, Any]) -> Path:
    """Claims a name by creating its settings file, so that nothing is ever overwritten."""
    folder.mkdir(parents=True, exist_ok=True)
    for attempt in count(1):
        stem = folder / (name + (f"-{attempt}" if attempt > 1 else ""))
        endings = (*MEDIA_ENDINGS, ".safetensors")
        taken = [*(with_ending(stem, ending) for ending in endings), folder / LATENT_FOLDER / f"{stem.name}.npy"]
        if not any(path.exists() for path in taken):
            try:
                with_ending(stem, ".json").touch(exist_ok=False)
            except FileExistsError:
                continue
            write_json(with_ending(stem, ".json"), {"format_version": FORMAT_VERSION, **settings})
            return stem
    raise AssertionError


def write_video(stem: Path, pixels: np.ndarray, save_format: str | None, fps: float) -> Path:
    save_format = save_format or ("mp4" if len(pixels) > 1 else "png")
    if save_format == "png" and len(pixels) > 1:
        for index in reversed(range(len(pixels))):
            write_clip(path := with_ending(stem, f"-{index:05d}.png"), pixels[index : index + 1], fps)
    else:
        write_clip(path := with_ending(stem, f".{save_format}"), pixels, fps)
    return path
