"""The sections that each model family adds, and the whole config of each command."""

from typing import Literal

from mindone_opensora.config.autoencoders import AutoencoderConfig, CausalVaeConfig
from mindone_opensora.config.buckets import Frames, Side
from mindone_opensora.config.masks import MaskRatios
from mindone_opensora.config.schema import CommandConfig, Fraction, ParallelConfig, Precision, TrainConfig
from mindone_opensora.config.section import Section, option

RANDOM_PREFIX = "random:"


class VaeConfig(Section):
    vae_checkpoint: str = option("hpcai-tech/OpenSora-VAE-v1.2", "VAE weights; random:tiny is an untrained one.")
    vae_dtype: Precision = option("auto", "Compute type of the VAE.")
    vae_micro_batch_size: int = option(4, "Frames in one call of the per-frame VAE.", ge=1, le=2048)


class TextConfig(Section):
    t5_model_name_or_path: str = option("DeepFloyd/t5-v1_1-xxl", "T5 weights; random:tiny is an untrained one.")
    t5_dtype: Precision = option("fp32", "Compute type of T5; fp16 can overflow.")
    clean_captions: bool = option(True, "Clean text as the released models expect; False only lower-cases it.")


class DenoiserConfig(Section):
    pretrained_model_path: str | None = option(None, "Weights to start from; by default the model is new.")
    preset: Literal["XL/2", "3B/2", "tiny"] | None = option(None, "Size of a new model; by default XL/2.")
    depth: int | None = option(None, "Pairs of blocks, in place of the preset's.", ge=1)
    hidden_size: int | None = option(None, "Width, in place of the preset's.", ge=4)
    num_heads: int | None = option(None, "Attention heads, in place of the preset's.", ge=1, le=256)
    model_max_length: int | None = option(None, "Tokens per caption, in place of the preset's.", ge=2, le=1024)
    freeze_y_embedder: bool = option(False, "Keep the caption projection fixed.")
    only_train_temporal: bool = option(False, "Train the temporal blocks alone.")


class DenoisingConfig(Section):
    class_dropout_prob: Fraction = option(0.1, "Share of samples trained with the null caption, for guidance.")
    mask_ratios: MaskRatios = option({}, "Probability of each pattern of clean conditioning frames.")


class FlowConfig(DenoisingConfig):
    sample_method: Literal["logit-normal", "uniform", "discrete-uniform"] = option(
        "logit-normal", "Distribution of the training times."
    )
    logit_loc: float = option(0.0, "Mean of the logit-normal distribution's normal.")
    logit_scale: float = option(1.0, "Its standard deviation.", gt=0)
    use_timestep_transform: bool = option(True, "Shift times towards noise for larger and longer clips.")


class PreviewConfig(Section):
    preview_prompts: list[str] = option([], "Prompts to sample at each validation, always with the same noise.")
    preview_size: tuple[Frames, Side, Side] | None = option(None, "Frames, height and width; by default a bucket's.")
    preview_steps: int = option(30, "Denoising steps of a preview.", ge=1)


class OpenSoraConfig(TrainConfig):
    model: DenoiserConfig = DenoiserConfig()
    flow: FlowConfig = FlowConfig()
    vae: VaeConfig = VaeConfig()
    text: TextConfig = TextConfig()
    preview: PreviewConfig = PreviewConfig()


class STDiT2ModelConfig(DenoiserConfig):
    qk_norm_legacy: bool = option(True, "Normalise queries and keys after the rotation, as the released weights do.")


class FrameVaeConfig(VaeConfig):
    vae_checkpoint: str = option("stabilityai/sd-vae-ft-ema", "Weights of the per-frame VAE.")


class OpenSoraV11Config(TrainConfig):
    model: STDiT2ModelConfig = STDiT2ModelConfig()
    diffusion: DenoisingConfig = DenoisingConfig()
    vae: FrameVaeConfig = FrameVaeConfig()
    text: TextConfig = TextConfig()
    preview: PreviewConfig = PreviewConfig()


