"""The old port's .npz files, prompts that are stored in them, and the names of files that come from prompts."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import atomic_path

UNREADABLE = (OSError, ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile, zlib.error)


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
