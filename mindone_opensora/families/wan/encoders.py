"""Wan's encoders of prompts and of images."""

import html
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import ftfy
import numpy as np
from PIL import Image

from mindone_opensora.backend import kernels
from mindone_opensora.backend.graph import Field, Graph, to_array
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.encoders import TextConfig
from mindone_opensora.encoders import t5, tokenizer
from mindone_opensora.encoders.text import TextEncoder
from mindone_opensora.families.wan import clip
from mindone_opensora.families.wan.pipelines import Folder
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.encoders import ImageTokenizer
from mindone_opensora.weights.hubs import is_hub_name
from mindone_opensora.weights.parts import is_all_in_one

_TINY_UMT5 = t5.UMT5Config(4096, d_model=64, d_kv=16, d_ff=128, num_layers=2, num_heads=4)


def clean_prompt(text: str) -> str:
    """Repair mojibake and HTML entities, and join white space. Full-width punctuation becomes ASCII on the way."""
    return " ".join(html.unescape(html.unescape(ftfy.fix_text(text))).split())


class PromptEncoder(TextEncoder):
    """A tokenizer beside or inside the given weights comes before the pipeline's."""

    config_class, presets = t5.UMT5Config, {"xxl": t5.UMT5Config(), "tiny": _TINY_UMT5}
    is_multilingual = True

    def __init__(self, config: TextConfig, max_tokens: int, folder: Folder) -> None:
        super().__init__(config, max_tokens)
        self.settings, self.folder = {"max_tokens": max_tokens}, folder

    @cached_property
    def vocabulary_file(self) -> Path:
        if self.weights.vocabulary:
            return self.weights.files[0]
        beside = self.weights.folder or Path(self.source).parent
        for folder in (beside, beside / "google/umt5-xxl"):
            for name in ("tokenizer.json", "spiece.model"):
                if (folder / name).is_file():
                    return folder / name
        if not self.folder.path or is_all_in_one(self.folder.path):
            raise UserError(
                f"{self.source} has no tokenizer.", "Put UMT5's tokenizer.json beside it, or set model_path."
            )
        return self.folder.vocabulary()

    @cached_property
    def vocabulary(self) -> tokenizer.Vocabulary:
        """Gives a text's whole row of ids, cut to fit and with the end token."""
        path = None if self.is_random else self.vocabulary_file
        if path is None:
            words = tokenizer.hashed_words(self.architecture.vocab_size)
        elif path.suffix == ".json":
            return tokenizer.whole_tokenizer(path, self.max_tokens)
        else:
            stored = self.weights.vocabulary().tobytes() if self.weights.vocabulary else None
            words = tokenizer.sentence_pieces(path, stored)
        return lambda text: [*words(text)[: self.max_tokens - 1], tokenizer.END]

    def tokens(self, captions: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        rows = [self.vocabulary(clean_prompt(caption)) for caption in captions]
        for caption, row in zip(captions, rows, strict=True):
            if len(row) == self.max_tokens:
                self.warn_of(caption, f"it fills all {self.max_tokens} tokens, and anything further is cut off")
        if (largest := max(max(row, default=0) for row in rows)) >= self.architecture.vocab_size:
            raise UserError(
                f"The tokenizer gives the id {largest}, which {self.source} lacks.", "Use its own tokenizer."
            )
        return tokenizer.padded(rows, max(1, *map(len, rows)))


@dataclass(frozen=True)
class Preprocessing:
    """The fields of a preprocessor_config.json, with transformers' defaults."""

    size: int | dict[str, int] = 224
    crop_size: int | dict[str, int] = 224
    do_center_crop: bool = True
    resample: Image.Resampling = Image.Resampling.BICUBIC
    image_mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[float, float, float] = (0.26862954, 0.26130258, 0.27577711)

    def _resized_to(self, height: int, width: int) -> tuple[int, int]:
        size = {"shortest_edge": self.size} if isinstance(self.size, int) else self.size
        if "shortest_edge" not in size:
            return size["height"], size["width"]
        short, long = size["shortest_edge"], size["shortest_edge"] * max(height, width) // min(height, width)
        return (short, long) if height <= width else (long, short)

    def __call__(self, image: np.ndarray) -> np.ndarray:
        """uint8 [H, W, 3] to normalised floats [1, 3, h, w]."""
        height, width = self._resized_to(*image.shape[:2])
        pixels = np.asarray(Image.fromarray(image).resize((width, height), self.resample))
        if self.do_center_crop:
            crop = self.crop_size
            rows, columns = (crop, crop) if isinstance(crop, int) else (crop["height"], crop["width"])
            top, left = max(height - rows, 0) // 2, max(width - columns, 0) // 2
            pixels = pixels[top : top + rows, left : left + columns]
        return ((pixels / 255 - self.image_mean) / self.image_std).transpose(2, 0, 1)[None]


class ImageEncoder(ImageTokenizer):
    architecture: clip.ClipConfig
    config_class, presets = clip.ClipConfig, clip.PRESETS

    def __init__(self, source: str, precision: str, folder: Folder, channels: int) -> None:
        self._stated = folder.settings("image_processor/preprocessor_config.json")
        # A cache knows local weights by their contents, wherever they lie.
        super().__init__(source, precision, {"clip": source if is_hub_name(source) else None, **self._stated})
        self._origin, self._channels = f"The image processor of {folder.path}", channels

    @cached_property
    def preprocess(self) -> Preprocessing:
        """Without a config, an image is stretched to the square, as in the original."""
        side = self.architecture.image_size
        stretched = {"size": {"height": side, "width": side}, "do_center_crop": False}
        return loading.parse_architecture(Preprocessing, self._stated or stretched, self._origin)

    def check(self) -> None:
        super().check()
        self.check_channels(self.architecture.hidden_size, self._channels)
        side = self.architecture.image_size
        if (made := self.preprocess(np.zeros((8, 16, 3), np.uint8)).shape[2:]) != (side, side):
            raise UserError(
                f"{self._origin} makes images of {made}, and CLIP takes {side}x{side}.", "Correct its config."
            )

    @cached_property
    def codec(self) -> Graph:
        side, network = self.architecture.image_size, self.load(kernels.select(self.title, self.precision, False))
        return Graph(network, [Field("pixels", "float32", (1, 3, side, side))], dynamic=False)

    @property
    def token_shape(self) -> tuple[int, int]:
        return self.architecture.tokens, self.architecture.hidden_size

    def tokens(self, images: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([to_array(self.codec({"pixels": self.preprocess(image)})) for image in images])
