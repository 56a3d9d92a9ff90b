"""Builds networks from their config.json and fills them with weights."""

import dataclasses
import json
import logging
import pkgutil
import zlib
from collections.abc import Container, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np
from mindspore import nn
from pydantic import TypeAdapter, ValidationError

from mindone_opensora.backend import device, interrupts, kernels
from mindone_opensora.backend.graph import host_type, page_locked, uploaded
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.rng import generator
from mindone_opensora.base.waiting import doing
from mindone_opensora.layers import int8
from mindone_opensora.layers.parameter import ParameterSet, named_parameters
from mindone_opensora.parallel.topology import Group
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.identify import check_tensors, format_of, identify, known_formats
from mindone_opensora.weights.model import open_model
from mindone_opensora.weights.store import COMPUTED, Weights, read_as

log = logging.getLogger(__name__)

_Parsed = TypeVar("_Parsed")
_Network = TypeVar("_Network", bound=ParameterSet)


class Architecture(Protocol):
    """A frozen dataclass of a network's config.json. The network's Cell names it in `config_class`."""

    kind: ClassVar[str]  # the name of its format
    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]


AnyArchitecture = TypeVar("AnyArchitecture", bound=Architecture)


def network_class(kind: str) -> type[nn.Cell]:
    found: type[nn.Cell] = pkgutil.resolve_name(known_formats()[kind].network)
    return found


def parse_architecture(config_class: type[_Parsed], fields: Mapping[str, Any], origin: str) -> _Parsed:
    """Build a dataclass from a config.json, whose other fields only choose kernels or the like."""
    try:
        return TypeAdapter(config_class).validate_python(dict(fields))
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        reason = problem["msg"].removeprefix("Value error, ")
        raise UserError(f"{origin} describes no valid model: {where + ': ' if where else ''}{reason}.") from error


def describe_architecture(architecture: Architecture) -> Fields:
    """Undo `parse_architecture`."""
    return {"architectures": [architecture.kind], **json.loads(json.dumps(dataclasses.asdict(architecture)))}


def architecture_of(
    weights: Weights, config_class: type[AnyArchitecture], remedy: str = "Check the path."
) -> AnyArchitecture:
    kind, fields = identify(weights)
    if kind != config_class.kind:
        raise UserError(f"{weights.origin} holds a {kind}, and {config_class.kind} is needed here.", remedy)
    return parse_architecture(config_class, fields, weights.origin)


def build_network(
    architecture: Architecture, kernel_set: kernels.Kernels, *further: Group | kernels.Kernels
) -> nn.Cell:
    """Build the Cell, and allocate nothing. A denoiser also takes its sequence group."""
    network = network_class(architecture.kind)(architecture, kernel_set, *further)
    for name, parameter in named_parameters(network).items():
        parameter.name = name
    return network.set_train(False)


def network_shapes(network: ParameterSet) -> dict[str, tuple[int, ...]]:
    return {name: tuple(parameter.shape) for name, parameter in named_parameters(network).items()}


def described_network(kind: str, config: Mapping[str, Any]) -> nn.Cell:
    return build_network(parse_architecture(network_class(kind).config_class, config, "The config"), kernels.PORTABLE)


def _draw(draws: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], seed: int, name: str) -> np.ndarray:
    return draws[name](generator(seed, "weights", zlib.crc32(name.encode())), shapes[name])


def random_weights(network: ParameterSet, seed: int) -> Weights:
    """Draw new values. Each tensor depends on the seed and its name alone, so all ranks agree without talking."""
    shapes = network_shapes(network)
    draws = {name: parameter.draw for name, parameter in named_parameters(network).items()}
    return Weights("random weights", shapes, partial(_draw, draws, shapes, seed))


def new_weights(architecture: Architecture, seed: int) -> Weights:
    return random_weights(build_network(architecture, kernels.PORTABLE), seed)


def _in_int8(weights: Weights, layers: set[str]) -> Weights:
    """Round these layers' weights as they are read. A layer's scales are read next, so the last result is kept."""
    rounded = lru_cache(1)(lambda layer: int8.rounded(weights.read(f"{layer}.weight")))

    def read(name: str) -> np.ndarray:
        layer, _, own = name.rpartition(".")
        is_rounded = layer in layers and own in ("weight", int8.SCALE)
        return rounded(layer)[own == int8.SCALE] if is_rounded else weights.read(name)

    return dataclasses.replace(weights, read=read)


def completed(weights: Weights, network: ParameterSet, fresh: tuple[str, ...] = (), seed: int = 0) -> Weights:
    """Check `weights` against the network, and add the derived tensors and those named as `fresh`."""
    drawn = random_weights(network, seed)
    scales = [name for name in drawn.shapes if name.endswith(int8.SCALE) and name not in weights.shapes]
    check_tensors(weights, drawn.shapes, optional=(*COMPUTED, *fresh, *scales))
    whole = dataclasses.replace(
        weights,
        shapes=drawn.shapes,
        read=lambda name: (weights if name in weights.shapes else drawn).read(name),
    )
    return _in_int8(whole, {name.rpartition(".")[0] for name in scales}) if scales else whole


def load_into(
    network: _Network, weights: Weights, only: Container[str] | None = None, streamed: Container[str] = ()
) -> _Network:
    """The parameters that `streamed` names stay on the host."""
    source = completed(weights, network)
    with doing(f"Loading {weights.origin}"):
        for name, parameter in named_parameters(network).items():
            if only is None or name.replace(int8.SCALE, "weight") in only:
                interrupts.raise_if_interrupted()
                dtype = host_type(parameter.dtype)
                held = weights if name in weights.shapes and dtype != np.int8 else source
                place = page_locked if name in streamed else uploaded
                parameter.set_data(place(read_as(held, name, dtype), parameter.dtype))
    return network


def say_which_weights(weights: Weights) -> None:
    kind = {True: "the EMA weights", False: "the plain (not EMA) weights", None: "the weights"}[weights.ema]
    log.info("Using %s of %s", kind, weights.origin)


def load_model(path: str | Path, *, dtype: str = "auto", ema: bool = True) -> nn.Cell:
    """The network in a folder, file, training run or hub repository, in eval mode on MindSpore's current device.

    `dtype` is auto, fp32, bf16 or fp16. `ema` takes a run's averaged weights if it has any.
    """
    if dtype not in ("auto", "fp32", "bf16", "fp16"):
        raise UserError(f"The dtype {dtype!r} is unknown.", "Use auto, fp32, bf16 or fp16.")
    device.refuse_simulation()
    weights = open_model(path, ema=ema)
    say_which_weights(weights)
    architecture = architecture_of(weights, network_class(format_of(weights).name).config_class)
    return load_into(build_network(architecture, kernels.select("model", dtype)), weights)
