"""Trains Open-Sora-Plan's CausalVAE against a discriminator."""

import logging
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from mindspore import Tensor, nn

from mindone_opensora.backend.graph import Batch
from mindone_opensora.backend.kernels import Kernels
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import read_json
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.data.loader import LoadedBatch
from mindone_opensora.encoders.vae_blocks import posterior
from mindone_opensora.families.causal_vae.discriminator import Discriminator, DiscriminatorConfig
from mindone_opensora.families.causal_vae.formats import trained_discriminator
from mindone_opensora.families.causal_vae.loss import DiscriminatorLoss, GeneratorLoss, GeneratorSettings
from mindone_opensora.families.causal_vae.options import CausalVaeConfig
from mindone_opensora.families.causal_vae.vae import PRESETS, CausalVAE, CausalVAEConfig
from mindone_opensora.layers.parameter import named_parameters
from mindone_opensora.media.transforms import normalise
from mindone_opensora.modeling import loading
from mindone_opensora.parallel.topology import Group
from mindone_opensora.planning.autoencoder_memory import Blocks, level_blocks
from mindone_opensora.training.objectives.autoencoder import Reconstruction
from mindone_opensora.training.objectives.objective import Networks, Trained
from mindone_opensora.weights import names
from mindone_opensora.weights.containers.pth import read_pth
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.identify import format_of, named_class
from mindone_opensora.weights.parts import VAE
from mindone_opensora.weights.run import is_run, newest_checkpoint
from mindone_opensora.weights.sources import open_weights
from mindone_opensora.weights.spatial_vae import SPATIAL_VAE
from mindone_opensora.weights.store import LazyTensor, Weights, as_weights, tensors_of, with_tensors

log = logging.getLogger(__name__)


DISCRIMINATOR = "discriminator"  # its name in a run


def _in_last_frame(kernel: LazyTensor, frames: int) -> np.ndarray:
    return np.pad(kernel.read().astype(np.float32)[:, :, None], ((0, 0), (0, 0), (frames - 1, 0), (0, 0), (0, 0)))


def inflated(weights: Weights, expected: Mapping[str, tuple[int, ...]]) -> Weights:
    """A per-frame VAE under the CausalVAE's names. Each 3D kernel starts by looking at the current frame alone."""
    tensors = names.from_port(names.to_port(tensors_of(weights)), weights.origin)
    for name, shape in expected.items():
        flat_name = re.sub(r"\.conv\.(weight|bias)$", r".\1", name)
        if name not in tensors and flat_name in tensors:
            tensor = tensors[name] = tensors.pop(flat_name)
            if len(shape) == 5 and len(tensor.shape) == 4:
                grown = (*tensor.shape[:2], shape[2], *tensor.shape[2:])
                tensors[name] = LazyTensor(grown, np.dtype(np.float32), partial(_in_last_frame, tensor, shape[2]))
    return with_tensors(weights, tensors)


def open_discriminator(source: str) -> Weights:
    """From a run, or from a checkpoint of Open-Sora-Plan's trainer."""
    path, remedy = Path(source), "Set disc_checkpoint to a run that trained one, or leave it unset."
    if is_run(path):
        checkpoint = newest_checkpoint(path)
        if DISCRIMINATOR not in checkpoint.record["objectives"]:
            raise UserError(f"{checkpoint.path} holds no discriminator.", remedy)
        checkpoint.main_network = DISCRIMINATOR
        return checkpoint.weights(ema=False)
    if not path.is_file():
        raise UserError(f"disc_checkpoint {source} is neither a run nor a file.", "Check the path.")

    def choose(saved: object) -> dict[str, object]:
        if state := trained_discriminator(saved):
            return {name: value for name, value in state.items() if name.endswith((".weight", ".bias"))}
        raise UserError(f"{path} holds no discriminator.", remedy)

    return as_weights(source, read_pth(path, choose=choose).tensors)


class _RoundTrip(nn.Cell):
    def __init__(self, vae: CausalVAE) -> None:
        super().__init__(auto_prefix=False)
        self.vae = vae

    def construct(self, video: Tensor) -> Tensor:
        return self.vae.decode(posterior(self.vae.encode(video))[0])


def _read_architecture(path: Path) -> CausalVAEConfig:
    fields = read_json(path)
    if named_class(fields) not in (None, CausalVAEConfig.kind) or "hidden_size" not in fields:
        raise UserError(f"{path} does not describe a {CausalVAEConfig.kind}.", "Check model_config_path.")
    return loading.parse_architecture(CausalVAEConfig, fields, str(path))


def _level_sizes(changes: Sequence[str], frames: int) -> list[float]:
    """Return each level's size, relative to the clip."""
    length, area, found = frames, 1.0, [1.0]
    for change in changes:
        if "Time" in change:
            length = (length + 1) // 2
        if change:
            area /= 4
        found.append(area * length / frames)
    return found


