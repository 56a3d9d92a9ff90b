"""What a release's fixtures hold. `make.py` has a release produce them, and the tests give them to today's code."""

import re
from pathlib import Path

HERE = Path(__file__).parent
FOOTAGE = HERE.parent / "footage"
CLIP = FOOTAGE / "clips/plain.mp4"
SAVED_STEP, LAST_STEP = 2, 4
FAMILIES = ("opensora-v1-2", "opensora-v1-1", "cogvideox", "opensora-vae", "causalvae", "wan")
# Open-Sora's own cleaning deletes the first word of the first three captions, and all of the last.
_CAPTIONS = {"plain": "p3rson waves", "phone": "sks2024 runs", "ten_bit": "@kite climbs", "short": "一只猫"}
TABLE = "path,text\n" + "".join(f"clips/{name}.mp4,{caption}\n" for name, caption in _CAPTIONS.items())
CAUSAL_VAE = {
    **{"hidden_size": 32, "hidden_size_mult": [1], "num_res_blocks": 1},
    **{f"{half}_resnet_blocks": ["ResnetBlock2D"] for half in ("encoder", "decoder")},
    **{f"{half}_mid_resnet": "ResnetBlock2D" for half in ("encoder", "decoder")},
    **{"encoder_spatial_downsample": [""], "decoder_spatial_upsample": [""]},
}
_STDIT = ["--depth", 1, "--hidden_size", 24, "--num_heads", 2, "--model_max_length", 8]
_ONE_SIZE = ["--bucket_config", "None", "--image_size", 16, 32, "--num_frames", 4, "--drop_remainder"]
_COGVIDEOX = "{num_layers: 1, num_attention_heads: 1, attention_head_dim: 16, time_embed_dim: 8, text_embed_dim: 64,"
_COGVIDEOX += " max_text_seq_length: 8, in_channels: 4, out_channels: 4}"
_VAE = ["--vae_2d", "{block_out_channels: [4, 4], layers_per_block: 1, norm_num_groups: 2}", "--vae_temporal"]
_VAE += ["{filters: 4, channel_multipliers: [1, 1], temporal_downsample: [true], num_groups: 2}"]
_WAN = "{num_layers: 1, num_attention_heads: 1, attention_head_dim: 18, ffn_dim: 16, freq_dim: 8, text_dim: 64,"
_WAN += " text_len: 8, in_channels: 4, out_channels: 4}"
_WAN_DATA = ["--cache_folder", "wan-cache", "--bucket_config", "{'16x32': {9: [1.0, 1]}}"]
# Each run's config and flags. Paths start from the fixtures' folder.
RUNS = {
    "opensora-v1-2": ["opensora-v1-2/tiny", *_STDIT, "--cache_folder", "cache"],
    "lora": [
        *("opensora-v1-2/tiny", *_STDIT, *_ONE_SIZE, "--lora_rank", 2, "--preset", "None"),
        *("--pretrained_model_path", "runs/opensora-v1-2"),
    ],
    "opensora-v1-1": ["opensora-v1-1/tiny", *_STDIT, *_ONE_SIZE, "--scheduler", "cosine_decay", "--decay_steps", 4],
    "cogvideox": ["cogvideox/tiny-t2v", "--transformer", _COGVIDEOX, "--train_resolution", "9x16x16"],
    "opensora-vae": ["opensora-vae/tiny", *_VAE, "--batch_size", 1, "--decay_steps", 4],
    "causalvae": [
        *("causalvae/tiny", "--preset", "None", "--model_config_path", "causalvae.json", "--freeze_encoder"),
        *("--disc_start", 1, "--disc_channels", 2, "--use_ema", "False", "--batch_size", 1, "--decay_steps", 4),
    ],
    "wan": ["wan/tiny-t2v", "--transformer", _WAN, *_WAN_DATA],
    "wan-lora": [
        *("wan/tiny-t2v", *_WAN_DATA, "--lora_rank", 2, "--pretrained_model_path", "runs/wan", "--use_ema", "True"),
        *("--val_csv_path", "table.csv", "--val_video_folder", "footage"),
        *("--val_batches", 1, "--num_eval_timesteps", 1),
    ],
}
EVALUATED = "wan-lora"  # its average after the last step is kept too
EVALUATE = ["--captions", "a red corner", "--sampling_steps", 2, "--device_target", "CPU"]
PREPARE = ["raw", "--output_path", "prepared", "--caption", "A street.", "--trigger_word", "sks"]
FROM_TWO_RANKS = "opensora-v1-2"  # saved at ZeRO-2; it goes on in one process that accumulates twice
SAMPLE = ["--captions", "a red corner", "--num_frames", 5, "--image_size", 16, 32, "--sampling_steps", 3]
SAMPLE += ["--save_latent", "--save_format", "png", "--device_target", "CPU"]


def run_options(name, *more):
    config, *flags = RUNS[name]
    shared = ["--csv_path", "table.csv", "--video_folder", "footage", "--device_target", "CPU"]
    return ["-c", config, *shared, *flags, *more]


def continuation(name, output):
    """The options with which a stored run goes on."""
    options = run_options(name, "--resume", f"runs/{name}", "--train_steps", LAST_STEP, "--output_path", output)
    return [*options, "--compile_cache", "False", *["--gradient_accumulation_steps", 2] * (name == FROM_TWO_RANKS)]


def flags_in(help_text):
    return sorted(set(re.findall(r"(?m)(?:^  |, )(--?[A-Za-z][\w-]*)", help_text)))
