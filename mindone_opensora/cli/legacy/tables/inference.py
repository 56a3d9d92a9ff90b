"""scripts/inference.py"""

from typing import Any

from mindone_opensora.cli.legacy.rules import Context, Rule, Settings, Table, needless, rule, same
from mindone_opensora.cli.legacy.tables import V1_1, common

_PIXEL_FRAMES, _LATENT_FRAMES = 17, 5  # of one chunk of the temporal VAE


def with_sampler(settings: Settings) -> Settings:
    """Sampling has no family, since the weights say what they are. The version decides these defaults."""
    if settings["family"] == V1_1:
        return {**settings, "sampler": "ddpm", "vae_checkpoint": common.FRAME_VAE}
    return {**settings, "sampler": "rflow"}


@rule(str, "`sampler`; by default rflow for 1.2 and ddpm for 1.1")
def sampling(value: str, old: Context) -> Settings:
    allowed = ("ddpm", "ddim") if old.family == V1_1 else ("rflow",)
    if "model_version" in old.values and value.lower() not in allowed:
        raise old.refusal(f"{old.family} does not sample that way", f"Use {' or '.join(allowed)}.")
    return {"sampler": value.lower()}


@rule(int, "the same for 1.1; not needed for 1.2")
def guidance_channels(value: int, old: Context) -> Settings:
    return {old.name: value} if old.family == V1_1 else old.say("is not needed: Open-Sora 1.2 guides every channel")


@rule(int, "in 1.2, n pixel frames are a `condition_frame_length` of round(5n/17) latent frames")
def condition_frame_length(value: int, old: Context) -> Settings:
    return {old.name: value if old.family == V1_1 else round(value / _PIXEL_FRAMES * _LATENT_FRAMES)}


@rule(int, "`save_fps`, which is `fps` divided by it", 1)
def frame_interval(value: int, old: Context) -> Settings:
    fps = old.values.get("fps") or old.current.get("fps", 24)
    if value < 1 or not isinstance(fps, int | float):
        raise old.refusal("fps cannot be divided by it", "Give 1 or more, and a number for fps.")
    return {"save_fps": None if value == 1 else fps / value}


@rule(bool, "`sequence_parallel_shards`, with all ranks")
def sequence_parallelism(value: bool, old: Context) -> Settings:
    return {"sequence_parallel_shards": common.rank_count() if value else 1}


def unless(kind: Any, *stronger: str) -> Rule:
    """For one of several ways to say the same thing."""

    def convert(value: Any, old: Context) -> Settings:
        if winner := next(filter(old.given, stronger), None):
            return old.say(f"has no effect, as {winner} is set")
        return {old.name: value}

    return Rule(kind, f"the same, unless {' or '.join(f'`{name}`' for name in stronger)} is set", convert)


INFERENCE: Table = {
    **common.RUNTIME,
    **common.DENOISER,
    "model_version": Rule(
        str, common.model_version.fate, lambda value, old: with_sampler(common.model_version.convert(value, old)), "v1"
    ),
    "ckpt_path": same(str),
    "model_max_length": needless(int, "the weights give the number of tokens"),
    "max_num_frames": common.fit_limit,
    "dtype": same(str, "fp32"),
    "t5_dtype": same(str),
    "enable_flash_attention": common.flash_attention.by_default(False),
    "enable_sequence_parallelism": sequence_parallelism,
    "captions": unless(list[str], "text_embed_folder", "prompt_path"),
    "prompt_path": unless(str, "text_embed_folder"),
    "text_embed_folder": same(str),
    "num_samples": needless(int, "the old script made one video of each prompt; `mindone-opensora sample` reads it"),
    "batch_size": same(int, 4),
    "seed": same(int, 4),
    "image_size": common.image_size,
    "resolution": unless(str, "image_size"),
    "aspect_ratio": unless(str, "image_size"),
    "num_frames": same(str, "16"),
    "fps": same(float, 8),
    "frame_interval": frame_interval,
    "sampling": sampling,
    "sampling_steps": same(int, 50),
    "guidance_scale": same(float, 8.5),
    "guidance_channels": guidance_channels,
    "reference_path": common.per_prompt,
    "mask_strategy": common.per_prompt,
    "loop": same(int),
    "condition_frame_length": condition_frame_length,
    "condition_frame_edit": same(float),
    "output_path": same(str),
    "append_timestr": common.start_time_folder,
    "save_format": same(str, "mp4"),
    "save_latent": same(bool),
    "use_vae_decode": same(bool),
}
