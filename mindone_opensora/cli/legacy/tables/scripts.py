"""Each old script, with its table of options and the job that it starts."""

from typing import NamedTuple

from mindone_opensora.cli.legacy.rules import Table
from mindone_opensora.cli.legacy.tables import VAE, tools
from mindone_opensora.cli.legacy.tables.inference import INFERENCE
from mindone_opensora.cli.legacy.tables.train import TRAIN
from mindone_opensora.cli.legacy.tables.train_causalvae import TRAIN_CAUSALVAE
from mindone_opensora.cli.legacy.tables.train_cogvideox import TRAIN_COGVIDEOX
from mindone_opensora.cli.legacy.tables.train_vae import TRAIN_VAE
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.config.section import Section
from mindone_opensora.config.tools import ConvertConfig, DecodeConfig, EmbedConfig, EncodeConfig, ReconstructConfig


class Script(NamedTuple):
    summary: str
    table: Table
    schema: type[Section]  # TrainConfig stands for all families
    job: str  # module:function in `commands`
    borrows: tuple[str, ...] = ()  # what it takes from a config for training or sampling
    family: str | None = None  # the only one that it trains


_TABLE = ("csv_path", "video_folder", "video_column", "caption_column", "table_encoding")
_VAE = ("vae_checkpoint", "vae_dtype", "vae_micro_batch_size")
_T5 = ("captions", "t5_model_name_or_path", "t5_model_dir", "t5_dtype", "clean_captions", "model_max_length", *_TABLE)
_CONVERT = (ConvertConfig, "legacy.convert:convert")

SCRIPTS = {
    "scripts/train.py": Script("Train Open-Sora.", TRAIN, TrainConfig, "legacy.runs:train"),
    "scripts/train_vae.py": Script(
        "Train Open-Sora 1.2's VAE.", TRAIN_VAE, TrainConfig, "legacy.runs:train", family=VAE
    ),
    "scripts/train_causalvae.py": Script(
        "Train Open-Sora-Plan's CausalVAE.", TRAIN_CAUSALVAE, TrainConfig, "train:train", family="causalvae"
    ),
    "scripts/train_cogvideox.py": Script(
        "Fine-tune CogVideoX.", TRAIN_COGVIDEOX, TrainConfig, "train:train", family="cogvideox"
    ),
    "scripts/inference.py": Script("Make videos from prompts.", INFERENCE, SampleConfig, "legacy.runs:sample"),
    "scripts/infer_t5.py": Script("Store text embeddings.", tools.INFER_T5, EmbedConfig, "legacy.encode:embed", _T5),
    "scripts/infer_vae.py": Script(
        "Store per-frame latents.",
        tools.INFER_VAE,
        EncodeConfig,
        "legacy.encode:encode",
        (*_TABLE, *_VAE, "image_size"),
    ),
    "scripts/infer_vae_decode.py": Script(
        "Decode stored latents.", tools.INFER_VAE_DECODE, DecodeConfig, "decode:decode", (*_VAE, "fps")
    ),
    "scripts/inference_vae.py": Script(
        "Reconstruct clips and score them.", tools.INFERENCE_VAE, ReconstructConfig, "reconstruct:reconstruct", _VAE
    ),
    "tools/convert_pt2ms.py": Script("Convert a transformer to a .ckpt.", tools.CONVERT_PT2MS, *_CONVERT),
    "tools/convert_vae.py": Script("Convert a per-frame VAE to a .ckpt.", tools.CONVERT, *_CONVERT),
    "tools/convert_vae_3d.py": Script("Convert Open-Sora 1.2's VAE to a .ckpt.", tools.CONVERT_VAE_3D, *_CONVERT),
    "tools/convert_t5.py": Script("Convert T5's encoder to a .ckpt.", tools.CONVERT, *_CONVERT),
}
