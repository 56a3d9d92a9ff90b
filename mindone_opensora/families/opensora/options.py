"""The configs of the families `opensora-v1-2`, `opensora-v1-1` and `opensora-vae`."""

from abc import abstractmethod
from typing import Any, Literal

from pydantic import model_validator

from mindone_opensora.conditioning.mask_ratios import MaskRatios
from mindone_opensora.config.autoencoders import DistanceConfig, VaeModelConfig, VaeTrainConfig
from mindone_opensora.config.diffusion import DropoutConfig, StandardDiffusionConfig, StartConfig
from mindone_opensora.config.encoders import VaeConfig
from mindone_opensora.config.section import Section, option


class DenoiserConfig(StartConfig):
    preset: Literal["XL/2", "3B/2", "tiny"] | None = option(None, "Size of a new model; by default XL/2.")
    depth: int | None = option(None, "Blocks (in 1.2, pairs of them), in place of the preset's.", ge=1, le=1024)
    hidden_size: int | None = option(None, "Width, in place of the preset's.", ge=4, le=65_536)
    num_heads: int | None = option(None, "Attention heads, in place of the preset's.", ge=1, le=256)
    model_max_length: int | None = option(None, "Tokens per caption, in place of the preset's.", ge=2, le=1024)
    freeze_y_embedder: bool = option(False, "Keep the caption projection fixed.")
    only_train_temporal: bool = option(False, "Train the temporal blocks (in 1.1, the temporal attention) alone.")


class DenoisingConfig(DropoutConfig):
    mask_ratios: MaskRatios = option({}, "Probability of each pattern of clean conditioning frames.")


class FlowConfig(DenoisingConfig):
    sample_method: Literal["logit-normal", "uniform", "discrete-uniform"] = option(
        "logit-normal", "Distribution of the training times."
    )
    logit_loc: float = option(0.0, "Mean of the logit-normal distribution's normal.")
    logit_scale: float = option(1.0, "Its standard deviation.", gt=0)
    use_timestep_transform: bool = option(True, "Shift times towards noise for larger and longer clips.")


class STDiTTrainConfig(StandardDiffusionConfig):
    has_null_caption = True

    model: DenoiserConfig = DenoiserConfig()

    @property
    @abstractmethod
    def denoising(self) -> DenoisingConfig: ...


class OpenSoraConfig(STDiTTrainConfig):
    flow: FlowConfig = FlowConfig()

    @property
    def denoising(self) -> FlowConfig:
        return self.flow


class STDiT2ModelConfig(DenoiserConfig):
    preset: Literal["XL/2", "tiny"] | None = option(None, "Size of a new model; by default XL/2.")
    qk_norm_legacy: bool | None = option(None, "Rotate queries and keys before their norm; by default as the weights.")


class FrameVaeConfig(VaeConfig):
    vae_checkpoint: str = option("stabilityai/sd-vae-ft-ema", "Weights of the per-frame VAE.")


class OpenSoraV11Config(STDiTTrainConfig):
    model: STDiT2ModelConfig = STDiT2ModelConfig()
    diffusion: DenoisingConfig = DenoisingConfig()
    vae: FrameVaeConfig = FrameVaeConfig()

    @property
    def denoising(self) -> DenoisingConfig:
        return self.diffusion


class AutoencoderModelConfig(VaeModelConfig):
    vae_2d: dict[str, Any] = option({}, "Fields of the per-frame VAE, in place of the preset's.")
    vae_temporal: dict[str, Any] = option({}, "Fields of the temporal VAE, in place of the preset's.")
    freeze_vae_2d: bool = option(False, "Train the temporal VAE alone.")


class AutoencoderLossConfig(DistanceConfig):
    pixel_loss_weight: float = option(1.0, "Distance of the pixels, through both stages.", ge=0)
    feature_loss_weight: float = option(0.0, "Distance of the per-frame latents, through the temporal stage.", ge=0)
    identity_loss_weight: float = option(0.0, "For images, distance of the two stages' latents.", ge=0)
    frame_loss_weight: float = option(0.0, "Distance of the pixels, through the per-frame stage alone.", ge=0)
    thumbnail_loss_weight: float = option(0.0, "Distance of the first per-frame latents from the shrunk frame.", ge=0)

    @model_validator(mode="after")
    def _has_a_term(self) -> "AutoencoderLossConfig":
        if not any(self.model_dump(exclude={"loss_type"}).values()):
            raise ValueError("every loss weight is 0")
        return self


class LengthsConfig(Section):
    mixed_image_ratio: float = option(0.0, "Share of batches that are cut to their first frame.", ge=0, le=1)
    random_lengths: bool = option(False, "Cut each batch to a random number of its first frames.")


class AutoencoderConfig(VaeTrainConfig):
    model: AutoencoderModelConfig = AutoencoderModelConfig()
    loss: AutoencoderLossConfig = AutoencoderLossConfig()
    lengths: LengthsConfig = LengthsConfig()
