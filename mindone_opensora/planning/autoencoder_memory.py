"""A formula for the peak memory of VAE training on one card, in bf16 or fp16.

It counts the activations of the networks' blocks. docs/autoencoders.md compares it with the dry run.
"""

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from mindone_opensora.backend import device, kernels
from mindone_opensora.base.errors import UserError
from mindone_opensora.families.causal_vae.vae import CausalVAEConfig
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.spatial_vae import SpatialConfig
from mindone_opensora.planning.memory import GIB, Setup
from mindone_opensora.training.recipe import BatchShape

log = logging.getLogger(__name__)

# In bytes for each value of a block's input and output:
KEPT_BY_A_BLOCK = 8.0  # without recomputation; with it, only the input, at 2
WORKING_SET = 10.0  # the backward pass of the largest block
FORWARD_ONLY = 5.0  # the largest block of a frozen network
PER_LPIPS_PIXEL = 2500  # bytes, of one chunk
OPEN_SORA_EXCESS = 1.75  # of the dry run over that count, for Open-Sora's VAE


class _Block(NamedTuple):
    """Values for each pixel of the clip."""

    inputs: float
    outputs: float


def _blocks(widths: Sequence[int], shares: Sequence[float], units: int, decodes: bool) -> list[_Block]:
    """`shares` are the levels' sizes, relative to the clip. Both lists begin with the finest level."""
    order = list(zip(widths, shares, strict=True))[:: -1 if decodes else 1]
    blocks, (width, share) = [], order[0]
    for next_width, next_share in order:
        if next_share != share:
            blocks.append(_Block(width * share, width * next_share))
        inputs = [width] + [next_width] * (units - 1)
        blocks += [_Block(channels * next_share, next_width * next_share) for channels in inputs]
        width, share = next_width, next_share
    return blocks + [_Block(widths[-1] * shares[-1], widths[-1] * shares[-1])] * 3  # the middle


def _causal_halves(vae: CausalVAEConfig, frames: int) -> tuple[list[_Block], list[_Block]]:
    def shares(changes: Sequence[str]) -> list[float]:
        length, area, found = frames, 1.0, [1.0]
        for change in changes:
            length, area = (length + 1) // 2 if "Time" in change else length, area / 4 if change else area
            found.append(area * length / frames)
        return found

    encoder = _blocks(vae.widths, shares(vae.encoder_spatial_downsample[:-1]), vae.num_res_blocks, False)
    return encoder, _blocks(vae.widths, shares(vae.decoder_spatial_upsample[1:]), vae.num_res_blocks + 1, True)


def _per_frame_halves(vae: SpatialConfig) -> tuple[list[_Block], list[_Block]]:
    widths, units = vae.block_out_channels, vae.layers_per_block
    shares = [4.0**-level for level in range(len(widths))]
    return _blocks(widths, shares, units, False), _blocks(widths, shares, units + 1, True)


class AutoencoderMemory:
    """Has the interface of `MemoryModel`."""

    holds_vae, text_encoder_gib = False, 0.0  # as frozen encoders

    def __init__(self, recipe: Any, shapes: Sequence[BatchShape]) -> None:
        self.config, self.vae = recipe.config, recipe.architecture
        if self.config.runtime.dtype == "fp32" or self.config.runtime.enable_flash_attention is False:
            raise UserError("The formula covers bf16 and fp16 with fused attention only.", "Leave both options unset.")
        recipe.check_shapes(shapes)
        sizes = loading.network_shapes(loading.build_network(self.vae, kernels.PORTABLE))
        self.parameters = sum(map(math.prod, sizes.values()))
        self.trained = sum(math.prod(size) for name, size in sizes.items() if not name.startswith(recipe.frozen))
        self.frozen, self.most_frames = recipe.frozen, max(shape.samples * shape.frames for shape in shapes)

    def arithmetic(self, shape: BatchShape) -> float:
        """Up to a factor: convolutions do the same work for every pixel."""
        return math.prod(shape)

    def _activations(self, shape: BatchShape, recomputes: bool) -> float:
        loss, pixels, frames = self.config.loss, math.prod(shape), shape.samples * shape.frames
        chunk = min(1.0, (self.config.model.vae_micro_batch_size or frames) / min(frames, self.most_frames))
        if isinstance(self.vae, CausalVAEConfig):
            (encoder, decoder), at_once, latent = _causal_halves(self.vae, shape.frames), 1.0, []
        else:
            (encoder, decoder), at_once, temporal = _per_frame_halves(self.vae.vae_2d), chunk, self.vae.vae_temporal
            decoder *= bool(loss.pixel_loss_weight or loss.perceptual_loss_weight) + bool(loss.frame_loss_weight)
            shares = [2.0 ** -sum(temporal.temporal_downsample[:level]) for level in range(len(temporal.widths))]
            shares = [share / self.vae.vae_2d.downscale**2 for share in shares]
            latent = 2 * _blocks(temporal.widths, shares, temporal.num_res_blocks, False)
        fixed_encoder = bool({"encoder.", "spatial_vae."} & set(self.frozen))
        blocks = decoder + latent + ([] if fixed_encoder else encoder)
        kept = sum(2 * block.inputs if recomputes else KEPT_BY_A_BLOCK * sum(block) for block in blocks)
        working = WORKING_SET * max(map(sum, blocks)) * at_once * recomputes
        lpips = PER_LPIPS_PIXEL * chunk * bool(loss.perceptual_loss_weight)
        excess = 1.0 if isinstance(self.vae, CausalVAEConfig) else OPEN_SORA_EXCESS
        return excess * pixels * max(kept + max(working, lpips), FORWARD_ONLY * max(map(sum, encoder)) * at_once)

    def peak_gib(self, shape: BatchShape, setup: Setup) -> float:
        optimizer = 0 if setup.offload_optimizer else 12 * self.trained / setup.parts_from(1)
        gradients = 4 * self.trained / setup.parts_from(2)
        summed = gradients * (self.config.optimizer.gradient_accumulation_steps > 1)
        batch = max(self._activations(shape, setup.use_recompute), gradients + 2 * self.trained)
        return (2 * self.parameters + optimizer + summed + batch) / GIB


def warn_if_too_large(recipe: Any, shapes: Sequence[BatchShape]) -> None:
    """Compiling takes minutes, so say at once what will probably end in an allocation error."""
    runtime = recipe.config.runtime
    if device.current() != "Ascend" or runtime.dtype == "fp32" or runtime.enable_flash_attention is False:
        return
    cap = float((runtime.max_device_memory or "64GB")[:-2])
    memory, setup = AutoencoderMemory(recipe, shapes), Setup.of(recipe.config, 1)
    worst = max(shapes, key=lambda shape: memory.peak_gib(shape, setup))
    if (peak := memory.peak_gib(worst, setup)) > cap:
        log.warning(
            "A batch of %d at %dx%dx%d needs about %.0f GiB of %g, so it will probably not fit. "
            "`mindone-opensora plan` finds settings that do.",
            *(*worst, peak, cap),
        )
