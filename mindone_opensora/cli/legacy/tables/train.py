"""scripts/train.py"""

from typing import Any

from mindone_opensora.cli.legacy.rules import Context, Rule, Settings, Table, choice, needless, only, rule, same
from mindone_opensora.cli.legacy.tables import V1_1, common
from mindone_opensora.cli.legacy.tables.trainers import TRAINER
from mindone_opensora.data import aspect

_DEFAULT_RATIO = "9:16"


@rule(str, "checked against the version: rflow for 1.2, ddpm for 1.1")
def noise_scheduler(value: str, old: Context) -> Settings:
    wanted = "ddpm" if old.family == V1_1 else "rflow"
    if value.lower() != wanted:
        raise old.refusal(f"{old.family} trains by {wanted} only", f"Set it to {wanted}.")
    return old.say("is not needed: the family decides it")


def _fixed_size(size: Any) -> Settings:
    """The old loader made only whole batches of a fixed size, so that one static graph served."""
    return {"image_size": size, "drop_remainder": True}


@rule(list[int], "the same, with `drop_remainder: True`; one number is a square")
def image_size(value: list[int], old: Context) -> Settings:
    return _fixed_size(common.image_size.convert(value, old)["image_size"])


@rule(str, "with `aspect_ratio`, gives `image_size`")
def resolution(value: str, old: Context) -> Settings:
    if old.given("image_size"):
        return old.say("has no effect, as image_size is set")
    if not old.given("aspect_ratio"):
        raise old.refusal("it names no size by itself", f'Add aspect_ratio, as in "{_DEFAULT_RATIO}".')
    return _fixed_size(aspect.image_size(value, old.values["aspect_ratio"]))


@rule(str, "with `resolution`, gives `image_size`")
def aspect_ratio(value: str, old: Context) -> Settings:
    used = old.given("resolution") and not old.given("image_size")
    return {} if used else old.say("has no effect unless resolution gives the size")


def _switched(switch: str, kind: Any, fate: str, convert: Any = None, default: Any = None) -> Rule:
    """For an option that counted only while `switch` was True."""

    def guarded(value: Any, old: Context) -> Settings:
        if old.values.get(switch) is False:
            return old.say(f"has no effect, as {switch} is False")
        return convert(value) if convert else {old.name: value}

    return Rule(kind, f"{fate}, if `{switch}` is True", guarded, default)


@rule(bool, "False is `sequence_parallel_shards: 1`", False)
def sequence_parallelism(value: bool, old: Context) -> Settings:
    if value and (old.values.get("sequence_parallel_shards") or old.current.get("sequence_parallel_shards", 1)) == 1:
        old.say("has no effect while sequence_parallel_shards is 1")
    return {} if value else {"sequence_parallel_shards": 1}


@rule(bool, "False is `val_csv_path: None`", False)
def validate(value: bool, old: Context) -> Settings:
    if not value:
        return {"val_csv_path": None}
    if not (old.given("val_csv_path") or old.current.get("val_csv_path")):
        raise old.refusal("there is nothing to validate on", "Set val_csv_path.")
    return {}


_ENCODED_AFRESH = "held-out clips and captions go through the encoders"
_TRAINING_BUCKETS = "validation uses the training buckets, and val_batches limits it"

TRAIN: Table = {
    **TRAINER,
    **common.DENOISER,
    "save_graphs": only(int, (0,), "graph dumps are MindSpore's own setting", "Set MS_DEV_SAVE_GRAPHS instead."),
    "zero_stage": same(int),
    "enable_sequence_parallelism": sequence_parallelism,
    "sequence_parallel_shards": _switched("enable_sequence_parallelism", int, "the same"),
    "enable_flash_attention": common.flash_attention,
    "global_bf16": common.global_bf16("dtype", "vae_dtype"),
    "custom_train": needless(bool, "there is one loop, and metrics.jsonl gives each step's bucket"),
    "model_max_length": same(int, 120),
    "freeze_y_embedder": same(bool),
    "manual_pad": needless(bool, "odd sizes are always padded"),
    "noise_scheduler": noise_scheduler,
    "sample_method": same(str, "uniform"),
    "use_timestep_transform": same(bool),
    "mask_ratios": same(dict),
    "weight_decay": same(float, 1e-6),
    "text_embed_folder": same(str),
    "vae_latent_folder": same(str),
    "filter_data": same(bool),
    "bucket_config": same(dict),
    "image_size": image_size,
    "resolution": resolution,
    "aspect_ratio": aspect_ratio,
    "frame_stride": same(int),
    "disable_flip": needless(bool, "only STDiT 1.0's loader mirrored clips"),
    "video_backend": choice(
        "the same; cv2 becomes av",
        {"cv2": {"video_backend": "av"}, **{name: {"video_backend": name} for name in ("av", "decord")}},
    ),
    "prefetch_size": same(int, 16),
    "num_workers_dataset": common.unread(int),
    "num_workers_batch": common.unread(int),
    "validate": validate,
    "val_csv_path": _switched("validate", str, "the same"),
    "val_video_folder": _switched("validate", str, "the same"),
    "num_eval_timesteps": _switched("validate", int, "the same", default=10),
    "val_interval": _switched("validate", int, "`val_epochs`", lambda n: {"val_epochs": n, "val_steps": None}, 1),
    "val_text_embed_folder": needless(str, _ENCODED_AFRESH),
    "val_vae_latent_folder": needless(str, _ENCODED_AFRESH),
    "val_batch_size": needless(int, _TRAINING_BUCKETS),
    "val_bucket_config": needless(dict, _TRAINING_BUCKETS),
}
