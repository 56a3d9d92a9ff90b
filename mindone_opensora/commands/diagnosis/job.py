"""Cuts a training job down to what `doctor` compares: real widths, little depth and a few thousand tokens."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

import numpy as np

from mindone_opensora.backend import kernels
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.tensorfile import TensorFile
from mindone_opensora.commands.download import STAND_INS, START, weight_sources
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.diffusion import LoraConfig
from mindone_opensora.config.load import changed, flat_settings
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.encoders import tokenizer
from mindone_opensora.encoders.text import TextEncoder
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.diffusion import DiffusionModel
from mindone_opensora.modeling.encoders import FrozenEncoder
from mindone_opensora.modeling.loading import AnyArchitecture
from mindone_opensora.modeling.request import SampleSettings
from mindone_opensora.training.objectives.denoising import Denoising
from mindone_opensora.weights.hubs import is_hub_name, locate
from mindone_opensora.weights.store import Weights

MOST_TOKENS = 2600  # the CPU holds every score of attention
_FRAMES, _SIDE_STEP = 17, 32  # which suit every VAE and patch
_DEPTH_FIELDS = ("depth", "num_layers", "num_hidden_layers")
_ENCODER_LAYERS = 3
_TOKEN_TABLE, _RANDOM_TOKENS = "shared.weight", 1024


@contextmanager
def without_downloads() -> Iterator[None]:
    """Both hubs then give only what their caches hold."""
    before = os.environ.get("HF_HUB_OFFLINE")
    os.environ["HF_HUB_OFFLINE"] = "1"
    try:
        yield
    finally:
        del os.environ["HF_HUB_OFFLINE"]
        os.environ.update({} if before is None else {"HF_HUB_OFFLINE": before})


def _awaits_download(source: str) -> bool:
    """A missing local path is no such case, and fails its check as it would fail the job."""
    try:
        return is_hub_name(source) and not locate(source)
    except UserError:
        return True


def with_stand_ins(config: TrainConfig) -> tuple[TrainConfig, list[str]]:
    """Put random networks of the released sizes in place of those not yet downloaded, and name their options."""
    sources = weight_sources(config)
    absent = [name for name, source in sources.items() if _awaits_download(source)]
    if not absent:
        return config, []
    sized = config.offline_settings()
    changes = {name: sized.get(name) or STAND_INS[name] for name in absent}
    if START in absent and (folder := flat_settings(config).get("model_path")):
        if "preset" not in sized:
            raise UserError(
                f"The weights of {folder} are not on this machine, and its name is that of no released model.",
                "Check model_path, or run `mindone-opensora download` with this config first.",
            )
        changes = sized | {name: source for name, source in sources.items() if name not in absent} | changes
    return changed(config, "doctor", changes), absent


def job_shapes(config: TrainConfig) -> list[BatchShape]:
    return [shape for _, shapes in config.data.batch_shapes() for shape in shapes]


def largest_clip(config: TrainConfig) -> BatchShape:
    """Return one sample of the job's largest size, and a video if the job has any."""
    clips = [shape._replace(samples=1) for shape in job_shapes(config)]
    return max(clips, key=lambda clip: (clip.frames > 1, math.prod(clip)))


def block_shape(model: DiffusionModel, clip: BatchShape) -> BatchShape:
    """Shrink a clip until it has few enough tokens. A model that takes one size alone gets one frame of it."""
    for sixteenths in range(16, 0, -1):
        sides = [max(side * sixteenths // 16 // _SIDE_STEP * _SIDE_STEP, min(side, _SIDE_STEP)) for side in clip[2:]]
        shape = BatchShape(1, min(clip.frames, _FRAMES), *sides)
        with suppress(UserError):
            model.check_settings(SampleSettings(*shape[1:]))
            if model.activations(shape, 1, LoraConfig()).tokens <= MOST_TOKENS:
                return shape
    return clip._replace(frames=1)


def shallow(architecture: AnyArchitecture, layers: int) -> AnyArchitecture:
    """A field whose name ends in `_layers` may also list blocks by their numbers."""
    fields = vars(architecture)
    depths = {name: min(fields[name], layers) for name in _DEPTH_FIELDS if name in fields}
    lists = {name: value for name, value in fields.items() if name.endswith("_layers") and isinstance(value, tuple)}
    shortened = {name: tuple(place for place in places if place < layers) for name, places in lists.items()}
    return dataclasses.replace(architecture, **depths, **shortened)


def _shapes(architecture: loading.Architecture) -> dict[str, tuple[int, ...]]:
    return loading.network_shapes(loading.build_network(architecture, kernels.PORTABLE))


def _part(weights: Weights, shapes: Mapping[str, tuple[int, ...]], read: Callable[[str], np.ndarray]) -> Weights:
    return dataclasses.replace(weights, shapes={n: shapes[n] for n in shapes if n in weights.shapes}, read=read)


def keep_one_block(objective: Denoising) -> None:
    """Given weights are still checked against the whole model."""
    model, weights = objective.model, objective.start.weights
    model.fit_to_encoders()
    objective.forget_start_loras()
    whole = model.architecture
    if weights:
        network = loading.build_network(whole, kernels.PORTABLE)
        fitted, fresh = model.fit_start(weights, loading.network_shapes(network))
        weights = loading.completed(fitted, network, tuple(fresh), objective.seed)
    model.architecture = shallow(whole, 1)
    if weights:
        objective.start.weights = _part(weights, _shapes(model.architecture), weights.read)


def keep_first_layers(encoder: FrozenEncoder) -> None:
    if not encoder.is_random:
        encoder.check()
    encoder.architecture = shallow(encoder.architecture, _ENCODER_LAYERS)
    if not encoder.is_random:
        encoder.weights = _part(encoder.weights, _shapes(encoder.architecture), encoder.weights.read)


def _table_rows(weights: Weights, ids: list[int]) -> np.ndarray:
    """A multilingual table takes gigabytes. Only safetensors can be read in part."""
    shape = weights.shapes[_TOKEN_TABLE]
    for file in (TensorFile(path) for path in weights.files if path.suffix == ".safetensors"):
        if file.shapes.get(_TOKEN_TABLE) == shape and file.dtypes[_TOKEN_TABLE].itemsize > 1:  # fp8 may have scales
            return np.stack([file.read_range(_TOKEN_TABLE, row * shape[1], (row + 1) * shape[1]) for row in ids])
    return weights.read(_TOKEN_TABLE)[ids]


def keep_tokens_of(text: TextEncoder, captions: list[str]) -> None:
    """Cut the table of tokens down to those that the real tokenizer gives for these captions."""
    if text.is_random:
        text.architecture = dataclasses.replace(text.architecture, vocab_size=_RANDOM_TOKENS)
        return
    whole, vocabulary = text.weights, text.vocabulary
    cleaned, raw = text.tokens(captions)[0].ravel().tolist(), vocabulary(captions[0])  # families take either
    ids = sorted({*range(tokenizer.FIRST_WORD), *cleaned, *raw})
    rows, places = _table_rows(whole, ids), {token: place for place, token in enumerate(ids)}
    text.architecture = dataclasses.replace(text.architecture, vocab_size=len(ids))
    text.weights = _part(
        whole, _shapes(text.architecture), lambda name: rows if name == _TOKEN_TABLE else whole.read(name)
    )
    text.vocabulary = lambda words: [places.get(token, tokenizer.UNKNOWN) for token in vocabulary(words)]
