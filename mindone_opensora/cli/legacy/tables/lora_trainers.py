"""The launch flags of musubi-tuner and DiffSynth for Wan. Those that are only other names are in config/aliases.py."""

import json
import re
from pathlib import PurePosixPath
from typing import Any

from mindone_opensora.base.registry import FAMILIES
from mindone_opensora.cli.legacy.rules import Context, Rule, Settings, Table, choice, needless, only, renamed, rule

BASE_CONFIG = "wan/base"
_PRESETS = {
    **{"t2v-1.3b": "2.1-t2v-1.3b", "t2v-14b": "2.1-t2v-14b", "t2i-14b": "2.1-t2v-14b"},
    **{"i2v-14b": "2.1-i2v-14b-480p", "t2v-a14b": "2.2-t2v-a14b", "i2v-a14b": "2.2-i2v-a14b"},
    "flf2v-14b": "2.1-flf2v-14b-720p",
}
_LAYERS = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0", "ffn.0": "ffn.net.0.proj", "ffn.2": "ffn.net.2"}
_ENCODERS = {"t5": "t5_model_name_or_path", "vae": "vae_checkpoint", "clip": "image_encoder_path"}
_DIFFSYNTH_SHIFT = 5
_VACE_COLUMNS = {"vace_video", "vace_video_mask", "vace_reference_image"}
_ATTENTION = "the device's fused attention is always used"
_NO_ROOM = "Try --int8 True, or let `plan` name the settings with which the job fits."


def _refused(kind: Any, reason: str, remedy: str = "Leave it out.") -> Rule:
    def convert(value: Any, old: Context) -> Settings:
        if value:
            raise old.refusal(reason, remedy)
        return {}

    return Rule(kind, f"refused: {reason}", convert)


@rule(str, "`preset`, and without `-c` the config `wan/base`; DiffSynth's sft is not needed")
def task(value: str, old: Context) -> Settings:
    if value == "sft":
        return old.say("is not needed: it is the usual objective")
    if value.lower() not in _PRESETS:
        raise old.refusal("there is no such model here", f"Use {' or '.join(_PRESETS)}.")
    if old.current.get("model_path") and not old.given("dit"):
        return old.say("is not needed: model_path says what the model is")
    return {"preset": _PRESETS[value.lower()]}


@rule(str, "`pretrained_model_path`; beside `dit_high_noise`, `pretrained_model_path_2`")
def dit(value: str, old: Context) -> Settings:
    return {"pretrained_model_path_2" if old.given("dit_high_noise") else "pretrained_model_path": value}


@rule(str, "`pretrained_model_path`, with `expert: both`")
def dit_high_noise(value: str, old: Context) -> Settings:
    return {"pretrained_model_path": value, "expert": "both"}


@rule(float, "`boundary_ratio`, also from thousandths")
def timestep_boundary(value: float, old: Context) -> Settings:
    return {"boundary_ratio": value / 1000 if value > 1 else value}


def _side(least: float, most: float, old: Context) -> Settings:
    """Of the noise levels from 0 to 1."""
    if least > 0 and most < 1:
        raise old.refusal("an expert's range reaches to noise or to data", "Give only one end.")
    if least <= 0 and most >= 1:
        return old.say("is not needed: it leaves the whole range")
    return {"expert": "high" if least > 0 else "low", "boundary_ratio": round(least if least > 0 else most, 3)}


@rule(float, "`expert` and `boundary_ratio`")
def timestep_range(value: float, old: Context) -> Settings:
    least, most = old.values.get("min_timestep") or 0, old.values.get("max_timestep") or 1000
    is_own_model = not old.given("task") and (old.current.get("model_path") or old.current.get("preset"))
    if (least > 0 or most < 1000) and not is_own_model and "a14b" not in str(old.values.get("task")).lower():
        raise old.refusal("only an expert trains on a part of the noise levels", "Leave it out, or name an A14B task.")
    return _side(least / 1000, most / 1000, old)


