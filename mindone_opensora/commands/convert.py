"""Converts weights between containers, after checking them against the model."""

import dataclasses
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.weights import lora
from mindone_opensora.weights.containers import STANDARD_NAMES, read_file
from mindone_opensora.weights.distilled import few_steps_of, recorded
from mindone_opensora.weights.export import (
    FOLDER_WEIGHTS,
    TOKENIZER_FILES,
    float_type,
    in_type,
    write_file,
    write_folder,
    write_original,
)
from mindone_opensora.weights.identify import check_tensors, identify, known_formats, read_overrides
from mindone_opensora.weights.lora.files import (
    FILE_NAME,
    format_of_lora,
    read_lora,
    refuse_unknown_strength,
    write_comfy_lora,
    write_lora,
)
from mindone_opensora.weights.lora.kept import JOINED_LORAS
from mindone_opensora.weights.lora.of_runs import as_published, training_notes, with_side
from mindone_opensora.weights.model import Paths, Strengths, is_local_lora_file, open_model
from mindone_opensora.weights.pipeline import denoiser_sources
from mindone_opensora.weights.run import SIDES, expert_sources, is_run, names_an_expert, sampling_defaults
from mindone_opensora.weights.sources import open_weights
from mindone_opensora.weights.spatial_vae import SPATIAL_PREFIX, SPATIAL_VAE
from mindone_opensora.weights.store import COMPUTED, Weights, tensors_of, with_tensors
from mindone_opensora.weights.t5 import VOCABULARY_FILES, T5Format

log = logging.getLogger(__name__)

FORMATS = ("safetensors", "ckpt", "pth")
_FORMAT_OF_SUFFIX = {
    **dict.fromkeys((".safetensors", ".sft"), "safetensors"),
    **dict.fromkeys((".pth", ".pt", ".bin"), "pth"),
    ".ckpt": "ckpt",
}
_WHICH_WEIGHTS = {
    True: "Taking the EMA weights of %s",
    False: "Taking the plain weights of %s, not EMA weights",
    None: "Taking the weights of %s, which does not say whether they are EMA weights",
}
_FRESH_SEED = 0


def convert(
    source: str,
    target: Path,
    *,
    config: Path | None = None,
    to: str | None = None,
    dtype: str | None = None,
    ema: bool = True,
    lora_path: Paths = None,
    lora_strength: Strengths | None = None,
    layout: str = "diffusers",
) -> None:
    """Write `source` as a model folder, or as one file if `to` or the target's suffix says so.

    A run of two experts becomes two of them.
    """
    file_format = _file_format(target, to)
    if pair := expert_sources(source):
        _refuse_source(target, [Path(source).expanduser()])
        targets = [with_side(target, side) if file_format else target / f"{side}_noise" for side in SIDES]
        for each in targets:  # so that no half of a pair is written
            _refuse_foreign(each, file_format)
        options: dict[str, Any] = {"to": to, "dtype": dtype, "ema": ema, "layout": layout}
        for own, each in zip(pair, targets, strict=True):
            convert(own, each, config=config, lora_path=lora_path, lora_strength=lora_strength, **options)
        return
    weights, kind, settings = _open(source, target, file_format, config, dtype, ema, lora_path, lora_strength)
    weights = _checked(weights, kind, settings, complete=file_format != "ckpt")
    _write(weights, settings, target, file_format, dtype, layout)
    folder = target.parent if file_format else target
    has_vocabulary = any((folder / name).is_file() for name in VOCABULARY_FILES)
    if isinstance(known_formats().get(kind), T5Format) and not has_vocabulary:
        log.warning("The result has no tokenizer: put %s beside its weights.", " or ".join(VOCABULARY_FILES))


