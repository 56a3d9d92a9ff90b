"""Trains the Open-Sora 1.2 autoencoder.

Under PyTorch's usual draws the encoder's output starts far below the posterior's noise. Training then stalls until one
channel has grown out of that noise, and the other channels stay unused.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from mindspore import nn

from mindone_opensora.backend.graph import Batch
from mindone_opensora.base.errors import UserError, suggest
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.data.loader import LoadedBatch
from mindone_opensora.encoders.spatial_vae import SpatialConfig
from mindone_opensora.encoders.vae_blocks import Chunks
from mindone_opensora.families.opensora.options import AutoencoderConfig
from mindone_opensora.families.opensora.vae import PRESETS, OpenSoraVAEConfig
from mindone_opensora.families.opensora.vae_loss import TERMS, AutoencoderLoss, LossWeights, RoundTrip
from mindone_opensora.layers.parameter import named_parameters
from mindone_opensora.media.transforms import normalise
from mindone_opensora.modeling import loading
from mindone_opensora.parallel.topology import Group
from mindone_opensora.planning.autoencoder_memory import Blocks, level_blocks
from mindone_opensora.training.objectives.autoencoder import Reconstruction
from mindone_opensora.training.objectives.objective import Networks, Trained
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.identify import identify
from mindone_opensora.weights.parts import VAE
from mindone_opensora.weights.sources import open_weights
from mindone_opensora.weights.spatial_vae import SPATIAL_PREFIX, SPATIAL_VAE
from mindone_opensora.weights.store import Weights, tensors_of, with_tensors

_LOG_VARIANCE = -10.0
_KEEPS_VARIANCE = math.sqrt(3)  # the usual draw has a third of the variance that passes a signal on unchanged
_OUTPUT_GAIN = 0.1
_EXCESS = 1.75  # of the dry run's peak over the count of activations


def _shaped(name: str, drawn: np.ndarray) -> np.ndarray:
    is_bias = name.endswith("bias")
    if ".quant_conv." in name and is_bias:
        return np.repeat(np.array([0, _LOG_VARIANCE], drawn.dtype), len(drawn) // 2)
    if "quant_conv." in name and not is_bias:
        return np.eye(len(drawn), drawn.shape[1], dtype=drawn.dtype).reshape(drawn.shape)
    if is_bias or ".to_out." in name or ("res" in name and ".conv2." in name):  # each residual branch starts silent
        return np.zeros_like(drawn)
    if not name.endswith("weight") or drawn.ndim < 4:
        return drawn
    return drawn * np.float32(_KEEPS_VARIANCE * (_OUTPUT_GAIN if ".decoder.conv_out." in name else 1))


def new_weights(vae: nn.Cell, seed: int) -> Weights:
    drawn = loading.random_weights(vae, seed)
    return dataclasses.replace(drawn, read=lambda name: _shaped(name, drawn.read(name)))


class OpenSoraReconstruction(Reconstruction):
    architecture: OpenSoraVAEConfig

    def __init__(self, config: AutoencoderConfig, resumed: Fields | None = None) -> None:
        super().__init__(config)
        self.config = config
        model = config.model
        path = None if resumed else model.pretrained_model_path
        self.pretrained = open_weights(path, part=VAE) if path else None
        base = PRESETS[model.preset or "full"]
        self.new_parts: tuple[str, ...] = ()
        if self.pretrained and identify(self.pretrained)[0] == SPATIAL_VAE:  # the first stage starts from this half
            base = dataclasses.replace(base, vae_2d=loading.architecture_of(self.pretrained, SpatialConfig))
            half = {SPATIAL_PREFIX + name: tensor for name, tensor in tensors_of(self.pretrained).items()}
            self.pretrained, self.new_parts = with_tensors(self.pretrained, half), ("temporal_vae.",)
        elif self.pretrained and model.preset is None:
            base = loading.architecture_of(self.pretrained, OpenSoraVAEConfig)
        fields = resumed or dataclasses.asdict(base)
        for part, changes in (("vae_2d", model.vae_2d), ("vae_temporal", model.vae_temporal)):
            if unknown := sorted(changes.keys() - fields[part].keys()):
                raise UserError(f"{part} has no field '{unknown[0]}'.", suggest(unknown[0], fields[part]))
            fields = {**fields, part: {**fields[part], **changes}}
        self.architecture = loading.parse_architecture(OpenSoraVAEConfig, fields, "The model section")
        self.downscale = self.architecture.vae_2d.downscale
        self.weights = LossWeights(*(getattr(config.loss, f"{term}_loss_weight") for term in TERMS))
        is_frozen = {"spatial_vae.": model.freeze_vae_2d, "temporal_vae.": not self.weights.uses_temporal}
        self.frozen = tuple(half for half in is_frozen if is_frozen[half])
        if len(self.frozen) == 2:
            raise UserError("With freeze_vae_2d, the per-frame terms alone train nothing.", "Add another loss term.")

    def blocks(self, shape: BatchShape) -> Blocks:
        spatial, temporal, loss = self.architecture.vae_2d, self.architecture.vae_temporal, self.config.loss
        widths = spatial.block_out_channels
        sizes = [4.0**-level for level in range(len(widths))]
        encoder = level_blocks(widths, sizes, spatial.layers_per_block, decodes=False)
        decoder = level_blocks(widths, sizes, spatial.layers_per_block + 1, decodes=True)
        decodings = bool(loss.pixel_loss_weight or loss.perceptual_loss_weight) + bool(loss.frame_loss_weight)
        halvings = [sum(temporal.temporal_downsample[:level]) for level in range(len(temporal.widths))]
        sizes = [2.0**-count / spatial.downscale**2 for count in halvings]
        trained = decodings * decoder + 2 * level_blocks(temporal.widths, sizes, temporal.num_res_blocks, decodes=False)
        if not self.config.model.freeze_vae_2d:
            trained += encoder
        return Blocks(trained, encoder, is_chunked=True, excess=_EXCESS)

    def build(self, shapes: Sequence[BatchShape], dynamic: bool, sequence: Group) -> Networks:
        lengths = self.config.lengths
        varies = lengths.random_lengths or 0 < lengths.mixed_image_ratio < 1
        if varies and not dynamic and self.config.parallel.zero_stage >= 2:
            raise UserError(
                "From zero_stage 2 on all ranks must run one graph, and each length would compile its own.",
                "Pass --dynamic_shapes True.",
            )
        kernel_set = self.kernels_for(shapes, dynamic)
        vae = loading.build_network(self.architecture, kernel_set)
        chunks = Chunks(self.config.model.vae_micro_batch_size, kernel_set)
        loss = AutoencoderLoss(
            vae, self.weights, self.config.loss.loss_type == "l2", self.perceptual_term(kernel_set), chunks
        )
        for name, parameter in named_parameters(vae).items():
            parameter.requires_grad = parameter.requires_grad and not name.startswith(self.frozen)
        start = new_weights(vae, self.config.run.seed)
        if self.pretrained:
            loading.say_which_weights(self.pretrained)
            fresh = {name: tensor for name, tensor in tensors_of(start).items() if name.startswith(self.new_parts)}
            start = loading.completed(with_tensors(self.pretrained, tensors_of(self.pretrained) | fresh), vae)
        described, score = loading.describe_architecture(self.architecture), self.scorer(RoundTrip(loss))
        return Networks({"vae": Trained(loss, loss.fields(), vae, start, described, TERMS, score=score)})

    def prepare(self, batch: LoadedBatch, rng: np.random.Generator) -> Batch:
        pixels = self.cropped(batch)
        spatial, temporal = self.architecture.vae_2d, self.architecture.vae_temporal
        count, frames, height, width, _ = pixels.shape
        lengths = self.config.lengths
        if lengths.mixed_image_ratio and rng.random() < lengths.mixed_image_ratio:
            frames = 1
        elif lengths.random_lengths:
            frames = int(rng.integers(frames)) + 1
        size = (height // spatial.downscale, width // spatial.downscale)
        latent_frames = -(-frames // temporal.downscale)
        return {
            "video": normalise(pixels[:, :frames]),
            "frame_noise": rng.standard_normal((count, spatial.latent_channels, frames, *size), np.float32),
            "noise": rng.standard_normal((count, temporal.embed_dim, latent_frames, *size), np.float32),
            "is_image": np.array(frames == 1),
        }

    def validation_inputs(self, batch: LoadedBatch, rng: np.random.Generator, levels: int) -> list[Batch]:
        """Return none with LPIPS, whose term holds a gradient that costs as much as an update. Scores remain."""
        return [] if self.config.loss.perceptual_loss_weight else [self.prepare(batch, rng)]
