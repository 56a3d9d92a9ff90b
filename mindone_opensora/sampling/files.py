"""The files of a sample: its settings, its latents and its video."""

import io
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import atomic_path, read_json, write_json
from mindone_opensora.base.tensorfile import TensorFile, write_tensors
from mindone_opensora.media.write import write_clip
from mindone_opensora.weights.places import for_display, hidden, revealed

FORMAT_VERSION = 2  # of the settings and latents that are stored beside a sample; 1 has whole paths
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
    job: str = ""  # the same for all samples of one command
    number: int = 0  # among them
    device: str = ""  # stated by the virtual card only


def read_settings(path: Path) -> dict[str, Any]:
    """Those that the file states; none if there is no file."""
    try:
        stated = _Settings.model_validate(read_json(path) if path.is_file() else {}).model_dump(exclude_unset=True)
    except ValidationError as error:
        problem = error.errors()[0]
        remedy = "Upgrade mindone-opensora." if problem["loc"] == ("format_version",) else "Correct or remove the file."
        raise UserError(f"{path} has {problem['loc'][0]} {problem['input']!r:.60}.", remedy) from None
    return {name: revealed(value) if name == "vae_checkpoint" else value for name, value in stated.items()}


def _for_others(settings: dict[str, Any]) -> dict[str, Any]:
    """Samples are passed on with their settings, so those name no folder. `decode` must still find the VAE."""
    vae = {name: hidden(value, name) for name, value in settings.items() if name == "vae_checkpoint"}
    return {"format_version": FORMAT_VERSION, **for_display(settings), **vae}


def latent_files(stem: Path) -> tuple[Path, Path]:
    """Return where latents lie until they are decoded, and where they are kept, in the old port's form."""
    return with_ending(stem, ".safetensors"), stem.parent / LATENT_FOLDER / f"{stem.name}.npy"


def media_file(stem: Path) -> Path | None:
    return next((path for ending in MEDIA_ENDINGS if (path := with_ending(stem, ending)).is_file()), None)


def read_latents(path: Path) -> np.ndarray:
    try:
        # Mapped, so that a header which overstates the size allocates nothing.
        return np.lib.format.open_memmap(path, "r") if path.suffix == ".npy" else TensorFile(path).read("latents")
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"{path} holds no latents ({error}).", "Move it out of latent_folder.") from error


def write_latents(stem: Path, latents: np.ndarray, to_keep: bool) -> Path:
    """[clips, C, T, h, w]."""
    path = latent_files(stem)[to_keep]
    try:
        if to_keep:
            stream = io.BytesIO()  # NumPy's own error for a full disk names no cause
            np.save(stream, latents)
            with atomic_path(path) as temporary:
                temporary.write_bytes(stream.getbuffer())
        else:
            specs = {"latents": (latents.shape, latents.dtype)}
            write_tensors(path, specs, lambda name: latents, {"format_version": str(FORMAT_VERSION)})
    except BaseException:
        release_stem(stem)
        raise
    return path


def with_ending(stem: Path, ending: str) -> Path:
    """Unlike `with_suffix`, keeps what follows a dot in the stem."""
    return stem.with_name(stem.name + ending)


def reserve_stem(folder: Path, name: str, settings: dict[str, Any]) -> Path:
    """Claims a name by creating its settings file, so that nothing is ever overwritten."""
    folder.mkdir(parents=True, exist_ok=True)
    for attempt in count(1):
        stem = folder / (name + (f"-{attempt}" if attempt > 1 else ""))
        taken = [*(with_ending(stem, ending) for ending in MEDIA_ENDINGS), *latent_files(stem)]
        if not any(path.exists() for path in taken):
            try:
                with_ending(stem, ".json").touch(exist_ok=False)
            except FileExistsError:
                continue
            try:
                write_json(with_ending(stem, ".json"), _for_others(settings))
            except BaseException:
                with_ending(stem, ".json").unlink()
                raise
            return stem
    raise AssertionError


def release_stem(stem: Path) -> None:
    """Give up a name under which nothing was stored."""
    if not media_file(stem) and not any(path.exists() for path in latent_files(stem)):
        with_ending(stem, ".json").unlink(missing_ok=True)


def write_video(stem: Path, pixels: np.ndarray, save_format: str | None, fps: float) -> Path:
    save_format = save_format or ("mp4" if len(pixels) > 1 else "png")
    written: list[Path] = []
    try:
        if save_format == "png" and len(pixels) > 1:
            for index in reversed(range(len(pixels))):
                write_clip(path := with_ending(stem, f"-{index:05d}.png"), pixels[index : index + 1], fps)
                written.append(path)
        else:
            write_clip(path := with_ending(stem, f".{save_format}"), pixels, fps)
    except BaseException:
        for frame in written:
            frame.unlink()
        release_stem(stem)
        raise
    return path