@rule(float, "`expert` and `boundary_ratio`, from the place in DiffSynth's schedule")
def schedule_range(value: float, old: Context) -> Settings:
    places = old.values.get("max_timestep_boundary") or 1, old.values.get("min_timestep_boundary") or 0
    least, most = (_DIFFSYNTH_SHIFT * (1 - at) / (1 + (_DIFFSYNTH_SHIFT - 1) * (1 - at)) for at in places)
    return _side(least, most, old)


@rule(str, "`sample_method` and `flow_shift`, for shift, sigmoid and uniform")
def timestep_sampling(value: str, old: Context) -> Settings:
    if value not in ("shift", "sigmoid", "uniform"):
        raise old.refusal("there is no such distribution here", "Use shift, sigmoid or uniform.")
    has_shift = value == "shift" and (old.given("discrete_flow_shift") or "flow_shift" in old.current)
    return {"sample_method": "uniform" if value == "uniform" else "logit-normal"} | (
        {} if has_shift else {"flow_shift": 1}
    )


@rule(float, "`flow_shift`, with `timestep_sampling` shift")
def discrete_flow_shift(value: float, old: Context) -> Settings:
    if old.values.get("timestep_sampling") in ("uniform", "sigmoid"):
        return old.say("has no effect with this timestep_sampling")
    return {"flow_shift": value}


@rule(str, "musubi-tuner's defaults, `lora_rank: 4` and `lora_alpha: 1`, where those are not given")
def network_module(value: str, old: Context) -> Settings:
    if value not in ("networks.lora_wan", "musubi_tuner.networks.lora_wan"):
        raise old.refusal("only a plain LoRA is trained", "Use networks.lora_wan.")
    if old.given("network_weights") or old.current.get("initial_lora_path"):
        return old.say("is not needed: a LoRA is continued")
    usual = {name: number for name, number in (("lora_rank", 4), ("lora_alpha", 1)) if not old.current.get(name)}
    return usual or old.say("is not needed: lora_rank asks for a LoRA")


@rule(list[float], "`base_lora_strength`, and 1 for any further LoRA")
def base_weights_multiplier(value: list[float], old: Context) -> Settings:
    return {"base_lora_strength": value + [1.0] * (len(old.values.get("base_weights") or ()) - len(value))}


@rule(str, "not needed for AdamW, whose 8-bit form becomes the plain one; others are refused")
def optimizer_type(value: str, old: Context) -> Settings:
    if value.lower().rpartition(".")[2] not in ("adamw", "adamw8bit"):
        raise old.refusal("AdamW is the only optimizer", "Leave it out.")
    return old.say("is not needed: the optimizer is AdamW, with its state in fp32")


@rule(list[str], "`weight_decay`, `betas` and `optim_eps`; others are refused")
def optimizer_args(value: list[str], old: Context) -> Settings:
    settings: dict[str, Any] = {}
    for name, _, text in (argument.partition("=") for argument in value):
        if name not in ("weight_decay", "betas", "eps"):
            raise old.refusal(f"AdamW has no {name} here", "Give weight_decay, betas or eps.")
        settings["optim_eps" if name == "eps" else name] = text.strip("()[] ").split(",") if name == "betas" else text
    return settings


@rule(int, "`num_parallel_workers`, at least 1")
def workers(value: int, old: Context) -> Settings:
    return {"num_parallel_workers": max(value, 1)}


@rule(str, "`video_folder`, or without `dataset_metadata_path` `csv_path`")
def dataset_base_path(value: str, old: Context) -> Settings:
    return {"video_folder" if old.given("dataset_metadata_path") else "csv_path": value}


@rule(str, "`model_path`, and `expert` if one expert's folder is named")
def model_ids(value: str, old: Context) -> Settings:
    names = list(dict.fromkeys(part.partition(":")[0].strip() for part in value.split(",")))
    if len(names) > 1:
        raise old.refusal("the parts come from several repositories", "Name the pipeline in --model_path.")
    sides = {side for side in ("high", "low") if f"{side}_noise_model" in value}
    return {"model_path": names[0]} | ({"expert": "both" if len(sides) == 2 else min(sides)} if sides else {})