FAMILIES: dict[str, type[TrainConfig]] = {
    "opensora-v1-2": OpenSoraConfig,
    "opensora-v1-1": OpenSoraV11Config,
    "opensora-vae": AutoencoderConfig,
    "causalvae": CausalVaeConfig,
}


class SamplingConfig(Section):
    ckpt_path: str = option(
        "hpcai-tech/OpenSora-STDiT-v3", "A run's folder, a checkpoint, a weight file or a hub name."
    )
    use_ema: bool = option(True, "Take a run's averaged weights, if it kept any.")
    captions: list[str] = option([], "Prompts.")
    prompt_path: str | None = option(None, "Prompts from a .txt file, one to a line, or a .csv with a caption column.")
    text_embed_folder: str | None = option(None, "Prompts as the .npz embeddings of infer_t5.py, in name order.")
    output_path: str = option("samples", "Folder for the results.")
    save_latent: bool = option(False, "Also keep each sample's latents, in denoised_latents/.")
    use_vae_decode: bool = option(True, "False keeps only the latents, for infer_vae_decode.py.")
    save_format: Literal["mp4", "gif", "png"] | None = option(None, "By default mp4, or png for a single frame.")
    num_samples: int = option(1, "Videos for each prompt.", ge=1)
    batch_size: int = option(1, "Videos that are denoised together.", ge=1)
    seed: int = option(42, "With the prompt, decides the noise.", ge=0)
    sampler: Literal["rflow", "ddpm", "ddim"] = option("rflow", "The other two are 1.1's (not in this release).")
    sampling_steps: int = option(30, "Denoising steps.", ge=1, le=1000)
    guidance_scale: float = option(7.0, "Weight of the prompt; 1 is no guidance.", ge=0)
    guidance_channels: int | None = option(None, "In 1.1, guide only the first channels (not in this release).", ge=1)
    use_timestep_transform: bool = option(True, "Shift times towards noise; a run remembers its own choice.")
    aes: float | None = option(None, "Aesthetic score to append to prompts; the released weights expect 6.5.")
    flow: float | None = option(None, "Motion score to append to prompts.")
    camera_motion: str | None = option(None, "Camera motion to append to prompts, as in 'pan right'.")


class VideoConfig(Section):
    image_size: tuple[Side, Side] | None = option(None, "Height and width; by default a run's own, or else 240p.")
    resolution: str | None = option(None, "A named size such as 720p, instead of image_size.")
    aspect_ratio: str = option("9:16", "Height:width of the named size, so 9:16 is landscape.")
    num_frames: str | None = option(None, "A count, or 2s, 4s, 8s or 16s; by default a run's own, or else 51.")
    fps: float = option(24, "Frame rate that conditions the model and is written to the file.", ge=1, le=240)
    save_fps: float | None = option(None, "Frame rate of the file alone, in place of fps.", ge=0.01, le=1000)


class ConditioningConfig(Section):
    reference_path: list[str] = option([], "For each prompt, images or videos joined by `;` (not in this release).")
    mask_strategy: list[str] = option([], "For each prompt, where its references go (not in this release).")
    loop: int = option(1, "Clips to chain into one video (only 1 in this release).", ge=1)
    condition_frame_length: int = option(5, "Latent frames by which chained clips overlap.", ge=0)
    condition_frame_edit: float = option(0.0, "How far the overlap may change.", ge=0, le=1)
    align: int | None = option(None, "Snap the positions in mask_strategy to multiples of this.", ge=1)


class SampleConfig(CommandConfig):
    alternatives = (("captions", "prompt_path", "text_embed_folder"), ("image_size", "resolution"))
    deferred = (
        *("vae_checkpoint", "t5_model_name_or_path", "clean_captions", "use_timestep_transform"),
        *("image_size", "aspect_ratio", "num_frames"),
    )

    sampling: SamplingConfig = SamplingConfig()
    video: VideoConfig = VideoConfig()
    conditioning: ConditioningConfig = ConditioningConfig()
    vae: VaeConfig = VaeConfig()
    text: TextConfig = TextConfig()
    parallel: ParallelConfig = ParallelConfig()
