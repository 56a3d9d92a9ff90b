"""The frozen encoders. Nothing is read or allocated before it is needed, so training from a cache loads neither."""

import gc
import logging
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from mindspore import nn

from mindone_opensora.backend import device, kernels
from mindone_opensora.backend.graph import Field, Graph, to_array
from mindone_opensora.base.errors import UserError
from mindone_opensora.data.captions import clean_caption
from mindone_opensora.families.opensora import vae as opensora
from mindone_opensora.families.opensora.codec import FrameCodec, VideoCodec, draw_latents
from mindone_opensora.families.opensora.options import RANDOM_PREFIX, TextConfig, VaeConfig
from mindone_opensora.media.write import to_pixels
from mindone_opensora.modeling import loading, t5, tokenizer
from mindone_opensora.modeling.tiles import by_squares
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.topology import ALONE
from mindone_opensora.weights.hub import absolute_source
from mindone_opensora.weights.identify import identify
from mindone_opensora.weights.released import PIPELINE, SPATIAL_VAE
from mindone_opensora.weights.sources import open_weights
from mindone_opensora.weights.store import Weights

log = logging.getLogger(__name__)

_CAPTIONS_PER_CALL = 16  # a batch of images has hundreds, and T5's attention scores would take gigabytes
_ALONE = Exchange(ALONE)
_RANDOM_SEED = 0  # never changes: runs that were trained on a random encoder rebuild it from this


class FrozenEncoder:
    kind: str
    title: str
    presets: Mapping[str, Any]

    def __init__(self, source: str, precision: str, settings: dict[str, Any]) -> None:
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
        self._network = loading.load_into(loading.build_network(self.architecture, kernel_set), self.weights)
        return self._network

    def move_to_host(self) -> None:
        """Free its memory on the card. Unlike `release`, this keeps the weights and the graphs for its next use."""
        if self._network is not None:
            device.move_to_host(list(self._network.get_parameters()))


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
        if graph := self.__dict__.pop("_graph", None):
            device.discard(graph.cell.get_parameters())  # a compiled graph outlives its Cell, and holds on to them
            del graph
            self._network = None
            gc.collect()


class VideoEncoder(FrozenEncoder):
    """Open-Sora 1.2's VAE or a per-frame VAE, as `kind` demands. If it is None, the weights decide."""

    title = "VAE"

    def __init__(self, config: VaeConfig, fused_attention: bool | None = None, kind: str | None = PIPELINE) -> None:
        super().__init__(config.vae_checkpoint, config.vae_dtype, {})
        self.frames_per_call = config.vae_micro_batch_size
        self.fused_attention = False if fused_attention is False else None
        per_frame = kind == SPATIAL_VAE or not (kind or self.is_random or identify(self.weights)[0] != SPATIAL_VAE)
        self.is_temporal, self.kind = not per_frame, SPATIAL_VAE if per_frame else PIPELINE
        self.presets = {name: sizes.vae_2d if per_frame else sizes for name, sizes in opensora.PRESETS.items()}

    @property
    def space(self) -> opensora.LatentSpace:
        return self.architecture if self.is_temporal else opensora.FrameLatents(self.architecture)

    def check_size(self, height: int, width: int, least: int = 1) -> None:
        check_size(self.space, height, width, least)

    @cached_property
    def codec(self) -> Any:
        """A `VideoCodec`, or just a `FrameCodec`."""
        kernel_set = kernels.select(self.title, self.precision, self.fused_attention)
        network = self.load(kernel_set.within(kernels.Bounds(self.frames_per_call)))
        return (VideoCodec if self.is_temporal else FrameCodec)(network, self.frames_per_call)

    def moments(self, pixels: np.ndarray, exchange: Exchange = _ALONE) -> np.ndarray:
        """Of uint8 [B, T, H, W, 3]. The ranks of `exchange` hold the same pixels, and share out frames and chunks.

        Of two stages, the per-frame one gives its mean, so that a clip has one posterior and a cache can hold it.
        """
        frames = exchange.share(pixels.reshape(-1, 1, *pixels.shape[2:]), self.codec.frame_moments)
        by_frame = frames.reshape(*pixels.shape[:2], -1, *frames.shape[3:])
        if not self.is_temporal:
            return by_frame.swapaxes(1, 2)
        by_frame = np.split(by_frame, 2, axis=2)[0]
        if exchange.group.size == 1:
            return self.codec.moments(by_frame.swapaxes(1, 2))
        size = self.architecture.chunks(pixels.shape[1])[0]
        whole = pixels.shape[1] // size * size
        results = []
        for part, length in ((by_frame[:, :whole], size), (by_frame[:, whole:], pixels.shape[1] - whole)):
            if length:
                chunks = exchange.share(part.reshape(-1, length, *part.shape[2:]).swapaxes(1, 2), self.codec.moments)
                results += list(chunks.reshape(len(pixels), -1, *chunks.shape[1:]).swapaxes(0, 1))
        return np.concatenate(results, axis=2)

    def encode(self, pixels: np.ndarray, exchange: Exchange = _ALONE) -> np.ndarray:
        """One clip to the denoiser's latents [C, T, h, w], through the posterior's mean."""
        return self.space.normalise(draw_latents(self.moments(pixels[None], exchange), None))[0]

    def decode(
        self, latent: np.ndarray, frames: int, exchange: Exchange = _ALONE, tile_size: int | None = None
    ) -> np.ndarray:
        """The inverse of `encode`. The ranks of `exchange` hold the same latent, and share out its frames."""
        unscale = partial(self.codec.frame_latents, frames=frames) if self.is_temporal else self.space.denormalise
        by_frame = unscale(latent[None]).swapaxes(0, 2)
        decode = self.codec.decode_frames
        if tile_size:
            factor = self.space.vae_2d.downscale
            side = max(tile_size // factor // 4, 1) * 4  # so that the overlap is whole latents
            if max(by_frame.shape[3:]) > side:
                decode = partial(by_squares, decode, side=side, side_out=side * factor, overlap=0.25)
        rounds = np.split(by_frame, range(0, frames, self.frames_per_call * exchange.group.size)[1:])
        return np.concatenate([to_pixels(exchange.share(part, decode).swapaxes(0, 2)[0]) for part in rounds])


def check_size(space: opensora.LatentSpace, height: int, width: int, least: int = 1) -> None:
    """`least` is the smallest side that the caller can use, of what the decoder gives back."""
    needed = -(-least // space.vae_2d.downscale) * space.vae_2d.downscale
    if min(height, width) < needed:
        raise UserError(f"{height}x{width} is too small for the VAE.", f"Use sides of at least {needed}.")


def pad_embeddings(embeddings: Sequence[np.ndarray], length: int | None = None) -> dict[str, np.ndarray]:
    """The denoiser's `y` and `mask`, as long as the longest caption unless `length` is given."""
    counts = np.array([len(rows) for rows in embeddings])
    length = length or int(counts.max())
    y = np.zeros((len(embeddings), 1, length, embeddings[0].shape[1]), np.float32)
    for padded, rows in zip(y, embeddings, strict=True):
        padded[0, : len(rows)] = rows
    return {"y": y, "mask": np.arange(length) < counts[:, None]}
