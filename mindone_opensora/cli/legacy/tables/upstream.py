"""Upstream's Python configs. A field of `model = dict(...)` is named `model.type` here."""

from typing import Any

from mindone_opensora.cli.legacy.rules import (
    Context,
    Rule,
    Settings,
    Table,
    choice,
    needless,
    only,
    renamed,
    rule,
    same,
)
from mindone_opensora.cli.legacy.tables import V1_1, V1_2, VAE, common, inference, train_vae

_FORM = "the preset or the weights decide the network's form"
_SCHEDULE = {
    "num_timesteps": 1000,
    "transform_scale": 1.0,
    "diffusion_steps": 1000,
    "noise_schedule": "linear",
    "learn_sigma": True,
    "use_kl": False,
    "sigma_small": False,
    "predict_xstart": False,
    "rescale_learned_sigmas": False,
}
_NETWORK = {"in_channels": 4, "caption_channels": 4096, "mlp_ratio": 4.0, "pred_sigma": True, "drop_path": 0.0}
GROUPS = ("dataset", "model", "vae", "text_encoder", "scheduler", "model.vae_2d", "model.vae_temporal")
_MODELS: dict[str, Settings] = {
    "STDiT3-XL/2": {"family": V1_2},
    "STDiT3-3B/2": {"family": V1_2, "preset": "3B/2"},
    "STDiT2-XL/2": {"family": V1_1},
    "OpenSoraVAE_V1_2": {"family": VAE},
    "VideoAutoencoderPipeline": {"family": VAE},
}
_BY_DEVICE = needless(bool, "kernels are chosen for the device")


def _fixed(reason: str, defaults: dict[str, Any]) -> Table:
    return {name: only(Any, (value,), reason, "Remove it.") for name, value in defaults.items()}


def _off(reason: str, remedy: str) -> Rule:
    return only(bool, (False,), reason, remedy)


def _download_keys(*groups: str) -> Table:
    rules = {
        "cache_dir": needless(str, "HF_HOME says where downloads are kept"),
        "local_files_only": needless(bool, "HF_HUB_OFFLINE=1 keeps every download off"),
    }
    return {f"{group}.{key}": rule for group in groups for key, rule in rules.items()}


_FEATURES = _off("upstream's stored features are not read", "Train on the clips, and store features with `cache`.")

# The keys of these three tables change no result, or are accepted at upstream's own default alone.
_INERT: Table = {
    **_download_keys("model", "vae", "text_encoder"),
    **_fixed("the noise schedule is the released one", {f"scheduler.{key}": v for key, v in _SCHEDULE.items()}),
    **_fixed(_FORM, {f"model.{key}": value for key, value in _NETWORK.items()}),
    "model.patch_size": only(list[int], ([1, 2, 2],), _FORM, "Remove it."),
    "model.skip_y_embedder": _FEATURES,
    "text_encoder.device": needless(str, "device_target decides it"),
}

_INERT_IN_TRAINING: Table = {
    **_INERT,
    **_download_keys("model.vae_2d"),
    **_fixed("training does not normalise latents", {"model.shift": 0.0, "model.scale": 1.0}),
    **dict.fromkeys(("load_text_features", "load_video_features", "dataset.dummy_text_feature"), _FEATURES),
    **dict.fromkeys(
        ("pin_memory", "cache_pin_memory", "pin_memory_cache_pre_alloc_numels"),
        needless(Any, "the loader manages its own memory"),
    ),
    **dict.fromkeys(("scheduler.num_sampling_steps", "scheduler.cfg_scale"), needless(Any, "only sampling reads it")),
    **dict.fromkeys(
        ("vae_out_channels", "text_encoder_output_dim", "text_encoder_model_max_length"),
        needless(int, "upstream reads it only with stored features"),
    ),
    "start_from_scratch": needless(bool, "a run that is not resumed starts at step 0"),
}

_INERT_IN_SAMPLING: Table = {
    **_INERT,
    **_fixed("sampling takes continuous times", {"scheduler.use_discrete_timesteps": False}),
    **dict.fromkeys(
        (
            *("model.freeze_y_embedder", "model.only_train_temporal", "model.class_dropout_prob"),
            *("scheduler.sample_method", "scheduler.loc", "scheduler.scale"),
        ),
        needless(Any, "only training reads it"),
    ),
    **dict.fromkeys(("sample_name", "prompt_as_path"), needless(Any, "a file is named after its number and prompt")),
    "verbose": needless(Any, "progress is always shown"),
    "start_index": only(int, (0,), "every prompt is sampled", "Give only the prompts that you want."),
    "end_index": only(Any, (None,), "every prompt is sampled", "Give only the prompts that you want."),
    "llm_refine": _off("prompts are not rewritten", "Rewrite them beforehand."),
    "watermark": _off("no watermark is drawn", "Remove it."),
}


