"""What `--help` shows of each command: an example, and the options that most jobs need."""

from typing import NamedTuple

from mindone_opensora.base.registry import DEFAULTS


class Usual(NamedTuple):
    example: str
    options: str = ""  # of its config; a family that lacks one leaves it out


_CONFIG = f"{DEFAULTS['family']}/stage2"
_SIZE = "image_size num_frames batch_size"
_TABLE = "csv_path video_folder caption_column"
_WEIGHTS = "pretrained_model_path model_path"
_VIDEO = "ckpt_path captions prompt_path output_path image_size resolution num_frames sampling_steps guidance_scale"

USUAL = {
    "demo": Usual("--output_path outputs/demo"),
    "prepare": Usual(
        f'footage -c {_CONFIG} --output_path data --caption "A corgi runs." --trigger_word sks',
        "output_path caption trigger_word caption_url caption_model val_fraction min_seconds max_seconds",
    ),
    "download": Usual(f"-c {_CONFIG}", f"{_WEIGHTS} ckpt_path"),
    "scan": Usual(
        f"data/train.csv -c {_CONFIG}", f"dataset_config video_folder caption_column table_encoding use_ranges {_SIZE}"
    ),
    "plan": Usual(
        f"-c {_CONFIG} --csv_path data/train.csv --cards 8",
        f"csv_path dataset_config {_SIZE} train_steps epochs "
        "zero_stage sequence_parallel_shards use_recompute max_device_memory",
    ),
    "cache": Usual(
        f"-c {_CONFIG} --csv_path data/train.csv --cache_folder cache",
        f"{_TABLE} dataset_config cache_folder {_SIZE} views_per_clip model_path",
    ),
    "train": Usual(
        f"-c {_CONFIG} --csv_path data/train.csv --val_csv_path data/val.csv --output_path outputs/run",
        f"csv_path dataset_config val_csv_path output_path cache_folder {_WEIGHTS} {_SIZE} "
        "train_steps epochs start_learning_rate lora_rank lora_alpha initial_lora_path base_lora_path expert "
        "trigger_word preview_prompt_path ckpt_save_steps val_steps resume zero_stage "
        "sequence_parallel_shards trackers",
    ),
    "distill": Usual(
        "--ckpt_path outputs/run --prompt_path prompts.txt --steps 4 --output_path outputs/student",
        f"prompt_path csv_path dataset_config output_path steps guidance_scale negative_prompt {_SIZE} train_steps "
        "start_learning_rate lora_rank preview_prompt_path resume zero_stage sequence_parallel_shards",
    ),
    "evaluate": Usual(
        "outputs/run outputs/other --val_csv_path data/val.csv",
        "val_csv_path captions output_path max_checkpoints sampling_steps guidance_scale fast val_batches",
    ),
    "report": Usual("outputs/run outputs/other"),
    "sample": Usual(
        '--ckpt_path outputs/run --prompt "A corgi runs." --fast',
        f"{_VIDEO} fast sigmas negative_prompt reference_path last_image video strength mask reference_images "
        "lora_path lora_strength num_samples batch_size seed fps",
    ),
    "decode": Usual(
        "--latent_folder samples --vae_tile_size 512", "latent_folder output_path vae_checkpoint vae_tile_size"
    ),
    "reconstruct": Usual(
        "--vae_checkpoint outputs/vae --csv_path clips --image_size 256 256",
        "vae_checkpoint csv_path output_path image_size num_frames eval_lpips",
    ),
    "convert": Usual("outputs/run exported"),
    "doctor": Usual(f"-c {_CONFIG} --json", f"device_target max_device_memory dtype {_WEIGHTS}"),
    "bench": Usual("720p --json"),
}