@rule(str, "`pretrained_model_path` and the encoders' options, by the files' names")
def model_paths(value: str, old: Context) -> Settings:
    try:
        paths = [PurePosixPath(each[0] if isinstance(each, list) else each) for each in json.loads(value)]
    except (ValueError, TypeError, LookupError):
        raise old.refusal("it is no JSON list of paths", 'Write \'["a.safetensors", "b.pth"]\'.') from None
    settings = {}
    for path in paths:
        words = re.findall("t5|vae|clip", path.name.lower())
        option = _ENCODERS[words[0]] if words else "pretrained_model_path"
        if option in settings:
            raise old.refusal(f"two files would be {option}", "Give each to its own option.")
        settings[option] = str(path)
    return settings


@rule(str, "`lora_targets`, from the original names")
def lora_target_modules(value: str, old: Context) -> Settings:
    return {"lora_targets": [_LAYERS.get(name.strip(), name.strip()) for name in value.split(",") if name.strip()]}


def _model_names(old: Context) -> list[object]:
    return [*map(old.values.get, NAME_THE_MODEL), *map(old.current.get, ("model_path", "preset"))]


def _require_the_trained_part(value: str, old: Context) -> None:
    if value not in ("dit", "vace"):
        raise old.refusal("only the transformer or its VACE branch is trained", "Use dit or vace.")
    if value == "dit" and any("vace" in PurePosixPath(str(name)).name.lower() for name in _model_names(old)):
        raise old.refusal("VACE's main blocks are not trained alone", "Use vace, or --branch_only False for both.")


@rule(str, "dit and vace are not needed; others are refused")
def trainable_models(value: str, old: Context) -> Settings:
    _require_the_trained_part(value, old)
    return old.say("is not needed: the model says what is trained")


@rule(str, "dit and vace are not needed, and without `lora_rank` set DiffSynth's 32; others are refused")
def lora_base_model(value: str, old: Context) -> Settings:
    _require_the_trained_part(value, old)
    return old.say("is not needed: lora_rank asks for a LoRA") if old.current.get("lora_rank") else {"lora_rank": 32}


def _listed(value: str) -> set[str]:
    return {name.strip() for name in value.split(",")}


@rule(str, "not needed for video, image and VACE's columns; others are refused")
def data_file_keys(value: str, old: Context) -> Settings:
    if others := _listed(value) - {"video", "image", *_VACE_COLUMNS}:
        raise old.refusal(f"no model here takes {min(others)}", "Leave it out.")
    return old.say("is not needed: the table's header says which files a row has")


@rule(str, "input_image and end_image are then taken from every clip; VACE's are not needed")
def extra_inputs(value: str, old: Context) -> Settings:
    if others := _listed(value) - {"input_image", "end_image", *_VACE_COLUMNS}:
        raise old.refusal(f"no model here takes {min(others)}", "Leave it out.")
    if "end_image" in _listed(value):
        return {"last_frame_probability": 1}
    if "input_image" not in _listed(value):
        return old.say("is not needed: VACE takes all of these columns that the table has")
    options: Settings = FAMILIES["wan"].options.image_to_video_options(_model_names(old))
    return options or old.say("has no effect, as no name of the model says TI2V")


@rule(bool, "`trackers`")
def tracker(value: bool, old: Context) -> Settings:
    return {"trackers": [name for name in ("swanlab", "wandb") if old.values.get(f"enable_{name}_log")]}


