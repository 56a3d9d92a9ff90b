"""The scripts that embed, encode, decode, reconstruct and convert."""

from mindone_opensora.cli.legacy.rules import Context, Settings, Table, choice, needless, only, renamed, rule, same
from mindone_opensora.cli.legacy.tables import common
from mindone_opensora.cli.legacy.tables.common import DEVICE, FRAME_VAE, unread
from mindone_opensora.cli.legacy.tables.inference import unless

_ONE_AT_A_TIME = needless(int, "clips go one at a time, and vae_micro_batch_size sets the frames in a call")
_ENCODER: Table = {
    **DEVICE,
    "use_parallel": same(bool),
    "csv_path": same(str),
    "caption_column": same(str),
    "output_path": same(str),
    "seed": needless(int, "nothing is drawn at random"),
    "enable_flash_attention": unread(bool),
    "precision_mode": unread(str),
    "use_recompute": unread(bool),
}

INFER_T5: Table = {
    **_ENCODER,
    **common.T5,
    "captions": unless(list[str], "csv_path", "prompt_path"),
    "prompt_path": unless(str, "csv_path"),
    "model_max_length": same(int, 120),
    "batch_size": same(int),
    "dtype": renamed("t5_dtype", str),
    "amp_level": common.amp_level,
}

INFER_VAE: Table = {
    **_ENCODER,
    "video_folder": same(str),
    "video_column": same(str),
    "filter_data": needless(bool, "rows that cannot be read are always named and left out"),
    "image_size": common.image_size,
    "frame_stride": same(int),
    "transform_name": choice(
        "the same; crop_resize becomes resize_crop",
        {
            "crop_resize": {"transform_name": "resize_crop"},
            **{name: {"transform_name": name} for name in ("center", "resize_crop")},
        },
        "center",
    ),
    "resize_by_max_value": common.refuse_fit,
    "vae_checkpoint": same(str, FRAME_VAE),
    "vae_micro_batch_size": same(int, 64),
    "dtype": renamed("vae_dtype", str, "fp32"),
    "global_bf16": common.global_bf16("vae_dtype"),
    "sd_scale_factor": unread(float),
    "save_distribution": needless(bool, "the deviation is always stored, since training reads it"),
    "dl_return_all_frames": needless(bool, "a clip is always read a few frames at a time"),
    "batch_size": _ONE_AT_A_TIME,
    "allow_overwrite": same(bool),
}

INFER_VAE_DECODE: Table = {
    **DEVICE,
    "vae_checkpoint": same(str, FRAME_VAE),
    "sd_scale_factor": common.scale_factor,
    "latent_folder": same(list[str]),
    "output_path": same(str),
    "save_format": same(str, "mp4"),
    "fps": same(float, 8),
    "use_fp16": unread(bool),
    "seed": _ENCODER["seed"],
}


@rule(str, "the same; without `csv_path`, every clip in it is taken")
def video_folder(value: str, old: Context) -> Settings:
    has_table = old.given("csv_path") or old.current.get("csv_path")
    return {"video_folder": value} if has_table else {"video_folder": value, "csv_path": value}


INFERENCE_VAE: Table = {
    **DEVICE,
    "model_config": unread(str),
    "ckpt_path": renamed("vae_checkpoint", str, "outputs/vae_train/ckpt/vae_kl_f8-e10.ckpt"),
    "dtype": renamed("vae_dtype", str, "fp32"),
    "csv_path": same(str),
    "video_folder": video_folder,
    "video_column": same(str),
    "output_path": same(str),
    "num_frames": same(int),
    "frame_stride": same(int),
    "image_size": common.image_size,
    "expand_dim_t": needless(bool, "an image is always a clip of one frame"),
    "batch_size": _ONE_AT_A_TIME,
    "num_parallel_workers": unread(int),
    "eval_loss": renamed("eval_lpips", bool),
    "save_vis": same(bool),
    "use_temporal_vae": same(bool),
    "encode_only": only(bool, (False,), "this script always decodes", "Store latents with infer_vae.py."),
    "mixed_strategy": unread(str),
    "mixed_image_ratio": unread(float),
    "save_z_dist": unread(bool),
}

CONVERT: Table = {"src": same(list[str]), "target": same(str)}
CONVERT_PT2MS: Table = {**CONVERT, "target": same(str, "models/stdit.ckpt")}
CONVERT_VAE_3D: Table = {**CONVERT, "from_vae2d": same(bool), "spatial_vae_only": renamed("from_vae2d", bool)}