@rule(str, "`family` and `preset`, or `sampler` in sampling; other models are refused", "STDiT3-XL/2")
def model_type(value: str, old: Context) -> Settings:
    if value not in _MODELS:
        name = "STDiT 1.0" if value.startswith("STDiT-") else value
        raise old.refusal(f"{name} is not supported", f"Use {' or '.join(_MODELS)}.")
    return _MODELS[value]


@rule(str, "`sampler`; models other than STDiT2 and STDiT3 are refused", model_type.default)
def sampled_model_type(value: str, old: Context) -> Settings:
    if (family := model_type.convert(value, old)["family"]) == VAE:
        raise old.refusal("a VAE does not sample", "Use scripts/inference_vae.py.")
    return inference.with_sampler({"family": family})


@rule(str, "checked against the model")
def scheduler_type(value: str, old: Context) -> Settings:
    wanted = "iddpm" if old.family == V1_1 else "rflow"
    if value != wanted:
        raise old.refusal(f"{old.family} works with {wanted} only", f"Set it to {wanted}.")
    return old.say("is not needed: the model decides it")


@rule(list[int | None], "`image_size`")
def dataset_size(value: list[int | None], old: Context) -> Settings:
    return {"image_size": value if any(value) else None}


@rule(float, "`max_grad_norm`, with 0 as None", 0.0)
def grad_clip(value: float, old: Context) -> Settings:
    return {"max_grad_norm": value or None}


def _weights_of(group: str, old: Context) -> str | None:
    source, subfolder = (old.values.get(f"{group}.{key}") for key in ("from_pretrained", "subfolder"))
    return f"{source.rstrip('/')}/{subfolder}" if source and subfolder else source


@rule(str, "the end of `vae_checkpoint`")
def vae_subfolder(value: str, old: Context) -> Settings:
    if not (source := _weights_of("vae", old)):
        raise old.refusal("it is a folder of no model", "Set vae.from_pretrained.")
    return {"vae_checkpoint": source}


@rule(str, "`pretrained_model_path`, unless `model.from_pretrained` is set")
def frame_vae_weights(value: str, old: Context) -> Settings:
    if old.values.get("model.from_pretrained"):
        return old.say("is not needed: model.from_pretrained holds both halves of the VAE")
    if not (source := _weights_of("model.vae_2d", old)):
        raise old.refusal("it is a folder of no model", "Set model.vae_2d.from_pretrained.")
    return {"pretrained_model_path": source}


@rule(bool, "`sample_method: discrete-uniform`")
def discrete_times(value: bool, old: Context) -> Settings:
    if value and old.values["scheduler.sample_method"] != "uniform":
        raise old.refusal("discrete times are uniform", "Remove scheduler.sample_method.")
    return {"sample_method": "discrete-uniform"} if value else {}


_SHARED: Table = {
    "dtype": same(str, "bf16"),
    "batch_size": same(int),
    "model.qk_norm": only(bool, (True,), "new models normalise queries and keys", "Remove it."),
    "model.input_sq_size": only(float, (512,), "new models take 512, and weights bring their own", "Remove it."),
    "model.enable_flash_attn": _BY_DEVICE,
    "model.enable_flashattn": _BY_DEVICE,
    "model.enable_layernorm_kernel": _BY_DEVICE,
    "model.enable_sequence_parallelism": needless(bool, "sequence_parallel_shards decides it"),
    "model.force_huggingface": needless(bool, "the files say what format they have"),
    "vae.type": common.vae_type,
    "vae.from_pretrained": renamed("vae_checkpoint", str),
    "vae.subfolder": vae_subfolder,
    "vae.scaling_factor": common.scale_factor,
    "vae.micro_batch_size": renamed("vae_micro_batch_size", int),
    "vae.micro_frame_size": common.micro_frame_size,
    "vae.force_huggingface": needless(bool, "the files say what format they have"),
    "text_encoder.type": only(str, ("t5",), "T5 is the only text encoder", "Use t5."),
    "text_encoder.from_pretrained": renamed("t5_model_name_or_path", str),
    "text_encoder.shardformer": _BY_DEVICE,
    "scheduler.type": scheduler_type,
    "scheduler.use_timestep_transform": renamed("use_timestep_transform", bool, False),
}

