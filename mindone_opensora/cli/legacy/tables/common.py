"""Rules that several scripts share."""

from typing import Any

from mindone_opensora.cli.legacy.rules import Context, Rule, Settings, Table, needless, only, renamed, rule, same
from mindone_opensora.cli.legacy.tables import V1_1, V1_2, VAE
from mindone_opensora.parallel import launcher

# These steer the script rather than the job, so they are in no config.
LAUNCH_OPTIONS = ("add_datetime", "log_level", "must_resume")
FRAME_VAE = "stabilityai/sd-vae-ft-ema"
TEMPORAL_VAE_NAMES = ("OpenSoraVAE_V1_2", "OpenSora-VAE-v1.2")
VERSIONS = "Set model_version to v1.2 or v1.1; or, in a file with today's options, add `config_version: 1`."
saved_config = needless(str, "a file only records its own name with it")
amp_level = needless(str, "the dtype options decide the precision, and norms always compute in fp32")
scale_factor = only(float, (0.18215,), "the released weights all need this factor", "Remove it.")
micro_frame_size = only(
    int, (17,), "the VAE's own config gives the chunk length", "Set micro_frame_size in the VAE's config.json."
)
fit_limit = needless(int, "only the FiT experiment read it")
refuse_fit = only(bool, (False,), "the FiT experiment is not supported", "Train on several sizes with bucket_config.")
start_time_folder = Rule(
    bool,
    "the script still makes a start-time folder; `mindone-opensora` does not",
    lambda value, old: {"add_datetime": value},
    default=True,
)
DEVICE: Table = {"device_target": same(str), "mode": same(int)}
T5: Table = {"t5_model_dir": renamed("t5_model_name_or_path", str), "t5_model_name_or_path": same(str)}
# What the other tools do without having an option for it, where our defaults differ.
BUCKET_RULES = {"small_clips": "drop", "short_clips": "drop"}
CLEANING = {"keep_words": False}
_AVERAGE = {"ema_warmup": False}
_OPEN_SORA = _AVERAGE | BUCKET_RULES | CLEANING | {"class_dropout_prob": 0.1}
_COGVIDEO = {
    "transform_name": "stretch",
    "short_clips": "repeat_last",
    "views_per_clip": 1,
    "invert_image_scale": False,
    "class_dropout_prob": 0.0,
}
TRAINERS: dict[str, dict[str, Any]] = {
    V1_1: _OPEN_SORA,
    V1_2: _OPEN_SORA,
    VAE: _AVERAGE | BUCKET_RULES,
    "causalvae": _AVERAGE,
    "cogvideox": _AVERAGE | _COGVIDEO,
}


def rank_count() -> int:
    launch = launcher.detect()
    return launch.ranks if launch else 1


def unread(kind: Any) -> Rule:
    return needless(kind, "the old script did not read it either")


@rule(str, "`family`, or `sampler` in sampling; v1 (STDiT 1.0) is refused", "v1")
def model_version(value: str, old: Context) -> Settings:
    if value in ("v1", "v1.0", "1", "1.0"):
        raise old.refusal("STDiT 1.0 is not supported", VERSIONS)
    if value.removeprefix("v") not in ("1.1", "1.2"):
        raise old.refusal("there is no such version", VERSIONS)
    return {"family": V1_1 if value.endswith("1") else V1_2}


@rule(str, "checked against the version; the weights say which VAE they are")
def vae_type(value: str, old: Context) -> Settings:
    wanted = ("VideoAutoencoderKL",) if old.family == V1_1 else TEMPORAL_VAE_NAMES
    if value not in wanted:
        raise old.refusal(f"{old.family} does not work with that VAE", f"Use {wanted[0]}.")
    return old.say("is not needed: the weights say which VAE they are")


@rule(list[int], "the same; one number is a square")
def image_size(value: list[int], old: Context) -> Settings:
    return {"image_size": value * 2 if len(value) == 1 else value}


def _without_none(value: list[str | None] | None, old: Context) -> Settings:
    return {old.name: value and [entry or "" for entry in value]}


per_prompt = Rule(list[str | None], "the same, with None as an empty entry", _without_none, clears=True)


@rule(str, "the same; O2 becomes O1", "O0")
def jit_level(value: str, old: Context) -> Settings:
    if value == "O2":
        old.say("O2 becomes O1, the highest level that is supported")
    return {"jit_level": "O1" if value == "O2" else value}


@rule(bool, "`mode: 1`")
def debug(value: bool, old: Context) -> Settings:
    return {"mode": 1} if value else {}


@rule(bool, "the same; with fp32 or on a CPU, attention is plain")
def flash_attention(value: bool, old: Context) -> Settings:
    settings = {**old.current, **old.values}
    if value and (settings.get("dtype") not in ("bf16", "fp16") or settings.get("device_target") == "CPU"):
        old.say("takes effect only on an Ascend card with bf16 or fp16")
        return {"enable_flash_attention": None}
    return {"enable_flash_attention": value}


def global_bf16(*targets: str) -> Rule:
    fate = " and ".join(f"`{name}: bf16`" for name in targets)
    return Rule(bool, fate, lambda value, old: dict.fromkeys(targets if value else (), "bf16"))


RUNTIME: Table = {
    "config": saved_config,
    **DEVICE,
    "debug": debug,
    "jit_level": jit_level,
    "max_device_memory": same(str),
    "use_parallel": same(bool),
}
DENOISER: Table = {
    "model_version": model_version,
    "space_scale": needless(float, "only STDiT 1.0 read it"),
    "time_scale": needless(float, "only STDiT 1.0 read it"),
    "patchify": needless(str, "its choices give the same result, and weights of each load"),
    "pre_patchify": refuse_fit,
    "max_image_size": fit_limit,
    "amp_level": amp_level,
    "dsp": needless(bool, "sequence parallelism always switches axes"),
    "vae_type": vae_type,
    "vae_checkpoint": same(str),
    "vae_dtype": same(str, "fp32"),
    "vae_micro_batch_size": same(int),
    "vae_micro_frame_size": micro_frame_size,
    "sd_scale_factor": scale_factor,
    **T5,
}
