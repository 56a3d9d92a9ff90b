"""The frozen encoders. Nothing is read or allocated before it is needed, so training from a cache loads neither."""

import gc
import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np
from mindspore import Parameter, nn

from mindone_opensora.backend import device, kernels
from mindone_opensora.backend.graph import Field, Graph, to_array
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.encoders import RANDOM_PREFIX, SAME_SIZE_PREFIX, TextConfig
from mindone_opensora.data.captions import caption_loss, clean_caption, whole_loss
from mindone_opensora.encoders import t5, tokenizer
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.loading import Architecture
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.hubs import absolute_source
from mindone_opensora.weights.pipeline import config_alone
from mindone_opensora.weights.sources import open_weights
from mindone_opensora.weights.store import Weights, as_weights
from mindone_opensora.weights.t5 import VOCABULARY_FILES

log = logging.getLogger(__name__)

_CAPTIONS_PER_CALL = 16  # a batch of images has hundreds, and T5's attention scores would take gigabytes
_MOST_WARNINGS = 20
_RANDOM_SEED = 0  # never changes: runs that were trained on a random encoder rebuild it from this


class FrozenEncoder:
    """A subclass keeps its graphs in the cached property `codec`, so that `release` can drop them."""

    config_class: ClassVar[type[Architecture]]
    presets: ClassVar[Mapping[str, Architecture]]
    title: ClassVar[str]
    option: ClassVar[str]  # that names its weights

    def __init__(self, source: str, precision: str, settings: Fields) -> None:
        self.is_random = source.startswith(RANDOM_PREFIX)
        self.source = source if self.is_random else absolute_source(source)
        self.precision = precision
        self.settings = settings  # what changes the output, besides the weights and the precision
        self._network: nn.Cell | None = None

    @cached_property
    def weights(self) -> Weights:
        if self.is_random:
            log.warning("The %s is randomly initialised, as the config asks (%s).", self.title, self.source)
            return loading.new_weights(self.architecture, _RANDOM_SEED)
        return open_weights(self.source, part=self.title)

    @cached_property
    def architecture(self) -> Architecture:
        if not self.is_random:
            remedy = f"Set --{self.option} to the {self.title} that belongs to this model, or choose another config."
            return loading.architecture_of(self.weights, self.config_class, remedy)
        if self.source.startswith(SAME_SIZE_PREFIX):
            return self._sized_like(self.source.removeprefix(SAME_SIZE_PREFIX))
        if (preset := self.source.removeprefix(RANDOM_PREFIX)) not in self.presets:
            choices = " or ".join(RANDOM_PREFIX + name for name in self.presets)
            raise UserError(f"There is no {self.title} called {self.source}.", f"Use {choices}, or real weights.")
        return self.presets[preset]

    def _sized_like(self, source: str) -> Architecture:
        if (config := config_alone(source)) is not None:
            return loading.architecture_of(as_weights(source, {}, config=config), self.config_class)
        if "xxl" not in self.presets:
            raise UserError(f"No config.json of {source} can be read.", f"Check --{self.option}.")
        log.warning("No config.json of %s can be read, so the %s is taken to be of size XXL.", source, self.title)
        return self.presets["xxl"]

    def assume(self, fields: Fields, origin: str) -> None:
        """Take the architecture from a cache's record, so that the weights need not be there."""
        self.architecture = loading.parse_architecture(self.config_class, fields, origin)

    def files(self) -> tuple[Path, ...]:
        return () if self.is_random else self.weights.files

    def check(self) -> None:
        """Find a wrong path or file before any card time is spent."""
        loading.completed(self.weights, loading.build_network(self.architecture, kernels.PORTABLE))

    def check_channels(self, given: int, wanted: int) -> None:
        if given != wanted:
            raise UserError(
                f"The {self.title} {self.source} gives {given} channels, and the model takes {wanted}.",
                f"Set --{self.option} to the one that belongs to it.",
            )

    def load(self, kernel_set: kernels.Kernels) -> nn.Cell:
        self._network = loading.load_into(loading.build_network(self.architecture, kernel_set), self.weights)
        return self._network

    def loaded_parameters(self) -> list[Parameter]:
        return [] if self._network is None else list(self._network.get_parameters())

    def move_to_host(self) -> None:
        """Free its memory on the card. Unlike `release`, this keeps the weights and the graphs for its next use."""
        if self._network is not None:
            device.move_to_host(self.loaded_parameters())

    def release(self) -> None:
        if self._network is not None:
            device.discard(self._network.get_parameters())  # a compiled graph outlives its Cell, and holds on to them
            self._network = None
            self.__dict__.pop("codec", None)
            gc.collect()


class TextEncoder(FrozenEncoder):
    architecture: t5.T5Config
    config_class: ClassVar[type[t5.T5Config]] = t5.T5Config
    presets = t5.PRESETS
    title, option = "text encoder", "t5_model_name_or_path"
    is_multilingual = False

    def __init__(self, config: TextConfig, max_tokens: int) -> None:
        settings = {"max_tokens": max_tokens, "clean_captions": config.clean_captions}
        super().__init__(config.t5_model_name_or_path, config.t5_dtype, settings)
        self.max_tokens, self.cleans = max_tokens, config.clean_captions
        self.keeps_words = config.keep_words  # not among the settings, as it changes few captions
        self._warned: set[str] = set()
        self._unloaded: Graph | None = None

    @cached_property
    def channels(self) -> int:
        """The width of the embeddings. Whoever reads stored ones may set it, so that no weights are needed."""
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
        """Free the weights and keep the graph. The next text reads them again, and compiles nothing."""
        if graph := self.__dict__.pop("codec", None):
            self._unloaded = graph
        device.discard_weights(self.loaded_parameters())

    def release(self) -> None:
        self._unloaded = None
        super().release()

    def require_readable(self, prompt: str, title: str) -> None:
        """Refuse a prompt of which nothing is read, since its video would show anything."""
        if not self.is_multilingual and (loss := whole_loss(prompt, self.cleans, self.keeps_words)):
            raise UserError(f"{title} {prompt[:60]!r} cannot be followed: {loss}.", "Write it in English words.")

    def warn_of(self, caption: str, loss: str) -> None:
        if caption not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(caption)
            last = " Further texts are not named." if len(self._warned) == _MOST_WARNINGS else ""
            log.warning("The text %r: %s.%s", caption[:60] + "..." * (len(caption) > 60), loss, last)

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
        """Return [real tokens, channels] for each caption."""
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
