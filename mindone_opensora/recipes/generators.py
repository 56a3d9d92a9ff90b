"""Chooses the family that samples some weights, or decodes some latents."""

from mindone_opensora.config.sampling import DecoderConfig, SampleConfig
from mindone_opensora.families.cogvideox import formats as cogvideox
from mindone_opensora.families.cogvideox.encoders import ClipEncoder
from mindone_opensora.families.cogvideox.options import PipelineConfig
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.encoders import VideoEncoder
from mindone_opensora.parallel.topology import ALONE, Group
from mindone_opensora.recipes.cogvideox_generation import CogVideoXNetworks
from mindone_opensora.recipes.generation import Networks
from mindone_opensora.sampling.generation import STDiTNetworks
from mindone_opensora.weights.identify import kind_of
from mindone_opensora.weights.model import open_model
from mindone_opensora.weights.pipeline import is_pipeline, part_source
from mindone_opensora.weights.store import Weights


def open_networks(config: SampleConfig, sequence: Group = ALONE) -> Networks:
    settings = config.sampling
    source, pipeline = settings.ckpt_path, None
    if is_pipeline(source):
        source, pipeline = part_source(source, "transformer"), source
    weights = open_model(source, settings.lora_path, settings.lora_strength, settings.use_ema)
    loading.say_which_weights(weights)
    return networks_of(weights, config, sequence, pipeline)


def networks_of(weights: Weights, config: SampleConfig, sequence: Group, pipeline: str | None = None) -> Networks:
    if kind_of(weights, {}) != cogvideox.TRANSFORMER:
        return STDiTNetworks(config, weights, sequence)
    return CogVideoXNetworks(config, weights, sequence, pipeline)


def open_decoder(
    config: DecoderConfig, fused_attention: bool | None, source: str, kind: str | None
) -> VideoEncoder | ClipEncoder:
    """`kind` is what the sample's settings say, if they do."""
    settings = config.model_copy(update={"vae_checkpoint": source})
    if kind == cogvideox.VAE:
        return ClipEncoder(PipelineConfig(**settings.model_dump(include=set(PipelineConfig.model_fields))))
    return VideoEncoder(settings, fused_attention, kind)