MUSUBI: Table = {
    "task": task,
    "dit": dit,
    "dit_high_noise": dit_high_noise,
    "vae": renamed("vae_checkpoint", str),
    "t5": renamed("t5_model_name_or_path", str),
    "clip": renamed("image_encoder_path", str),
    "timestep_boundary": timestep_boundary,
    "min_timestep": timestep_range,
    "max_timestep": timestep_range,
    "preserve_distribution_shape": needless(bool, "an expert always keeps the distribution's shape on its side"),
    "offload_inactive_dit": needless(bool, "only one expert is ever on the card"),
    "timestep_sampling": timestep_sampling,
    "discrete_flow_shift": discrete_flow_shift,
    "sigmoid_scale": renamed("logit_scale", float),
    "weighting_scheme": only(str, ("none",), "loss_weighting weights the noise levels", "Use loss_weighting."),
    "network_module": network_module,
    "network_weights": renamed("initial_lora_path", str),
    "dim_from_weights": needless(bool, "a continued LoRA always keeps its ranks"),
    "base_weights": renamed("base_lora_path", list[str]),
    "base_weights_multiplier": base_weights_multiplier,
    "network_args": _refused(list[str], "they have no counterpart", "Choose layers with lora_targets."),
    "network_dropout": _refused(float, "the adapters have no dropout"),
    "optimizer_type": optimizer_type,
    "optimizer_args": optimizer_args,
    "lr_scheduler": choice(
        "`scheduler`, for constant, constant_with_warmup, cosine and linear",
        {
            **{name: {"scheduler": "constant"} for name in ("constant", "constant_with_warmup")},
            **{name: {"scheduler": f"{name}_decay"} for name in ("cosine", "linear")},
        },
    ),
    "save_every_n_epochs": renamed("ckpt_save_epochs", int),
    "save_state": needless(bool, "the newest checkpoints can always be resumed"),
    "save_state_on_train_end": needless(bool, "the newest checkpoints can always be resumed"),
    "save_precision": only(str, ("bf16",), "the files in loras/ are in bf16", "Use `convert --dtype`."),
    "sample_prompts": renamed("preview_prompt_path", str),
    "sample_every_n_steps": renamed("val_steps", int),
    "sample_every_n_epochs": renamed("val_epochs", int),
    "sample_at_first": needless(bool, "a run always validates before its first update"),
    "max_data_loader_n_workers": workers,
    "persistent_data_loader_workers": needless(bool, "the loader's processes always stay"),
    "logging_dir": needless(str, "TensorBoard's files go into output_path"),
    "log_with": choice(
        "`trackers`", {"tensorboard": {}, "wandb": {"trackers": ["wandb"]}, "all": {"trackers": ["wandb"]}}
    ),
    "log_tracker_name": renamed("tracker_project", str),
    **{name: needless(bool, _ATTENTION) for name in ("sdpa", "xformers", "flash_attn", "flash3", "split_attn")},
    **{name: _refused(bool, "no weights are held in fp8", _NO_ROOM) for name in ("fp8_base", "fp8_scaled", "fp8_t5")},
    "blocks_to_swap": Rule(
        int, "`offload_parameters`, for all blocks", lambda count, old: {"offload_parameters": count > 0}
    ),
}
DIFFSYNTH: Table = {
    "dataset_base_path": dataset_base_path,
    "dataset_metadata_path": renamed("csv_path", str),
    "dataset_repeat": renamed("num_repeats", float),
    "dataset_num_workers": workers,
    "data_file_keys": data_file_keys,
    "extra_inputs": extra_inputs,
    "model_id_with_origin_paths": model_ids,
    "model_paths": model_paths,
    "max_timestep_boundary": schedule_range,
    "min_timestep_boundary": schedule_range,
    "trainable_models": trainable_models,
    "lora_base_model": lora_base_model,
    "lora_target_modules": lora_target_modules,
    "lora_checkpoint": renamed("initial_lora_path", str),
    "preset_lora_path": renamed("base_lora_path", str),
    "preset_lora_model": only(str, ("dit", "vace"), "only the transformer takes LoRAs", "Use dit."),
    "remove_prefix_in_ckpt": needless(str, "the files in loras/ have ComfyUI's names"),
    "use_gradient_checkpointing": renamed("use_recompute", bool),
    "use_gradient_checkpointing_offload": renamed("offload_activations", bool),
    "find_unused_parameters": needless(bool, "the graph is known before it runs"),
    "enable_tensorboard_log": needless(bool, "TensorBoard's files are always written"),
    "enable_swanlab_log": tracker,
    "enable_wandb_log": tracker,
    "swanlab_project": renamed("tracker_project", str),
    "wandb_project": renamed("tracker_project", str),
}
LAUNCH_FLAGS = MUSUBI | DIFFSYNTH
# Without -c, one of these chooses BASE_CONFIG.
NAME_THE_MODEL = ("task", "dit", "model_id_with_origin_paths", "model_paths")
