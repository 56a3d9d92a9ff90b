"""scripts/train_vae.py"""

import math
from typing import Any

from mindone_opensora.cli.legacy.rules import Context, Rule, Settings, Table, needless, only, renamed, rule, same
from mindone_opensora.cli.legacy.tables import common, train
from mindone_opensora.cli.legacy.tables.trainers import TRAINER


def _term(name: str) -> Rule:
    return Rule(bool, f"`{name}` of 1 or 0", lambda value, old: {name: float(value)}, False)


def _lacks_pixel_loss(old: Context) -> bool:
    """The old defaults switched every loss off, which trained nothing. There the pixel loss is on instead."""
    others = old.values.get("use_z_rec_loss") or old.values.get("use_image_identity_loss")
    return old.values.get("use_real_rec_loss") is False and bool(others or old.given("use_real_rec_loss"))


@rule(bool, "`pixel_loss_weight` of 1 or 0; 1 by default if no other loss is on", False)
def pixel_loss(value: bool, old: Context) -> Settings:
    return {"pixel_loss_weight": float(not _lacks_pixel_loss(old))}


def _with_pixel_loss(default: float) -> Rule:
    """Open-Sora's recipe adds these terms to the pixel loss, so its first two stages have neither."""

    def convert(value: float, old: Context) -> Settings:
        if value and _lacks_pixel_loss(old):
            old.say("has no effect, as it is part of the pixel loss and use_real_rec_loss is False")
            value = 0.0
        return {old.name: value}

    return Rule(float, "the same, if `use_real_rec_loss` is True", convert, default)


@rule(str, "`mixed_image_ratio`, or `random_lengths` for mixed_video_random", "None")
def mixed_strategy(value: str, old: Context) -> Settings:
    ratio = old.values.get("mixed_image_ratio", old.current.get("mixed_image_ratio")) or 0.0
    ratios = {"None": 0.0, "mixed_video_image": ratio, "mixed_video_random": 0.0, "image_only": 1.0}
    if value not in ratios:
        raise old.refusal("there is no such strategy", f"Use {' or '.join(ratios)}.")
    if value == "mixed_video_random":  # static shapes would take a graph for each length
        return {"mixed_image_ratio": 0.0, "random_lengths": True, "dynamic_shapes": True}
    return {"mixed_image_ratio": ratios[value], "random_lengths": False}


@rule(float, "the same, if `mixed_strategy` is mixed_video_image")
def mixed_image_ratio(value: float, old: Context) -> Settings:
    if old.values.get("mixed_strategy", "mixed_video_image") != "mixed_video_image":
        return old.say("has no effect, as mixed_strategy is not mixed_video_image")
    return {"mixed_image_ratio": value}


@rule(bool, "multiplies `start_learning_rate` by ranks, batch size and accumulation")
def scale_lr(value: bool, old: Context) -> Settings:
    if not value:
        return {}
    settings = {**old.current, **old.values}
    names = ("start_learning_rate", "batch_size", "gradient_accumulation_steps")
    factors: list[Any] = [settings.get(names[0]), *(settings.get(name) or 1 for name in names[1:])]
    if not all(isinstance(factor, int | float) for factor in factors):
        raise old.refusal("there is no rate to multiply", f"Give numbers for {', '.join(names)}.")
    return {"start_learning_rate": common.rank_count() * math.prod(factors)}


@rule(str, "`pretrained_model_path`, unless that is set")
def vae_checkpoint(value: str, old: Context) -> Settings:
    if old.given("pretrained_model_path"):
        return old.say("has no effect, as pretrained_model_path is set")
    return {"pretrained_model_path": value}


_UNCHANGED = ("training does not vary clips", "Crop or mirror the clips beforehand.")

OBJECTIVE: Table = {
    "use_real_rec_loss": pixel_loss,
    "use_z_rec_loss": _term("feature_loss_weight"),
    "use_image_identity_loss": _term("identity_loss_weight"),
    "perceptual_loss_weight": _with_pixel_loss(0.1),
    "kl_loss_weight": _with_pixel_loss(1e-6),
    "mixed_strategy": mixed_strategy,
    "mixed_image_ratio": mixed_image_ratio,
}
TRAIN_VAE: Table = {
    **TRAINER,
    **OBJECTIVE,
    "model_type": only(str, common.TEMPORAL_VAE_NAMES, "this script trains Open-Sora 1.2's VAE", "Remove it."),
    "vae_checkpoint": vae_checkpoint,
    "freeze_vae_2d": same(bool, True),
    "use_discriminator": only(bool, (False,), "Open-Sora's VAE trains without one", "Remove it."),
    "micro_batch_size": renamed("vae_micro_batch_size", int),
    "micro_frame_size": needless(int, "training takes each clip whole; use_recompute saves memory"),
    "image_size": train.image_size.by_default([256]),
    "frame_stride": same(int, 3),
    "random_crop": only(bool, (False,), *_UNCHANGED),
    "flip": only(bool, (False,), *_UNCHANGED),
    "weight_decay": same(float),
    "dtype": same(str),  # the old default, fp16, is refused
    "scale_lr": scale_lr,
    "global_bf16": common.global_bf16("dtype"),
    "amp_level": common.amp_level,
    "enable_flash_attention": common.flash_attention,
    "pre_patchify": common.refuse_fit,
    "max_image_size": common.fit_limit,
    "sd_scale_factor": common.unread(float),
    "mask_ratios": common.unread(dict),
    "bucket_config": common.unread(dict),
}
