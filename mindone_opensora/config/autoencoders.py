"""The sections of the families that train an autoencoder, and those that `reconstruct` shares with them."""

from typing import Literal

from pydantic import model_validator

from mindone_opensora.config.buckets import MAX_BATCH_SIZE, Frames, Side
from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.schema import TrainConfig, ValidationConfig
from mindone_opensora.config.section import Section, Trait, option


class LpipsConfig(Section):
    vgg_checkpoint: str = option("timm/vgg16.tv_in1k", "VGG-16 weights for LPIPS; random:vgg is an untrained LPIPS.")
    lpips_linear_path: str | None = option(
        None, "LPIPS's vgg.pth; by default the one beside the VGG-16 weights, or in the `lpips` package.", Trait.FREE
    )


class TilingConfig(Section):
    enable_tiling: bool = option(False, "Run a VAE that allows it in tiles of space and time, to save memory.")
    tile_size: int = option(256, "Side of a tile, in pixels.", ge=2)
    tile_frames: int = option(33, "Length of a tile.", ge=2)
    tile_overlap_factor: float = option(0.125, "Share of its side by which a tile overlaps the next.", ge=0, le=0.5)


class ScoredValidationConfig(ValidationConfig):
    val_image_size: tuple[Side, Side] | None = option(
        None, "Height and width of held-out clips; by default training's."
    )
    val_num_frames: Frames | None = option(None, "Their frames, in place of num_frames.")
    val_frame_stride: int | None = option(None, "Their stride, in place of frame_stride.", ge=1, le=1000)
    val_batch_size: int | None = option(None, "Their batch size, in place of batch_size.", ge=1, le=MAX_BATCH_SIZE)
    val_transform_name: Literal["resize_crop", "center", "crop"] | None = option(None, "In place of transform_name.")
    val_videos: int = option(2, "Held-out clips to write beside their reconstruction.", ge=0)
    eval_lpips: bool = option(False, "Score by LPIPS as well as by PSNR and SSIM.")


class VaeModelConfig(Section):
    pretrained_model_path: str | None = option(
        None, "VAE weights to start from; by default the model is new.", Trait.FREE
    )
    preset: Literal["full", "tiny"] | None = option(None, "Size of a new model; by default full.")
    vae_micro_batch_size: int | None = option(
        None, "Frames in one chunk of LPIPS and of a per-frame VAE; by default all.", Trait.FREE, ge=1
    )


class DistanceConfig(Section):
    loss_type: Literal["l1", "l2"] = option("l1", "Whether the distances are absolute or squared differences.")
    kl_loss_weight: float = option(1e-6, "KL divergence of the latents' posterior.", ge=0)
    perceptual_loss_weight: float = option(0.0, "LPIPS distance of each frame, added to each of its values.", ge=0)


class PixelDataConfig(DataConfig):
    short_clips: Literal["drop", "repeat_last"] = option("drop", "What becomes of a clip shorter than every bucket.")


class VaeTrainConfig(TrainConfig):
    """What every family that trains a VAE has."""

    unused = (
        *("num_eval_timesteps", "cache_folder", "text_embed_folder", "vae_latent_folder"),
        *("caption_extension", "keep_uncaptioned", "caption_separator", "caption_prefix"),
        *("tag_shuffles", "keep_tags", "tag_separator", "preservation_weight", "class_word"),
        *("loss_weight", "loss_mask_folder", "loss_mask_path", "control_folder", "output_name"),
    )

    data: PixelDataConfig = PixelDataConfig()
    validation: ScoredValidationConfig = ScoredValidationConfig()
    model: VaeModelConfig = VaeModelConfig()
    loss: DistanceConfig = DistanceConfig()
    lpips: LpipsConfig = LpipsConfig()

    @model_validator(mode="after")
    def _has_range_for_its_losses(self) -> "VaeTrainConfig":
        """They are sums over a clip, and hold inner gradients that no loss scale reaches."""
        if self.runtime.dtype == "fp16":
            raise ValueError("a VAE's gradients do not fit the range of fp16; set dtype to bf16 or fp32")
        return self

    @model_validator(mode="after")
    def _held_out_size_is_whole(self) -> "VaeTrainConfig":
        held_out = self.validation
        if (held_out.val_num_frames or held_out.val_batch_size) and not (
            held_out.val_image_size or self.data.image_size
        ):
            raise ValueError("with bucket_config, val_num_frames and val_batch_size need val_image_size")
        return self
