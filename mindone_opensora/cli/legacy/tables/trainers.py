"""Rules that the two training scripts share."""

import logging
from typing import Any

from mindone_opensora.cli.legacy.rules import Context, Settings, Table, choice, needless, only, optional, rule, same
from mindone_opensora.cli.legacy.tables.common import RUNTIME, start_time_folder

_SCHEDULERS = ("constant", "cosine_decay", "polynomial_decay")
_LOG_LEVELS = ("DEBUG", "INFO", "WARNING", "WARN", "ERROR", "CRITICAL")


@rule(Any, "True takes the newest run under `output_path`; a path names a run or checkpoint; a `.ckpt` is refused")
def resume(value: Any, old: Context) -> Settings:
    word = str(value).lower()
    if word.endswith(".ckpt"):
        raise old.refusal(
            "the old port's optimizer state is not read",
            "Start from the weights in that file with pretrained_model_path, or name the folder of a new run.",
        )
    if word == "true":
        return {"resume": "auto", "must_resume": True}
    return {"resume": None if word == "false" else value}


@rule(str, "the script's log level; read as a name, never evaluated")
def log_level(value: str, old: Context) -> Settings:
    name = value.removeprefix("logging.").upper()
    if name not in _LOG_LEVELS and value not in ("10", "20", "30", "40", "50"):
        raise old.refusal("it is not the name of a level", "Use logging.DEBUG, INFO, WARNING or ERROR.")
    return {"log_level": int(value) if value.isdecimal() else getattr(logging, name)}


@rule(str, "optim is `zero_stage: 1`")
def parallel_mode(value: str, old: Context) -> Settings:
    if value not in ("data", "optim"):
        raise old.refusal("there is no such mode", "Use zero_stage.")
    if value == "optim" and not (old.values.get("zero_stage") or old.current.get("zero_stage")):
        return {"zero_stage": 1}
    return old.say("is not needed: ranks always split the data, and zero_stage says what else")


@rule(bool, "False is `max_grad_norm: None`", False)
def clip_grad(value: bool, old: Context) -> Settings:
    limit = old.values.get("max_grad_norm") or old.current.get("max_grad_norm") or 1.0
    return {"max_grad_norm": limit if value else None}


@rule(float, "the same, if `clip_grad` is True")
def max_grad_norm(value: float, old: Context) -> Settings:
    if old.values.get("clip_grad") is False:
        return old.say("has no effect, as clip_grad is False")
    return {"max_grad_norm": value}


def _saving(old: Context) -> Settings:
    steps, by_steps = old.values.get("ckpt_save_steps"), old.values.get("step_mode")
    if steps not in (None, -1) and by_steps is not False:
        return {"ckpt_save_steps": steps, "ckpt_save_epochs": None}
    interval = old.values.get("ckpt_save_interval") or 1
    return {"ckpt_save_steps": interval if by_steps else None, "ckpt_save_epochs": None if by_steps else interval}


@rule(int, "`ckpt_save_epochs`, unless `ckpt_save_steps` is set", 1)
def save_interval(value: int, old: Context) -> Settings:
    if value < 1:
        raise old.refusal("it counts epochs", "Give 1 or more.")
    if old.values.get("ckpt_save_steps") not in (None, -1) and old.values.get("step_mode") is not False:
        old.say("has no effect, as ckpt_save_steps is set")
    return _saving(old)


@rule(int, "the same; -1 saves by epoch")
def save_steps(value: int, old: Context) -> Settings:
    if value != -1 and old.values.get("step_mode") is False:
        old.say("has no effect, as step_mode is False")
    return _saving(old)


TRAINER: Table = {
    **RUNTIME,
    "parallel_mode": parallel_mode,
    "dataset_name": needless(str, "it was only a label"),
    "csv_path": same(str),
    "video_folder": same(str),
    "video_column": same(str),
    "caption_column": same(str),
    "batch_size": same(int, 10),
    "num_frames": same(int, 16),
    "num_parallel_workers": same(int, 12),
    "data_multiprocessing": needless(bool, "clips are always decoded in other processes"),
    "max_rowsize": needless(int, "the loader has no limit on a row's size"),
    "dataset_sink_mode": needless(bool, "the loader works ahead by itself"),
    "sink_size": needless(int, "the loader works ahead by itself"),
    "pretrained_model_path": same(str),
    "output_path": same(str, "output/"),
    "add_datetime": start_time_folder,
    "resume": resume,
    "seed": same(int, 3407),
    "epochs": same(int, 10),
    "train_steps": optional("train_steps", -1),
    "use_recompute": same(bool),
    "num_recompute_blocks": needless(int, "use_recompute covers every block, as it did in STDiT3"),
    "dtype": same(str, "fp16"),
    "vae_keep_gn_fp32": needless(bool, "norms always compute in fp32"),
    "vae_param_dtype": needless(str, "weights are held in the type that they compute in"),
    "vae_amp_level": needless(str, "the dtype options decide the precision"),
    "optim": only(
        str, ("adamw", "adamw_re", "adamw_bf16", "adamw_mint"), "AdamW is the only optimizer", "Set optim to adamw."
    ),
    "betas": same(list[float]),
    "optim_eps": same(float),
    "group_strategy": needless(str, "biases and norm gains are always exempt from weight decay"),
    "scheduler": choice(
        f"the same for {', '.join(_SCHEDULERS)}; others are refused",
        {name: {"scheduler": name} for name in _SCHEDULERS},
        "cosine_decay",
    ),
    "start_learning_rate": same(float, 1e-5),
    "end_learning_rate": same(float, 1e-7),
    "warmup_steps": same(int, 1000),
    "decay_steps": optional("decay_steps", 0),
    "gradient_accumulation_steps": same(int),
    "clip_grad": clip_grad,
    "max_grad_norm": max_grad_norm,
    "loss_scaler_type": same(str, "dynamic"),
    "init_loss_scale": same(float, 65536),
    "loss_scale_factor": same(float),
    "scale_window": same(float),
    "drop_overflow_update": only(bool, (True,), "an update that is not finite is always skipped", "Remove it."),
    "use_ema": same(bool, False),
    "ema_decay": same(float, 0.9999),
    "ckpt_save_interval": save_interval,
    "ckpt_save_steps": save_steps,
    "step_mode": rule(bool, "chooses between `ckpt_save_steps` and `ckpt_save_epochs`")(lambda _, old: _saving(old)),
    "ckpt_max_keep": same(int, 10),
    "profile": same(bool),
    "log_level": log_level,
    "log_interval": same(int),
}
