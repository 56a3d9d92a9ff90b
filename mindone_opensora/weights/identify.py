"""Which model some weights belong to, and its complete config."""

import copy
import logging
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.families.causal_vae.formats import CAUSAL_VAE
from mindone_opensora.families.cogvideox import formats as cogvideox
from mindone_opensora.weights.check import prefix_advice
from mindone_opensora.weights.measure import measure, recognise
from mindone_opensora.weights.released import HEADS_BY_WIDTH, PIPELINE, PIXART, RELEASED, SPATIAL_VAE, STDIT3, T5
from mindone_opensora.weights.store import Weights

log = logging.getLogger(__name__)

_CLASS_ALIASES = {
    **dict.fromkeys(("t5", "T5Model", "T5ForConditionalGeneration", "T5WithLMHeadModel"), T5),
    **dict.fromkeys((PIXART, "PixArtMS"), STDIT3),  # the model that they are a start for
}
_CONFIG_REMEDY = "State it in a config.json beside the weights, or in the file given to `convert --config`."
# These change the results but no tensor's shape, so taking the released value is worth a line in the log.
_ASSUMED = ("input_sq_size", "qk_norm_legacy", "micro_frame_size", "shift", "scale", "relative_attention_max_distance")
MAY_BE_NONE = ("micro_frame_size", "micro_batch_size")
_MAY_BE_FRACTIONAL = ("input_sq_size",)
# Far beyond any model. A damaged config must not make us build a network that exhausts the memory.
_MAX_BLOCKS, _MAX_SIZE = 1000, 1 << 20
# What a value of the right type must also satisfy. The fields that a rule reads are validated before its own.
_LIMITS: dict[str, Callable[[Any, dict[str, Any]], bool]] = {
    **dict.fromkeys(("depth", "num_layers", "layers_per_block", "num_res_blocks"), lambda n, _: n <= _MAX_BLOCKS),
    **dict.fromkeys(("block_out_channels", "channel_multipliers"), lambda levels, _: 0 < len(levels) <= _MAX_BLOCKS),
    **dict.fromkeys(("input_sq_size", "layer_norm_epsilon"), lambda value, _: value > 0),
    **dict.fromkeys(("act_fn", "activation_fn"), lambda name, _: name in ("silu", "swish")),
    "patch_size": lambda sizes, _: len(sizes) == 3,
    "mlp_ratio": lambda ratio, config: ratio * config["hidden_size"] >= 1,
    "relative_attention_num_buckets": lambda count, _: count >= 4,  # near and far, in each direction
    "relative_attention_max_distance": lambda far, config: far > config["relative_attention_num_buckets"] // 4,
    "scale": lambda values, _: all(values),
}


