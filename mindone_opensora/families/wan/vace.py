"""VACE as a diffusion model."""

import logging
import re

from mindspore import nn

from mindone_opensora.base.errors import UserError
from mindone_opensora.conditioning.control_video import ControlVideo
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.diffusion import LoraConfig
from mindone_opensora.data.windows import Shape
from mindone_opensora.families.wan.denoiser import VaceDenoiser
from mindone_opensora.families.wan.model import Wan
from mindone_opensora.families.wan.options import BranchConfig, NoiseConfig, PartsConfig, WanTrainConfig
from mindone_opensora.families.wan.vace_transformer import VaceConfig
from mindone_opensora.modeling.diffusion import Activations, DenoiserArchitecture, Source
from mindone_opensora.weights.formats import Fields, Shapes, matching
from mindone_opensora.weights.store import Weights, tensors_of, with_tensors

log = logging.getLogger(__name__)

_BRANCH = "vace_"  # begins the names of its tensors
_NO_STUDENT = ("VACE cannot be distilled here.", "Distil the plain model, and give its student to VACE as lora_path.")
_OF_A_WHOLE_BRANCH = 0.8  # its working set, in that of a LoRA; fitted to the dry run
_SECOND_STREAM = 4  # activations in sampling: the branch's tokens in fp32, for both halves of guidance


class Vace(Wan):
    architecture: VaceConfig
    name, architecture_class, can_stream = "VACE", VaceConfig, False
    sampling_options = (*Wan.sampling_options, "conditioning_scale", "make_control")

    def __init__(
        self,
        architecture: VaceConfig,
        parts: PartsConfig,
        expand_timesteps: bool,
        noise: NoiseConfig,
        branch: BranchConfig | None = None,
    ) -> None:
        super().__init__(architecture, parts, expand_timesteps, noise)
        if self.expands_timesteps:
            raise UserError("The 5B cannot have a VACE branch.", "Take a text-to-video model of 2.1, or 2.2's A14B.")
        self.branch = branch or BranchConfig()
        self.control = ControlVideo(self.vae, lambda: len(self.architecture.vace_layers), self.branch.made_controls)
        self.conditions = [self.control]

    def check_training(self, config: WanTrainConfig) -> None:
        super().check_training(config)
        if config.learns_from_prompts:
            raise UserError(*_NO_STUDENT)
        if config.streams:
            raise UserError("VACE's blocks cannot be offloaded.", "Use int8 or zero_stage 3 instead.")

    @classmethod
    def as_a_teacher(cls, architecture: DenoiserArchitecture, source: Source) -> Fields:
        raise UserError(*_NO_STUDENT)

    def is_frozen(self, parameter: str) -> bool:
        return self.branch.branch_only and not parameter.startswith(_BRANCH)

    def adapts(self, layer: str) -> bool:
        return not self.is_frozen(layer)

    def fit_start(self, weights: Weights, expected: Shapes) -> tuple[Weights, list[str]]:
        """A new branch has copies of the blocks that get its hints. Its projections are zeros, so it adds nothing."""
        if not self.branch.new_branch_layers or matching(_BRANCH, weights.shapes):
            return weights, []
        tensors = tensors_of(weights)
        for place, number in enumerate(self.architecture.vace_layers):
            for name in matching(rf"blocks\.{number}\.", weights.shapes):
                tensors[re.sub(r"^blocks\.\d+", f"vace_blocks.{place}", name)] = tensors[name]
        log.info("Starting a branch of %d blocks on %s", len(self.architecture.vace_layers), weights.origin)
        return with_tensors(weights, tensors), [name for name in matching(_BRANCH, expected) if name not in tensors]

    def _grid(self, *shape: int) -> list[int]:
        frames, *sides = super()._grid(*shape)
        return [frames + self.control.most_references, *sides]

    def activations(self, shape: BatchShape, shards: int, lora: LoraConfig) -> Activations:
        plain = super().activations(shape, shards, lora)
        if self.branch.branch_only and not lora.lora_rank:
            adapted = super().activations(shape, shards, LoraConfig(lora_rank=1))
            trained = len(self.architecture.vace_layers) / self.architecture.depth
            kept = trained * plain.kept_by_a_block + (1 - trained) * adapted.kept_by_a_block
            plain = plain._replace(working_set=_OF_A_WHOLE_BRANCH * adapted.working_set, kept_by_a_block=kept)
        return plain._replace(sampling_set=plain.sampling_set + _SECOND_STREAM)

    def denoiser(self, network: nn.Cell, shape: Shape, sampling: bool) -> VaceDenoiser:
        return VaceDenoiser(network)
