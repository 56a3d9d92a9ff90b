"""What a diffusion family supplies. Training, sampling and planning know no more of it than this."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
from mindspore import nn

from mindone_opensora.backend.graph import Batch
from mindone_opensora.backend.kernels import Bounds
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.diffusion import LoraConfig
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.data.windows import Shape
from mindone_opensora.diffusion.loss import Denoiser
from mindone_opensora.diffusion.process import Process, RectifiedFlow
from mindone_opensora.diffusion.solvers import Schedule
from mindone_opensora.diffusion.times import FlowTimes, TrainingTimes
from mindone_opensora.modeling.autoencoder import Autoencoder
from mindone_opensora.modeling.condition import Condition
from mindone_opensora.modeling.encoders import CaptionEncoder, FrozenEncoder
from mindone_opensora.modeling.loading import Architecture
from mindone_opensora.modeling.request import SampleSettings
from mindone_opensora.weights.formats import Fields, Shapes
from mindone_opensora.weights.identify import known_formats
from mindone_opensora.weights.store import Weights


class DenoiserArchitecture(Architecture, Protocol):
    """Its Cell takes `(architecture, kernels, sequence group)`, and lists its blocks in `units()`."""

    @property
    def latent_channels(self) -> int: ...

    @property
    def caption_channels(self) -> int: ...

    @property
    def model_max_length(self) -> int: ...


class Source(NamedTuple):
    """What is known of the weights that are sampled."""

    record: Fields  # what their run remembers, with the `ckpt_path` and the `model_path` that are in use
    experts: int
    is_run: bool


class Clips(NamedTuple):
    """What a family is told of a training batch."""

    texts: Sequence[np.ndarray]
    text_length: int | None  # to pad them to; None if shapes may vary
    shape: Shape  # in pixels
    fps: np.ndarray
    caption_dropout: float  # for a model that has a null caption


class Prompts(NamedTuple):
    """A sampling batch after the text encoder."""

    texts: Sequence[np.ndarray]
    negative: np.ndarray | None  # None for the model's null caption
    text_length: int | None = None


class Work(NamedTuple):
    """What an average block does for each token, for the estimate of time and the choice of what to recompute."""

    head_size: int = 64
    keys: float = 0  # that the token attends to, in all attention
    long_keys: float = 0  # those in attention whose output is worth keeping
    long_attentions: float = 0
    keeps_attention: bool = False  # whether use_recompute True does so
    gated_hidden: float = 0  # the feed-forward's hidden width, if a learning gate needs its output in the backward pass
    # The activations that kernels other than products and attention move with static shapes, as in the dry run:
    traffic: tuple[float, float] = (25, 70)  # forward and backward


class Activations(NamedTuple):
    """What one rank holds of a batch. The two shares are fitted to the dry run."""

    tokens: int
    width: int
    blocks: int
    # In units of one half-precision activation, tokens x width:
    working_set: float  # the backward pass of one block
    kept_by_a_block: float  # without recomputation; with it, only the block's input
    # In bytes:
    text: float = 0
    kept_text: float = 0  # without recomputation
    sampling_set: float = 0  # in activations again: a step of sampling, with both halves of guidance; 0 if unknown
    work: Work = Work()


class DiffusionModel(ABC):
    """A denoiser's architecture, encoders, process and conditions. It holds no network, and runs no loop."""

    name: ClassVar[str]
    architecture_class: ClassVar[type[DenoiserArchitecture]]
    text_class: ClassVar[type[CaptionEncoder]]
    vae_class: ClassVar[type[Autoencoder]]
    lora_targets: ClassVar[tuple[str, ...]]
    samplers: ClassVar[tuple[str, ...]]
    # Of the options of `sample` that depend on the model, those that it takes:
    sampling_options: ClassVar[tuple[str, ...]] = (
        *("clean_captions", "keep_words"),
        *("vae_tile_size", "vae_micro_batch_size"),
    )
    recorded_facts: ClassVar[tuple[str, ...]] = ()  # the keys of `record` that are no options
    frame_step: ClassVar[int] = 1  # a video's length is a multiple of this, plus one
    can_stream: ClassVar[bool] = True  # False for a form of a staged family whose blocks are not one chain
    has_null_caption: ClassVar[bool] = False  # which then stands in for an empty negative prompt
    follows_references: ClassVar[bool] = False  # whether a video's default size has their proportions
    # Upstream's habits, which a seed's video depends on:
    start_noise: ClassVar[tuple[int, ...]] = ()  # the position of the first latents in a noise source
    least_guidance: ClassVar[float] = 0.0
    lenient_json: ClassVar[bool] = False  # whether a prompt's trailing JSON may have unknown keys

    process: Process = RectifiedFlow()
    conditions: Sequence[Condition] = ()

    def __init__(self, architecture: DenoiserArchitecture, text: CaptionEncoder, vae: Autoencoder) -> None:
        self.architecture, self.text, self.vae = architecture, text, vae

    @classmethod
    def for_sampling(cls, architecture: DenoiserArchitecture, config: SampleConfig, facts: Fields) -> "DiffusionModel":
        text = cls.text_class(config.text, architecture.model_max_length)
        return cls(architecture, text, cls.vae_class(config.vae, config.runtime.enable_flash_attention))

    @classmethod
    def sampling_defaults(cls, architecture: DenoiserArchitecture, source: Source) -> Fields:
        """Return the options of `sample` whose defaults differ from the schema's.

        With the further key `frame_interval`, files get that fraction of the rate that conditions the model.
        """
        return {}

    @classmethod
    def as_a_teacher(cls, architecture: DenoiserArchitecture, source: Source) -> Fields:
        """Return the options of a run on these weights that their record does not give. `base` names a config."""
        return {}

    @classmethod
    def is_flow(cls) -> bool:
        return not {"rflow", "euler"}.isdisjoint(cls.samplers)

    @classmethod
    def require_flow(cls) -> None:
        if not cls.is_flow():
            raise UserError(f"Only a flow has sigmas or a student, and {cls.name} is none.", "Use `sample --fast`.")

    def record(self) -> Fields:
        """Return what a checkpoint must remember for `sample`, under the names of its options."""
        return {"vae_checkpoint": self.vae.source} | self.text.record()

    def video_encoders(self) -> list[FrozenEncoder]:
        """Return the VAE, and the encoders that the conditions add to it."""
        return [self.vae, *(encoder for condition in self.conditions for encoder in condition.encoders)]

    def fit_to_encoders(self) -> None:  # noqa: B027
        """Called before training, for a family whose new networks take their input widths from the encoders."""

    def check_size(self, frames: int, height: int, width: int) -> None:
        """Refuse a clip that it can neither be trained on nor make."""
        self.vae.check_size(height, width)

    def check_shapes(self, shapes: Sequence[BatchShape]) -> None:  # noqa: B027
        """Refuse shapes that cannot share a run. They include those of clips that keep their own size or length."""

    def check_embedding(self, rows: np.ndarray, name: str) -> None:
        most, width = self.architecture.model_max_length, self.architecture.caption_channels
        if rows.shape[1] != width or len(rows) > most:
            raise UserError(
                f"{name} is {len(rows)} tokens of width {rows.shape[1]}; "
                f"the model takes at most {most} of width {width}.",
                "Embed the texts again, with the model's T5 and model_max_length.",
            )

    def bounds(self, shapes: Sequence[BatchShape], shards: int) -> Bounds:
        """Return the most that one rank of a sequence group sees of any of these batches, if kernels must know."""
        return Bounds()

    @abstractmethod
    def activations(self, shape: BatchShape, shards: int, lora: LoraConfig) -> Activations: ...

    @abstractmethod
    def flops(self, shape: BatchShape, text_tokens: int) -> float:
        """Count the blocks' matrix products, forward and backward, without recomputation."""

    def is_frozen(self, parameter: str) -> bool:
        return False

    def adapts(self, layer: str) -> bool:
        """Whether a LoRA that is trained may reach the block in which this layer lies."""
        return True

    def fit_start(self, weights: Weights, expected: Shapes) -> tuple[Weights, list[str]]:
        """Return a run's first weights as the network takes them, and the tensors that keep their initial values."""
        return known_formats()[self.architecture.kind].fit_to_model(weights, expected)

    @abstractmethod
    def denoiser(self, network: nn.Cell, shape: Shape, sampling: bool) -> Denoiser:
        """Wrap the network, for clips like this one."""

    @abstractmethod
    def text_inputs(self, texts: Sequence[np.ndarray], length: int | None) -> Batch: ...

    def latent_shape(self, shape: Shape) -> tuple[int, ...]:
        """Return [C, T, h, w] as the denoiser sees it. Frames beyond the VAE's come first, and are dropped."""
        return self.architecture.latent_channels, *self.vae.space.latent_size(*shape)

    def training_times(self, shape: Shape) -> TrainingTimes:
        return FlowTimes()

    def training_inputs(self, clips: Clips, rng: np.random.Generator) -> Batch:
        """Return the denoiser's inputs that no condition supplies."""
        return self.text_inputs(clips.texts, clips.text_length)

    def variance_term(self) -> nn.Cell | None:
        return None

    def check_settings(self, settings: SampleSettings) -> None:
        self.check_size(*settings.shape)

    def sampling_inputs(self, settings: SampleSettings, prompts: Prompts) -> tuple[Batch, Batch]:
        """Return those inputs for sampling, and the ones that differ in the half that guidance steers away from."""
        assert prompts.negative is not None
        negatives = [prompts.negative] * len(prompts.texts)
        return self.text_inputs(prompts.texts, prompts.text_length), self.text_inputs(negatives, prompts.text_length)

    def sampling_process(self, settings: SampleSettings) -> Process:
        """Return the process with the shift that these settings ask for."""
        return self.process

    def schedule(self, settings: SampleSettings) -> Schedule:
        shares = 1 - np.arange(settings.steps + 1) / settings.steps
        return Schedule.through(self.sampling_process(settings).times_at(shares))

    def guidance_weight(self, settings: SampleSettings, time: float) -> float:
        if settings.expert_at(time) and settings.guidance_2 is not None:
            return settings.guidance_2
        return settings.guidance