UPSTREAM_TRAIN: Table = {
    "model.type": model_type,
    **_SHARED,
    "model.from_pretrained": renamed("pretrained_model_path", str),
    **{f"model.{name}": renamed(name, int) for name in ("depth", "hidden_size", "num_heads")},
    **{
        f"model.{name}": renamed(name, bool)
        for name in ("qk_norm_legacy", "freeze_y_embedder", "only_train_temporal", "freeze_vae_2d")
    },
    "model.vae_2d.type": only(str, ("VideoAutoencoderKL",), "there is one per-frame VAE", "Use VideoAutoencoderKL."),
    "model.vae_2d.from_pretrained": frame_vae_weights,
    "model.vae_2d.subfolder": frame_vae_weights,
    "model.vae_2d.micro_batch_size": train_vae.TRAIN_VAE["micro_batch_size"],
    "model.vae_temporal.type": only(str, ("VAE_Temporal_SD",), "there is one temporal VAE", "Use VAE_Temporal_SD."),
    "model.vae_temporal.from_pretrained": only(
        Any, (None,), "the temporal half is not read alone", "Name the whole VAE in model.from_pretrained."
    ),
    "model.class_dropout_prob": renamed("class_dropout_prob", float),
    "model.cal_loss": needless(bool, "training always computes the loss"),
    "model.micro_batch_size": train_vae.TRAIN_VAE["micro_batch_size"],
    "model.micro_frame_size": train_vae.TRAIN_VAE["micro_frame_size"],
    "text_encoder.model_max_length": renamed("model_max_length", int),
    "scheduler.sample_method": renamed("sample_method", str, "uniform"),
    "scheduler.use_discrete_timesteps": discrete_times,
    "scheduler.loc": renamed("logit_loc", float),
    "scheduler.scale": renamed("logit_scale", float),
    "scheduler.timestep_respacing": only(str, ("1000",), "training uses every timestep", "Leave it empty."),
    "dataset.type": only(
        str, ("VariableVideoTextDataset", "VideoTextDataset"), "the sizes decide the buckets", "Use `cache` instead."
    ),
    "dataset.data_path": renamed("csv_path", str),
    "dataset.num_frames": renamed("num_frames", int),
    "dataset.frame_interval": renamed("frame_stride", int),
    "dataset.image_size": dataset_size,
    "dataset.transform_name": renamed("transform_name", str),
    "bucket_config": same(dict),
    "mask_ratios": same(dict),
    "num_workers": renamed("num_parallel_workers", int),
    "prefetch_factor": renamed("prefetch_size", int),
    "num_bucket_build_workers": needless(int, "buckets are drawn in one pass over the table"),
    "grad_checkpoint": renamed("use_recompute", bool),
    "plugin": choice(
        "`zero_stage`",
        {"ddp": {"zero_stage": 0}, **{f"zero{n}{seq}": {"zero_stage": n} for n in (1, 2) for seq in ("", "-seq")}},
        "zero2",
    ),
    "sp_size": renamed("sequence_parallel_shards", int),
    "seed": same(int),
    "outputs": renamed("output_path", str, "outputs"),
    "wandb": needless(bool, "metrics go to metrics.jsonl and TensorBoard only"),
    "record_time": needless(bool, "metrics.jsonl always has the times"),
    "epochs": same(int, 1000),
    "log_every": renamed("log_interval", int),
    "ckpt_every": renamed("ckpt_save_steps", int),
    "load": only(
        Any, (None,), "upstream's optimizer state is not read", "Start from that folder with model.from_pretrained."
    ),
    "lr": renamed("start_learning_rate", float),
    "warmup_steps": same(int),
    "weight_decay": same(float),
    "adam_eps": renamed("optim_eps", float),
    "grad_clip": grad_clip,
    "ema_decay": same(float, 0.9999),
    **train_vae.OBJECTIVE,
    **_INERT_IN_TRAINING,
}

UPSTREAM_SAMPLE: Table = {
    "model.type": sampled_model_type,
    **_SHARED,
    "model.from_pretrained": renamed("ckpt_path", str),
    "model.qk_norm_legacy": needless(bool, "the weights' config.json says it"),
    "text_encoder.model_max_length": inference.INFERENCE["model_max_length"],
    "scheduler.num_sampling_steps": renamed("sampling_steps", int),
    "scheduler.cfg_scale": renamed("guidance_scale", float),
    "scheduler.cfg_channel": renamed("guidance_channels", int),
    "multi_resolution": needless(Any, "the model is always told the size"),
    "prompt": renamed("captions", list[str]),
    "num_sample": renamed("num_samples", int),
    "save_dir": renamed("output_path", str),
    "frame_interval": inference.frame_interval,
    "save_fps": Rule(float, "the same", lambda value, old: {"save_fps": value}),
    "resolution": inference.INFERENCE["resolution"],
    **{name: same(int) for name in ("seed", "loop", "condition_frame_length", "align")},
    **{name: same(float) for name in ("fps", "aes", "flow", "condition_frame_edit")},
    **{name: same(str) for name in ("prompt_path", "aspect_ratio", "num_frames", "camera_motion")},
    **dict.fromkeys(("reference_path", "mask_strategy"), common.per_prompt),
    "image_size": common.image_size,
    **_INERT_IN_SAMPLING,
}
