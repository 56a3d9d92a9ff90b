"""The frozen encoders. Nothing is read or allocated before it is needed, so training from a cache loads neither."""

import gc
import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from mindspore import nn

from mindone_opensora.backend import kernels
from mindone_opensora.backend.graph import Field, Graph, to_array
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.families import RANDOM_PREFIX, TextConfig, VaeConfig
from mindone_opensora.data.captions import clean_caption
from mindone_opensora.models import t5, tokenizer
from mindone_opensora.models.vae import opensora
from mindone_opensora.models.vae.codec import VideoCodec, draw_latents
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.recipes import loading
from mindone_opensora.weights.formats import open_weights
from mindone_opensora.weights.store import Weights

log = logging.getLogger(__name__)

_CAPTIONS_PER_CALL = 16  # a batch of images has hundreds, and T5's attention scores would take gigabytes
_RANDOM_SEED = 0  # never changes: runs that were trained on a random encoder rebuild it from this


class FrozenEncoder:
    kind: str
    title: str
    presets: Mapping[str, Any]

    def __init__(self, source: str, precision: str, settings: dict[str, Any]) -> None:
        self.is_random = source.startswith(RANDOM_PREFIX)
        # Absolute, so that a run can be sampled from any folder.
        self.source = str(Path(source).resolve()) if not self.is_random and Path(source).exists() else source
        self.precision = precision
        self.settings = settings  # what changes the output, besides the weights and the precision

    @cached_property
    def weights(self) -> Weights:
        if self.is_random:
            log.warning("The %s is randomly initialised, as the config asks (%s).", self.title, self.source)
            return loading.new_weights(self.architecture, _RANDOM_SEED)
        return open_weights(self.source)

    @cached_property
    def architecture(self) -> Any:
        if not self.is_random:
            return loading.architecture_of(self.weights, self.kind)
        if (preset := self.source.removeprefix(RANDOM_PREFIX)) not in self.presets:
            choices = " or ".join(RANDOM_PREFIX + name for name in self.presets)
            raise UserError(f"There is no {self.title} called {self.source}.", f"Use {choices}, or real weights.")
        return self.presets[preset]

    def assume(self, fields: dict[str, Any], origin: str) -> None:
        """Take the architecture from a cache's record, so that the weights need not be there."""
        self.architecture = loading.parse_architecture(loading.NETWORKS[self.kind][0], fields, origin)

    def files(self) -> tuple[Path, ...]:
        return () if self.is_random else self.weights.files

    def check(self) -> None:
        """Find a wrong path or file before any card time is spent."""
        loading.completed(self.weights, loading.build_network(self.architecture, kernels.PORTABLE))

    def load(self, kernel_set: kernels.Kernels) -> nn.Cell:
        return loading.load_into(loading.build_network(self.architecture, kernel_set), self.weights)


class TextEncoder(FrozenEncoder):
    kind, title = "T5EncoderModel", "text encoder"
    presets = t5.PRESETS

    def __init__(self, config: TextConfig, max_tokens: int) -> None:
        settings = {"max_tokens": max_tokens, "clean_captions": config.clean_captions}
        super().__init__(config.t5_model_name_or_path, config.t5_dtype, settings)
        self.max_tokens, self.cleans = max_tokens, config.clean_captions

    @property
    def vocabulary_file(self) -> Path:
        return (self.weights.folder or Path(self.source).parent) / "spiece.model"

    @cached_property
    def vocabulary(self) -> tokenizer.Vocabulary:
        if self.is_random:
            return tokenizer.hashed_words(self.architecture.vocab_size)
        return tokenizer.sentence_pieces(self.vocabulary_file)

    def files(self) -> tuple[Path, ...]:
        return () if self.is_random else (*self.weights.files, self.vocabulary_file)

    def check(self) -> None:
        super().check()
        self.vocabulary("")

    @cached_property
    def _graph(self) -> Graph:
        network = self.load(kernels.select(self.title, self.precision, fused_attention=False))
        return Graph(network, [Field(name, "int32", ("B", "L")) for name in ("input_ids", "attention_mask")])

    def embed(self, captions: Sequence[str]) -> list[np.ndarray]:
        """[real tokens, channels] for each caption."""
        texts, results = [clean_caption(caption, self.cleans) for caption in captions], []
        for start in range(0, len(texts), _CAPTIONS_PER_CALL):
            ids, mask = tokenizer.tokenize(self.vocabulary, texts[start : start + _CAPTIONS_PER_CALL], self.max_tokens)
            embeddings = to_array(self._graph({"input_ids": ids, "attention_mask": mask}))
            results += [rows[:count] for rows, count in zip(embeddings, mask.sum(1), strict=True)]
        return results

    def release(self) -> None:
        if self.__dict__.pop("_graph", None):
            gc.collect()


