"""The config of the `causalvae` family."""

from typing import Literal

from pydantic import model_validator

from mindone_opensora.config.autoencoders import DistanceConfig, VaeModelConfig, VaeTrainConfig
from mindone_opensora.config.section import Section, Trait, option


class CausalModelConfig(VaeModelConfig):
    model_config_path: str | None = option(
        None, "A config.json, in place of the preset or the weights' own.", Trait.FREE
    )
    freeze_encoder: bool = option(False, "Train the decoder alone, so that the latents keep their meaning.")

    @model_validator(mode="after")
    def _has_one_architecture(self) -> "CausalModelConfig":
        if self.preset and self.model_config_path:
            raise ValueError("preset and model_config_path both describe the model; set one of them to None")
        return self


class CausalLossConfig(DistanceConfig):
    logvar_init: float = option(0.0, "Log-variance by which the pixel and LPIPS terms are divided.", ge=-30, le=30)


class AdversarialConfig(Section):
    disc_start: int | None = option(None, "From this step on, odd steps train a discriminator; by default none.", ge=0)
    disc_weight: float = option(0.5, "Gradient of the adversarial term, relative to the reconstruction's.", ge=0)
    disc_loss: Literal["hinge", "vanilla"] = option("hinge", "The discriminator's loss.")
    disc_channels: int = option(64, "Width of its first layer.", ge=1, le=1024)
    disc_checkpoint: str | None = option(
        None, "A run or an Open-Sora-Plan checkpoint to take its first weights from.", Trait.FREE
    )


class CausalVaeConfig(VaeTrainConfig):
    model: CausalModelConfig = CausalModelConfig()
    loss: CausalLossConfig = CausalLossConfig()
    adversarial: AdversarialConfig = AdversarialConfig()