class CausalVaeReconstruction(Reconstruction):
    architecture: CausalVAEConfig

    def __init__(self, config: CausalVaeConfig, resumed: Fields | None = None) -> None:
        super().__init__(config)
        self.config, self.resumes = config, bool(resumed)
        model = config.model
        path = None if resumed else model.pretrained_model_path
        self.pretrained = open_weights(path, part=VAE) if path else None
        self.inflates = self.pretrained is not None and format_of(self.pretrained).name == SPATIAL_VAE
        self.architecture = PRESETS[model.preset or "full"]
        if resumed:
            self.architecture = loading.parse_architecture(CausalVAEConfig, resumed, "The checkpoint")
        elif model.model_config_path:
            self.architecture = _read_architecture(Path(model.model_config_path))
        elif self.pretrained and not self.inflates and model.preset is None:
            self.architecture = loading.architecture_of(self.pretrained, CausalVAEConfig)
        self.downscale = self.architecture.downscale
        self.frozen = ("encoder.", "quant_conv.") if model.freeze_encoder else ()
        if config.adversarial.disc_checkpoint and config.adversarial.disc_start is None:
            raise UserError("disc_checkpoint is set, and no discriminator is trained.", "Set disc_start too.")

    def whole_length(self, frames: int) -> int:
        return self.architecture.whole_length(frames)

    def check_shapes(self, shapes: Sequence[BatchShape]) -> None:
        super().check_shapes(shapes)
        step = self.architecture.time_downscale
        for frames in (shape.frames for shape in shapes):
            if (whole := self.whole_length(frames)) != frames:
                raise UserError(
                    f"The VAE decodes to {step}k + 1 frames, so it cannot train on {frames}.",
                    f"Set num_frames to {whole - step} or {whole}.",
                )

    def blocks(self, shape: BatchShape) -> Blocks:
        vae = self.architecture
        down = _level_sizes(vae.encoder_spatial_downsample[:-1], shape.frames)
        up = _level_sizes(vae.decoder_spatial_upsample[1:], shape.frames)
        encoder = level_blocks(vae.widths, down, vae.num_res_blocks, decodes=False)
        decoder = level_blocks(vae.widths, up, vae.num_res_blocks + 1, decodes=True)
        return Blocks(decoder if self.frozen else decoder + encoder, encoder)

    def _is_adversarial(self, step: int) -> bool:
        start = self.config.adversarial.disc_start
        return start is not None and step >= start

    def _trains_discriminator(self, step: int) -> bool:
        return self._is_adversarial(step) and step % 2 == 1

    def _start(self, vae: CausalVAE) -> Weights:
        if not self.pretrained:
            return loading.random_weights(vae, self.config.run.seed)
        loading.say_which_weights(self.pretrained)
        if not self.inflates:
            return loading.completed(self.pretrained, vae)
        log.info("It is a per-frame VAE, so its kernels become the last frames of the 3D ones.")
        return loading.completed(inflated(self.pretrained, loading.network_shapes(vae)), vae)

    def _opponent(self, vae: CausalVAE, kernel_set: Kernels) -> Trained:
        settings = self.config.adversarial
        network = Discriminator(DiscriminatorConfig(ndf=settings.disc_channels), kernel_set)
        start = loading.random_weights(network, self.config.run.seed)
        if settings.disc_checkpoint and not self.resumes:
            start = loading.completed(open_discriminator(settings.disc_checkpoint), network)
        loss = DiscriminatorLoss(vae, network, settings.disc_loss)
        described = {"ndf": settings.disc_channels}
        return Trained(
            loss,
            loss.fields(),
            network,
            start,
            described,
            loss.details,
            is_due=self._trains_discriminator,
            averaged=False,
        )

    def build(self, shapes: Sequence[BatchShape], dynamic: bool, sequence: Group) -> Networks:
        config, kernel_set = self.config, self.kernels_for(shapes, dynamic)
        vae = loading.build_network(self.architecture, kernel_set)
        for name, parameter in named_parameters(vae).items():
            parameter.requires_grad = not name.startswith(self.frozen)
        start = self._start(vae)
        opponent = None if config.adversarial.disc_start is None else self._opponent(vae, kernel_set)
        terms = config.loss
        weights = terms.perceptual_loss_weight, terms.kl_loss_weight, terms.logvar_init, config.adversarial.disc_weight
        critics = self.perceptual_term(kernel_set), opponent.loss.discriminator if opponent else None
        loss = GeneratorLoss(vae, *critics, GeneratorSettings(terms.loss_type, *weights))
        described, score = loading.describe_architecture(self.architecture), self.scorer(_RoundTrip(vae))
        own = Trained(
            *(loss, loss.fields(), vae, start, described, loss.details),
            is_due=lambda step: not self._trains_discriminator(step),
            inputs_for=lambda step, prepared: prepared | {"disc_factor": np.array(self._is_adversarial(step))},
            score=score,
        )
        return Networks({"vae": own, DISCRIMINATOR: opponent} if opponent else {"vae": own})

    def prepare(self, batch: LoadedBatch, rng: np.random.Generator) -> Batch:
        pixels = self.cropped(batch)
        shape = (len(pixels), self.architecture.latent_channels, *self.architecture.latent_size(*pixels.shape[1:4]))
        return {"video": normalise(pixels), "noise": rng.standard_normal(shape, np.float32), "disc_factor": np.ones(())}

    def validation_inputs(self, batch: LoadedBatch, rng: np.random.Generator, levels: int) -> list[Batch]:
        """Return none: against a discriminator that learns, losses are not comparable between validations."""
        return []
