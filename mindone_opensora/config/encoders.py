"""The sections that describe the frozen encoders."""

from pathlib import Path

from mindone_opensora.base.registry import DEFAULTS
from mindone_opensora.config.schema import Precision
from mindone_opensora.config.section import Section, Trait, option

RANDOM_PREFIX = "random:"
SAME_SIZE_PREFIX = f"{RANDOM_PREFIX}like:"  # an untrained encoder that has the size of the one named after it


def text_stand_in(source: str | None) -> dict[str, str | None]:
    """Return the setting that sizes a text encoder by its config.json, unless its weights are on this machine."""
    if not source or source.startswith(RANDOM_PREFIX) or source == TextConfig().t5_model_name_or_path:  # which is XXL
        return {}
    path = Path(source).expanduser()
    if path.is_file() or any(
        file.suffix in (".safetensors", ".bin", ".pth", ".pt", ".ckpt") for file in path.glob("*")
    ):
        return {}
    return {"t5_model_name_or_path": SAME_SIZE_PREFIX + (str(path.resolve()) if path.exists() else source)}


class VaeConfig(Section):
    vae_checkpoint: str = option(DEFAULTS["vae"], "VAE weights; random:tiny is an untrained one.", Trait.LOADING)
    vae_dtype: Precision = option("auto", "Compute type of the VAE.", Trait.LOADING)
    vae_micro_batch_size: int = option(
        4,
        "Frames in one call of the per-frame VAE.",
        Trait.FREE,
        Trait.LOADING,
        Trait.PER_MODEL,
        Trait.MACHINE,
        ge=1,
        le=2048,
    )


class TextConfig(Section):
    t5_model_name_or_path: str = option("DeepFloyd/t5-v1_1-xxl", "T5 weights; random:tiny is an untrained one.")
    t5_dtype: Precision = option("fp32", "Compute type of T5; with fp16 its largest values stay in fp32.")
    clean_captions: bool = option(
        True, "Clean text as the released models expect; False only lower-cases it.", Trait.PER_MODEL
    )
    keep_words: bool = option(
        True, "Spare words such as p3rson or @name, where a model's own cleaning deletes them.", Trait.PER_MODEL
    )


class DecoderConfig(VaeConfig):
    vae_checkpoint: str = option(DEFAULTS["vae"], "VAE weights; random:tiny is an untrained one.", Trait.DEFERRED)
    vae_tile_size: int | None = option(
        None, "Decode frames in overlapping squares of about this many pixels.", Trait.PER_MODEL, ge=32
    )
    enable_tiling: bool = option(
        True,
        "Use a VAE's own overlapping tiles; by default if its makers do.",
        Trait.DEFERRED,
        Trait.LOADING,
        Trait.PER_MODEL,
    )
