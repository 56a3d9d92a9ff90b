"""The sections that describe the frozen encoders."""

from mindone_opensora.config.schema import Precision
from mindone_opensora.config.section import Section, option
from mindone_opensora.families.registry import DEFAULT_VAE

RANDOM_PREFIX = "random:"


class VaeConfig(Section):
    vae_checkpoint: str = option(DEFAULT_VAE, "VAE weights; random:tiny is an untrained one.")
    vae_dtype: Precision = option("auto", "Compute type of the VAE.")
    vae_micro_batch_size: int = option(4, "Frames in one call of the per-frame VAE.", ge=1, le=2048)


class TextConfig(Section):
    t5_model_name_or_path: str = option("DeepFloyd/t5-v1_1-xxl", "T5 weights; random:tiny is an untrained one.")
    t5_dtype: Precision = option("fp32", "Compute type of T5; with fp16 its largest values stay in fp32.")
    clean_captions: bool = option(True, "Clean text as the released models expect; False only lower-cases it.")


class DecoderConfig(VaeConfig):
    vae_tile_size: int | None = option(None, "Decode frames in overlapping squares of about this many pixels.", ge=32)
    enable_tiling: bool = option(True, "Use a VAE's own overlapping tiles; by default if its makers do.")
