"""The released models' settings, under the field names of upstream, diffusers and transformers."""

from typing import Any

from mindone_opensora.families.causal_vae.formats import CAUSAL_SIZES, CAUSAL_VAE
from mindone_opensora.families.cogvideox import formats as cogvideox

STDIT3, STDIT2, PIPELINE = "STDiT3", "STDiT2", "VideoAutoencoderPipeline"
SPATIAL_VAE, T5, PIXART = "AutoencoderKL", "T5EncoderModel", "PixArt"

_DENOISER = {
    "hidden_size": 1152,
    "depth": 28,
    "num_heads": 16,
    "patch_size": [1, 2, 2],
    "in_channels": 4,
    "mlp_ratio": 4.0,
    "caption_channels": 4096,
    "model_max_length": 300,
    "input_sq_size": 512,
    "qk_norm": True,
    "pred_sigma": True,
    "class_dropout_prob": 0.1,
}
HEADS_BY_WIDTH = {1152: 16, 1872: 26}  # XL/2 and 3B/2

_SPATIAL = {
    "in_channels": 3,
    "out_channels": 3,
    "latent_channels": 4,
    "block_out_channels": [128, 256, 512, 512],
    "layers_per_block": 2,
    "norm_num_groups": 32,
    "act_fn": "silu",
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
}
_TEMPORAL = {
    "in_out_channels": 4,
    "latent_embed_dim": 4,
    "embed_dim": 4,
    "filters": 128,
    "num_res_blocks": 4,
    "channel_multipliers": [1, 2, 2, 4],
    "temporal_downsample": [False, True, True],
    "num_groups": 32,
    "activation_fn": "swish",
}

RELEASED: dict[str, dict[str, Any]] = {
    STDIT3: _DENOISER,
    STDIT2: _DENOISER | {"model_max_length": 200, "qk_norm_legacy": True},
    SPATIAL_VAE: _SPATIAL,
    CAUSAL_VAE: CAUSAL_SIZES,
    PIPELINE: {
        "vae_2d": _SPATIAL,
        "vae_temporal": _TEMPORAL,
        "micro_frame_size": 17,
        "micro_batch_size": 4,
        "shift": [-0.10, 0.34, 0.27, 0.98],
        "scale": [3.85, 2.32, 2.33, 3.06],
    },
    T5: {
        "vocab_size": 32128,
        "d_model": 4096,
        "d_kv": 64,
        "d_ff": 10240,
        "num_layers": 24,
        "num_heads": 64,
        "relative_attention_num_buckets": 32,
        "relative_attention_max_distance": 128,
        "layer_norm_epsilon": 1e-6,
        "feed_forward_proj": "gated-gelu",
    },
    **cogvideox.DEFAULTS,
}
