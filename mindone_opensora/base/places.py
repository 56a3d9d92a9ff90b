"""Paths of files, wherever they lie."""

from pathlib import Path


def as_place(text: str) -> Path:
    return Path(text).expanduser()
