"""The frozen encoders. Nothing is read or allocated before it is needed, so training from a cache loads neither."""

import gc
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np
from mindspore import Parameter, nn

from mindone_opensora.backend import device, kernels
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.encoders import RANDOM_PREFIX, SAME_SIZE_PREFIX, TextConfig
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.loading import Architecture
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.hubs import absolute_source
from mindone_opensora.weights.pipeline import config_alone
from mindone_opensora.weights.sources import open_weights
from mindone_opensora.weights.store import Weights, as_weights

log = logging.getLogger(__name__)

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

    def load(self, *kernel_sets: kernels.Kernels) -> nn.Cell:
        self._network = loading.load_into(loading.build_network(self.architecture, *kernel_sets), self.weights)
        return self._network

    def weight_bytes(self) -> int:
        values = sum(map(math.prod, self.weights.shapes.values()))
        return values * (4 if kernels.resolve_precision(self.precision) == "fp32" else 2)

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


class CaptionEncoder(FrozenEncoder, ABC):
    """What shared code knows of a text encoder."""

    title, option = "text encoder", "t5_model_name_or_path"
    channels: int  # of the embeddings. Whoever reads stored ones may set it, so that no weights are needed.

    def __init__(self, config: TextConfig, max_tokens: int) -> None:
        super().__init__(config.t5_model_name_or_path, config.t5_dtype, {"max_tokens": max_tokens})
        self.max_tokens = max_tokens

    @abstractmethod
    def embed(self, captions: Sequence[str]) -> list[np.ndarray]:
        """Return [real tokens, channels] for each caption."""

    @abstractmethod
    def unload(self) -> None:
        """Free the weights and keep the graph. The next text reads them again, and compiles nothing."""

    @abstractmethod
    def require_readable(self, prompt: str, title: str) -> None:
        """Refuse a prompt of which nothing is read, since its video would show anything."""

    def record(self) -> Fields:
        """Return the options of `sample` with which it is opened again."""
        return {self.option: self.source}


class ImageTokenizer(FrozenEncoder, ABC):
    title, option = "image encoder", "image_encoder_path"

    @property
    @abstractmethod
    def token_shape(self) -> tuple[int, int]: ...

    @abstractmethod
    def tokens(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """Return [B, *token_shape] for uint8 [H, W, 3] of any size."""