def convert_spatial_half(source: str, target: Path, *, config: Path | None = None, dtype: str | None = None) -> None:
    """Write a per-frame VAE under the names it has inside a video VAE, as the old `--from_vae2d` did."""
    file_format = _file_format(target, "ckpt")
    weights, kind, settings = _open(source, target, file_format, config, dtype, ema=True)
    if kind != SPATIAL_VAE and "vae_2d" not in settings:
        raise UserError(f"{source} holds a {kind}, not a VAE.", "Give a diffusers VAE, or a video VAE that holds one.")
    tensors = tensors_of(_checked(weights, kind, settings, complete=False))
    if kind != SPATIAL_VAE:
        settings = settings["vae_2d"] | {"architectures": [SPATIAL_VAE]}
        half = {name: tensor for name, tensor in tensors.items() if name.startswith(SPATIAL_PREFIX)}
    else:
        half = {SPATIAL_PREFIX + name: tensor for name, tensor in tensors.items()}
    _write(with_tensors(weights, half), settings, target, file_format, dtype)


def _file_format(target: Path, to: str | None) -> str | None:
    """None stands for a folder."""
    if to not in (None, *FORMATS):
        raise UserError(f"'{to}' is not a format that can be written.", f"Choose one of {', '.join(FORMATS)}.")
    if target.suffix == ".gguf":
        raise UserError("GGUF is read, but not written.", "Write a .safetensors file, which GGUF's own tools take.")
    by_suffix = _FORMAT_OF_SUFFIX.get(target.suffix)
    if to and by_suffix and to != by_suffix:
        raise UserError(f"{target} is named like a {by_suffix} file, but {to} was asked for.", "Change one of them.")
    if to == "ckpt" and not by_suffix:
        raise UserError(f"MindSpore opens only files that end in .ckpt, and {target} does not.", "Add that suffix.")
    return by_suffix or (to if to == "pth" else None)


def _open(
    source: str,
    target: Path,
    file_format: str | None,
    config: Path | None,
    dtype: str | None,
    ema: bool,
    lora_path: Paths = None,
    lora_strength: Strengths | None = None,
) -> tuple[Weights, str, dict[str, Any]]:
    """Everything that can be refused before a download is refused first."""
    if dtype is not None:
        float_type(dtype)
    with _writing(target):
        _refuse_source(target, [Path(source).expanduser()])
        _refuse_foreign(target, file_format)
    if not names_an_expert(source) and (denoisers := denoiser_sources(source)):
        if len(denoisers) > 1:
            raise UserError(f"{source} has two experts.", f"Convert one at a time: {' or '.join(denoisers)}.")
        log.info("%s is a whole pipeline, of which the transformer is taken.", source)
        source = denoisers[0]
    if lora_path or lora_strength not in (None, 1, [1]):
        weights = open_model(source, lora_path, lora_strength, ema)
    else:
        weights = read_lora(source) if is_local_lora_file(source) else open_weights(source, ema=ema)
    _refuse_source(target, [*weights.files, *(file.parent for file in weights.files)])
    if lora.is_adapter(weights):
        refuse_unknown_strength(weights)
        weights = as_published(weights)
        kind, settings = lora.LORA, {**weights.config, "architectures": [lora.LORA]}
    else:
        kind, settings = identify(weights, read_overrides(config, weights) if config else None)
    if defaults := sampling_defaults(weights):
        settings["sampling_defaults"] = defaults
    settings |= recorded(few_steps_of(weights, format_of_lora(weights) if kind == lora.LORA else None))
    if JOINED_LORAS in settings:
        log.info("The result holds the teacher's LoRAs too, so use it without them.")
    log.info(_WHICH_WEIGHTS[weights.ema], weights.origin)
    return weights, kind, settings


def _refuse_source(target: Path, sources: list[Path]) -> None:
    if target.exists() and any(source.exists() and source.samefile(target) for source in sources):
        raise UserError(f"{target} is, or holds, the source of the conversion.", "Choose another target.")


def _is_ours(path: Path) -> bool:
    try:
        return read_file(path).note is not None
    except UserError:
        return False