class VideoEncoder(FrozenEncoder):
    kind, title = "VideoAutoencoderPipeline", "VAE"
    presets = opensora.PRESETS

    def __init__(self, config: VaeConfig, fused_attention: bool | None = None) -> None:
        super().__init__(config.vae_checkpoint, config.vae_dtype, {})
        self.frames_per_call = config.vae_micro_batch_size
        self.fused_attention = False if fused_attention is False else None

    @cached_property
    def codec(self) -> VideoCodec:
        kernel_set = kernels.select(self.title, self.precision, self.fused_attention)
        return VideoCodec(self.load(kernel_set.within(kernels.Bounds(self.frames_per_call))), self.frames_per_call)

    def moments(self, pixels: np.ndarray, exchange: Exchange | None = None) -> np.ndarray:
        """The per-frame stage gives its mean, so that a clip has one posterior and a cache can hold it.

        The ranks of `exchange` hold the same pixels, and each encodes a share of the frames and of the chunks.
        """
        if exchange is None or exchange.group.size == 1:
            return self.codec.moments(draw_latents(self.codec.frame_moments(pixels), None))
        frames = exchange.share(
            pixels.reshape(-1, 1, *pixels.shape[2:]), lambda own: draw_latents(self.codec.frame_moments(own), None)
        )
        by_frame = frames.reshape(*pixels.shape[:2], -1, *frames.shape[3:])
        size = self.architecture.chunks(pixels.shape[1])[0]
        whole = pixels.shape[1] // size * size
        results = []
        for part, length in ((by_frame[:, :whole], size), (by_frame[:, whole:], pixels.shape[1] - whole)):
            if length:
                chunks = exchange.share(part.reshape(-1, length, *part.shape[2:]).swapaxes(1, 2), self.codec.moments)
                results += list(chunks.reshape(len(pixels), -1, *chunks.shape[1:]).swapaxes(0, 1))
        return np.concatenate(results, axis=2)

    def decode(self, latent: np.ndarray, frames: int, exchange: Exchange) -> np.ndarray:
        """One video, [C, T, H, W]. The ranks of `exchange` hold the same latent, and share out its frames."""
        if exchange.group.size == 1:
            return self.codec.decode(latent[None], frames)[0]
        by_frame = self.codec.frame_latents(latent[None], frames).swapaxes(0, 2)
        rounds = np.split(by_frame, range(0, frames, self.frames_per_call * exchange.group.size)[1:])
        return np.concatenate([exchange.share(part, self.codec.decode_frames) for part in rounds]).swapaxes(0, 2)[0]


def pad_embeddings(embeddings: Sequence[np.ndarray], length: int | None = None) -> dict[str, np.ndarray]:
    """The denoiser's `y` and `mask`, as long as the longest caption unless `length` is given."""
    counts = np.array([len(rows) for rows in embeddings])
    length = length or int(counts.max())
    y = np.zeros((len(embeddings), 1, length, embeddings[0].shape[1]), np.float32)
    for padded, rows in zip(y, embeddings, strict=True):
        padded[0, : len(rows)] = rows
    return {"y": y, "mask": np.arange(length) < counts[:, None]}
