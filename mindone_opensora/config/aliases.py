"""The names that other trainers give to our options. They work as flags and in configs."""

from collections.abc import Container

# The first of these options that a command has.
ALIASES = {
    **dict.fromkeys(("lr", "learning_rate"), ("start_learning_rate",)),
    **dict.fromkeys(("prompt", "prompts"), ("captions",)),
    **dict.fromkeys(("output_dir", "save_dir"), ("output_path",)),
    **dict.fromkeys(("max_train_steps", "max_steps"), ("train_steps",)),
    **dict.fromkeys(("num_train_epochs", "num_epochs", "max_train_epochs"), ("epochs",)),
    **dict.fromkeys(("checkpointing_steps", "save_steps", "save_every_n_steps"), ("ckpt_save_steps",)),
    **dict.fromkeys(("num_inference_steps", "infer_steps"), ("sampling_steps",)),
    "steps": ("train_steps", "sampling_steps"),
    "train_batch_size": ("batch_size",),
    "lr_warmup_steps": ("warmup_steps",),
    "gradient_checkpointing": ("use_recompute",),
    "checkpoints_total_limit": ("ckpt_max_keep",),
    "resume_from_checkpoint": ("resume",),
    "mixed_precision": ("dtype",),
    "cfg_scale": ("guidance_scale",),
    "num_videos_per_prompt": ("num_samples",),
    "network_dim": ("lora_rank",),
    "network_alpha": ("lora_alpha",),
    "lora_targets": ("target_modules",),
    "target_modules": ("lora_targets",),
    "report_to": ("trackers",),
}
SIDES = ("height", "width")  # together they are image_size


def option_named(name: str, options: Container[str]) -> str:
    """Return the option that a name stands for, or the name itself."""
    return name if name in options else next((own for own in ALIASES.get(name, ()) if own in options), name)
