"""The text embeddings of a denoiser's batches: stored or made now, dropped out, held out, or made up."""

from collections.abc import Sequence

import numpy as np
from mindspore import communication

from mindone_opensora.backend import device
from mindone_opensora.base.rng import generator
from mindone_opensora.data.cache import Cache
from mindone_opensora.data.loader import LoadedBatch
from mindone_opensora.modeling.diffusion import DiffusionModel

SHORT_TEXT = 64  # tokens


def made_up_captions(model: DiffusionModel, count: int, tokens: int | None = None) -> list[np.ndarray]:
    shape = (tokens or model.architecture.model_max_length, model.architecture.caption_channels)
    return [np.random.default_rng(0).standard_normal(shape, np.float32)] * count


class Embeddings:
    def __init__(self, model: DiffusionModel, seed: int) -> None:
        self.model, self.seed = model, seed
        self._empty: np.ndarray | None = None
        self._held_out: dict[str, np.ndarray] = {}
        self._is_alone_on_cpu = device.current() == "CPU" and not communication.GlobalComm.INITED

    def of(self, batch: LoadedBatch) -> Sequence[np.ndarray]:
        if batch.text is None:
            return self.model.text.embed(batch.captions)
        for name, rows in zip(batch.names, batch.text, strict=True):
            self.model.check_embedding(rows, f"The stored embedding of {name}")
        return batch.text

    def with_dropout(self, batch: LoadedBatch, share: float, cache: Cache | None) -> list[np.ndarray]:
        """The draws are a stream of their own, so that the share changes no noise."""
        texts = self.of(batch)
        draws = generator(self.seed, "captions", batch.micro.epoch, batch.micro.index).random(len(texts))
        return [self._of_no_caption(cache) if draw < share else text for text, draw in zip(texts, draws, strict=True)]

    def _of_no_caption(self, cache: Cache | None) -> np.ndarray:
        if self._empty is None:
            if cache and cache.encoder_record("text"):
                self._empty = cache.empty_text()
            else:
                self._empty = self.model.text.embed([""])[0].copy()
        return self._empty

    def held_out(self, captions: Sequence[str]) -> list[np.ndarray]:
        """Each is embedded once, and by itself."""
        for caption in captions:
            if caption not in self._held_out:
                self._held_out[caption] = self.model.text.embed([caption])[0].copy()
        return [self._held_out[caption] for caption in captions]

    def padded_length(self, texts: Sequence[np.ndarray], dynamic: bool) -> int | None:
        """With static shapes each length compiles a graph. That is worth it only for a single process on the CPU."""
        if dynamic:
            return None
        most, longest = self.model.architecture.model_max_length, max(map(len, texts))
        return min(most, SHORT_TEXT) if self._is_alone_on_cpu and longest <= SHORT_TEXT else most