def _refuse_foreign(target: Path, file_format: str | None) -> None:
    """Only the result of an earlier conversion is replaced."""
    if not target.exists():
        return
    if target.is_dir() != (file_format is None):
        found, wanted = ("folder", f"{file_format} file") if file_format else ("file", "folder")
        raise UserError(f"{target} is a {found}, but a {wanted} is to be written there.", "Choose another target.")
    if file_format:
        is_blank = target.is_file() and target.stat().st_size == 0
        foreign = [] if is_blank or _is_ours(target) else [target]
    elif is_run(target):
        raise UserError(f"{target} is the folder of a training run.", "Choose another target.")
    else:
        ours = [name for name in FOLDER_WEIGHTS if _is_ours(target / name)]
        names = [name for name in STANDARD_NAMES if name not in ours]
        if not ours:
            names += ["config.json", *TOKENIZER_FILES]
            if not _is_ours(target / FILE_NAME):
                names.append(FILE_NAME)
        foreign = [target / name for name in names if (target / name).exists()]
    if foreign:
        raise UserError(
            f"Not replacing what another program wrote: {listing([str(path) for path in foreign])}.",
            "Choose another target, or remove that yourself.",
        )


def _checked(weights: Weights, kind: str, settings: dict[str, Any], complete: bool) -> Weights:
    """Compare the tensors with the network's. If they are a start for it, `complete` adds the new ones."""
    from mindone_opensora.modeling import loading  # MindSpore takes seconds to import

    if kind == lora.LORA:
        lora.adapted_layers(weights)
        return weights
    network, stored_as = loading.described_network(kind, settings), known_formats()[kind]
    expected, partial = loading.network_shapes(network), stored_as.why_partial(weights.shapes)
    fitted, fresh = stored_as.fit_to_model(weights, expected) if partial else (weights, [])
    check_tensors(fitted, expected, (*COMPUTED, *fresh))
    if not (partial and complete):  # the old port fits such weights to its network when it loads them
        return weights
    log.warning("%s", partial)
    drawn = dataclasses.replace(loading.random_weights(network, _FRESH_SEED), shapes={n: expected[n] for n in fresh})
    return with_tensors(fitted, tensors_of(fitted) | tensors_of(drawn))


@contextmanager
def _writing(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {target}: {error.strerror or error}.", "Check the path, its permissions and the free space."
        ) from error


def _write_original(
    weights: Weights, settings: dict[str, Any], target: Path, file_format: str | None, dtype: str | None, layout: str
) -> None:
    is_lora = lora.is_adapter(weights)
    stored_as = format_of_lora(weights) if is_lora else known_formats()[settings["architectures"][0]]
    name = next(iter(weights.shapes))
    if not stored_as or not (
        stored_as.comfy_name(name) if is_lora and layout == "comfyui" else stored_as.original_name(name)
    ):
        raise UserError(f"{weights.origin} can be written in one layout only.", "Leave out --layout.")
    if file_format not in (None, "safetensors"):
        raise UserError(f"That layout has no {file_format} files.", "Name a folder or a .safetensors file.")
    if is_lora:
        write_comfy_lora(
            target if file_format else target / FILE_NAME, weights, stored_as, settings, training_notes(weights), dtype
        )
    else:
        write_original(weights, settings, stored_as, target, bool(file_format), dtype)


def _write(
    weights: Weights,
    settings: dict[str, Any],
    target: Path,
    file_format: str | None,
    dtype: str | None,
    layout: str = "diffusers",
) -> None:
    with _writing(target):
        if layout != "diffusers":
            _write_original(weights, settings, target, file_format, dtype, layout)
        elif lora.is_adapter(weights) and file_format in (None, "safetensors") and format_of_lora(weights):
            write_lora(
                target if file_format else target / FILE_NAME,
                in_type(weights, dtype),
                settings,
                training_notes(weights),
            )
            log.info("diffusers' load_lora_weights takes %s", target)
        elif file_format:
            write_file(weights, settings, target, file_format, dtype)
        else:
            write_folder(weights, settings, target, dtype)
    values = sum(math.prod(shape) for shape in weights.shapes.values())
    log.info(
        "Wrote %s: %s, %d tensors, %s values", target, settings["architectures"][0], len(weights.shapes), f"{values:,}"
    )
