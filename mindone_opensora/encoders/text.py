"""T5 as the text encoder of a denoiser."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np

from mindone_opensora.backend import device, kernels
from mindone_opensora.backend.graph import Field, Graph, to_array
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.encoders import TextConfig
from mindone_opensora.data.captions import caption_loss, clean_caption, whole_loss
from mindone_opensora.encoders import t5, tokenizer
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.encoders import CaptionEncoder
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.t5 import VOCABULARY_FILES

log = logging.getLogger(__name__)

_CAPTIONS_PER_CALL = 16  # a batch of images has hundreds, and T5's attention scores would take gigabytes
_MOST_WARNINGS = 20


class TextEncoder(CaptionEncoder):
    architecture: t5.T5Config
    config_class: ClassVar[type[t5.T5Config]] = t5.T5Config
    presets = t5.PRESETS
    is_multilingual = False

    def __init__(self, config: TextConfig, max_tokens: int) -> None:
        super().__init__(config, max_tokens)
        self.settings["clean_captions"] = self.cleans = config.clean_captions
        self.keeps_words = config.keep_words  # not among the settings, as it changes few captions
        self._warned: set[str] = set()
        self._unloaded: Graph | None = None

    @cached_property
    def channels(self) -> int:  # type: ignore[override]
        return self.architecture.d_model

    @property
    def vocabulary_file(self) -> Path:
        if self.weights.vocabulary:
            return self.weights.files[0]
        candidates = [(self.weights.folder or Path(self.source).parent) / name for name in VOCABULARY_FILES]
        return next(filter(Path.is_file, candidates), candidates[0])

    @cached_property
    def vocabulary(self) -> tokenizer.Vocabulary:
        if self.is_random:
            return tokenizer.hashed_words(self.architecture.vocab_size)
        if stored := self.weights.vocabulary:
            return tokenizer.sentence_pieces(self.vocabulary_file, stored().tobytes())
        return tokenizer.open_vocabulary(self.vocabulary_file)

    def files(self) -> tuple[Path, ...]:
        return () if self.is_random else (*self.weights.files, self.vocabulary_file)

    def record(self) -> Fields:
        return super().record() | {"clean_captions": self.cleans, "keep_words": self.keeps_words}

    def check(self) -> None:
        super().check()
        self.vocabulary("")

    @cached_property
    def codec(self) -> Graph:
        if self._unloaded and self._network is not None:
            loading.load_into(self._network, self.weights)
            return self._unloaded
        network = self.load(kernels.select(self.title, self.precision, fused_attention=False))
        return Graph(
            network,
            [Field(name, "int32", ("B", "L")) for name in ("input_ids", "attention_mask")],
            title="the text encoder",
        )

    def unload(self) -> None:
        if graph := self.__dict__.pop("codec", None):
            self._unloaded = graph
        device.discard_weights(self.loaded_parameters())

    def release(self) -> None:
        self._unloaded = None
        super().release()

    def require_readable(self, prompt: str, title: str) -> None:
        if not self.is_multilingual and (loss := whole_loss(prompt, self.cleans, self.keeps_words)):
            raise UserError(f"{title} {prompt[:60]!r} cannot be followed: {loss}.", "Write it in English words.")

    def warn_of(self, caption: str, loss: str) -> None:
        if caption not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(caption)
            last = " Further texts are not named." if len(self._warned) == _MOST_WARNINGS else ""
            log.warning("The text %r: %s.%s", f"{caption[:60]}..." if len(caption) > 60 else caption, loss, last)

    def warn_of_losses(self, captions: Sequence[str], texts: Sequence[str]) -> None:
        """`texts` are what the tokenizer gets of the captions."""
        for caption, ids in zip(captions, map(self.vocabulary, texts), strict=True):
            losses = [caption_loss(caption, self.cleans, self.keeps_words)]
            if not losses[0] and tokenizer.UNKNOWN in ids:
                losses.append(f"T5 has no token for {ids.count(tokenizer.UNKNOWN)} part(s) of it")
            if len(ids) >= self.max_tokens:
                losses.append(f"it has {len(ids) + 1} tokens, and is cut off at {self.max_tokens}")
            if any(losses):
                self.warn_of(caption, "; ".join(filter(None, losses)))

    def tokens(self, captions: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids and their mask."""
        texts = [clean_caption(caption, self.cleans, self.keeps_words) for caption in captions]
        self.warn_of_losses(captions, texts)
        return tokenizer.tokenize(self.vocabulary, texts, self.max_tokens)

    def embed(self, captions: Sequence[str]) -> list[np.ndarray]:
        results = []
        for start in range(0, len(captions), _CAPTIONS_PER_CALL):
            ids, mask = self.tokens(captions[start : start + _CAPTIONS_PER_CALL])
            embeddings = to_array(self.codec({"input_ids": ids, "attention_mask": mask}))
            results += [rows[:count] for rows, count in zip(embeddings, mask.sum(1), strict=True)]
        return results


def pad_embeddings(embeddings: Sequence[np.ndarray], length: int | None = None) -> dict[str, np.ndarray]:
    """Return `y` [B, 1, L, C] and its `mask`, as long as the longest caption unless `length` is given."""
    counts = np.array([len(rows) for rows in embeddings])
    length = length or int(counts.max())
    y = np.zeros((len(embeddings), 1, length, embeddings[0].shape[1]), np.float32)
    for padded, rows in zip(y, embeddings, strict=True):
        padded[0, : len(rows)] = rows
    return {"y": y, "mask": np.arange(length) < counts[:, None]}
