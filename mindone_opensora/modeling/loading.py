"""Builds networks from their config.json and fills them with weights."""

import dataclasses
import json
import logging
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from mindspore import nn
from pydantic import TypeAdapter, ValidationError

from mindone_opensora.backend import device, kernels
from mindone_opensora.backend.graph import from_array, to_device
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.rng import generator
from mindone_opensora.families.causal_vae.vae import CausalVAE, CausalVAEConfig
from mindone_opensora.families.cogvideox.transformer import CogVideoXConfig, CogVideoXTransformer
from mindone_opensora.families.cogvideox.vae import CogVideoXVAE, CogVideoXVAEConfig
from mindone_opensora.families.opensora.stdit2 import STDiT2, STDiT2Config
from mindone_opensora.families.opensora.stdit3 import STDiT3, STDiT3Config
from mindone_opensora.families.opensora.vae import OpenSoraVAE, OpenSoraVAEConfig
from mindone_opensora.layers.parameter import named_parameters
from mindone_opensora.modeling.spatial_vae import SpatialConfig, SpatialVAE
from mindone_opensora.modeling.t5 import T5Config, T5Encoder
from mindone_opensora.weights.check import check_tensors
from mindone_opensora.weights.identify import identify
from mindone_opensora.weights.lazy import COMPUTED
from mindone_opensora.weights.model import open_model
from mindone_opensora.weights.store import Weights

log = logging.getLogger(__name__)

NETWORKS: dict[str, tuple[Any, Callable[..., nn.Cell]]] = {
    "STDiT3": (STDiT3Config, STDiT3),
    "STDiT2": (STDiT2Config, STDiT2),
    "VideoAutoencoderPipeline": (OpenSoraVAEConfig, OpenSoraVAE),
    "AutoencoderKL": (SpatialConfig, SpatialVAE),
    "CausalVAEModel": (CausalVAEConfig, CausalVAE),
    "T5EncoderModel": (T5Config, T5Encoder),
    "CogVideoXTransformer3DModel": (CogVideoXConfig, CogVideoXTransformer),
    "AutoencoderKLCogVideoX": (CogVideoXVAEConfig, CogVideoXVAE),
}


def parse_architecture(config_class: Any, fields: Mapping[str, Any], origin: str) -> Any:
    """A network's config dataclass from a config.json, whose other fields only choose kernels or the like."""
    if fields.get("skip_y_embedder"):
        raise UserError(f"{origin} sets skip_y_embedder, which is not supported.", "Set it to false.")
    try:
        return TypeAdapter(config_class).validate_python(dict(fields))
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        reason = problem["msg"].removeprefix("Value error, ")
        raise UserError(f"{origin} describes no valid model: {where + ': ' if where else ''}{reason}.") from error


def describe_architecture(architecture: Any) -> dict[str, Any]:
    """The inverse of `parse_architecture`."""
    kind = next(kind for kind, (config_class, _) in NETWORKS.items() if isinstance(architecture, config_class))
    return {"architectures": [kind], **json.loads(json.dumps(dataclasses.asdict(architecture)))}


def architecture_of(weights: Weights, *wanted: str) -> Any:
    kind, fields = identify(weights)
    if kind not in (wanted or NETWORKS):
        expected = " or ".join(wanted or NETWORKS)
        raise UserError(f"{weights.origin} holds a {kind}, and {expected} is needed here.", "Check the path.")
    return parse_architecture(NETWORKS[kind][0], fields, weights.origin)


def build_network(architecture: Any, kernel_set: kernels.Kernels, *arguments: Any) -> nn.Cell:
    """Allocates nothing."""
    network_class = next(cell for config_class, cell in NETWORKS.values() if isinstance(architecture, config_class))
    network = network_class(architecture, kernel_set, *arguments)
    for name, parameter in named_parameters(network).items():
        parameter.name = name
    return network.set_train(False)


def network_shapes(network: nn.Cell) -> dict[str, tuple[int, ...]]:
    return {name: tuple(parameter.shape) for name, parameter in named_parameters(network).items()}


def parameter_shapes(kind: str, config: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    architecture = parse_architecture(NETWORKS[kind][0], config, "The config")
    return network_shapes(build_network(architecture, kernels.PORTABLE))


def _draw(draws: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], seed: int, name: str) -> np.ndarray:
    return draws[name](generator(seed, "weights", zlib.crc32(name.encode())), shapes[name])


def random_weights(network: nn.Cell, seed: int) -> Weights:
    """Each tensor depends on the seed and its name alone, so all ranks agree without talking."""
    shapes = network_shapes(network)
    draws = {name: parameter.draw for name, parameter in named_parameters(network).items()}
    return Weights("random weights", shapes, partial(_draw, draws, shapes, seed))


def new_weights(architecture: Any, seed: int) -> Weights:
    return random_weights(build_network(architecture, kernels.PORTABLE), seed)


def completed(weights: Weights, network: nn.Cell, fresh: tuple[str, ...] = (), seed: int = 0) -> Weights:
    """Check `weights` against the network, and add the derived tensors and those named as `fresh`."""
    drawn = random_weights(network, seed)
    check_tensors(weights, drawn.shapes, optional=(*COMPUTED, *fresh))
    return dataclasses.replace(
        weights,
        shapes=drawn.shapes,
        read=lambda name: (weights if name in weights.shapes else drawn).read(name),
    )


def load_into(network: nn.Cell, weights: Weights) -> nn.Cell:
    source = completed(weights, network)
    for name, parameter in named_parameters(network).items():
        parameter.set_data(to_device(from_array(source.read(name), parameter.dtype)))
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
    return load_into(build_network(architecture_of(weights), kernels.select("model", dtype)), weights)
