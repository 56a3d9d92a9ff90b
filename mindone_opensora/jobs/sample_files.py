"""The files of a sample: its settings, its latents and its video."""

from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from mindone_opensora.base.files import write_json
from mindone_opensora.media.write import write_clip

FORMAT_VERSION = 1  # of the settings and latents that are stored beside a sample
LATENT_FOLDER = "denoised_latents"


def with_ending(stem: Path, ending: str) -> Path:
    """Unlike `with_suffix`, keeps what follows a dot in the stem."""
    return stem.with_name(stem.name + ending)


def reserve_stem(folder: Path, name: str, settings: dict[str, Any]) -> Path:
    """Claims a name by creating its settings file, so that nothing is ever overwritten."""
    folder.mkdir(parents=True, exist_ok=True)
    for attempt in count(1):
        stem = folder / (name + (f"-{attempt}" if attempt > 1 else ""))
        endings = (".mp4", ".gif", ".png", "-00000.png", ".safetensors")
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