def identify(weights: Weights, overrides: Mapping[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
    """The model's class, and its config from `overrides`, config.json, the shapes and the released values, in turn."""
    overrides = overrides or {}
    kind = kind_of(weights, overrides)
    stated = _merged(weights.config, overrides)
    if kind in cogvideox.DEFAULTS:
        return kind, cogvideox.complete_config(kind, weights.shapes, stated, weights.origin)
    known = _merged(measure(kind, weights.shapes), stated)
    if kind == PIPELINE:
        _add_latent_statistics(known, weights)
    config = _merged(RELEASED[kind], known)
    _validate(config, RELEASED[kind], weights.origin)

    if kind == PIPELINE:
        _require_groups(known["vae_2d"], RELEASED[kind]["vae_2d"], "vae_2d.norm_num_groups", weights)
        _require_groups(known["vae_temporal"], RELEASED[kind]["vae_temporal"], "vae_temporal.num_groups", weights)
    elif kind == SPATIAL_VAE:
        if "_class_name" not in stated:  # diffusers' own configs leave out a field that has its default
            _require_groups(known, RELEASED[kind], "norm_num_groups", weights)
    elif kind not in (T5, CAUSAL_VAE) and "num_heads" not in known:
        if config["hidden_size"] not in HEADS_BY_WIDTH:
            raise _untold("num_heads", weights)
        config["num_heads"] = HEADS_BY_WIDTH[config["hidden_size"]]
    if assumed := [f"{field} {config[field]}" for field in _ASSUMED if field in config and field not in known]:
        log.info("%s does not state these, so the released values are used: %s", weights.origin, ", ".join(assumed))
    return kind, config | {"architectures": [kind]}


def named_class(config: Mapping[str, Any]) -> str | None:
    """The class that a config of transformers or diffusers names."""
    match config:
        case {"architectures": [str(name), *_]} | {"_class_name": str(name)} | {"model_type": str(name)} if name:
            return name
    return None


def kind_of(weights: Weights, overrides: Mapping[str, Any]) -> str:
    name = named_class(overrides) or named_class(weights.config) or recognise(weights.shapes)
    if name is None:
        raise UserError(
            f"{weights.origin} is not a known model; its tensors are {listing(list(weights.shapes), 5)}.",
            prefix_advice(weights.shapes, lambda shapes: recognise(shapes) is not None)
            or "It may be truncated. Known are STDiT3, STDiT2, PixArt, CogVideoX, their VAEs, and T5.",
        )
    kind = _CLASS_ALIASES.get(name, name)
    if kind not in RELEASED:
        described = "STDiT (Open-Sora 1.0)" if kind == "STDiT" else kind
        raise UserError(
            f"{weights.origin} holds a {described} model, which is not supported.",
            f"Supported: {', '.join(RELEASED)}, and PixArt's own .pth files as a start for training.",
        )
    return kind


def _merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = copy.deepcopy(dict(base))
    for field, value in over.items():
        if isinstance(value, Mapping) and isinstance(merged.get(field), dict):
            merged[field] = _merged(merged[field], value)
        else:
            merged[field] = list(value) if isinstance(value, tuple) else copy.deepcopy(value)
    return merged


def _add_latent_statistics(known: dict[str, Any], weights: Weights) -> None:
    """`shift` and `scale` are both settings and tensors."""
    for field in ("shift", "scale"):
        if field not in weights.shapes:
            continue
        stored = weights.read(field).reshape(-1)
        values = known.get(field, RELEASED[PIPELINE][field])
        # Compared in the stored type, so that a bf16 file keeps the exact values that it was rounded from.
        if not (_fits(values, [0.0]) and np.array_equal(np.array(values).astype(stored.dtype), stored)):
            if field in known:
                log.warning(
                    "The %s tensor of %s differs from its config's %s, which is used.", field, weights.origin, values
                )
            else:
                values = [float(str(value)) for value in stored.astype(np.float32)]
        known[field] = values


def _fits(value: Any, example: Any) -> bool:
    if isinstance(example, list):
        return isinstance(value, list) and all(_fits(item, example[0]) for item in value)
    if isinstance(example, float):
        return type(value) in (int, float) and abs(value) < _MAX_SIZE
    return type(value) is type(example) and (type(value) is not int or 0 < value < _MAX_SIZE)


def _validate(config: dict[str, Any], released: dict[str, Any], origin: str, prefix: str = "") -> None:
    for field, example in released.items():
        value = config[field]
        if isinstance(example, dict) and isinstance(value, dict):
            _validate(value, example, origin, f"{field}.")
            continue
        valid = _fits(value, float(example) if field in _MAY_BE_FRACTIONAL else example)
        valid = valid and (field not in _LIMITS or _LIMITS[field](value, config))
        if not valid and not (value is None and field in MAY_BE_NONE):
            raise UserError(
                f"{prefix}{field} of {origin} is {reprlib.repr(value)}, which is not supported.",
                f"Correct the config or the weights; the released model has {example!r}.",
            )


def _require_groups(known: dict[str, Any], released: dict[str, Any], field: str, weights: Weights) -> None:
    """Any number of groups fits the same tensors, so the released number is safe only at the released widths."""
    widths = [key for key in ("block_out_channels", "filters") if key in known]
    if field.rpartition(".")[2] not in known and any(known[key] != released[key] for key in widths):
        raise _untold(field, weights)


def _untold(field: str, weights: Weights) -> UserError:
    return UserError(
        f"The tensors of {weights.origin} do not tell {field}, and the model is not of a released size.", _CONFIG_REMEDY
    )
