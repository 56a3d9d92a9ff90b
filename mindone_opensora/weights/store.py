"""What every weight container is opened into."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Weights:
    """Tensors under PyTorch's names and layouts, read one at a time."""

    origin: str  # for messages: the source as the user named it
    shapes: dict[str, tuple[int, ...]]
    read: Callable[[str], np.ndarray]  # in the stored dtype; bf16 is ml_dtypes.bfloat16
    config: dict[str, Any] = field(default_factory=dict)  # config.json, if there is one
    files: tuple[Path, ...] = ()  # the files that hold the tensors
    folder: Path | None = None  # where config.json and a tokenizer are found
    ema: bool | None = None  # whether these are averaged weights; None if the source does not tell
    vocabulary: Callable[[], np.ndarray] | None = None  # the bytes of a spiece.model, if the weights' file holds one
