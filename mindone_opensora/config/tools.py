"""The configs of the commands that neither train nor sample."""

from typing import Literal

from pydantic import model_validator

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.autoencoders import LpipsConfig, TilingConfig
from mindone_opensora.config.buckets import MAX_BUCKET_FRAMES, Frames, Side
from mindone_opensora.config.data import TableConfig
from mindone_opensora.config.encoders import DecoderConfig, TextConfig, VaeConfig
from mindone_opensora.config.schema import CONFIG_VERSION, CommandConfig, ParallelConfig
from mindone_opensora.config.section import Section, Trait, option


class ToolConfig(CommandConfig):
    unused = ("dtype", "sequence_parallel_shards", "dynamic_shapes")

    parallel: ParallelConfig = ParallelConfig()

    @model_validator(mode="after")
    def _has_no_denoiser(self) -> "ToolConfig":
        if self.runtime.dtype != "auto":
            raise ValueError("dtype belongs to a denoiser; set t5_dtype or vae_dtype here")
        return self


class EmbeddingConfig(Section):
    captions: list[str] = option([], "Prompts.")
    prompt_path: str | None = option(None, "Prompts from a .txt file, one to a line, or a .csv with a caption column.")
    output_path: str | None = option(None, "Folder for the .npz files; by default the table's, or samples/t5_embed.")
    model_max_length: int = option(300, "Tokens per caption.", ge=2, le=1024)
    batch_size: int = option(8, "Captions in one call of T5.", ge=1)


class EmbedConfig(ToolConfig):
    alternatives = (("captions", "prompt_path", "csv_path"),)

    table: TableConfig = TableConfig()
    embedding: EmbeddingConfig = EmbeddingConfig()
    text: TextConfig = TextConfig()


class EncodingConfig(Section):
    output_path: str | None = option(None, "Folder for the .npz files; by default the table's own.")
    image_size: tuple[Side, Side] = option((512, 512), "Height and width that frames are fitted to.")
    frame_stride: int = option(1, "Take every Nth frame.", ge=1, le=1000)
    transform_name: Literal["resize_crop", "center"] = option("resize_crop", "How frames are fitted to that size.")
    allow_overwrite: bool = option(False, "Encode a clip again although its file exists.")


class EncodeConfig(ToolConfig):
    table: TableConfig = TableConfig()
    encoding: EncodingConfig = EncodingConfig()
    vae: VaeConfig = VaeConfig()


class DecodingConfig(Section):
    latent_folder: list[str] = option(["samples/denoised_latents"], "Folders of .npy or .safetensors latents.")
    output_path: str = option("samples", "Folder for the results.")
    save_format: Literal["mp4", "gif", "png"] | None = option(None, "By default mp4, or png for a single frame.")
    fps: float = option(
        24, "Frame rate of the file; by default what the sample's settings say.", Trait.DEFERRED, ge=0.01, le=1000
    )
    num_frames: int | None = option(None, "Frames to decode; by default what the sample's settings say.", ge=1)


class DecodeConfig(ToolConfig):
    decoding: DecodingConfig = DecodingConfig()
    vae: DecoderConfig = DecoderConfig()


class ReconstructionConfig(Section):
    output_path: str = option("samples/vae_recons", "Folder for the scores and the videos.")
    image_size: tuple[Side, Side] = option((256, 256), "Height and width that frames are fitted to.")
    num_frames: int = option(17, "Frames from the start of each clip.", ge=1, le=MAX_BUCKET_FRAMES)
    frame_stride: int = option(1, "Take every Nth frame.", ge=1, le=1000)
    use_temporal_vae: bool = option(True, "False scores the per-frame half of a video VAE alone.")
    save_vis: bool = option(True, "Write each clip beside its reconstruction.")
    eval_lpips: bool = option(False, "Score by LPIPS as well as by PSNR and SSIM.")
    use_ema: bool = option(True, "Take the averaged weights, if the checkpoint has any.")


class ReconstructConfig(ToolConfig):
    table: TableConfig = TableConfig()
    reconstruction: ReconstructionConfig = ReconstructionConfig()
    vae: VaeConfig = VaeConfig()
    tiling: TilingConfig = TilingConfig()
    lpips: LpipsConfig = LpipsConfig()

    def check_complete(self) -> None:
        self.table.require("csv_path")


class ConvertConfig(Section):
    config_version: int = option(CONFIG_VERSION, "Version of the config format.", ge=1, le=CONFIG_VERSION)
    src: list[str] = option([], "A weight file or folder, a hub name, or all the shards of one model.")
    target: str | None = option(None, "File to write, or a folder to write a .ckpt into; by default beside the source.")
    architecture: str | None = option(None, "A config.json, for what shapes cannot tell.")
    from_vae2d: bool = option(False, "Write the per-frame VAE alone, under its names in the video VAE.")


class EvaluationConfig(Section):
    output_path: str | None = option(
        None, "Folder for the page and the samples; by default RUN/evaluation, or shortcuts."
    )
    max_checkpoints: int = option(5, "The most to take from each run, besides its starting weights.", ge=1, le=100)
    use_ema: bool = option(True, "Take a checkpoint's averaged weights, as `sample` does.")
    val_csv_path: str | None = option(None, "Table of held-out clips; by default the first run's.")
    val_video_folder: str | None = option(None, "Folder that its paths start from; by default the table's own.")
    val_batches: int | None = option(None, "The most held-out batches to use; by default the run's.", ge=1, le=1000)
    num_eval_timesteps: int | None = option(None, "Noise levels of the loss; by default the run's.", ge=1, le=100)
    captions: list[str] = option(
        [], "Prompts; by default the run's previews, or four held-out captions.", max_length=100
    )
    prompt_path: str | None = option(None, "Those prompts from a file, each with its own images and settings.")
    reference_path: list[str] = option([], "For a model that starts from an image: one for each of those prompts.")
    preview_size: tuple[Frames, Side, Side] | None = option(None, "Frames, height and width; by default the run's.")
    sampling_steps: int | None = option(
        None, "Denoising steps; by default those of the run's previews, or a teacher's own.", ge=2, le=1000
    )
    guidance_scale: float | None = option(None, "Weight of the prompt; by default that of the run's previews.", ge=0)
    num_samples: int = option(3, "For a distilled run: videos of each prompt, whose variety is measured.", ge=2, le=100)
    fast: bool = option(False, "Sample as `sample --fast` does.")
    int8: bool = option(False, "Instead, set one model's videos in int8 beside its exact ones.")
    sparsity: float = option(0.0, "Likewise, those with this sparsity of attention.", ge=0, lt=1)
    dense_share: float = option(0.3, "With sparsity: the share of steps that stay dense.", ge=0, le=1)
    seed: int = option(42, "With the prompt, decides a sample's noise.", ge=0)

    def check_complete(self) -> None:
        if "dense_share" in self.model_fields_set and not self.sparsity:
            raise UserError("dense_share is set, and there is no sparsity.", "Pass --sparsity 0.64, or leave it out.")
        if self.prompt_path and (self.captions or self.reference_path):
            raise UserError("prompt_path gives the prompts and their images.", "Leave out captions and reference_path.")
        if self.reference_path and len(self.reference_path) != len(self.captions):
            raise UserError("reference_path must name one image for each of captions.", "Give both, or neither.")


class EvaluateConfig(CommandConfig):
    evaluation: EvaluationConfig = EvaluationConfig()


class DoctorConfig(CommandConfig):
    unused = ("dynamic_shapes", "sequence_parallel_shards")

    parallel: ParallelConfig = ParallelConfig()
