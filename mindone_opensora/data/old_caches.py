"""The old port's `.npz` caches. They record nothing about their sources, so staleness cannot be noticed."""

import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import atomic_path
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.table import locate
from mindone_opensora.data.windows import View, Window, conditioning_rate, frame_indices
from mindone_opensora.media.source import BadClip

UNREADABLE = (OSError, ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile, zlib.error)
OLD_FOLDERS = {"text": "text_embed_folder", "latent": "vae_latent_folder"}  # the options that name them
_SPATIAL_FACTOR = 8


def prompt_stem(number: int, prompt: str) -> str:
    words = "-".join(re.findall(r"[^\W_]+", prompt.lower())[:10]).encode()[:120].decode(errors="ignore")
    return f"{number:03d}-{words or 'sample'}"


def write_arrays(path: Path, **arrays: Any) -> None:
    with atomic_path(path, durable=False) as temporary:
        np.savez(temporary, **arrays)


@contextmanager
def open_arrays(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        arrays = np.load(file, allow_pickle=False)
        if isinstance(arrays, np.ndarray):
            raise ValueError("it holds one bare array")
        yield arrays


def files_in(folder: Path, option: str, suffixes: tuple[str, ...]) -> list[Path]:
    """The folder's files with these suffixes, in name order, except that 1000 follows 999."""
    if not folder.is_dir():
        raise UserError(f"{option} {folder} is not a folder.", "Check its path.")
    found = [path for path in folder.iterdir() if path.suffix in suffixes and not path.name.startswith(".")]
    if not found:
        raise UserError(f"{option} {folder} holds no {' or '.join(suffixes)} file.", "Check its path.")
    return sorted(found, key=lambda path: re.sub(r"^\d+", lambda digits: digits[0].zfill(12), path.name))


def real_tokens(arrays: Any) -> np.ndarray:
    """float32 [real tokens, channels] from an opened .npz, with or without a batch axis."""
    embedding, mask = arrays["text_emb"], arrays["mask"]
    if embedding.ndim < 2 or embedding.shape[:-1] != mask.shape or mask.size != mask.shape[-1] or not mask.any():
        raise ValueError(f"text_emb {embedding.shape} and mask {mask.shape} are not one caption")
    return embedding[mask != 0].astype(np.float32)


def read_stored_prompt(path: Path) -> tuple[str, np.ndarray]:
    """The prompt and its embedding. The old port did not store the prompt, so the file's name stands in for it."""
    try:
        with open_arrays(path) as arrays:
            prompt = str(arrays["prompt"].item()) if "prompt" in arrays.files else re.sub(r"^\d+-", "", path.stem)
            return prompt, real_tokens(arrays)
    except UNREADABLE as error:
        raise UserError(f"{path} is not a stored embedding ({error}).", "Make it again with infer_t5.py.") from error


def stored_path(folder: Path, name: str) -> Path:
    return locate(folder, os.path.splitext(name)[0] + ".npz")


def in_old_files(config: DataConfig, kind: str) -> bool:
    """Whether such files supply the "text" or the "latent" of each clip."""
    return bool(getattr(config, OLD_FOLDERS[kind]))


class _OldCache:
    """It answers for a clip's number, as the contents of our own cache do."""

    def __init__(self, names: Sequence[str], config: DataConfig, kind: str) -> None:
        self.names, self.option = names, OLD_FOLDERS[kind]
        self.folder = Path(getattr(config, self.option) or "").expanduser()
        if not self.folder.is_dir():
            raise UserError(f"{self.option} {self.folder} is not a folder.", "Check its path.")

    def path(self, name: str) -> Path:
        return stored_path(self.folder, name)

    def check(self, contents: Sequence[str]) -> None:
        """Stop unless every row has a file, and no rows with different contents share one."""
        owners: dict[Path, tuple[str, str]] = {}
        for name, content in zip(self.names, contents, strict=True):
            path = self.path(name)
            if not os.path.isfile(path):
                raise UserError(f"{self.option} has no {str(path)!r} for {name!r}.", "Add it, or remove the row.")
            other, other_content = owners.setdefault(path, (name, content))
            if other_content != content:
                raise UserError(
                    f"The rows of {other!r} and {name!r} differ, but share {str(path)!r} in {self.option}.",
                    "Remove one of them, or build a new cache with `cache`.",
                )

    @contextmanager
    def _opened(self, clip: int) -> Iterator[Any]:
        name = self.names[clip]
        path = self.path(name)
        try:
            with open_arrays(path) as arrays:
                yield arrays
        except UNREADABLE as error:
            raise BadClip(name, f"{path.name} in {self.option} cannot be used ({error})") from error


class OldTexts(_OldCache):
    def __init__(self, names: Sequence[str], config: DataConfig) -> None:
        super().__init__(names, config, "text")

    def text(self, clip: int) -> np.ndarray:
        """float32 [real tokens, channels]."""
        with self._opened(clip) as arrays:
            return real_tokens(arrays)


class OldLatents(_OldCache):
    """Posteriors of the per-frame VAE for whole clips, at one size."""

    def __init__(self, names: Sequence[str], config: DataConfig) -> None:
        super().__init__(names, config, "latent")
        if not config.image_size:
            raise UserError("vae_latent_folder holds latents of one size.", "Set image_size to that size.")
        self.image_size = config.image_size
        sized = self.folder / "latent_{}x{}".format(*self.image_size)
        self.folder = sized if sized.is_dir() else self.folder

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if len(shape) != 4 or not shape[0] or shape[2:] != tuple(side // _SPATIAL_FACTOR for side in self.image_size):
            raise ValueError(f"latents of shape {shape} were not made at image_size {list(self.image_size)}")

    def size(self, clip: int) -> list[int]:
        """Frames, height and width, from the array's header alone."""
        with self._opened(clip) as arrays, arrays.zip.open("latent_mean.npy") as file:
            if np.lib.format.read_magic(file) != (1, 0):
                raise ValueError("latent_mean is not a plain array")
            shape = np.lib.format.read_array_header_1_0(file)[0]
            self._check_shape(shape)
            if missing := {"latent_std", "fps"} - set(arrays.files):
                raise ValueError(f"it lacks {' and '.join(sorted(missing))}")
            return [shape[0], *self.image_size]

    def window(self, clip: int, view: View) -> Window:
        """Mean and deviation, float32 [2C, T, h, w]."""
        with self._opened(clip) as arrays:
            mean, deviation = arrays["latent_mean"], arrays["latent_std"]
            self._check_shape(mean.shape)
            if deviation.shape != mean.shape:
                raise ValueError("latent_mean and latent_std differ in shape")
            total, frames = len(mean), view.shape[0]
            indices = frame_indices(total, frames, view.stride, view.start)
            moments = np.concatenate([mean[indices], deviation[indices]], axis=1).swapaxes(0, 1).astype(np.float32)
            return Window(moments, conditioning_rate(float(arrays["fps"].item()), total, frames, view.stride), total)
