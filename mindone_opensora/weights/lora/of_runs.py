"""A run's LoRA as a file to pass on, with the notes on its training that model sites and LoRA managers show."""

import dataclasses
import json
from pathlib import Path

from mindone_opensora.weights import lora, run
from mindone_opensora.weights.distilled import FEW_STEPS, few_steps_of
from mindone_opensora.weights.export import in_type
from mindone_opensora.weights.lora.continuing import without_padding
from mindone_opensora.weights.lora.files import format_of_lora, write_comfy_lora, write_own_lora
from mindone_opensora.weights.lora.joining import joined
from mindone_opensora.weights.lora.kept import BASE_LORAS, INITIAL_LORA, JOINED_LORAS, base_loras
from mindone_opensora.weights.places import for_display
from mindone_opensora.weights.run import Checkpoint
from mindone_opensora.weights.store import Weights, with_tensors

FOLDER = "loras"


def _with_its_teachers(student: Weights) -> Weights:
    """A student is of no use without the LoRAs that its teacher had."""
    tensors, rank = joined([*base_loras(student.config, None), (student, 1.0)])
    config = {name: value for name, value in student.config.items() if name not in (BASE_LORAS, "kept_loras")}
    config[JOINED_LORAS] = [entry["digest"] for entry in student.config[BASE_LORAS]]
    return dataclasses.replace(with_tensors(student, tensors), config=config | {"r": rank, "lora_alpha": rank})


def as_published(adapter: Weights) -> Weights:
    if {FEW_STEPS, BASE_LORAS} <= adapter.config.keys() and INITIAL_LORA not in adapter.config:
        return _with_its_teachers(adapter)
    return without_padding(adapter) if INITIAL_LORA in adapter.config and _checkpoint_of(adapter) else adapter


def _checkpoint_of(adapter: Weights) -> Checkpoint | None:
    return Checkpoint(adapter.folder) if adapter.folder and (adapter.folder / run.RECORD).is_file() else None


def _name(found: Checkpoint) -> str:
    settings = found.record["config"]["run"]
    return (
        str(settings.get("output_name") or for_display(settings["output_path"], "output_path")).lstrip("~.") or "lora"
    )


def trigger_words(weights: Weights) -> list[str]:
    """Return those of the run, if these are the weights of one."""
    data = found.record["config"].get("data", {}) if (found := _checkpoint_of(weights)) else {}
    subjects = [data | entry for entry in data.get("datasets") or [{}] if not entry.get("is_regularisation")]
    return list(dict.fromkeys(filter(None, (each.get("trigger_word") for each in subjects))))


def _usage_hint(adapter: Weights) -> str | None:
    if not (few_steps := few_steps_of(adapter)):
        return None
    joined_in = " It holds its teacher's LoRAs, so do not add those." if JOINED_LORAS in adapter.config else ""
    return f"Sample with {few_steps.describe()}, and with a guidance of 1.{joined_in}"


def training_notes(adapter: Weights) -> dict[str, str]:
    """Under the keys of kohya's trainers and of the model specification. They hold no caption and no folder."""
    if not (found := _checkpoint_of(adapter)):
        return {}
    record, config = found.record, found.record["config"]
    optimizer, triggers = config["optimizer"], trigger_words(adapter)
    size = record["recipe"].get("image_size", ())
    notes = {
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.architecture": f"{config['family']}/lora",
        "modelspec.implementation": "mindone-opensora",
        "modelspec.title": _name(found),
        "modelspec.resolution": "x".join(map(str, size[::-1])),
        "modelspec.trigger_phrase": ", ".join(triggers),
        "modelspec.usage_hint": _usage_hint(adapter),
        "ss_tag_frequency": triggers and json.dumps({"trigger": dict.fromkeys(triggers, 1)}),
        "ss_output_name": _name(found),
        "ss_base_model_version": config["family"],
        "ss_sd_model_name": for_display(adapter.config["base_model"], "model_path"),
        "ss_network_dim": adapter.config["r"],
        "ss_network_alpha": adapter.config["lora_alpha"],
        "ss_steps": record["step"],
        "ss_max_train_steps": record["last_step"],
        "ss_epoch": record["cursor"]["epoch"] + bool(record["cursor"]["index"]),
        "ss_optimizer": "AdamW",
        "ss_learning_rate": optimizer["start_learning_rate"],
        "ss_lr_scheduler": optimizer["scheduler"],
        "ss_lr_warmup_steps": optimizer["warmup_steps"],
        "ss_max_grad_norm": optimizer["max_grad_norm"],
        "ss_gradient_accumulation_steps": optimizer["gradient_accumulation_steps"],
        "ss_seed": config["run"]["seed"],
    }
    return {key: str(value) for key, value in notes.items() if value not in (None, "", [])}


def with_side(target: Path, side: str | None) -> Path:
    """Name a file as people name those of two experts."""
    return target.with_name(f"{target.stem}_{side}_noise{target.suffix}") if side else target


def write_lora_files(checkpoint: Path, output: Path, replaces: bool = True) -> list[Path]:
    """Write what `sample` would take from a checkpoint in bf16, and for ComfyUI if that runs the model."""
    found, written = Checkpoint(checkpoint), []
    if not (found.is_lora and lora.layers_of(found.record["objectives"][found.main_network]["shapes"])):
        return []
    for own in [Checkpoint(checkpoint, side) for side in found.experts] or [found]:
        name = f"{_name(found)}-step{found.record['step']:08d}.safetensors"
        target = with_side(
            output / FOLDER / name, own.main_network if found.experts else found.record["recipe"].get("expert")
        )
        if replaces or not target.exists():
            adapter = as_published(own.weights(ema=True))
            origin, notes = (
                adapter.config | {"sampling_defaults": run.sampling_defaults(adapter)},
                training_notes(adapter),
            )
            if stored_as := format_of_lora(adapter):
                write_comfy_lora(target, adapter, stored_as, origin, notes, "bf16")
            else:
                write_own_lora(target, in_type(adapter, "bf16"), origin, notes)
            written.append(target)
    return written
