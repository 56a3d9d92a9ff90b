"""The sections that each model family adds, and the whole config of each command."""

from typing import Literal

from pydantic import model_validator

from mindone_opensora.config.autoencoders import AutoencoderConfig, CausalVaeConfig
from mindone_opensora.config.buckets import Frames, Side
from mindone_opensora.config.schema import Fraction, Precision, TrainConfig
from mindone_opensora.config.section import Section, option
from mindone_opensora.families.cogvideox.options import CogVideoXTrainConfig
from mindone_opensora.families.opensora.masks import MaskRatios

RANDOM_PREFIX = "random:"


class VaeConfig(Section):
    vae_checkpoint: str = option("hpcai-tech/OpenSora-VAE-v1.2", "VAE weights; random:tiny is an untrained one.")
    vae_dtype: Precision = option("auto", "Compute type of the VAE.")
    vae_micro_batch_size: int = option(4, "Frames in one call of the per-frame VAE.", ge=1, le=2048)


class TextConfig(Section):
    t5_model_name_or_path: str = option("DeepFloyd/t5-v1_1-xxl", "T5 weights; random:tiny is an untrained one.")
    t5_dtype: Precision = option("fp32", "Compute type of T5; with fp16 its largest values stay in fp32.")
    clean_captions: bool = option(True, "Clean text as the released models expect; False only lower-cases it.")


class DenoiserConfig(Section):
    pretrained_model_path: str | None = option(None, "Weights to start from; by default the model is new.")
    preset: Literal["XL/2", "3B/2", "tiny"] | None = option(None, "Size of a new model; by default XL/2.")
    depth: int | None = option(None, "Blocks (in 1.2, pairs of them), in place of the preset's.", ge=1)
    hidden_size: int | None = option(None, "Width, in place of the preset's.", ge=4)
    num_heads: int | None = option(None, "Attention heads, in place of the preset's.", ge=1, le=256)
    model_max_length: int | None = option(None, "Tokens per caption, in place of the preset's.", ge=2, le=1024)
    freeze_y_embedder: bool = option(False, "Keep the caption projection fixed.")
    only_train_temporal: bool = option(False, "Train the temporal blocks (in 1.1, the temporal attention) alone.")


class LoraConfig(Section):
    lora_rank: int | None = option(None, "Train adapters of this rank, and leave the model as it is.", ge=1, le=4096)
    lora_alpha: float | None = option(None, "The adapters count alpha / rank times; by default the rank.", gt=0)
    lora_targets: list[str] = option([], "Endings of the names of the blocks' layers to adapt; by default attention.")

    @model_validator(mode="after")
    def _has_a_rank(self) -> "LoraConfig":
        if self.lora_rank is None and (self.lora_alpha or self.lora_targets):
            raise ValueError("lora_alpha and lora_targets need lora_rank")
        return self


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
    preview_steps: int = option(30, "Denoising steps of a preview.", ge=2, le=1000)


class STDiTTrainConfig(TrainConfig):
    splits_samples = True

    model: DenoiserConfig = DenoiserConfig()
    lora: LoraConfig = LoraConfig()
    vae: VaeConfig = VaeConfig()
    text: TextConfig = TextConfig()
    preview: PreviewConfig = PreviewConfig()


class OpenSoraConfig(STDiTTrainConfig):
    flow: FlowConfig = FlowConfig()


class STDiT2ModelConfig(DenoiserConfig):
    preset: Literal["XL/2", "tiny"] | None = option(None, "Size of a new model; by default XL/2.")
    qk_norm_legacy: bool | None = option(None, "Rotate queries and keys before their norm; by default as the weights.")


class FrameVaeConfig(VaeConfig):
    vae_checkpoint: str = option("stabilityai/sd-vae-ft-ema", "Weights of the per-frame VAE.")


class OpenSoraV11Config(STDiTTrainConfig):
    cost_model = "stdit2"

    model: STDiT2ModelConfig = STDiT2ModelConfig()
    diffusion: DenoisingConfig = DenoisingConfig()
    vae: FrameVaeConfig = FrameVaeConfig()


FAMILIES: dict[str, type[TrainConfig]] = {
    "opensora-v1-2": OpenSoraConfig,
    "opensora-v1-1": OpenSoraV11Config,
    "opensora-vae": AutoencoderConfig,
    "cogvideox": CogVideoXTrainConfig,
    "causalvae": CausalVaeConfig,
}
