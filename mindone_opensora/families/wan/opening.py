"""Finds which form of Wan a run trains."""

import dataclasses
from pathlib import Path

from mindone_opensora.base.errors import UserError
from mindone_opensora.families.wan import releases
from mindone_opensora.families.wan.model import Wan
from mindone_opensora.families.wan.options import PartsConfig, WanTrainConfig
from mindone_opensora.families.wan.pipelines import Folder
from mindone_opensora.families.wan.transformer import WanConfig
from mindone_opensora.families.wan.vace import Vace
from mindone_opensora.families.wan.vace_transformer import VaceConfig
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.start import Start
from mindone_opensora.weights import pipeline
from mindone_opensora.weights.identify import format_of, named_class

_MASK_CHANNELS = 64  # the pixels that one latent stands for


def _form(kind: str | None) -> type[WanConfig]:
    return VaceConfig if kind == VaceConfig.kind else WanConfig


def _architecture(parts: PartsConfig, start: Start) -> WanConfig:
    """That of a diffusers pipeline comes from its config.json, so that a mistake is found before any large download."""
    if start.resumes_whole_model:
        return loading.parse_architecture(
            _form(named_class(start.resumed or {})), start.resumed or {}, "The checkpoint"
        )
    if parts.model_path and not parts.pretrained_model_path and not (folder := Folder(parts.model_path)).is_original:
        part = Path(str(parts.source())).name
        form = _form(named_class(folder.settings(f"{part}/config.json")))
        fields = pipeline.transformer_config(parts.model_path, form.kind, part)
        return loading.parse_architecture(form, fields, f"The transformer of {parts.model_path}")
    if start.weights:
        return loading.architecture_of(start.weights, _form(format_of(start.weights).name))
    if not parts.preset:
        raise UserError("Neither model_path nor preset is set.", "Name a pipeline with --model_path.")
    fields = parts.new_transformer(releases.RELEASES[parts.preset].transformer)
    return loading.parse_architecture(VaceConfig if "vace_layers" in fields else WanConfig, fields, "The model section")


def _with_new_branch(plain: WanConfig, layers: list[int], start: Start) -> WanConfig:
    if start.adapts:
        raise UserError("A new branch has no weights that a LoRA could adapt.", "Set lora_rank to None.")
    if isinstance(plain, VaceConfig) and not start.resumes_whole_model:
        raise UserError("new_branch_layers is set, and the model has a branch already.", "Unset it to train that one.")
    branch = {"vace_layers": layers, "vace_in_channels": 2 * plain.out_channels + _MASK_CHANNELS}
    return loading.parse_architecture(VaceConfig, branch | dataclasses.asdict(plain), "new_branch_layers")


def open_model(config: WanTrainConfig, start: Start) -> Wan:
    parts, branch = config.model, config.branch
    if not parts.expert and parts.preset and releases.RELEASES[parts.preset].boundary:
        raise UserError(f"{parts.preset} has two experts.", "Pass --expert both, high or low.")
    architecture = _architecture(parts, start)
    if branch.new_branch_layers:
        architecture = _with_new_branch(architecture, branch.new_branch_layers, start)
    model: Wan
    if isinstance(architecture, VaceConfig):
        model = Vace(architecture, parts, parts.preset == "2.2-ti2v-5b", config.noise, branch)
    elif changed := branch.model_dump(exclude_defaults=True):
        raise UserError(
            f"{min(changed)} is set, and this model has no VACE branch.", "Unset it, or set new_branch_layers."
        )
    else:
        model = Wan(architecture, parts, parts.preset == "2.2-ti2v-5b", config.noise)
    model.check_training(config)
    return model
