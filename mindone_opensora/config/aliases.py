"""The names that other trainers give to our options: those that work here, and those that earn a hint."""

import re
from collections.abc import Container, Iterable
from os.path import commonprefix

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
    "validation_dataset_file": ("preview_prompt_path",),
}
SIDES = ("height", "width")  # together they are image_size
# Stored configs still hold these with empty values, in their section `reuse`.
STEP_REUSE = ("reuse", "teacache_threshold", "teacache_polynomial", "computed_steps")
USE_FAST = "Step reuse, TeaCache and `calibrate` were removed. Use `sample --fast`, which needs no calibration."
# Other tools' names for what our options do. They are no aliases, as their values or defaults may differ.
_SAME_MEANING = {
    "image_size": "size video_size resolution",
    "num_frames": "video_length length target_frames",
    "sampling_steps": "sample_steps inference_steps num_steps num_sampling_steps",
    "guidance_scale": "cfg sample_guide_scale guide_scale",
    "flow_shift": "shift sample_shift discrete_flow_shift",
    "sampler": "solver sample_solver",
    "seed": "base_seed random_seed",
    "fps": "frame_rate",
    "negative_prompt": "neg_prompt n_prompt",
    "reference_path": "image image_path",
    "last_image": "last_frame end_image end_image_path",
    "video": "input_video control control_video src_video vace_video",
    "mask": "src_mask vace_video_mask",
    "reference_images": "references src_ref_images vace_reference_image",
    "conditioning_scale": "vace_scale context_scale",
    "strength": "denoising_strength",
    "output_path": "out out_dir outdir save_path save_file sample_dir",
    "ckpt_path": "checkpoint checkpoint_path weights",
    "pretrained_model_path": "pretrained_model_name_or_path",
    "lora_path": "lora_weight lora_weights",
    "lora_strength": "lora_scale lora_multiplier",
    "lora_rank": "rank lora_dim",
    "csv_path": "data_path dataset dataset_path train_data_dir",
    "val_steps": "validation_steps eval_steps",
    "num_parallel_workers": "num_workers dataloader_num_workers max_data_loader_n_workers",
    "gradient_accumulation_steps": "grad_accum accumulation_steps",
    "weight_decay": "adam_weight_decay",
    "optim_eps": "adam_epsilon",
    "scheduler": "lr_scheduler",
    "ckpt_save_epochs": "save_every_n_epochs",
    "dataset_config": "dataset_file dataset_toml",
    "device_target": "device",
}
_PLACES = dict.fromkeys(("dir", "directory", "folder", "file"), "path")
_OFTEN_LEFT_OUT = {"use", "enable", "num", "path", "scale"}
_OPENING = {"input", "init", "start", "first"}  # before `image` or `frame`, these mean the same as `image` alone
_SHORTEST_WITH_A_SLIP = 6  # letters; among shorter names, another letter makes another word


def option_named(name: str, options: Container[str]) -> str:
    """Return the option that a name stands for, or the name itself."""
    return name if name in options else next((own for own in ALIASES.get(name, ()) if own in options), name)


def _words(name: str) -> list[str]:
    return [_PLACES.get(word, word).removesuffix("s") for word in re.findall(r"[^\W_]+", name.casefold())]


def _is_a_slip(typed: str, meant: str) -> bool:
    """Whether one letter is added, left out or replaced, or two are swapped."""
    same = len(commonprefix([typed, meant]))  # noqa: RUF071
    a, b = typed[same:], meant[same:]
    is_one_edit = a[1:] in (b, b[1:]) or a == b[1:] or a == b[1::-1] + b[2:]
    return is_one_edit and not any(map(str.isdigit, a[:1] + b[:1]))


def option_hint(name: str, known: Iterable[str]) -> str:
    """A sentence that names the one option which means the same or has taken its place, or an empty string."""
    if name.lstrip("-") in STEP_REUSE:
        return USE_FAST
    options, given = {option: _words(option) for option in known}, _words(name)
    vocabulary = {word for words in options.values() for word in words}
    is_a_picture = given[1:] in (["image"], ["frame"]) and given[0] in _OPENING
    meaning = ["image"] if is_a_picture else given
    equal = [_words(own) for own, others in _SAME_MEANING.items() if meaning in map(_words, others.split())]

    def is_mistyped(words: list[str]) -> bool:
        other = [pair for pair in zip(given, words, strict=False) if pair[0] != pair[1]]
        if len(words) != len(given) or len(other) != 1:
            return False
        typed, meant = other[0]
        is_telling = len("".join(words)) >= _SHORTEST_WITH_A_SLIP or set(typed) == set(meant)
        return is_telling and typed not in vocabulary and _is_a_slip(typed, meant)

    for fits in (
        lambda words: "".join(words) == "".join(given) or sorted(words) == sorted(given),
        equal.__contains__,
        lambda words: set(given) - _OFTEN_LEFT_OUT and set(given) <= set(words) <= set(given) | _OFTEN_LEFT_OUT,
        is_mistyped,
    ):
        if found := [option for option, words in options.items() if fits(words) and option != name]:
            return f"Did you mean '{found[0]}'?"
    return ""
