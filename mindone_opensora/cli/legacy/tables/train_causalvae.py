"""scripts/train_causalvae.py, which takes the flags of Open-Sora-Plan v1.2's trainer."""

from pathlib import Path

from mindone_opensora.cli.legacy.rules import Context, Rule, Settings, Table, choice, needless, renamed, rule, same

_LOSS_CLASS = "LPIPSWithDiscriminator3D"


@rule(int, "both sides of `image_size`; frames are cropped and short clips repeat frames", 256)
def resolution(value: int, old: Context) -> Settings:
    return {"image_size": [value, value], "transform_name": "crop", "short_clips": "repeat_last"}


@rule(int, "both sides of `val_image_size`; frames are resized", 256)
def eval_resolution(value: int, old: Context) -> Settings:
    return {"val_image_size": [value, value], "val_transform_name": "resize_crop"}


@rule(float, "`start_learning_rate`, without clipping", 1e-5)
def rate(value: float, old: Context) -> Settings:
    unclipped = {} if "max_grad_norm" in old.current else {"max_grad_norm": None}
    return {"start_learning_rate": value, **unclipped}


def _output(default: str) -> Rule:
    def convert(value: str, old: Context) -> Settings:
        parts = old.values.get("ckpt_dir") or "results", old.values.get("exp_name") or "test"
        return {"output_path": str(Path(*parts))}

    return Rule(str, "`output_path` is `ckpt_dir`/`exp_name`", convert, default)


@rule(int, "`val_batches`, rounded up to whole batches", 100)
def eval_subset_size(value: int, old: Context) -> Settings:
    sizes = old.values.get("eval_batch_size"), old.current.get("val_batch_size"), old.current.get("batch_size")
    return {"val_batches": -(-value // next((size for size in sizes if isinstance(size, int) and size > 0), 1))}


@rule(int, "the same, unless `max_steps` is set", 100)
def epochs(value: int, old: Context) -> Settings:
    return old.say("has no effect, as max_steps is set") if old.given("max_steps") else {"epochs": value}


@rule(str, "`resume`; with `not_resume_training_process`, `pretrained_model_path` and `disc_checkpoint`")
def resume_from_checkpoint(value: str, old: Context) -> Settings:
    if old.values.get("not_resume_training_process"):
        return {"pretrained_model_path": value, "disc_checkpoint": value}
    if Path(value).is_file():
        raise old.refusal(
            "only a run of this trainer can be continued",
            "Add --not_resume_training_process to start a new run from the file's VAE and discriminator.",
        )
    return {"resume": value}


@rule(bool, "starts a new run from the weights of `resume_from_checkpoint`")
def not_resume_training_process(value: bool, old: Context) -> Settings:
    return {} if old.given("resume_from_checkpoint") else old.say("has no effect without resume_from_checkpoint")


@rule(str, f"refused unless it names {_LOSS_CLASS}")
def disc_cls(value: str, old: Context) -> Settings:
    if value.rpartition(".")[2] != _LOSS_CLASS:
        raise old.refusal("only the 3D discriminator exists", f"Use {_LOSS_CLASS}, or remove it.")
    return {}


TRAIN_CAUSALVAE: Table = {
    "exp_name": _output("test"),
    "ckpt_dir": _output("results"),
    "seed": same(int, 1234),
    "epochs": epochs,
    "max_steps": renamed("train_steps", int),
    "batch_size": same(int),
    "lr": rate,
    "mix_precision": choice("`dtype`", {name: {"dtype": name} for name in ("bf16", "fp16", "fp32")}),
    "log_steps": renamed("log_interval", int, 5),
    "save_ckpt_step": renamed("ckpt_save_steps", int, 1000),
    "pretrained_model_name_or_path": renamed("pretrained_model_path", str),
    "model_config": renamed("model_config_path", str),
    "resume_from_checkpoint": resume_from_checkpoint,
    "not_resume_training_process": not_resume_training_process,
    "freeze_encoder": same(bool),
    "find_unused_parameters": needless(bool, "the compiler knows which parameters a loss uses"),
    "use_recompute": same(bool, True),
    "vae_micro_batch_size": same(int, 5),
    "video_path": renamed("csv_path", str),
    "num_frames": same(int, 17),
    "resolution": resolution,
    "sample_rate": renamed("frame_stride", int, 2),
    "dynamic_sample": renamed("random_stride", bool),
    "dataset_num_worker": renamed("num_parallel_workers", int),
    "disc_cls": disc_cls,
    "disc_start": same(int, 5),
    "disc_weight": same(float),
    "kl_weight": renamed("kl_loss_weight", float),
    "perceptual_weight": renamed("perceptual_loss_weight", float, 1.0),
    "loss_type": same(str),
    "logvar_init": same(float),
    "load_disc_from_checkpoint": renamed("disc_checkpoint", str),
    "eval_video_path": renamed("val_csv_path", str),
    "eval_steps": renamed("val_steps", int, 1000),
    "eval_num_frames": renamed("val_num_frames", int, 17),
    "eval_resolution": eval_resolution,
    "eval_sample_rate": renamed("val_frame_stride", int, 1),
    "eval_batch_size": renamed("val_batch_size", int, 8),
    "eval_subset_size": eval_subset_size,
    "eval_num_video_log": renamed("val_videos", int),
    "eval_lpips": same(bool),
    "ema": renamed("use_ema", bool, False),
    "ema_decay": same(float, 0.999),
}
